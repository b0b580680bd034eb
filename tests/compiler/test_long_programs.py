"""The work of building a candidate grows in step with the program."""

import cProfile
import pstats
import random

import pytest
import torch
import torch.nn.functional as F
from programs import Function

from hotloop.tools import compiler
from hotloop.tools.ir.call import Call
from hotloop.tools.ir.program import Program
from hotloop.tools.ir.text import parse
from hotloop.tools.moves import Inline, Pack
from hotloop.tools.schedules.fusing import MAX_STATEMENTS
from hotloop.tools.schedules.script import Script
from hotloop.tools.target import H100, detect


def blocks(count):
    def forward(x, w):
        for _ in range(count):
            x = x + F.linear(F.rms_norm(x, (64,)).tanh(), w)
        return x

    return compiler.trace(Function(forward), [torch.empty(shape, device="meta") for shape in [(512, 64), (64, 64)]])


@pytest.fixture(scope="module")
def traces():
    return [blocks(count) for count in (8, 16, 32)]


@pytest.mark.parametrize("knobs", [{}, {"library": 1}, {"fuse": 1}], ids=["kernels", "library", "cpu"])
def test_each_further_block_costs_as_many_calls_as_the_one_before(traces, knobs):
    target, calls = detect("cpu") if "fuse" in knobs else H100, []
    for trace in [traces[0], *traces]:  # the first fills the caches
        trace.start(True)
        with cProfile.Profile() as profile:
            compiler.rebuild(trace, target, compiler.build(trace, target, knobs).recipe)
        calls.append(pstats.Stats(profile).total_calls)
    assert calls[3] - calls[2] < 2.1 * (calls[2] - calls[1])


def test_packing_one_product_costs_no_more_in_a_long_program(traces):
    calls = []
    for trace in [traces[0], *traces]:  # the first fills the caches
        with cProfile.Profile() as profile:
            Pack("linear_dot", "f16x2", "f16x2").apply(trace.lowered.program)
        calls.append(pstats.Stats(profile).total_calls)
    assert calls[3] < 1.02 * calls[1]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_long_chain_is_cut_into_kernels_of_bounded_length(device):
    def chain(x):
        for step in range(80):
            x = x + (x * step).tanh().sin()
        return x

    trace = compiler.trace(Function(chain), [torch.empty(1 << 20, device="meta")])
    nests = list(parse(compiler.build(trace, detect("cpu") if device == "cpu" else H100, {}).ir).nests)
    assert 1 < len(nests) <= 3 and max(len(nest.stmts) for nest in nests) <= MAX_STATEMENTS


def test_the_index_of_steps_agrees_with_a_plain_list():
    chance, names = random.Random(0), [f"t{number}" for number in range(12)]

    def step():
        return Call(
            tuple(chance.sample(names, chance.randint(1, 2))), "aten.op.default", tuple(chance.sample(names, 2))
        )

    listed = [step() for _ in range(30)]
    versions = [(Program({}, (), (), listed), listed)]
    for _ in range(400):
        program, listed = chance.choice(versions[-5:])
        at, new = chance.randrange(len(listed)), [step() for _ in range(chance.choice([0, 1, 1, 2, 3]))]
        new += [listed[at]] * (chance.random() < 0.2)
        versions.append((program.swap(listed[at], *new), [*listed[:at], *new, *listed[at + 1 :]]))
    for program, listed in versions:
        start, stop, asked = (
            chance.randrange(len(listed)),
            chance.randrange(len(listed) + 2),
            {*chance.sample(names, 2)},
        )
        assert list(program.steps) == listed and list(map(program.position, listed)) == list(range(len(listed)))
        assert program.readers(asked, start, stop) == [each for each in listed[start:stop] if each.reads & asked]
        assert program.writers(asked, start) == [each for each in listed[start:] if each.writes & asked]


def test_inlining_stops_before_an_expression_doubles_with_every_step():
    lines = ["hotloop ir 1", "inputs h0", "outputs h20", *(f"h{n}: f32[4]" for n in range(21))]
    lines += [f"\nnest i; warps 4\ni:4\n| h{n + 1}[i] = h{n}[i] * sin(h{n}[i])" for n in range(20)]
    with pytest.raises(compiler.Illegal, match=r"h13 inlined.*operations"):
        Script(parse("\n".join(lines))).then(*(Inline(f"h{n}") for n in range(1, 20)))
