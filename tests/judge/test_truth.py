import copy
import types

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from hotloop.tasks import Task
from hotloop.tasks.execute import named_state
from hotloop.tools.judge.accuracy import truth
from hotloop.tools.judge.accuracy.shadow import Leaning
from hotloop.tools.judge.buffers.shared import Slot
from hotloop.tools.judge.worker.calling import Signature, flat_outputs
from hotloop.tools.judge.worker.probe import probe
from hotloop.tools.judge.worker.step import Step, signature_of


class Function(nn.Module):
    """Remembers the batch sizes that it was called with."""

    def __init__(self, function):
        super().__init__()
        self.function = function
        self.batches = []

    def forward(self, *inputs):
        self.batches.append(len(inputs[0]))
        return self.function(*inputs)


def truth_of(module, inputs, whole_bytes=1 << 40, leaning=None):
    outputs = [Slot.like("y", module(*inputs).contiguous())]
    module.batches.clear()
    compute = truth.Truth(Signature.of(module, inputs), outputs, [], whole_bytes)
    arguments = [*inputs, *named_state(module).values()]
    addresses = [argument.data_ptr() for argument in arguments]
    result = compute(lambda device: module, arguments, inputs[0].device.type, leaning)[0]
    assert [argument.data_ptr() for argument in arguments] == addresses
    return result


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


DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def written_as_bits(x):
    y = x * 3
    y.view(torch.int32).bitwise_and_(-65536)
    return y + x


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x - x.bfloat16().float(),
        lambda x: x - x.to(x.half().dtype).type_as(x),
        lambda x: x - torch.empty_like(x, dtype=torch.half).copy_(x),
        lambda x: x - x.to(torch.float8_e5m2).float(),
        lambda x: (x * 4096).int().bfloat16().float(),
        lambda x: (x.bfloat16() == 0.3).float(),
        lambda x: (x > 0.3).float(),
        lambda x: x * 0 + torch.finfo(x.dtype).eps,
        lambda x: (x / 0).nan_to_num(),
        lambda x: x * (x.dtype == torch.float32),
        lambda x: (x.view(torch.int32) + (1 << 23)).view(torch.float32),
        lambda x: (x.half().view(torch.int16) * 12345).float(),
        lambda x: x.clone().floor_divide_(0.25).round_(),
        lambda x: torch.arange(250, 266, dtype=torch.bfloat16, device=x.device).float(),
        lambda x: x.double().add_(x.half()).float(),
        lambda x: torch.fake_quantize_per_tensor_affine(x, 0.125, 0, -8, 7),
        written_as_bits,
    ],
)
def test_the_second_truth_means_what_eager_means(function, device):
    x = torch.cat([torch.tensor([0.3]), torch.randn(15, generator=torch.Generator().manual_seed(0))]).to(device)

    assert torch.equal(truth_of(Function(function), [x], leaning=Leaning()), function(x))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(16, 16, 2),
        lambda: nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True),
        lambda: nn.Sequential(nn.Conv1d(4, 8, 3), nn.BatchNorm1d(8).eval(), nn.MaxPool1d(2), nn.GroupNorm(2, 8)),
    ],
)
def test_the_second_truth_is_float64_where_nothing_is_cast(make, device):
    torch.manual_seed(0)
    layer, x = make().to(device, torch.bfloat16), torch.randn(3, 4, 16).to(device, torch.bfloat16)
    module = Function(lambda x: flat_outputs(layer(x), device)[0])
    module.layer = layer

    with torch.no_grad():
        second, plain = truth_of(module, [x], leaning=Leaning()), truth_of(module, [x])

    torch.testing.assert_close(second, plain, rtol=0, atol=1e-6)


def test_the_second_truth_follows_a_kernels_ties_slice_by_slice(monkeypatch):
    monkeypatch.setattr(truth, "_SLICE_BYTES", 1000)
    module, x = Function(lambda x: x.half().topk(2).indices), torch.tensor([1.0, 5, 5, 0, 5]).repeat(16, 1)
    theirs = torch.tensor([[4, 2], [2, 1]]).repeat(8, 1)
    theirs[13], theirs[14] = torch.tensor([4, 4]), torch.tensor([1, 0])

    result = truth_of(module, [x], whole_bytes=0, leaning=Leaning(selections=["topk"], theirs=[theirs]))

    assert 16 not in module.batches
    assert (result != theirs).any(1).nonzero().flatten().tolist() == [13, 14]


def gradients_of(module, inputs, keys, whole_bytes=1 << 40, leaning=None):
    """By the truth, and by plain autograd in float64."""
    signature = signature_of(Task(name="op", source="", gradients=keys), module, inputs, "cpu")
    tensors = [*inputs, *(torch.randn(slot.shape) for slot in signature.cotangents)]
    slots = probe(module, signature, [x.clone() for x in tensors], "cpu").outputs
    compute = truth.Truth(signature, slots, [], whole_bytes)
    found = compute(lambda device: module, [*tensors, *named_state(module).values()], "cpu", leaning)
    wide = copy.deepcopy(module).double()
    step = Step(wide, signature, [x.double() for x in tensors], named_state(wide), "cpu")
    return found, [x.detach().float() for x in flat_outputs(step(), "cpu")]


def test_the_gradients_of_what_slices_share_are_summed(monkeypatch):
    monkeypatch.setattr(truth, "_SLICE_BYTES", 2000)
    module = Function(nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8)))
    module.forward = types.MethodType(lambda self, x, shift: Function.forward(self, x + shift), module)
    keys = (0, 1, *dict(module.named_parameters()))
    found, wanted = gradients_of(module, [torch.randn(37, 8), torch.randn(8)], keys, whole_bytes=0)
    assert 3 < module.batches[-2] < 37
    torch.testing.assert_close(found, wanted, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("leaning", [None, Leaning(backward=True)])
def test_attention_is_differentiated_a_few_heads_at_a_time(monkeypatch, leaning):
    monkeypatch.setattr("hotloop.tasks.attention._MOST_SCORES", 100)
    module = Function(lambda *operands: nn.functional.scaled_dot_product_attention(*operands, enable_gqa=True))
    inputs = [torch.randn(2, heads, 9, 9) for heads in (6, 3, 3, 1)]
    torch.testing.assert_close(*gradients_of(module, inputs, (0, 1, 2, 3), leaning=leaning), rtol=1e-6, atol=1e-7)


def test_a_checkpoint_recomputes_with_the_weights_of_the_case():
    module = Function(None)
    module.layer = nn.Sequential(nn.Linear(8, 8), nn.Tanh())
    module.forward = types.MethodType(lambda self, x: checkpoint(self.layer, x, use_reentrant=False), module)
    torch.testing.assert_close(*gradients_of(module, [torch.randn(5, 8)], (0, "layer.0.weight")), rtol=1e-6, atol=1e-7)
