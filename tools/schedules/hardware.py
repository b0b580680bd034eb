"""Chooses, for a tiled nest, the features of a GPU that it uses."""

from dataclasses import dataclass

from hotloop.tools.ir.nest import Nest
from hotloop.tools.moves import Approximate, GridStride, Move, SplitEpilogue, Stack, Tma
from hotloop.tools.moves.hardware import boxed
from hotloop.tools.schedules.script import Script
from hotloop.tools.target import Target


@dataclass(frozen=True)
class Choices:
    """All but the last are for nests with a dot. What a GPU or a nest does not allow is left out."""

    tma: int = 0  # 1: for what the sums read; 2: for the results too; 3: and for what an epilogue reads
    resident: int = 0  # programs on each multiprocessor, which walk the grid
    parts: int = 1  # of an epilogue
    pair: int = 0  # 3 stacks two products
    approximate: int = 0


def use(script: Script, position: int, target: Target, choices: Choices) -> Script:
    program, nest = script.program, script.program.steps[position]
    assert isinstance(nest, Nest)
    at = program.label(nest)
    moves: list[Move] = [Approximate(at)] if choices.approximate and target.gpu.quick_math else []
    if any(loop.kind == "dot" for loop in nest.loops):
        summed = {name for stmt in nest.stmts if stmt.reduces for name in stmt.reads}
        levels = {name: 1 if name in summed else 2 if name in nest.writes else 3 for name in boxed(program, nest)}
        if target.gpu.tma and (tensors := tuple(name for name, level in levels.items() if level <= choices.tma)):
            moves.append(Tma(at, tensors))
        moves += [Stack(at)] if choices.pair == 3 else []
        moves += [GridStride(at, choices.resident * target.cores)] if choices.resident else []
        lanes = [loop.name for loop in nest.loops if loop.kind == "lane"]
        moves += [SplitEpilogue(at, lanes[-1], choices.parts)] if choices.parts > 1 else []
    for move in moves:
        script = script.attempt(move) or script
    return script
