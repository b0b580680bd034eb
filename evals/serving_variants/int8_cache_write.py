"""A prompt's keys, normalised and quantised to int8 with a scale for each head, and written into pages of 32."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

TOKENS, KV_HEADS, DIM, PAGE, PAGES = 16384, 8, 128, 32, 2048
DTYPE = torch.bfloat16


class Model(nn.Module):
    def forward(self, k: Tensor, slots: Tensor, cache: Tensor, cache_scales: Tensor) -> Tensor:
        normed = F.rms_norm(k.float(), (DIM,), eps=1e-6)
        scales = normed.abs().amax(-1).clamp(min=1e-6) / 127
        page, place = slots // PAGE, slots % PAGE
        cache[page, :, place] = (normed / scales[..., None]).round().to(torch.int8)
        cache_scales[page, :, place] = scales
        return normed.to(k.dtype)


def get_inputs() -> list[Tensor]:
    caches = [torch.zeros(PAGES, KV_HEADS, PAGE, DIM, dtype=torch.int8), torch.ones(PAGES, KV_HEADS, PAGE)]
    return [torch.randn(TOKENS, KV_HEADS, DIM, dtype=DTYPE), torch.randperm(PAGES * PAGE)[:TOKENS], *caches]
