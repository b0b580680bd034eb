import pytest
import torch
from torch import nn

from hotloop.tools.judge import truth
from hotloop.tools.judge.buffers import Slot
from hotloop.tools.judge.calling import Signature, named_state


class Function(nn.Module):
    """Remembers the batch sizes that it was called with."""

    def __init__(self, function):
        super().__init__()
        self.function = function
        self.batches = []

    def forward(self, *inputs):
        self.batches.append(len(inputs[0]))
        return self.function(*inputs)


def truth_of(module, inputs, whole_bytes=1 << 40):
    outputs = [Slot.like("y", module(*inputs).contiguous())]
    module.batches.clear()
    compute = truth.Truth(Signature.of(module, inputs), outputs, [], whole_bytes)
    return compute(lambda device: module, [*inputs, *named_state(module).values()], "cpu")[0]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x.float() + 1e9) - 1e9,
        lambda x: (x.to(torch.bfloat16) + 1e9).float() - 1e9,
        lambda x: torch.full((4,), 1e9).add_(x) - 1e9,
        lambda x: torch.stack([x, x * 0 + 1e9]).sum(0, dtype=torch.float32) - 1e9,
    ],
)
def test_casts_and_new_tensors_are_promoted(function):
    x = torch.tensor([1.0, 2.0, 3.0, 4.0])

    assert not torch.equal(function(x), x)
    assert torch.equal(truth_of(Function(function), [x]), x)


@pytest.mark.parametrize(
    ("function", "sliced"),
    [
        (lambda x, w: (x + w).softmax(1), True),
        (lambda x, w: x @ w, True),
        (lambda x, w: x / x.norm(), False),
        (lambda x, w: x - x.mean(0), False),
        (lambda x, w: x.cumsum(0), False),
        (lambda x, w: x / len(x), False),
        (lambda x, w: x.view(16, 16) + 1, False),
    ],
)
def test_only_independent_rows_are_computed_in_slices(monkeypatch, function, sliced):
    monkeypatch.setattr(truth, "_SLICE_BYTES", 2000)
    module, inputs = Function(function), [torch.rand(16, 16), torch.rand(16, 16)]

    result = truth_of(module, inputs, whole_bytes=0)

    assert (16 not in module.batches) == sliced
    torch.testing.assert_close(result, function(*(x.double() for x in inputs)).float(), rtol=2e-7, atol=0)
