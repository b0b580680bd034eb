"""Whatever a model does around its regions, it gives what it gives without them."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from whole_models import Stack, matched, regions_of

from hotloop.tools.models.check import reference, sound_regions
from hotloop.tools.models.example import Example
from hotloop.tools.models.matcher import Declined, Matcher
from hotloop.tools.partition.graphs import forward_of


def inputs(rows=4):
    return torch.randn(rows, 8, generator=torch.Generator().manual_seed(1))


def agrees(call, matcher):
    """Gives the number of kernels that ran."""
    matcher.calls.clear()
    assert_close(call.results(matcher), call.results())
    return matcher.calls.total()


@pytest.mark.parametrize("autocast", [None, "bfloat16"])
def test_kernels_run_in_training_and_without_gradients(autocast, tmp_path):
    call, matcher = matched(model := Stack(), tmp_path, x := inputs(), backward=True, autocast=autocast)
    assert agrees(call, matcher) == 4
    with torch.inference_mode(), torch.autocast("cpu", enabled=bool(autocast)):
        assert_close(y := matcher.call(model, x), model(x))
    assert type(y) is torch.Tensor and matcher.calls.total() == 8


@pytest.mark.parametrize(
    "change",
    [
        lambda block: setattr(block, "act", nn.ReLU()),
        lambda block: setattr(block.act, "approximate", "tanh"),
        lambda block: block.down.weight.requires_grad_(False),
        lambda block: block.act.register_forward_hook(lambda module, given, y: y * y.max().item()) and None,
        lambda block: block.act.register_full_backward_hook(lambda module, given, _: (given[0] * 3,)) and None,
    ],
)
def test_a_changed_layer_loses_only_its_own_kernel(change, tmp_path):
    call, matcher = matched(model := Stack(), tmp_path, inputs(), backward=True)
    change(model.blocks[1])
    assert agrees(call, matcher) == 3


def test_another_size_runs_the_models_own_ops(tmp_path):
    _, matcher = matched(model := Stack(), tmp_path, inputs())
    with torch.no_grad():
        assert_close(matcher.call(model, inputs(5)), model(inputs(5)))
    assert not matcher.calls


def test_a_tensor_from_inside_a_region_has_the_kernels_dropout(tmp_path):
    _, matcher = matched(model := Stack(depth=1, rate=0.5), tmp_path, x := inputs(), backward=True)
    kept = []
    model.blocks[0].drop.register_forward_hook(lambda module, given, y: kept.append(y))
    y = matcher.call(model, x)
    assert matcher.calls.total() == 2 and type(kept[0]) is torch.Tensor and (kept[0] == 0).any()
    assert_close(y, x + kept[0])
    weight = model.blocks[0].up.weight
    assert_close(*(torch.autograd.grad(each.sum(), weight) for each in (y, kept[0])))


class Overwriting(nn.Module):
    late = False

    def forward(self, x):
        inner = x.sin()
        y = inner.cos()
        y.tolist()
        x.zero_()
        return y + inner if self.late else y


def test_a_tensor_from_inside_is_computed_before_its_source_is_overwritten(tmp_path):
    call, matcher = matched(model := Overwriting(), tmp_path, inputs())
    model.late = True
    assert agrees(call, matcher) >= 1


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("count", torch.zeros(()))
        self.act = nn.Tanh()

    def forward(self, x):
        return self.act(x + self.count.add_(1)) * 2


def test_a_region_that_writes_does_so_once_even_if_its_inside_is_kept(tmp_path):
    call, matcher = matched(model := Counting(), tmp_path, x := inputs())
    assert agrees(call, matcher) == 1
    kept = []
    model.act.register_forward_hook(lambda module, given, y: kept.append(y))
    with torch.no_grad():
        matcher.call(model, x)
    assert model.count == 1
    assert_close(kept[0], (x + 1).tanh())


def test_held_calls_run_in_the_context_that_they_were_made_in(tmp_path):
    call, matcher = matched(model := Stack(depth=1), tmp_path, inputs(), backward=True)

    def gate(y):
        with torch.no_grad(), torch.autocast("cpu"):
            scale = (y @ y.T).float().mean()
        return y * scale

    del model.blocks[0].act
    model.blocks[0].act = gate
    assert agrees(call, matcher) == 1


@pytest.mark.parametrize(("reentrant", "kernels"), [(False, 2 * 2 * 3), (True, 0)])
def test_checkpoints(reentrant, kernels, tmp_path):
    model, x = Stack(), inputs().requires_grad_()
    model.around = lambda block, x: checkpoint(block, x, use_reentrant=reentrant, early_stop=True)
    _, matcher = matched(model, tmp_path, x, backward=True)
    gradients = []
    for forward in (model, lambda x: matcher.call(model, x)):
        model.zero_grad()
        forward(x).square().sum().backward()
        gradients.append([each.grad for each in model.parameters()])
    assert_close(*gradients)
    assert (
        kernels * 3 // 4 <= matcher.calls.total() <= kernels
    )  # the second pass stops at the last tensor that is saved


def test_a_checkpoint_that_was_not_in_the_example_gives_right_gradients(tmp_path):
    call, matcher = matched(model := Stack(), tmp_path, inputs(), backward=True)
    model.around = lambda block, x: checkpoint(block, x, use_reentrant=False)
    assert agrees(call, matcher) >= 3


@pytest.mark.parametrize("in_the_example", [False, True])
@pytest.mark.parametrize("early_stop", [False, True])
def test_a_checkpoint_draws_the_same_masks_again(in_the_example, early_stop, tmp_path):
    def checkpointed(block, x):
        return checkpoint(block, x, use_reentrant=False, early_stop=early_stop)

    model, x = Stack(rate=0.5), inputs().requires_grad_()
    model.around = checkpointed if in_the_example else model.around
    regions = regions_of(model, tmp_path, x, backward=True)[1]
    matcher, found = Matcher(regions, "cpu", lambda region: forward_of(region.source)), []
    model.around = checkpointed
    for forward in (model, lambda x: matcher.call(model, x)):
        torch.manual_seed(0)
        y = forward(x)
        found.append((y, torch.autograd.grad(y.square().sum(), [*model.parameters()]), torch.get_rng_state()))
    assert_close(*found)
    assert matcher.calls.total()
    assert sound_regions(Example("model", model, [x], {}, True), regions, "match", reference) == (regions, {})


def test_a_kernel_that_declines_leaves_the_work_to_the_ops(tmp_path):
    def decline(*tensors):
        raise Declined("not aligned")

    call, matcher = matched(Stack(), tmp_path, inputs(), backward=True)
    assert agrees(call, Matcher(matcher.regions, "cpu", lambda region: decline)) == 0


def test_a_counter_of_flops_sees_the_models_own_ops(tmp_path):
    _, matcher = matched(model := Stack(), tmp_path, x := inputs())
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        matcher.call(model, x)
    assert counter.get_total_flops() == 3 * 2 * 2 * 4 * 8 * 32 and not matcher.calls


def test_an_exception_passes_through_and_leaves_no_mode(tmp_path):
    _, matcher = matched(model := Stack(), tmp_path, x := inputs())
    model.blocks[1].act.register_forward_hook(lambda *_: 1 / 0)
    with torch.no_grad(), pytest.raises(ZeroDivisionError):
        matcher.call(model, x)
    assert not torch._C._len_torch_function_stack()
