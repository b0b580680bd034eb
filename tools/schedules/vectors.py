"""The strategy for a block of a decoder at one token, whose time is that of reading its matrices.

It takes the megakernel's tiles, which hold a few whole rows, in separate kernels or in one.
"""

from hotloop.tools.ir.contraction import contraction, is_product
from hotloop.tools.ir.nest import Nest
from hotloop.tools.ir.ordering import orderings
from hotloop.tools.ir.program import Program
from hotloop.tools.schedules import decoding
from hotloop.tools.schedules.bands import accesses
from hotloop.tools.schedules.script import Knobs, Space, Strategy
from hotloop.tools.schedules.tensor_core import product_of
from hotloop.tools.target import Target

_LEAST_BYTES = 1 << 13  # of matrices, for each multiprocessor
_SEEDS: tuple[Knobs, ...] = (
    {"tile_kb": 32, "warps": 8, "absorb": 1, "apart": 1},
    {"tile_kb": 16, "warps": 4, "absorb": 1, "apart": 1},
    {"tile_kb": 64, "warps": 8, "absorb": 1, "apart": 0},
    {"tile_kb": 32, "warps": 4, "absorb": 0, "apart": 1},
)
_SPACE: Space = {"tile_kb": (4, 8, 16, 32, 64, 128), "warps": (2, 4, 8, 16), "absorb": (0, 1)}


def is_matrix_vector(nest: Nest) -> bool:
    if not is_product(nest.stmts[0]):
        return False
    parts = contraction(nest, nest.stmts[0])
    few, many = sorted(map(nest.volume, (parts.rows, parts.columns)))
    return few < 4 and many >= 8 and bool(parts.depth) and not parts.taps


def with_strategy(program: Program, target: Target, others: list[Strategy]) -> list[Strategy]:
    """If such products of stored floats are most of what it reads besides a cache, and it has several reductions."""
    reductions = [nest for nest in program.nests if nest.stmts[0].reducer]
    products = [nest for nest in reductions if is_matrix_vector(nest)]
    if not products or len(reductions) < 2 or program.sizes or any(map(orderings, program.nests)):
        return others
    floats = {name for name in program.inputs if program.buffers[name].floating and program.buffers[name].itemsize > 1}
    attention = decoding.results(program)
    nests = [nest for nest in program.nests if nest.reads and attention.isdisjoint(nest.writes)]
    read = {nest: max(accesses(program, nest), key=lambda use: use.nbytes) for nest in nests}
    matrices = sum(read[nest].nbytes for nest in products if nest in read and read[nest].load.name in floats)
    least = max(sum(use.nbytes for use in read.values()) * 3 // 4, _LEAST_BYTES * target.cores)
    if matrices < least or any(map(product_of, nests)):
        return others
    keys = {knob: value for knob, value in others[0].seeds[0].items() if knob.startswith("decode")}
    space: Space = {knob: values for knob, values in others[0].space.items() if knob in keys}
    ways = (1, 0) if target.gpu.megakernels else (1,)
    why = "bound by reading matrices: tiles of whole rows, which compute their own norm"
    seeds = tuple({"persist": 1, **keys, **seed} for seed in _SEEDS if seed["apart"] in ways)
    return [Strategy("vectors", why, {**_SPACE, **space, "apart": ways}, seeds), *others]
