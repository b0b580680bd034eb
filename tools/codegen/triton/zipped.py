"""Accesses memory along two lanes as along one. Triton makes vectors only within a tile's last dimension."""

import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial

from hotloop.tools.ir.expr import Expr, Load, Op, Var, op, substitute
from hotloop.tools.ir.index import bounds, is_index, linear, simplify
from hotloop.tools.ir.nest import Buffer, Loop, Nest
from hotloop.tools.ir.picks import picked_axes


@dataclass(frozen=True)
class Zipped:
    """A lane that a run is picked from, and the lane of the runs."""

    outer: str
    inner: str
    length: int  # of a run
    width: int  # of both

    @property
    def lane(self) -> str:
        return f"{self.outer}_{self.inner}"

    def apart(self, dims: tuple[tuple[str, ...], ...]) -> tuple[tuple[str, ...], ...]:
        """With the two lanes in place of the last dimension."""
        return *dims[:-1], (self.outer,), (self.inner,)

    def written(self, nest: Nest, expr: Expr) -> Expr:
        """In terms of the one lane. Quotients are first taken of the position along the whole axis that the outer lane
        was split from, since Triton can see how long those stay the same."""
        both, position = Var(self.lane), Var("#position")
        bindings = {self.outer: both // self.length, self.inner: both % self.length}
        for axis in nest.derived:
            if is_index(axis.value) and linear(axis.value, nest.extents).terms.get(Var(self.outer)) == 1:
                count = int(bounds(axis.value, nest.extents)[1] + 1) * self.length
                digits = {axis.name: position // self.length, self.inner: position % self.length}
                expr = substitute(nest.expand(expr, partial(operator.ne, axis.value)), digits)
                expr = simplify(expr, {**nest.extents, position.name: count})
                expr = substitute(expr, {position.name: axis.value * self.length + Var(self.inner)})
        return simplify(substitute(nest.expand(expr), bindings), nest.extents)

    def access(self, nest: Nest, access: Load, buffer: Buffer) -> Load | None:
        """If it walks memory in longer runs along that lane."""
        if not {self.outer, self.inner} <= nest.loops_of(access) or not all(map(is_index, access.index)):
            return None
        found = Load(access.name, tuple(self.written(nest, at) for at in access.index))
        address = nest.address(found, buffer)
        while not is_index(address):  # a stride that varies
            address = address.children[0]
        longer = Var(self.lane) % self.length not in linear(address, nest.extents).terms
        return found if longer and nest.stride(found, buffer, self.lane) == 1 else None

    def conditions(self, nest: Nest, conditions: Iterable[Expr]) -> list[Expr]:
        """A bound on the runs becomes one on their elements, which Triton can see to be the same across a vector."""

        def on_elements(test: Expr) -> Expr:
            match test:
                case Op("lt", (at, end)) if is_index(at) and not end.variables:
                    finer = self.written(nest, at * self.length + Var(self.inner))
                    if self.inner not in nest.loops_of(at) and Var(self.lane) in linear(finer, nest.extents).terms:
                        return op("lt", finer, simplify(end * self.length, nest.extents))
            return self.written(nest, test)

        return [*map(on_elements, conditions)]


def zipped_lanes(nest: Nest, widths: Mapping[str, int]) -> list[Zipped]:
    inner = [lane for lane in sorted(picked_axes(nest)) if widths.get(lane) == nest.extents[lane]]
    return [Zipped(a, b, widths[b], widths[a] * widths[b]) for b in inner for a in widths if a != b]


def with_lanes(nest: Nest, zipped: Iterable[Zipped]) -> Nest:
    """No statement runs under the lanes that are added."""
    more = tuple(Loop(each.lane, each.width, "lane") for each in zipped)
    return replace(nest, loops=(*nest.loops, *more)) if more else nest
