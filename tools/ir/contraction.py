"""Recognises a sum of products, and sorts its loops by which operand uses them."""

from dataclasses import dataclass, replace

from hotloop.tools.ir.expr import Const, Expr, Index, Load, Op, Var, op, rewrite
from hotloop.tools.ir.index import bounds, is_index, simplify
from hotloop.tools.ir.nest import HINTS, Illegal, Loop, Nest, Stmt, fresh
from hotloop.tools.ir.program import Program

QUANTISED = ("f16q", "bf16q", "i8", "f8")  # operands are unpacked to 16 bits in registers, or stay in 8
FORMATS = ("f32", "tf32", "f16", "bf16", "f16x3", "bf16x3", *QUANTISED)


@dataclass(frozen=True)
class Contraction:
    nest: Nest
    stmt: Stmt
    operands: tuple[Expr, Expr]
    rows: tuple[str, ...]  # kept, and used by the left operand alone
    columns: tuple[str, ...]  # kept, and used by the right operand alone
    batch: tuple[str, ...]  # the other kept loops
    depth: tuple[str, ...]  # summed, and used by both
    summed: tuple[str, ...]

    def windows(self, operand: Expr) -> tuple[Expr, ...]:
        """The operand's indices that slide, such as h + r: several points of the loops read one element."""
        positions = dict.fromkeys(position for load in operand.loads for position in load.index if is_index(position))
        return tuple(position for position in positions if self._slides(position, operand))

    def _slides(self, position: Expr, operand: Expr) -> bool:
        low, high = bounds(position, self.nest.extents)
        if len(position.variables) < 2 or self.nest.volume(position.variables) <= high - low + 1:
            return False
        elsewhere = rewrite(operand, {position: Var("")}.get).variables
        return elsewhere.isdisjoint(position.variables)

    def coordinates(self, operand: Expr, without: str = "") -> tuple[list[Loop], Index, Expr]:
        """For a copy of an operand: its loops, where the product finds an element of it, and that element's value.

        A window becomes one padded dimension. Summed loops come last, unless the copy is to be summed over the loop
        `without`, which gets no dimension.
        """
        extents = dict(self.nest.extents)
        found: dict[str, Expr] = {}
        shifted: dict[Expr, Expr] = {}
        for window in self.windows(operand):
            if without not in window.variables:
                low, high = (int(end) for end in bounds(window, extents))
                name = fresh(self.nest.ordered(window.variables)[0][0] + "p", extents)
                extents[name] = high - low + 1
                found[name], shifted[window] = simplify(window - low, extents), Var(name) + low
        value = simplify(rewrite(operand, shifted.get), extents)
        own = self.nest.ordered(value.variables - {without})
        kept, summed = ([name for name in own if (name in self.summed) == last] for last in (False, True))
        names = [*kept, *summed, *found] if without else [*kept, *found, *summed]
        index = tuple(found.get(name, Var(name)) for name in names)
        return [Loop(name, extents[name]) for name in names], index, value

    @property
    def taps(self) -> frozenset[str]:
        """The summed loops that move a window."""
        moving = (window.variables for operand in self.operands for window in self.windows(operand))
        return frozenset().union(*moving).intersection(self.summed)


def is_pair(operand: Expr) -> bool:
    """Whether an operand is already split into a high and a low part."""
    return isinstance(operand, Op) and operand.name == "pair"


def dtype_of(program: Program, operand: Expr) -> str:
    """That of its cast or of its tensors if it has 16 bits, and otherwise f32."""
    match operand:
        case Op("where", (_, value, Const(0.0))) if not operand.children[0].loads:
            return dtype_of(program, value)
        case Op("half" | "bfloat" as cast):
            return {"half": "f16", "bfloat": "bf16"}[cast]
        case Load(name) if program.buffers[name].dtype in ("f16", "bf16"):  # whatever its index is read from
            return program.buffers[name].dtype
    dtypes = {program.buffers[load.name].dtype for load in operand.loads}
    return dtypes.pop() if len(dtypes) == 1 and dtypes < {"f16", "bf16"} else "f32"


def is_product(stmt: Stmt) -> bool:
    term = stmt.values[0]
    return stmt.reduces and stmt.reducer == "sum" and isinstance(term, Op) and term.name == "mul"


def is_plain_sum(stmt: Stmt) -> bool:
    return stmt.reduces and stmt.reducer == "sum" and isinstance(stmt.values[0], Load)


def contraction(nest: Nest, stmt: Stmt) -> Contraction:
    if not is_product(stmt):
        raise Illegal(f"{stmt.name} is not a sum of products")
    first, second = stmt.values[0].children
    left, right = nest.loops_of(first), nest.loops_of(second)
    summed = nest.carried(stmt)
    kept = stmt.loops - summed
    groups = (kept & left - right, kept & right - left, kept - (left ^ right), summed & left & right, summed)
    return Contraction(nest, stmt, (first, second), *map(nest.ordered, groups))


def weighted(nest: Nest, stmt: Stmt) -> Stmt:
    """A softmax's sum as the sum of products that it is. The factors that vary as the scores do go on the left."""
    if stmt.reducer != "softmax" or stmt.along:
        return stmt
    scores, factor = stmt.values
    left = op("exp", scores)
    if isinstance(factor, Op) and factor.name == "mul":
        near, far = sorted(factor.args, key=lambda each: not nest.loops_of(each) <= nest.loops_of(scores))
        left, factor = (left * near, far) if nest.loops_of(near) <= nest.loops_of(scores) else (left, factor)
    return replace(stmt, values=(left * factor,), reducer="sum")


def dotted(nest: Nest, loop: str) -> dict[Stmt, Contraction]:
    """The statements that run on tensor cores if the loop does: products with rows and columns, which sum over it.

    A quantised one may lack either, since tensor cores then save the work of widening its levels to float32.
    """
    sums = {stmt: weighted(nest, stmt) for stmt in nest.stmts if loop in stmt.loops}
    products = {stmt: contraction(nest, as_sum) for stmt, as_sum in sums.items() if is_product(as_sum)}
    enough = any if any(each.name == loop and each.option in QUANTISED for each in nest.loops) else all
    return {stmt: x for stmt, x in products.items() if loop in x.depth and enough((x.rows, x.columns))}


def split_epilogue(nest: Nest) -> tuple[Loop, int] | None:
    """The lane that an epilogue takes in parts, if there is one, and the place of the epilogue's first statement."""
    split = [loop for loop in nest.loops if loop.kind not in ("dot", "pipeline") and loop.option not in (None, *HINTS)]
    if not split:
        return None
    lane, parts = split[0], split[0].option
    if (
        split[1:]
        or lane.kind != "lane"
        or parts not in (2, 4)
        or lane.extent not in (16 * int(parts) << n for n in range(4))
    ):
        raise Illegal("an epilogue takes one lane in 2 or 4 parts, each of 16, 32, 64 or 128")
    summed = nest.carried(nest.stmts[0])
    place = next((place for place, stmt in enumerate(nest.stmts) if not stmt.loops & summed), len(nest.stmts))
    serial = {loop.name for loop in nest.loops if loop.kind in ("serial", "unroll", "pipeline")}
    mapped = all(
        lane.name in stmt.loops - nest.carried(stmt) and not stmt.loops & serial for stmt in nest.stmts[place:]
    )
    products = all(is_product(stmt) and nest.carried(stmt) == summed for stmt in nest.stmts[:place])
    if not (place and products and mapped and serial <= summed and lane.name not in summed):
        raise Illegal(f"only products may have serial loops, and all statements must keep {lane.name}")
    return lane, place
