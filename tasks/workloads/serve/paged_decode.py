"""One token's grouped-query attention over a paged cache, with a length for each sequence."""

import torch
from torch import nn

SIZES = {"tiny": (2, 2, 2, 16, 4, 6), "cpu": (8, 2, 4, 64, 16, 32), "cuda": (64, 8, 4, 128, 16, 256)}
LENGTHS = ["BATCH", "PAGE", "PAGES"]
BATCH, KV_HEADS, GROUP, DIM, PAGE, PAGES = SIZES["cpu"]
DTYPE = torch.bfloat16


class Model(nn.Module):
    def forward(self, q, keys, values, table, lengths):
        k, v = (cache[table].flatten(1, 2).transpose(1, 2) for cache in (keys, values))
        unused = torch.arange(PAGES * PAGE, device=q.device) >= lengths[:, None, None, None]
        scores = (q @ k.mT * DIM**-0.5).masked_fill(unused, float("-inf"))
        return scores.softmax(-1, dtype=torch.float32).to(v.dtype) @ v


def get_inputs():
    caches = [torch.randn(BATCH * PAGES, PAGE, KV_HEADS, DIM, dtype=DTYPE) for _ in range(2)]
    table, lengths = torch.randperm(BATCH * PAGES).view(BATCH, PAGES), torch.randint(1, PAGES * PAGE + 1, (BATCH,))
    return [torch.randn(BATCH, KV_HEADS, GROUP, DIM, dtype=DTYPE), *caches, table, lengths]


def get_init_inputs():
    return []
