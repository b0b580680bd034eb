"""Solves a mask for the steps of a loop: those whose tiles it may let through, and those that it leaves whole."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import reduce

from hotloop.tools.ir.expr import ZERO, Const, Expr, Load, Op, Size, Var, op, rewrite, substitute, walk, where
from hotloop.tools.ir.index import Linear, bounds, is_index, linear, simplify
from hotloop.tools.ir.nest import Loop, Nest
from hotloop.tools.ir.program import Program

_HUGE = 1 << 40
_FAR = 1 << 30  # past any position, and within 32 bits
_OF_INTEGERS = ("int32", "min", "max", "floordiv", "mod")  # of a length, they are one more unknown
_CHOICES = ("min", "max", "where")


@dataclass(frozen=True)
class Span:
    """The steps from `start` to before `stop`. Either may lie outside the loop."""

    start: Expr
    stop: Expr


@dataclass(frozen=True)
class Spans:
    """For one loop, given the values of the `outer` ones. An answer is None where nothing follows from the test."""

    program: Program
    nest: Nest
    loop: Loop
    outer: Collection[str]

    @property
    def whole(self) -> Span:
        return Span(ZERO, Const(self.loop.extent))

    def live(self, test: Expr) -> Span | None:
        """Outside it, the test fails at every point of a step."""
        if not (isinstance(test := _as_inequalities(test), Op) and test.name in ("and", "or")):
            return self._solve(test, everywhere=False)
        one, other = map(self.live, test.args)
        if one and other:
            return self.common(one, other) if test.name == "and" else self._hull(one, other)
        return (one or other) if test.name == "and" else None

    def full(self, test: Expr) -> Span | None:
        """Within it, the test holds at every point of a step."""
        if not (isinstance(test := _as_inequalities(test), Op) and test.name in ("and", "or")):
            return self._solve(test, everywhere=True)
        one, other = map(self.full, test.args)
        if test.name == "and":
            return one and other and self.common(one, other)
        if one and other and one.start == other.start:
            return self._hull(one, other)
        return one or other

    def solves(self, test: Expr) -> bool:
        """Whether it lets something through in every step of its live span, or nearly: it leaves no holes."""
        if not (isinstance(test := _as_inequalities(test), Op) and test.name in ("and", "or")):
            return self.live(test) is not None
        if not all(map(self.solves, test.args)):
            return False
        one, other = (self.live(each) or self.whole for each in test.args)
        return test.name == "and" or one.start == other.start or one.stop == other.stop

    def common(self, *spans: Span) -> Span:
        return reduce(lambda a, b: Span(self.most(a.start, b.start), self.least(a.stop, b.stop)), spans, self.whole)

    def _hull(self, one: Span, other: Span) -> Span:
        return Span(self.least(one.start, other.start), self.most(one.stop, other.stop))

    def most(self, one: Expr, other: Expr) -> Expr:
        return other if self._below(one, other) else one if self._below(other, one) else op("max", one, other)

    def least(self, one: Expr, other: Expr) -> Expr:
        return one if self._below(one, other) else other if self._below(other, one) else op("min", one, other)

    def _below(self, one: Expr, other: Expr) -> bool:
        """Whether it is sure to be no greater."""
        if one == other or (
            is_index(gap := other - one) and bounds(simplify(gap, self.nest.extents), self.nest.extents)[0] >= 0
        ):
            return True
        lows, highs = ([*x.args[-2:]] if isinstance(x, Op) and x.name in _CHOICES else [] for x in (one, other))
        some_low, some_high = getattr(one, "name", "") == "min", getattr(other, "name", "") == "max"
        by_low = lows and (any if some_low else all)(self._below(each, other) for each in lows)
        return bool(by_low or (highs and (any if some_high else all)(self._below(one, each) for each in highs)))

    def _solve(self, test: Expr, everywhere: bool) -> Span | None:
        if not (isinstance(test, Op) and test.name in ("lt", "le", "gt", "ge")):
            return None
        small, large = test.args if test.name in ("lt", "le") else test.args[::-1]
        unknowns: dict[Expr, Var] = {}

        def named(node: Expr) -> Expr | None:
            whole = isinstance(node, Load) or bool(isinstance(node, Op) and node.name in _OF_INTEGERS and node.loads)
            integer = whole and all(self.program.buffers[load.name].dtype[0] in "iu" for load in node.loads)
            integer &= not any(isinstance(each, Op) and each.name == "float" for each in walk(node))
            if isinstance(node, Size) or (integer and self.nest.expand(node).variables <= set(self.outer)):
                return unknowns.setdefault(node, Var(f"#{len(unknowns)}"))
            return None

        gap = rewrite(large - small - int(test.name in ("lt", "gt")), named)  # the test holds if it is not negative
        if not is_index(self.nest.expand(gap)):
            return None
        values = {name.name: value for value, name in unknowns.items()}
        read = [name for name, value in values.items() if isinstance(value, Load)]
        short = max(self.nest.extents.values()) < _FAR >> 6
        if short and len(read) == 1 and self.program.buffers[values[read[0]].loads[-1].name].dtype == "i64":
            # A limit such as iinfo.max would overflow the bounds, and a nearer one masks the same.
            values[read[0]] = op("min", op("max", values[read[0]], -_FAR), _FAR)
        extents = self.nest.extents | dict.fromkeys(values, _HUGE)
        form = linear(self.nest.expand(self._undivided(linear(gap, extents)).expr()), extents)
        slope, rest = form.terms.get(Var(self.loop.name), 0), Linear({}, form.constant)
        for atom, step in form.terms.items():
            if atom != Var(self.loop.name):
                if not (end := self._extreme(atom, (step > 0) != everywhere, values)):
                    return None
                rest += linear(end, extents) * step

        def written(form: Linear, divisor: int = 1) -> Expr:
            quotient = form.expr() // divisor if divisor > 1 else form.expr()
            return simplify(substitute(quotient, values), self.nest.extents)

        if slope > 0:
            return Span(written(rest * -1 + Linear({}, slope - 1), slope), self.whole.stop)
        if slope < 0:
            return Span(ZERO, written(rest + Linear({}, -slope), -slope))
        return Span(ZERO, where(simplify(op("ge", written(rest), 0), self.nest.extents), self.loop.extent, 0))

    def _undivided(self, gap: Linear) -> Linear:
        """n // c + r >= 0 is n + r * c >= 0, and r - n // c >= 0 is r * c + c - 1 - n >= 0."""
        for atom, sign in gap.terms.items():
            match atom:
                case Op("floordiv", (Var() as axis, Const(int(divisor)))) if abs(sign) == 1:
                    if self.loop.name in self.nest.loops_of(axis):
                        rest = gap + Linear({atom: -sign})
                        return rest * divisor + Linear({axis: sign}, (divisor - 1) * (sign < 0))
        return gap

    def _extreme(self, atom: Expr, greatest: bool, unknowns: Collection[str]) -> Expr | None:
        """Its greatest or least value within a step, unless it changes with the loop."""
        inner, extents = atom.variables.difference(self.outer, unknowns), self.nest.extents
        if isinstance(atom, Var) and not inner:
            return atom
        if self.loop.name in inner or not atom.variables.isdisjoint(unknowns):
            return None
        if inner in (frozenset(), atom.variables):
            return Const(int(bounds(atom, extents)[greatest])) if inner else atom
        terms = linear(atom.children[0], extents).terms if isinstance(atom, Op) and atom.name == "floordiv" else {}
        if not all(Var(name) in terms for name in inner) or not all(isinstance(each, Var) for each in terms):
            return None
        return substitute(
            atom, {name: Const((extents[name] - 1) * ((terms[Var(name)] > 0) == greatest)) for name in inner}
        )


def _as_inequalities(test: Expr) -> Expr:
    return Op("le", test.args) & Op("ge", test.args) if isinstance(test, Op) and test.name == "eq" else test
