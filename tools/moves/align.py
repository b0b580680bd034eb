"""Renames and splits the axes of two nests until the consumer reads each element where the producer writes it."""

from collections.abc import Mapping
from dataclasses import replace

from hotloop.tools.ir.expr import Const, Expr, Load, Var, substitute, walk
from hotloop.tools.ir.index import Linear, inside, is_digit, is_index, linear, simplify
from hotloop.tools.ir.nest import Illegal, Loop, Nest, Stmt, fresh
from hotloop.tools.ir.ordering import orderings
from hotloop.tools.ir.recurrence import RECUR
from hotloop.tools.moves.loops import exchange

_MAX_SPLITS = 24
_APART = "reads {} through windows that overlap, skip or are indirect, so the nests cannot share loops"


def align(producer: Nest, consumer: Nest, pair: bool = True) -> Nest:
    """One nest with the statements of both. With `pair`, other axes of equal extents are shared too. The caller
    checks it."""
    for _ in range(_MAX_SPLITS):
        load = max(_shared_loads(producer, consumer), key=lambda load: len(load.variables))
        wanted = _wanted(producer, consumer, load)
        if split := _tangle(consumer, wanted):
            consumer = reindex(consumer, *split)
        elif coarse := next((axis for axis, value in wanted.items() if len(value.variables) > 1), None):
            steps = sorted(linear(wanted[coarse], consumer.extents).terms.values())
            if steps[0] != 1 or steps[1] == 1 or steps[1] >= producer.extents[coarse]:
                raise Illegal(_APART.format(load.name))
            producer = reindex(producer, coarse, steps[1])
        else:
            return paired(producer, consumer, wanted, pair)
    raise Illegal(_APART.format(load.name))


def reindex(nest: Nest, axis: str, factor: int, shift: int = 0) -> Nest:
    """Writes axis as outer * factor + inner - shift in the statements themselves, so that their indices simplify."""
    if any(stmt.along == axis for stmt in nest.stmts):
        raise Illegal(f"a scan runs along {axis}, so it cannot be cut up to fuse")
    extent = nest.extents[axis]
    outer = Loop(fresh(f"{axis}o", nest.extents), -(-(extent + shift) // factor))
    inner = Loop(fresh(f"{axis}i", nest.extents), factor)
    split = exchange(nest, [axis], [outer, inner])
    value = Var(outer.name) * factor + Var(inner.name) - shift
    when = inside([value], [extent], split.extents)
    stmts = [replace(stmt, when=stmt.when + when) if inner.name in stmt.loops else stmt for stmt in split.stmts]
    return replace(split, stmts=tuple(s.map(lambda e: substitute(e, {axis: value})) for s in stmts)).simplified()


def _shared_loads(producer: Nest, consumer: Nest) -> list[Load]:
    return [load for stmt in consumer.stmts for load in stmt.loads if load.name in producer.writers]


def _wanted(producer: Nest, consumer: Nest, load: Load) -> dict[str, Expr]:
    """The value of each producer axis at the point that writes the element which the consumer loads."""
    wanted: dict[str, Expr] = {}
    for written, read in zip(producer.writers[load.name].index, load.index, strict=True):
        form = linear(written, producer.extents)
        if not is_index(read) or not all(isinstance(atom, Var) for atom in form.terms):
            raise Illegal(_APART.format(load.name))
        position = read - form.constant
        for atom, step in form.terms.items():
            if step < 0:  # a reversed axis counts down from its end
                position = position + -step * (producer.extents[next(iter(atom.variables))] - 1)
        for place, (atom, step) in enumerate(sorted(form.terms.items(), key=lambda term: -abs(term[1]))):
            (axis,) = atom.variables
            digit = position // abs(step) % producer.extents[axis] if place else position // abs(step)
            wanted[axis] = simplify(digit if step > 0 else producer.extents[axis] - 1 - digit, consumer.extents)
    return wanted


def _tangle(consumer: Nest, wanted: Mapping[str, Expr]) -> tuple[str, int, int] | None:
    """The split of a consumer axis that removes a quotient or a remainder, if there is one."""
    for node in walk(*wanted.values()):
        if is_digit(node) and isinstance(node.args[1], Const):
            form, divisor = linear(node.args[0], consumer.extents), int(node.args[1].value)
            for atom, step in sorted(form.terms.items(), key=lambda term: -term[1]):
                (axis,) = atom.variables
                if 0 < step < divisor and divisor % step == 0 and consumer.extents[axis] > divisor // step:
                    return axis, divisor // step, form.constant % divisor if step == 1 else 0
            raise Illegal(_APART.format("its input"))
    return None


def paired(producer: Nest, consumer: Nest, wanted: Mapping[str, Expr], pair: bool) -> Nest:
    """`wanted` gives axes of the producer in terms of the consumer's."""
    bindings: dict[str, Expr] = {}
    for axis, value in wanted.items():
        form = linear(value, consumer.extents)
        if [abs(step) for step in form.terms.values()] != [1] or value.variables <= bindings.keys():
            raise Illegal(_APART.format("its input"))
        (own,), (sign,) = value.variables, form.terms.values()
        bindings[own] = Linear({Var(axis): sign}, -sign * form.constant).expr()

    ranks = {stmt.values[2] for stmt in orderings(producer)}  # which a back end takes in order
    shared = {axis for axis, value in bindings.items() if value not in ranks}
    for scan in (stmt for stmt in consumer.stmts if stmt.along in shared):
        if scan.reducer != RECUR or not isinstance(bindings[str(scan.along)], Var):
            raise Illegal(f"the scan {scan.name} cannot run along an axis that it shares with its input's nest")

    # Any pairing of the other axes is right. Equal extents in order let a second pass reuse what the first loaded.
    spare = [loop for loop in producer.loops if pair and loop.name not in wanted]
    loops = list(producer.loops)
    for loop in consumer.loops:
        if loop.name not in bindings:
            twin = next((other for other in spare if other.extent == loop.extent), None)
            if twin:
                spare.remove(twin)
            else:
                twin = Loop(fresh(loop.name, {other.name for other in loops}), loop.extent)
                loops.append(twin)
            bindings[loop.name] = Var(twin.name)

    extents = {loop.name: loop.extent for loop in loops}
    return Nest(tuple(loops), (*producer.stmts, *(_rebound(consumer, s, bindings, extents) for s in consumer.stmts)))


def _rebound(nest: Nest, stmt: Stmt, bindings: Mapping[str, Expr], extents: Mapping[str, int]) -> Stmt:
    """Each axis becomes an expression of one other axis, which has one of the new extents."""
    names = {axis: min(bindings[axis].variables) for axis in nest.ordered(stmt.loops)}
    when = inside([bindings[axis] for axis in names], [nest.extents[axis] for axis in names], extents)
    moved = stmt.map(lambda expr: substitute(expr, bindings))
    moved = replace(moved, loops=frozenset(names.values()), along=names.get(stmt.along or ""), when=moved.when + when)
    return moved.map(lambda expr: simplify(expr, extents))
