"""The game and a model go on from a schedule's kernel, where moves meet packed operands, dots and tiles."""

import random
from contextlib import suppress

import pytest
import torch.nn.functional as F
from programs import SMALL_GPU, Function, draw

from hotloop.agents.policy.rules import Position
from hotloop.tools import compiler
from hotloop.tools.codegen import triton
from hotloop.tools.ir.nest import Illegal
from hotloop.tools.moves import parse_move
from hotloop.tools.schedules.script import Script

KNOBS = {"arithmetic": "f16x3", "block_m": 64, "block_n": 64, "block_k": 32, "tile": 2048}
CASES = {
    "one operand packed": (lambda x, w: (x @ w).tanh(), (260, 40), (40, 18)),
    "convolution": (lambda x, w: F.conv1d(x, w, padding=1).relu().mean(2), (2, 6, 37), (10, 6, 3)),
    "norm": (lambda x, w: F.layer_norm(x * w, (70,)).softmax(0), (9, 70), (70,)),
}


def scheduled(function, *shapes):
    """The schedule's program, its inputs, and the truth."""
    inputs = draw(*shapes)
    trace = compiler.trace(Function(function), inputs)
    built = compiler.build(trace, SMALL_GPU, KNOBS)
    program = Script(trace.lowered.program).then(*map(parse_move, built.recipe.moves)).program
    return program, [inputs[each.key] for each in built.arguments], function(*(each.double() for each in inputs))


def error(interpreter, source, inputs, truth):
    return float((interpreter.run(source, inputs)[0] - truth).norm() / truth.norm())


def last_source_of_a_walk(program, seed, steps):
    """Moves that the back end refuses are passed over."""
    chance, position, source = random.Random(seed), Position(program, "cuda"), triton.generate(program).source
    for _ in range(steps):
        kind = chance.choice(sorted({type(move).__name__ for move in position.moves}))
        after = position.after(chance.choice([move for move in position.moves if type(move).__name__ == kind]))
        with suppress(Illegal):
            position, source = after, triton.generate(after.program).source
    return source


@pytest.mark.parametrize("half", ["hi", "lo"])
def test_a_packed_operand_keeps_both_halves_when_one_is_inlined(half, interpreter):
    program, inputs, truth = scheduled(*CASES["one operand packed"])
    (name,) = [name for name in program.buffers if name.endswith(f"_{half}")]
    inlined = Script(program).then(parse_move(f"Inline('{name}')")).program
    assert error(interpreter, triton.generate(inlined).source, inputs, truth) < 1e-6


def test_a_dot_whose_loop_is_no_longer_summed_is_refused():
    program, _, _ = scheduled(*CASES["convolution"])
    (depth,) = [loop.name for nest in program.nests for loop in nest.loops if loop.kind == "dot"]
    apart = Script(program).then(parse_move("Fission('conv_dot')"))
    split = apart.then(parse_move(f"SplitReduction('conv_dot_scaled', ('{depth}',))"))
    with pytest.raises(Illegal, match=f"to sum over {depth}"):
        triton.generate(split.program)


@pytest.mark.parametrize("name", CASES)
def test_random_moves_after_a_schedule_keep_float32_accuracy(name, interpreter):
    program, inputs, truth = scheduled(*CASES[name])
    sources = {last_source_of_a_walk(program, seed, steps=5) for seed in range(4)}
    assert len(sources) > 2
    assert max(error(interpreter, source, inputs, truth) for source in sources) < 2e-6
