"""The GPU tiling for sums whose length comes from data, as those of a bag or of an embedding's gradient do."""

from dataclasses import dataclass

from hotloop.tools.codegen.triton.kernel import power_of_two
from hotloop.tools.ir.nest import Nest, Stmt
from hotloop.tools.ir.passes import in_backward
from hotloop.tools.ir.program import Program
from hotloop.tools.ir.scatters import reads_runs
from hotloop.tools.schedules.bands import Band, Tiling, accesses, trailing
from hotloop.tools.target import Target

_TILE = 2048  # elements
_TERMS = 8  # that a step takes, where there are too few rows to hide the wait for each


@dataclass(frozen=True)
class Summing:
    """How rows are summed by index. All rows are done for one tile of columns before the next, so a narrow tile needs
    less of the L2 cache."""

    run_columns: int = 128
    run_terms: int = 8  # that a warp loads at once, if they are 128 wide
    run_rows: int = 2  # that a program takes in turn
    scatter_columns: int = 32
    neighbours: int = 32  # positions of a scatter that a thread takes in turn, summing equal ones in registers


def has_runs(nest: Nest) -> bool:
    """Whether it starts with a sum of gathered rows, and data says which of its terms count."""
    stmt = nest.stmts[0]
    if not (stmt.reduces and nest.conditional):
        return False
    positions = (position for load in stmt.values[0].loads for position in load.index if position.loads)
    gathers = any(position.variables & nest.carried(stmt) for position in positions)
    return gathers and bool(stmt.when) and _rows(stmt).isdisjoint(nest.carried(stmt))


def sums_runs(program: Program, nest: Nest) -> bool:
    """In a forward pass, only if each row's terms are read from a start that data gives, as a bag's are."""
    return has_runs(nest) and (in_backward(program, nest) or reads_runs(nest))


def _rows(stmt: Stmt) -> frozenset[str]:
    return frozenset().union(*(load.variables for test in stmt.when for load in test.loads))


def plan(program: Program, nest: Nest, target: Target, knobs: Summing) -> Tiling:
    """A program takes one row at a time, so that the loop over its terms has bounds of its own."""
    stmt, uses = nest.stmts[0], accesses(program, nest)
    terms, rows = nest.ordered(nest.carried(stmt)), nest.ordered(_rows(stmt))
    columns = tuple(axis for axis in nest.extents if axis not in (*terms, *rows))
    width = power_of_two(nest.volume(columns))
    mapped = all(not each.reducer and each.loops == stmt.loops - {*terms} for each in nest.stmts[1:])
    if not in_backward(program, nest):  # a gradient's rows are mostly empty, and these have many terms
        lanes = min(width, knobs.run_columns)
        warps = 4 if nest.volume(rows) * width // lanes < 8 * target.cores else 1
        height = min(knobs.run_terms * 128 // lanes, 32) * warps
        bands = [
            Band(columns, lanes=lanes),
            Band(rows[:-1]),
            Band(rows[-1:], steps=knobs.run_rows if warps == 1 else 1),
        ]
        bands.append(Band(terms, "serial", height))
        return Tiling(tuple(band for band in bands if band.axes), warps, first_lanes=terms, efficient=mapped)
    few = nest.volume(rows) * max(width // _TILE, 1) < 32 * target.cores
    lanes = min(width, _TILE // _TERMS if few else _TILE)
    front, back = trailing(nest, columns, lanes, uses)
    bands = [Band(rows[:-1]), Band(rows[-1:], steps=1 if few else _TILE // lanes), Band(front), Band(back, lanes=lanes)]
    bands.append(Band(terms, "serial", _TERMS if few else 1))
    warps = min(max(lanes * bands[-1].lanes // 512, 1), 4)
    return Tiling(tuple(band for band in bands if band.axes), warps, efficient=mapped)
