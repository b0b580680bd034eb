import math
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from programs import check_gradients, draw, with_backward
from torch._higher_order_ops.associative_scan import associative_scan
from torch._higher_order_ops.scan import scan
from torch.testing import assert_close

from hotloop import evals
from hotloop.evals.benchmarks.coverage import first_choice, mismatch
from hotloop.evals.differential.compare import Function
from hotloop.tasks import load_task
from hotloop.tasks.flex import unfused
from hotloop.tools import compiler
from hotloop.tools.codegen.host import load, run_all
from hotloop.tools.ir.interpret import interpret
from hotloop.tools.ir.nest import Illegal
from hotloop.tools.ir.text import parse
from hotloop.tools.judge.accuracy.float64 import Float64
from hotloop.tools.target import H100, detect

STEPS = 19
A, B = draw((2, STEPS, 5), (2, STEPS, 5))
A = A.sigmoid()
AT_ONCE = {"scan_at_once": 1, "scan_steps": 8}


def linear(a, b):
    h, out = b.new_zeros(()), []
    for t in range(a.shape[1]):
        h = a[:, t] * h + b[:, t]
        out.append(h)
    return torch.stack(out, 1)


def advantages(rewards, values):
    out, last = torch.zeros_like(rewards), 0
    for t in reversed(range(STEPS)):
        following = values[:, t + 1] if t < STEPS - 1 else 0.0
        out[:, t] = last = rewards[:, t] + 0.99 * following - values[:, t] + 0.9 * last
    return out, out + values


def in_place(a, b):
    b = b.clone()
    for t in range(1, STEPS):
        b[:, t] += a[:, t] * b[:, t - 1]
    return b


def last_average(a, _):
    mean = torch.zeros_like(a[:, 0])
    for x in a.unbind(1):
        mean.mul_(0.9).add_(x, alpha=0.1)
    return mean


def spikes(a, b):
    voltage, out = torch.zeros_like(a[:, :1]), []
    for x in (a + b).split(1, 1):
        voltage = 0.5 * voltage + x
        out.append((voltage > 1).to(a.dtype))
        voltage = voltage - out[-1]
    return torch.cat(out, 1)


def second_order(a, b):
    old = older = torch.zeros_like(a[:, 0])
    out = []
    for t in range(STEPS):
        old, older = torch.tanh(b[:, t] + a[:, t] * old - 0.3 * older), old
        out.insert(0, old * 2)
    return torch.stack(out)


def selective(a, b):
    step, into, out_of = F.softplus(a).mT, b[..., :4], b[..., 1:]
    decay, inputs = torch.exp(-a[0, :4].T[:, None] * step[..., None]), (step * b.mT)[..., None] * into[:, None]
    h, out = a.new_zeros(2, 5, 4), []
    for t in range(STEPS):
        h = decay[:, :, t] * h + inputs[:, :, t]
        out.append(torch.matmul(h, out_of[:, t, :, None])[:, :, 0])
    return h, torch.stack(out, -1) * a.mT


def associative(a, b):
    def compose(first, then):
        return first[0] * then[0], then[0] * first[1] + then[1]

    return associative_scan(compose, (a, b), 1, reverse=True, combine_mode="generic")[1]


ROLLED = (linear, advantages, in_place, last_average, spikes, second_order, selective, associative)


@pytest.mark.parametrize("loop", ROLLED)
def test_a_loop_is_one_kernel_that_stores_no_states(loop, interpreter, tmp_path):
    module = Function(loop)
    trace = compiler.trace(module, [A, B])
    assert mismatch(compiler.rebuild(trace, H100, compiler.Recipe(())), module, [A, B], _interpreted(trace)) is None
    for target, knobs in ((detect("cpu"), {}), (H100, {"scan_at_once": 0, "scan_steps": 4}), (H100, AT_ONCE)):
        built = compiler.build(trace, target, knobs)
        program = parse(built.ir)
        assert len(program.steps) == 1 and "recur=" in built.ir and "state" not in program.stored
        run = (
            partial(_listed, partial(interpreter.run, built.source))
            if target is H100
            else load(built.source, tmp_path).run
        )
        assert mismatch(built, module, [A, B], run) is None


def _listed(run, *tensors):
    return run(tensors)


def _interpreted(trace):
    return lambda *tensors: interpret(parse(trace.ir), tensors)


def traced_result(function, *inputs):
    """How many recurrences it has, and what they give."""
    trace = compiler.trace(Function(function), inputs)
    given = [inputs[each.key].clone() for each in trace.lowered.arguments]
    return trace.ir.count("recur="), interpret(trace.lowered.program, given)


def test_torchs_scan_is_a_recurrence_and_is_left_as_it_was():
    def cell(h, x):
        return (h := x[0] * h + x[1]), h + 0

    code = associative_scan.__code__
    count, (out,) = traced_result(lambda a, b: scan(cell, a[0] * 0, (a, b))[1], A[0, :, None], B[0, :, None])
    assert count == 1 and associative_scan.__code__ is code
    assert_close(out[:, 0], linear(A, B)[0])


def test_the_judge_can_run_torchs_scans_in_float64():
    with unfused(), Float64():
        _, serial = scan(lambda h, x: (h + x, h + x), B[0, 0] * 0, B[0])
        parallel = associative_scan(torch.add, B[0], 0)
    assert_close([serial, parallel], [B[0].double().cumsum(0)] * 2)


def another_factor(a, b):
    h = a[0]
    for t in range(STEPS):
        h = h * (0.25 if t == 9 else 0.5) + b[t]
    return (h,)


def another_operand(a, b):
    h = a[0]
    for t in range(STEPS):
        h = h + (a if t == 9 else b)[t]
    return (h,)


def another_position(a, b):
    h = a[0]
    for t in range(STEPS):
        h = h + b[3 if t == 9 else t]
    return (h,)


def changed_through_a_view(a, b):
    h = a[0].clone()
    seen, total = h[:], 0 * h
    for t in range(STEPS):
        total = total + seen
        h += b[t]
    return (total,)


def start_within_the_result(a, b):
    out = b.clone()
    h = out[0]
    for t in range(1, STEPS):
        h = h.mul_(0.5) + a[t]
        out[t] = h
    return (out,)


def mixing(a, b):
    h = a[0]
    for t in range(STEPS):
        h = h.flip(0) + b[t]
    return (h,)


@pytest.mark.parametrize(
    ("loop", "scans"),
    [
        (another_factor, 0),
        (another_operand, 0),
        (another_position, 0),
        (changed_through_a_view, 0),
        (mixing, 0),
        (start_within_the_result, 1),
    ],
)
def test_steps_that_are_no_scan_stay_as_they_are(loop, scans):
    count, results = traced_result(loop, A[0], B[0])
    assert count == scans
    assert_close(results, loop(A[0], B[0]))


def test_a_step_that_is_changed_after_the_loop_is_stacked_as_it_is_then():
    def loop(a, b):
        out = [a[0] * 1]
        for t in range(STEPS):
            out.append(out[-1] * 0.5 + b[t])
        out[7][1:].zero_()
        return torch.stack(out), out[7]

    count, results = traced_result(loop, A[0], B[0])
    assert count == 1
    assert_close(results, loop(A[0], B[0]))


def test_steps_at_once_give_what_the_loop_does_for_huge_factors_zeros_and_infinities(interpreter):
    a, b = A.clone(), B.clone()
    a[0, :, 0], b[0, :, 0] = 1e30, 0.0  # a product of factors overflows, and the state stays 0
    a[0, 1:, 1], b[0, 0, 1], b[0, 1:, 1] = 1024.0, 1.0, -1023.0  # terms cancel, and it stays 1
    a[0, 4, 2] = 0.0
    a[1, :, 3], b[1, 2, 3] = 1e-30, math.inf  # a product of factors is 0, and the state stays infinite
    built = compiler.build(compiler.trace(Function(linear), [a, b]), H100, {**AT_ONCE, "scan_width": 1})
    assert "associative_scan" in built.source
    assert_close(interpreter.run(built.source, [a, b])[0], linear(a, b))


def moving_average(a, b):
    h, found = b[:, 0], []
    for t in range(a.shape[1]):
        found.append(h := torch.lerp(h + a[:, t], b[:, t], 0.3))
    return torch.stack(found)


def with_a_weight(a, b):
    return linear(a[0, 0].expand_as(b), b)


@pytest.mark.parametrize("loop", [with_a_weight, second_order, moving_average])
def test_the_backward_of_a_loop_is_a_scan_too(loop, interpreter, tmp_path):
    trace = with_backward(Function(loop), [A, B])
    assert trace.ir.count("recur=") == 2
    built = first_choice(trace, H100)
    check_gradients(built, Function(loop), [A, B], partial(interpreter.run, built.source))
    built = first_choice(trace, detect("cpu"))
    check_gradients(built, Function(loop), [A, B], partial(run_all, load(built.source, tmp_path)))


def test_a_function_with_its_own_backward_gets_its_gradient_from_a_loops_result():
    class Doubling(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x + 0)
        backward = staticmethod(lambda _, gradient: gradient * 2)

    def loop(b):
        h = b[0]
        for t in range(16):
            h = h + b[t]
        return Doubling.apply(h) + b[0]

    built = compiler.rebuild(with_backward(Function(loop), [B[0]]), H100, compiler.Recipe(()))
    check_gradients(built, Function(loop), [B[0]], partial(interpret, parse(built.ir)))


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("previous(0)", "previous(1)", "misplaces"),
        (", 0.0 along", " along", "a start"),
        ("0.0", "x[t]", "cannot depend"),
    ],
)
def test_a_malformed_recurrence_is_refused(old, new, cause):
    text = "hotloop ir 1\ninputs x\noutputs h\nx: f32[3]\nh: f32[3]\n\nnest t; warps 4\nt:3\n"
    text += "| h[t] recur= previous(0) * 2.0 + x[t], 0.0 along t\n"
    assert interpret(parse(text), [torch.ones(3)])[0].tolist() == [1, 3, 7]
    with pytest.raises(Illegal, match=cause):
        parse(text.replace(old, new))


def test_mambas_scan_at_full_size_is_one_kernel_that_moves_only_its_arguments():
    task = load_task(str(Path(evals.__file__).parent / "recurrences" / "selective_scan.py"), device="cpu")
    program = parse(first_choice(compiler.trace(*task.sketch()), H100).ir)
    assert len(program.steps) == 1 and program.stored == {*program.inputs, *program.outputs}
