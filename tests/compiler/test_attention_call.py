"""Plain code that equals scaled_dot_product_attention may become a call of it, and nothing else may."""

import math

import pytest
import torch
import torch.nn.functional as F
from programs import SMALL_GPU, Function, draw
from torch.testing import assert_close

from hotloop.evals.differential.compare import run_here
from hotloop.tools import compiler
from hotloop.tools.ir.call import Call
from hotloop.tools.ir.interpret import interpret
from hotloop.tools.ir.text import parse, show
from hotloop.tools.moves import Attention
from hotloop.tools.moves.attention import SDPA
from hotloop.tools.schedules import gpu
from hotloop.tools.schedules.script import Script
from hotloop.tools.target import H100

Q, K, V = (2, 4, 7, 8), (2, 4, 9, 8), (2, 4, 9, 16)
GROUPED = (2, 2, 9, 8)
SEEN = torch.rand(2, 1, 7, 9, generator=torch.Generator().manual_seed(0)) > 0.4
SEEN[0, 0, 2] = SEEN[1, 0, 5] = False


def behind(q, k):
    return torch.arange(q.shape[-2], device=q.device)[:, None] - torch.arange(k.shape[-2], device=q.device)


def attend(scores, v):
    return scores.softmax(-1, dtype=torch.float32).to(v.dtype) @ v


def least(x):
    return torch.finfo(x.dtype).min


def repeated(q, k, v):
    k, v = (x.repeat_interleave(2, 1) for x in (k, v))
    return attend((q @ k.mT / 3).masked_fill(behind(q, k) < 0, -math.inf), v)


def packed(qkv):
    q, k, v = qkv.view(2, 9, 3, 4, 8).permute(2, 0, 3, 1, 4)
    return attend(q @ k.mT * 0.3, v).transpose(1, 2).reshape(2, 9, 32)


def mixed_masks(q, k, v, seen):
    mask = q.new_zeros(seen.shape).masked_fill(~seen, least(q)).masked_fill(behind(q, k) < -1, -math.inf)
    return attend(q @ k.mT * 0.3 + mask, v)


def overwritten(q, k, v):
    scores = q @ k.mT
    q.mul_(2)
    return attend(scores, v)


CALLED = {
    "plain": (lambda q, k, v: attend(q @ k.mT * 0.3, v), Q, K, V),
    "one_head": (lambda q, k, v: attend(q * 0.3 @ k.T, v), Q[2:], K[2:], V[2:]),
    "one_query": (lambda q, k, v: attend(q @ k.mT, v), (2, 4, 1, 8), (2, 1, 9, 8), (2, 1, 9, 8)),
    "repeated": (repeated, Q, GROUPED, GROUPED),
    "tiled_heads": (lambda q, k: attend(q @ k.repeat(1, 2, 1, 1).mT, k.repeat(1, 2, 1, 1)), Q, GROUPED),
    "packed": (packed, (2, 9, 96)),
    "transposed_keys": (lambda q, k, v: attend(q[..., 1:] @ k, v), (2, 4, 7, 9), (2, 4, 8, 9), V),
    "causal_by_least": (lambda q, k, v: attend(q @ k.mT + q.new_full((7, 9), least(q)).triu(1), v), Q, K, V),
    "past_the_diagonal": (lambda q, k, v: attend((q @ k.mT).masked_fill(behind(q, k) < -2, -math.inf), v), Q, K, V),
    "short_of_the_diagonal": (lambda q, k, v: attend((q @ k.mT).masked_fill(behind(q, k) < 1, -math.inf), v), Q, K, V),
    "bias": (lambda q, k, v, bias: attend((q @ k.mT - bias) / 3, v), Q, K, V, (4, 7, 9)),
    "baddbmm": (lambda q, k, v, bias: attend(bias.baddbmm(q, k.mT, alpha=0.3), v), Q[1:], K[1:], V[1:], (4, 1, 9)),
    "rows_of_infinity": (lambda q, k, v, seen: attend((q @ k.mT).masked_fill(~seen, -math.inf), v), Q, K, V, SEEN),
    "rows_of_least": (lambda q, k, v, seen: attend(torch.where(seen, q @ k.mT, least(q)), v), Q, K, V, SEEN),
    "rows_of_both": (mixed_masks, Q, K, V, SEEN),
    "sdpa": (lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True, enable_gqa=True), Q, GROUPED, GROUPED),
    "sdpa_with_empty_rows": (F.scaled_dot_product_attention, Q, K, V, SEEN),
    "overwritten": (overwritten, Q, K, V),
}
REFUSED = {
    "capped": (lambda q, k, v: attend((q @ k.mT).tanh(), v), "may only be scaled"),
    "negated": (lambda q, k, v: attend(q @ k.mT * -1, v), "may only be scaled"),
    "shallow_fill": (lambda q, k, v: attend((q @ k.mT).masked_fill(behind(q, k) < 0, -50.0), v), "may only be scaled"),
    "mask_by_scores": (lambda q, k, v: attend((s := q @ k.mT).masked_fill(s < 0, -math.inf), v), "may only be scaled"),
    "precise_bias": (lambda q, k, v: attend(q @ k.mT + behind(q, k) * 0.01, v), "more precise than bf16"),
    "down_columns": (lambda q, k, v: (q @ k.mT).softmax(-2) @ v, "neither operand"),
    "fewer_keys": (lambda q, k, v: (q @ k.mT).softmax(-1)[..., :-1] @ v[:, :, :-1], "neither operand"),
    "in_float32": (lambda q, k, v: (q.float() @ k.float().mT).softmax(-1) @ v.float(), "neither operand"),
    "weights_returned": (lambda q, k, v: ((w := (q @ k.mT).softmax(-1)) @ v, w), "needed elsewhere"),
    "shifted_scores": (lambda q, k, v: attend((q @ k.mT).view(2, 4, 9, 7).mT, v), "not a product of queries and keys"),
}


def tensors(shapes, dtype, device="cpu"):
    return [x.to(device, dtype if x.is_floating_point() else None) for x in draw(*shapes)]


def called(name, dtype, device="cpu"):
    function, *shapes = CALLED[name]
    inputs = tensors(shapes, dtype, device)
    trace = compiler.trace(Function(function), inputs)
    (move,) = Attention.sites(trace.lowered.program)
    given = [inputs[each.key].clone() for each in trace.lowered.arguments]
    return trace, move, given, function(*inputs)


def assert_like_eager(found, eager):
    tolerance = {torch.float32: 2e-5, torch.float16: 0.01, torch.bfloat16: 0.06}[eager.dtype]
    assert_close(found, eager, atol=tolerance, rtol=tolerance, equal_nan=True)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *((name, torch.float32) for name in CALLED),
        *((name, torch.bfloat16) for name in ("baddbmm", "causal_by_least", "rows_of_both", "sdpa")),
        ("rows_of_least", torch.float16),
    ],
)
def test_the_call_gives_what_eager_gives(name, dtype):
    trace, move, given, eager = called(name, dtype)
    program = parse(show(move.apply(trace.lowered.program)))
    assert not any(stmt.reducer == "sum" for nest in program.nests for stmt in nest.stmts)
    assert_like_eager(interpret(program, given)[0], eager)


@pytest.mark.parametrize("name", ["plain", "repeated", "packed", "causal_by_least", "sdpa"])
def test_views_grouped_heads_and_causal_masks_need_no_kernel(name):
    trace, move, *_ = called(name, torch.bfloat16)
    assert all(isinstance(step, Call) for step in move.apply(trace.lowered.program).steps)


@pytest.mark.parametrize("name", REFUSED)
def test_what_only_resembles_attention_is_refused(name):
    function, reason = REFUSED[name]
    program = compiler.trace(Function(function), tensors((Q, K, V), torch.bfloat16)).lowered.program
    with pytest.raises(compiler.Illegal, match=reason):
        Attention("bmm_dot2").apply(program)


def test_baddbmm_keeps_its_operands_in_16_bits():
    inputs = tensors(((4, 1, 9), Q[1:], K[1:]), torch.bfloat16)
    trace = compiler.trace(Function(lambda bias, q, k: bias.baddbmm(q * 2, k.mT)), inputs)
    assert trace.lowered.program.buffers["bmm_in"].dtype == "bf16"


def scheduled(trace, move, target):
    script = gpu.schedule(Script(trace.lowered.program).then(move), target, {})
    return compiler.rebuild(trace, target, compiler.Recipe(tuple(map(str, script.moves))))


def test_the_call_runs_between_kernels_and_is_listed(interpreter):
    trace, move, given, eager = called("rows_of_both", torch.float32)
    built = scheduled(trace, move, SMALL_GPU)
    assert built.library_ops == (SDPA,)
    assert_like_eager(interpreter.run(built.source, given)[0], eager)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", CALLED)
def test_on_a_gpu_the_call_gives_what_eager_gives(name, dtype):
    """Eager on the CPU: on a GPU it depends on SDPA's back end whether a row with no key gives zero."""
    trace, move, given, _ = called(name, dtype, "cuda")
    assert_like_eager(run_here(scheduled(trace, move, H100).source, given)[0].cpu(), called(name, dtype)[3])
