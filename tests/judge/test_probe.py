import pytest
import torch
import torch.nn.functional as F
from judge.test_truth import Function
from torch import nn
from torch.utils.flop_counter import flop_registry

from hotloop.tools.judge.worker.calling import Signature
from hotloop.tools.judge.worker.probe import probe


def probed(function, *inputs):
    module = Function(function)
    return probe(module, Signature.of(module, inputs), inputs, inputs[0].device.type)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_each_query_head_of_a_group_is_counted(device):
    sizes = [(2, 8, 16, 32), (2, 2, 24, 32), (2, 2, 24, 32)]
    inputs = [torch.ones(size, dtype=torch.bfloat16, device=device) for size in sizes]

    found = probed(lambda q, k, v: F.scaled_dot_product_attention(q, k, v, enable_gqa=True), *inputs)

    assert found.flops == 2 * (2 * 8 * 16 * 24) * (32 + 32)


def test_a_formula_that_raises_costs_only_its_own_count(monkeypatch):
    monkeypatch.setitem(flop_registry, torch.ops.aten.bmm, lambda *args, **kwargs: 1 / 0)

    assert probed(lambda x: x[None].bmm(x[None])[0] @ x, torch.ones(4, 4)).flops == 2 * 4**3


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.max_pool2d(x[None], 2).relu().softmax(1),
        lambda x: x.max(1)[0] + x.float().min(1).values,
        lambda x: F.layer_norm(x, (4,)).to(x.device).double(),
        lambda x: nn.LSTM(4, 4)(x)[0],
        lambda x: F.rms_norm(x, (4,), eps=1e-6),
    ],
)
def test_an_ordinary_op_needs_no_second_truth_and_no_more_cases(function):
    traits = probed(function, torch.ones(4, 4)).traits

    assert (traits.typed, traits.jumps, traits.casts) == (False, False, False)
