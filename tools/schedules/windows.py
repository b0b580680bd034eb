"""Depthwise convolutions and pools whose windows overlap: a thread computes several results from the same loads."""

from hotloop.tools.ir.contraction import contraction, is_product
from hotloop.tools.ir.expr import Var
from hotloop.tools.ir.index import is_index, linear
from hotloop.tools.ir.program import Nest, Program
from hotloop.tools.moves import Copy, Jam, Layout
from hotloop.tools.schedules.bands import Access, accesses
from hotloop.tools.schedules.script import Script
from hotloop.tools.schedules.tensor_core import product_of


def jam_windows(script: Script, most: int) -> Script:
    """`most` bounds the results that a thread keeps for each of its lanes."""
    for at in script.labels:
        nest = script.nest(at)
        if product_of(nest) or not nest.stmts[0].reduces:
            continue
        if is_product(nest.stmts[0]) and contraction(nest, nest.stmts[0]).taps:
            script = _weights_along_lanes(script, at)
        if move := _jam(script.program, script.nest(at), most):
            script = script.attempt(move) or script
    return script


def _jam(program: Program, nest: Nest, most: int) -> Jam | None:
    stmt, uses = nest.stmts[0], accesses(program, nest)
    image = next((use for use in uses if use.load in stmt.loads), None)
    if not (stmt.reduces and image):
        return None
    lanes = {use.densest for use in uses if use.nbytes * 8 >= uses[0].nbytes}
    for position in filter(is_index, image.load.index):
        steps = linear(position, nest.extents).terms
        taps = [axis for axis in nest.carried(stmt) if steps.get(Var(axis)) == 1]
        kept = [axis for axis in nest.parallel if Var(axis) in steps and axis not in lanes]
        if len(steps) == 2 and taps and kept and 0 < steps[Var(kept[0])] < nest.extents[taps[0]]:
            length, stride, window = nest.extents[kept[0]], steps[Var(kept[0])], nest.extents[taps[0]]
            factor = min(
                range(1, most + 1), key=lambda n: -(-length // n) * (n * window + 2 * ((n - 1) * stride + window))
            )
            return Jam(program.label(nest), kept[0], taps[0], factor)
    return None


def _weights_along_lanes(script: Script, at: str) -> Script:
    """Each thread loads all the taps of its channels, so a warp must find one tap of its channels together."""
    uses = accesses(script.program, script.nest(at))
    lane = next((use.densest for use in uses if not use.writes), None)
    for name, dim in dict(filter(None, (_strided(use, lane) for use in uses))).items():
        copy = Copy(at, name)
        order = sorted(range(len(script.program.buffers[name].shape)), key=lambda each: each == dim)
        script = script.attempt(copy, Layout(copy.name(script.program), tuple(order))) or script
    return script


def _strided(use: Access, lane: str | None) -> tuple[str, int] | None:
    """A small tensor, and its dimension along the lanes, if that is not the one in which it is contiguous."""
    small = not use.writes and use.buffer.numel * 64 <= use.nest.points
    dims = [dim for dim, position in enumerate(use.load.index) if position == Var(lane or "")]
    return (use.load.name, dims[0]) if small and dims and use.buffer.strides[dims[0]] > 1 else None
