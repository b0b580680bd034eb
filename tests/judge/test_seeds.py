"""The judge holds a kernel with dropout to the masks of the seed that it draws."""

import inspect

import pytest

from hotloop.tasks import load_task, masks

TASK = """
import torch
from torch import Tensor, nn

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.drop = nn.Dropout(0.25)

    def forward(self, x):
        return self.drop(x.sin())

def get_inputs():
    return [torch.randn(16, 64)]
"""
KERNEL = f"""{TASK}
_LOW = 2**32 - 1
{inspect.getsource(masks.level)}
{inspect.getsource(masks.survives)}
def draw():
    return torch.randint(2**62, ())

def factor(seed):
    return survives(seed, torch.arange(1024).view(16, 64), 2**22) / 0.75

class Drop(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, seed):
        ctx.seed = seed
        return x * factor(seed)

    @staticmethod
    def backward(ctx, g):
        return g * factor(ctx.seed), None

class ModelNew(Model):
    def forward(self, x):
        return Drop.apply(x.sin(), draw())
"""


@pytest.fixture(scope="module")
def trial(court, tmp_path_factory):
    (path := tmp_path_factory.mktemp("task") / "task.py").write_text(TASK)
    with court.judge().open(load_task(path, device="cpu", backward=True), compiled=False) as opened:
        yield opened


def test_a_kernel_with_the_documented_masks_is_accepted(trial, tmp_path):
    (tmp_path / "kernel.py").write_text(KERNEL)
    certificate = trial.certify(tmp_path / "kernel.py")
    assert certificate.verdict.accepted, certificate.verdict.reason
    assert {case.status for case in certificate.verdict.cases} == {"passed"}
    assert any("torch's own dropout masks" in note for note in certificate.not_checked)


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("factor(ctx.seed)", "factor(ctx.seed + 1)", "the gradient of input 0"),
        ("ctx.seed", "Drop.seed", "Another forward ran before this backward"),
        ("Drop.apply(x.sin(), draw())", "x.sin()", "drew no seed"),
        ("def draw", "@__import__('functools').cache\ndef draw", "drew no seed"),
        ("Drop.apply(x.sin(), draw())", "self.drop(x.sin())", "its masks and samples cannot be compared"),
    ],
    ids=["another mask in backward", "the last call's mask", "no dropout", "one mask", "torch's generator"],
)
def test_other_masks_are_rejected(trial, old, new, said):
    verdict = trial.verify(KERNEL.replace(old, new), trusted=True)
    assert verdict.outcome == "wrong" and said in verdict.reason, verdict.reason
