"""One token's attention over pages of 48, stored head by head, with seven queries for each key and capped scores."""

import torch
from torch import Tensor, nn

BATCH, HEADS, KV_HEADS, DIM, PAGE, PAGES = 24, 28, 4, 96, 48, 100
DTYPE = torch.bfloat16


class Model(nn.Module):
    def forward(self, q: Tensor, cache: Tensor, table: Tensor, lengths: Tensor) -> Tensor:
        k, v = cache[table.long()].permute(2, 0, 3, 1, 4, 5).flatten(3, 4)
        k, v = (each.repeat_interleave(HEADS // KV_HEADS, 1) for each in (k, v))
        scores = 30 * torch.tanh(torch.einsum("bhd,bhkd->bhk", q, k).float() * (DIM**-0.5 / 30))
        used = torch.arange(PAGES * PAGE, device=q.device) < lengths.view(-1, 1, 1)
        weights = torch.where(used, scores, -torch.inf).softmax(-1).to(v.dtype)
        return torch.einsum("bhk,bhkd->bhd", weights, v).flatten(1)


def get_inputs() -> list[Tensor]:
    cache = torch.randn(BATCH * PAGES, 2, KV_HEADS, PAGE, DIM, dtype=DTYPE)
    table, lengths = torch.randperm(BATCH * PAGES).view(BATCH, PAGES), torch.randint(1, PAGES * PAGE + 1, (BATCH,))
    return [torch.randn(BATCH, HEADS, DIM, dtype=DTYPE), cache, table.int(), lengths.int()]
