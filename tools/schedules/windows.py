"""Depthwise convolutions and pools whose windows overlap: a thread computes several results from the same loads."""

from dataclasses import dataclass

from hotloop.tools.ir.contraction import contraction, is_product
from hotloop.tools.ir.expr import Load, Var
from hotloop.tools.ir.index import is_index, linear
from hotloop.tools.ir.nest import Nest, Stmt
from hotloop.tools.ir.passes import in_backward
from hotloop.tools.ir.program import Program
from hotloop.tools.moves import Copy, Jam, Layout
from hotloop.tools.schedules.bands import Access, Axes, accesses, is_final, revisited
from hotloop.tools.schedules.script import Script
from hotloop.tools.schedules.tensor_core import product_of
from hotloop.tools.target import Target

_MOST_FOR_CHANNELS = 14  # results; with four channels a thread, that takes 150 to 190 registers on an H100
_LONGEST_ROW = 1024  # of a norm after the window; a longer one would spill those results
_LONGEST_STRIDE = 16  # a sum over h * 128 + d takes the rows of a view, and is no window
FEW_TAPS = 9  # so many all get running sums of their own, and their convolution is cheaper to repeat than to save
_MOST_TAPS = 256  # whose sums one program holds
_BUSY = 1 << 12  # results for each multiprocessor, below which sharing loads would leave threads idle


@dataclass(frozen=True)
class TapSum:
    nest: Nest
    stmt: Stmt
    image: Load
    pixels: Axes  # and images
    taps: Axes  # and the image's channels within a group
    channels: Axes

    @property
    def fits(self) -> bool:
        """Whether the nest's other statements can run in its loop over the pixels."""
        nest, others = self.nest, [stmt for stmt in self.nest.stmts if stmt is not self.stmt]
        sums = [stmt for stmt in nest.stmts if stmt.reducer]
        plain = all(is_final(nest, stmt) and nest.carried(stmt) == {*self.pixels} for stmt in sums)
        inside = all(stmt.loops == {*self.pixels, *self.channels} and len(stmt.targets) == 1 for stmt in others)
        most = FEW_TAPS if len(sums) < len(nest.stmts) else _MOST_TAPS if len(self.taps) <= 2 else 0
        return plain and inside and (not others or nest.volume(self.taps) <= most)


def tap_sum(program: Program, nest: Nest) -> TapSum | None:
    """The statement that sums over the results of a window, and keeps its taps."""
    for stmt in filter(is_product, nest.stmts) if in_backward(program, nest) else ():
        parts = contraction(nest, stmt)
        taps, pixels, image = {*parts.columns}, {*parts.summed}, parts.operands[1]
        if parts.depth != parts.summed or nest.volume(parts.rows) >= 4 or nest.derived:
            continue
        windows = {at for at in parts.windows(image) if at.variables & taps and at.variables & pixels}
        for load in image.loads:
            if load.name not in nest.writes and windows.intersection(load.index):
                return TapSum(nest, stmt, load, parts.summed, parts.columns, (*parts.rows, *parts.batch))
    return None


def jam_windows(script: Script, target: Target, most: int) -> Script:
    """`most` bounds the results that share loads where windows slide along the lanes too. With channels along the
    lanes, sharing always pays."""
    for at in script.labels:
        nest = script.nest(at)
        gathers = in_backward(script.program, nest) and has_window(nest)  # as a strided convolution's gradient does
        sliding = gathers or any(slides(nest, axis) for axis in nest.parallel)
        if product_of(nest) or not sliding or tap_sum(script.program, nest):
            continue
        if is_product(nest.stmts[0]):
            script = _weights_along_lanes(script, at)
        busy = nest.volume(nest.stmts[0].store.variables) >= _BUSY * target.cores
        if busy and (move := _jam(script.program, script.nest(at), most)):
            script = script.attempt(move) or script
    return script


def has_window(nest: Nest) -> bool:
    """Whether it reads elements several times each, so that recomputing them would multiply the work."""
    return any(
        len(position.variables) > 1 and position.variables & nest.carried(stmt)
        for stmt in nest.stmts
        for load in stmt.loads
        for position in load.index
    )


def slides(nest: Nest, axis: str) -> bool:
    """Whether the nest starts with a window, which moves along this axis."""
    return bool(_window(nest, axis))


def _window(nest: Nest, axis: str) -> tuple[str, int] | None:
    """The loop over its taps, and its stride."""
    stmt = nest.stmts[0]
    positions = (at for load in stmt.loads for at in load.index if axis in at.variables and is_index(at))
    for position in positions if stmt.reduces else ():
        steps = linear(position, nest.extents).terms
        taps = [name for name in nest.carried(stmt) if Var(name) in steps]
        if len(steps) == 2 and len(taps) == 1 and 0 < steps.get(Var(axis), 0) <= _LONGEST_STRIDE:
            return taps[0], steps[Var(axis)]
    return None


def _jam(program: Program, nest: Nest, most: int) -> Jam | None:
    uses = accesses(program, nest)
    lanes = {axis for use in uses if use.nbytes * 8 >= uses[0].nbytes and (axis := use.densest)}
    # Each result is finished apart, so a later reduction must lie whole in the lanes, as a norm's short row does.
    later = {axis for stmt in nest.stmts[1:] for axis in nest.carried(stmt)}
    if nest.volume(later) > _LONGEST_ROW or not all(axis in lanes and revisited(nest, (axis,)) for axis in later):
        return None
    for axis in (axis for axis in nest.parallel if axis not in lanes):
        tap, stride = _window(nest, axis) or ("", 0)
        if stride == 1:
            length, taps = nest.extents[axis], nest.extents[tap]
            window = nest.carried(nest.stmts[0])
            always = len(window) > 1 or in_backward(program, nest)
            if always and lanes.isdisjoint(window) and not any(slides(nest, lane) for lane in lanes):
                most = min(2 * taps, _MOST_FOR_CHANNELS)
            # A load, with its conversion, costs about two multiplications.
            factor = min(range(1, most + 1), key=lambda n: -(-length // n) * (n * taps + 2 * (n + taps - 1)))
            return Jam(program.label(nest), axis, tap, factor)
    return None


def is_jammed(nest: Nest, group: Axes) -> bool:
    """Whether it is the axis along which `Jam` has put results side by side."""
    stmt = next(stmt for stmt in nest.stmts if group[0] in stmt.loops)
    chooses = len(stmt.reads) == nest.volume(group) and stmt.reads <= nest.writes
    return chooses and not stmt.reducer and not any(group[0] in load.variables for load in stmt.loads)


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
