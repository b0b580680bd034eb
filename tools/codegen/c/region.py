"""Parts of a nest's iteration space. A loop is cut where a condition on it changes, so its long stretch has none."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from hotloop.tools.ir.expr import TRUE, Expr, Load, Op, Var, rewrite, substitute, walk
from hotloop.tools.ir.index import Linear, bounds, is_index, linear, simplify
from hotloop.tools.ir.nest import Loop

MAX_COPIES = 32  # of one statement, by cutting


@dataclass(frozen=True)
class Subspace:
    """Each loop counts from 0 over its own stretch, which is what the simplifier assumes."""

    extents: Mapping[str, int]
    shifts: Mapping[str, Expr] = field(default_factory=dict)
    copies: int = 1
    certain: tuple[Expr, ...] = ()  # conditions that an enclosing `if` has tested

    def narrowed(self, loop: str, stretch: range, among: int = 1) -> Subspace:
        shifts = {**self.shifts, loop: Var(loop) + stretch.start} if stretch.start else self.shifts
        return replace(self, extents={**self.extents, loop: len(stretch)}, shifts=shifts, copies=self.copies * among)

    def over(self, *loops: Loop) -> Subspace:
        return replace(self, extents={**self.extents, **{loop.name: loop.extent for loop in loops}})

    def locate(self, place: Load) -> Load:
        return Load(place.name, tuple(map(self.resolve, place.index)))

    def resolve(self, expr: Expr) -> Expr:
        expr = simplify(substitute(expr, self.shifts), self.extents)
        if not self.certain:
            return expr
        known = {simplify(substitute(each, self.shifts), self.extents): TRUE for each in self.certain}
        return simplify(rewrite(expr, known.get), self.extents)

    def given(self, condition: Expr) -> Subspace:
        parts = (node for node in walk(condition) if isinstance(node, Op) and node.name == "lt")
        return replace(self, certain=(*self.certain, *parts))

    def stretches(self, loop: str, resolved: Iterable[Expr]) -> list[range]:
        """Cuts a loop so that the comparisons in these expressions are decided over at least half of it."""
        extent = self.extents[loop]
        cuts = {0, extent}
        for node in walk(*resolved):
            if isinstance(node, Op) and node.name in ("lt", "le", "gt", "ge") and all(map(is_index, node.args)):
                for stretch in self._decided(loop, node):
                    if 2 * len(stretch) >= extent:
                        cuts |= {stretch.start, stretch.stop}
        if self.copies * (len(cuts) - 1) > MAX_COPIES:
            return [range(extent)]
        return [range(start, stop) for start, stop in itertools.pairwise(sorted(cuts))]

    def _decided(self, loop: str, comparison: Op) -> list[range]:
        """The stretches at either end of a loop where a comparison has one answer, whatever the other loops do."""
        left, right = comparison.args
        form = linear(left - right - int(comparison.name in ("le", "gt")), self.extents)  # it turns on form >= 0
        if form.terms.get(Var(loop), 0) < 0:
            form = form * -1 + Linear({}, -1)
        step = form.terms.get(Var(loop), 0)
        if not step:
            return []
        low, high = (int(end) for end in bounds((form + Linear({Var(loop): -step})).expr(), self.extents))
        whole = range(self.extents[loop])
        return [whole[: max(0, -(high // step))], whole[max(0, -(low // step)) :]]
