"""The distillation loss between a student's and a teacher's logits."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

SIZES = {"tiny": (7, 131), "cpu": (32, 32000), "cuda": (4096, 32000)}
rows, vocabulary = SIZES["cpu"]


class Model(nn.Module):
    def forward(self, student: Tensor, teacher: Tensor) -> Tensor:
        return F.kl_div(F.log_softmax(student, dim=-1), F.softmax(teacher, dim=-1), reduction="batchmean")


def get_inputs() -> list[Tensor]:
    return [torch.randn(rows, vocabulary), torch.randn(rows, vocabulary)]


def get_init_inputs() -> list[int]:
    return []
