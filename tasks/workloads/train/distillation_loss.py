"""The KL divergence between a student's and a teacher's logits."""

import torch
import torch.nn.functional as F
from torch import nn

SIZES = {"tiny": (6, 300), "cpu": (64, 32000), "cuda": (4096, 128256)}
LENGTHS = ["TOKENS"]
TOKENS, VOCABULARY = SIZES["cpu"]
DTYPE = torch.bfloat16


class Model(nn.Module):
    def forward(self, student, teacher):
        target = F.log_softmax(teacher.detach().float() / 2, -1)
        return F.kl_div(F.log_softmax(student.float() / 2, -1), target, reduction="batchmean", log_target=True)


def get_inputs():
    return [torch.randn(TOKENS, VOCABULARY, dtype=DTYPE), torch.randn(TOKENS, VOCABULARY, dtype=DTYPE)]


def get_init_inputs():
    return []
