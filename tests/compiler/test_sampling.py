"""Samplers take their numbers from the seed, and every back end makes the reference's."""

import math

import pytest
import torch
import torch.nn.functional as F
from programs import DROPOUT_SEED, SMALL_GPU, draw
from torch.testing import assert_close

from hotloop.evals.benchmarks.coverage import first_choice
from hotloop.evals.differential.compare import Function
from hotloop.tasks import from_live, masks
from hotloop.tools import compiler
from hotloop.tools.codegen.host import load
from hotloop.tools.export import kernel_source
from hotloop.tools.ir.interpret import interpret
from hotloop.tools.ir.text import parse
from hotloop.tools.target import detect

CPU, SEED = detect("cpu"), torch.tensor(DROPOUT_SEED)


def every_sampler(x):
    chances = x.softmax(-1)
    best, tokens = x.topk(4)
    return (
        tokens.gather(1, torch.multinomial(best.softmax(-1), 1)),
        chances.div(torch.empty_like(chances).exponential_()).argmax(-1),
        torch.distributions.Categorical(logits=x).sample(),
        torch.rand(3, 5, device=x.device) + torch.empty(5, device=x.device).uniform_(-2, 3),
        torch.rand_like(x.T, dtype=torch.bfloat16),
        F.gumbel_softmax(x, tau=0.5),
    )


def test_every_back_end_draws_the_numbers_of_the_reference(interpreter, tmp_path):
    (x,) = draw((9, 37))
    trace = compiler.trace(Function(every_sampler), [x], samples=True)
    in_c, in_triton = first_choice(trace, CPU), first_choice(trace, SMALL_GPU)
    assert in_c.fallback_ops == in_triton.fallback_ops == ()
    wanted, given = masks.with_masks(every_sampler, DROPOUT_SEED)(x), [x, SEED]
    assert_close(interpret(parse(in_triton.ir), given), wanted)
    assert_close(load(in_c.source, tmp_path).run(*given), wanted)
    assert_close(interpreter.run(in_triton.source, given), wanted)


@pytest.fixture(scope="module")
def drop_in(tmp_path_factory):
    def sample(weights):
        return torch.multinomial(weights, 1)

    folder = tmp_path_factory.mktemp("sampler")
    task = from_live(sample, [torch.ones(4096, 5)], folder)
    fast = load(kernel_source(task, first_choice(compiler.trace_task(task), CPU)), folder).ModelNew.from_module(sample)
    fast.strict = True
    return fast


def test_calls_differ_and_manual_seed_repeats_them(drop_in):
    def run():
        torch.manual_seed(3)
        return [drop_in(torch.ones(4096, 5)) for _ in range(2)]

    (first, second), again = run(), run()
    assert_close([first, second], again)
    assert 0.15 < (first == second).float().mean() < 0.25


def test_a_kernel_samples_by_the_weights(drop_in):
    torch.manual_seed(0)
    weights, draws = torch.tensor([3.0, 0.0, 0.01, 1.0, 6.0]), 16 * 4096
    counts = torch.cat([drop_in(weights.repeat(4096, 1)) for _ in range(16)]).flatten().bincount(minlength=5)
    expected = draws * weights / weights.sum()
    assert ((counts - expected).abs() <= 4 * expected.sqrt()).all()


@pytest.mark.parametrize("row", [[0.0] * 5, *([1.0, 1.0, bad, 1.0, 1.0] for bad in (-1.0, math.nan, math.inf))])
def test_weights_that_torch_refuses_are_refused(drop_in, row):
    weights = torch.ones(4096, 5).index_put((torch.tensor(7),), torch.tensor(row))
    with pytest.raises(IndexError):
        drop_in(weights)
    with pytest.raises(RuntimeError, match="finite weights"):
        masks.with_masks(torch.multinomial, 0)(weights, 1)
