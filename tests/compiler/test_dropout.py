from functools import partial

import pytest
import torch
import torch.nn.functional as F
from programs import DROPOUT_SEED, SMALL_GPU, check_gradients, draw, with_backward

from hotloop.evals.benchmarks.coverage import first_choice
from hotloop.evals.differential.compare import Function
from hotloop.tasks import from_live, masks
from hotloop.tasks.dims import Dim
from hotloop.tools import compiler
from hotloop.tools.codegen.host import load, run_all
from hotloop.tools.ir.interpret import interpret
from hotloop.tools.ir.passes import saved
from hotloop.tools.ir.text import parse
from hotloop.tools.target import detect

CPU = detect("cpu")


def every_kind(x, y):
    hidden = F.dropout(x.transpose(1, 2).tanh(), 0.3) + F.dropout(y, 0.0).mT + F.dropout(y.mT, 1.0)
    hidden = F.dropout1d(F.dropout(hidden * 2, 0.6, inplace=True), 0.4)
    return hidden, torch.native_dropout(y, 0.2, True)[0].sum(1), F.dropout(x.sum(), 0.01)


def test_every_back_end_makes_the_masks_of_the_reference(interpreter, tmp_path):
    module, inputs = Function(every_kind), draw((3, 7, 11), (3, 7, 11))
    trace = with_backward(module, inputs)
    in_c, in_triton = first_choice(trace, CPU), first_choice(trace, SMALL_GPU)
    assert in_c.fallback_ops == in_triton.fallback_ops == ()
    check_gradients(in_c, module, inputs, partial(interpret, parse(in_c.ir)))
    check_gradients(in_c, module, inputs, partial(run_all, load(in_c.source, tmp_path)))
    check_gradients(in_triton, module, inputs, partial(interpreter.run, in_triton.source))


def test_the_seed_is_all_that_dropout_saves():
    trace = with_backward(Function(lambda x: F.dropout(x)), draw((8, 8)))
    assert saved(trace.lowered.program) == ("seed",)


def test_an_index_follows_the_sizes_of_the_call(interpreter, tmp_path):
    module = Function(lambda x: F.dropout(F.scaled_dot_product_attention(x, x, x, dropout_p=0.25)))
    trace = with_backward(module, draw((2, 20, 16)), [Dim(name="seq", low=2, high=20, size=20, axes=((0, 1),))])
    in_c, in_triton = first_choice(trace, CPU), first_choice(trace, SMALL_GPU)
    check_gradients(in_c, module, draw((2, 13, 16)), partial(run_all, load(in_c.source, tmp_path)))
    check_gradients(in_triton, module, draw((2, 7, 16)), partial(interpreter.run, in_triton.source))


def test_an_index_may_need_over_32_bits(interpreter, tmp_path):
    rows, columns = 1 << 20, 1 << 14
    trace = compiler.trace(
        Function(lambda x, y: F.dropout(x.expand(rows, columns))[:: rows // 8, :40] * y), draw((1,), (40,)), (), (1,)
    )
    index = torch.arange(0, rows, rows // 8)[:, None] * columns + torch.arange(40)
    expected = masks.survives(torch.tensor(DROPOUT_SEED), index, masks.threshold_of(0.5)) * 2.0
    tensors = [torch.ones(1), torch.ones(40), torch.tensor(DROPOUT_SEED)]
    assert torch.equal(load(first_choice(trace, CPU).source, tmp_path).run(*tensors)[0], expected)
    assert torch.equal(interpreter.run(first_choice(trace, SMALL_GPU).source, tensors)[0], expected)


def test_dropout_that_no_kernel_computes_is_refused():
    with pytest.raises(compiler.Untraceable, match=r"no dropout for torch\.float64"):
        with_backward(Function(lambda x: F.dropout(x)), [torch.ones(4, dtype=torch.float64)])


def test_a_cpu_does_not_round_attentions_scores_to_16_bits(tmp_path):
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, dropout_p=0.2)

    inputs = [(x + 4).bfloat16() for x in draw(*[(1, 2, 24, 64)] * 3)]
    trace = compiler.trace_task(from_live(attend, inputs, tmp_path, backward=True))
    built = compiler.build(trace, CPU, {"library": 1})
    (got,) = load(built.source, tmp_path).run(*inputs, torch.tensor(DROPOUT_SEED))
    truth = masks.with_masks(attend, DROPOUT_SEED)(*(x.double() for x in inputs))
    assert (got - truth).norm() < 5e-3 * truth.norm()


def test_attention_computes_its_mask_again_and_never_calls_a_library_that_lacks_it(interpreter):
    module = Function(lambda q, k, v: F.scaled_dot_product_attention(q, k, v, dropout_p=0.3, is_causal=True))
    inputs = [x.bfloat16() for x in draw(*[(1, 2, 130, 16)] * 3)]
    trace = with_backward(module, inputs)
    for target in (CPU, SMALL_GPU):
        found = compiler.strategies(trace, target, 0.004)
        assert "library" not in {seed.get("attention") for each in found for seed in each.seeds}
    built = compiler.build(trace, SMALL_GPU, found[0].seeds[0])
    program = parse(built.ir)
    assert max(program.buffers[name].numel for name in program.stored) < 130 * 130
    check_gradients(built, module, inputs, partial(interpreter.run, built.source))
