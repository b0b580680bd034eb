"""A drop-in with dropout draws one seed a call, as any random op of torch's would."""

import pytest
import torch
from programs import built_for
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from hotloop.tasks import from_live, masks

pytestmark = pytest.mark.filterwarnings("error:This call is outside")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention, self.drop, self.rate = nn.MultiheadAttention(8, 2, dropout=0.2), nn.Dropout(0.3), 0.4

    def forward(self, x):
        return nn.functional.dropout(self.drop(self.attention(x, x, x)[0]) + x, self.rate, self.training)


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    task = from_live(Block(), [torch.randn(6, 2, 8)], tmp_path_factory.mktemp("block"), backward=True)
    return task, built_for(task)


@pytest.fixture
def fast(made, export):
    module = export(*made)
    assert "numbers differ from torch's" in " ".join(module.__doc__.split())
    torch.manual_seed(0)
    fast = module.ModelNew.from_module(Block())
    fast.strict = True
    return fast


def step(call, seed=0):
    x = torch.linspace(-2, 2, 96).view(6, 2, 8).requires_grad_()
    torch.manual_seed(seed)
    y = call(x)
    return y, *torch.autograd.grad(y.square().sum(), x)


def test_it_is_the_original_with_the_masks_of_the_next_seed(fast):
    def original(x):
        return masks.with_masks(fast._live_module, int(masks.draw_seed("cpu")))(x)

    assert_close(step(lambda x: fast(fast(x))), step(lambda x: original(original(x))))
    assert not torch.equal(step(fast)[0], step(fast, seed=1)[0])
    expected, x = step(fast)[0], torch.linspace(-2, 2, 96).view(6, 2, 8)
    with torch.no_grad():
        torch.manual_seed(0)
        assert_close(fast(x), expected)


def test_a_checkpoint_makes_the_same_masks_again(fast):
    def selective():
        return create_selective_checkpoint_contexts([])

    expected = step(fast)
    assert_close(step(lambda x: checkpoint(fast, x, use_reentrant=False)), expected)
    assert_close(step(lambda x: checkpoint(fast, x, use_reentrant=False, context_fn=selective)), expected)


def test_a_compiled_graph_draws_a_seed_for_each_call(fast):
    torch.compiler.reset()
    graph = torch.compile(lambda x: fast(x) - fast(x), backend="aot_eager", fullgraph=True)
    for seed in (0, 1):
        assert_close(found := step(graph, seed), step(lambda x: fast(x) - fast(x), seed))
        assert found[0].any()


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda block: block.eval(), "in eval mode"),
        (lambda block: block.drop.eval(), "drop is in eval mode"),
        (lambda block: setattr(block.drop, "p", 0.1), "drop.p=0.3"),
        (lambda block: setattr(block.attention, "dropout", 0.0), "attention.dropout=0.2"),
        (lambda block: setattr(block, "rate", 0.1), "rate=0.4"),
    ],
)
def test_another_rate_or_mode_runs_the_original(fast, change, said):
    step(fast)
    change(fast)
    with pytest.raises(RuntimeError, match=said):
        step(fast)
    fast.strict = False
    with pytest.warns(RuntimeWarning, match=said):
        assert_close(step(fast), step(fast._live_module))
