"""The first lines of a kernel that starts while the one before it still runs.

Until its wait it only asks the L2 cache for its tile's weights. That cache is coherent, so whatever the other kernel
writes, the result is the same. Every program waits, so the end of this kernel also implies the end of all earlier ones.
"""

import math
from collections.abc import Iterator

from hotloop.tools.codegen.triton.tiles import Tiles
from hotloop.tools.ir.expr import Load, Var, substitute
from hotloop.tools.ir.index import Linear, bounds, digits, is_index, linear
from hotloop.tools.ir.program import Nest, Program
from hotloop.tools.ir.text import show_expr

LAUNCH = (("launch_pdl", True),)
_LEAST_BYTES, _MOST_BYTES = 1 << 11, 1 << 17  # of one request


def start_early(tiles: Tiles, tile: str) -> None:
    """`tile` is code for the number of the program's tile."""
    tiles.line(f"{tiles.helper('let_next_start')}()")
    for name, start, size in _runs(tiles.program, tiles.nest):
        tiles.line(f"{tiles.helper('prefetch')}({name}_ptr + ({start.replace('tile', tile)}), {size})")
    tiles.line(f"{tiles.helper('wait_for_last')}()")


def _runs(program: Program, nest: Nest) -> Iterator[tuple[str, str, int]]:
    """Of memory that each tile reads whole and no other does: the tensor, the first element, and the bytes."""
    grid = [loop for loop in nest.loops if loop.kind == "grid"]
    sizes = [loop.extent for loop in grid]
    places = dict(zip((loop.name for loop in grid), digits(Var("tile"), sizes), strict=True))
    loads = dict.fromkeys(load for stmt in nest.stmts if not stmt.when for load in stmt.loads)
    for load in (load for load in loads if load.name not in nest.writes and not program.sizes):
        if not (form := _offset(program, nest, load)):
            continue
        outer = {atom: step for atom, step in form.terms.items() if atom.variables <= places.keys()}
        span, buffer = 1, program.buffers[load.name]
        for atom in sorted(form.terms.keys() - outer.keys(), key=form.terms.__getitem__):
            span *= nest.extents[atom.name] if isinstance(atom, Var) and form.terms[atom] == span else 0
        first = Linear(outer, form.constant).expr()
        is_own = nest.volume(first.variables) == math.prod(sizes) and bounds(first, nest.extents)[0] >= 0
        if is_own and _LEAST_BYTES <= span * buffer.itemsize <= _MOST_BYTES and span <= buffer.numel < 2**31:
            start = show_expr(linear(substitute(first, places), {"tile": math.prod(sizes)}).expr())
            if bounds(first, nest.extents)[1] + span > buffer.numel:
                start = f"tl.minimum({start}, {buffer.numel - span})"
            yield load.name, start, span * buffer.itemsize // 16 * 16


def _offset(program: Program, nest: Nest, load: Load) -> Linear | None:
    index, strides = [*map(nest.expand, load.index)], program.buffers[load.name].strides
    if not all(map(is_index, index)):
        return None
    return sum((linear(at, nest.extents) * stride for at, stride in zip(index, strides, strict=True)), Linear({}))
