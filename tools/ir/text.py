"""The printed form of a program, and its parser. Expressions use Python's syntax."""

from __future__ import annotations

import ast
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import astuple, replace

from hotloop.tools.ir.call import Call, Code, Operand
from hotloop.tools.ir.expr import INFIX, Const, Expr, Load, Op, Size, Var, lift, op, rewrite
from hotloop.tools.ir.nest import ANY, LOOP_KINDS, TORCH_DTYPES, Buffer, Derived, Illegal, Loop, Nest, Persistence, Stmt
from hotloop.tools.ir.ordering import TOP
from hotloop.tools.ir.program import Program
from hotloop.tools.ir.recurrence import RECUR
from hotloop.tools.ir.reducers import REDUCERS
from hotloop.tools.ir.tree import Block, check, tree

HEADER = "hotloop ir 1"
ATOM = 9
PRECEDENCE = dict.fromkeys(INFIX, 1) | {"or": 2, "and": 3, "add": 4, "sub": 4}
PRECEDENCE |= dict.fromkeys(("mul", "div", "floordiv", "mod"), 5)
# Which operation each of Python's operator nodes stands for.
_OPERATORS = {
    type(node): name
    for name, symbol in INFIX.items()
    for node in ast.walk(ast.parse(f"a {symbol} b"))
    if isinstance(node, ast.operator | ast.cmpop)
}
_SYMBOLS = {name: reducer.symbol for name, reducer in REDUCERS.items()} | {TOP: "top=", RECUR: "recur="}
_BY_SYMBOL = {symbol: name for name, symbol in _SYMBOLS.items()}
_BUFFER = re.compile(r"(\w+): (\w+)(\[.*?\])(?: strides (\[.*\]))?")
_LOOP = re.compile(r"([\w.]+):(\d+)(?:@(\w+)(?:\((\w+)\))?)?")
_NEST = re.compile(
    r"nest (.*); warps (\d+)(?:; tma ([\w ]+))?(?:; programs (\d+))?(; approximate)?(; stacked)?"
    r"(?:; persist (.*))?"
)
_STMT = re.compile(r"(scatter )?([\w, ]+)(\[.*?\]) (\w*[+*]?=) (.*?)(?: along ([\w.]+))?(?: when (.*))?")


def infix(name: str, left: tuple[str, int], right: tuple[str, int]) -> tuple[str, int]:
    """Joins two operands, each with how tightly it binds, using no more brackets than Python needs."""
    level = PRECEDENCE[name]
    first = left[0] if left[1] > level or left[1] == level > 1 else f"({left[0]})"
    second = right[0] if right[1] > level else f"({right[0]})"
    return f"{first} {INFIX[name]} {second}", level


def show_expr(expr: Expr) -> str:
    return _show(expr)[0]


def _show(expr: Expr) -> tuple[str, int]:
    if isinstance(expr, Const):
        return repr(expr.value), ATOM
    if isinstance(expr, Var):
        return expr.name, ATOM
    if isinstance(expr, Size):
        return f"size({expr.name}, {expr.bound})", ATOM
    if isinstance(expr, Load):
        return f"{expr.name}[{_commas(expr.index) or '()'}]", ATOM
    assert isinstance(expr, Op)
    if expr.name in INFIX:
        return infix(expr.name, _show(expr.args[0]), _show(expr.args[1]))
    return f"{expr.name}({_commas(expr.args)})", ATOM


def _commas(exprs: Sequence[Expr]) -> str:
    return ", ".join(map(show_expr, exprs))


def show_stmt(stmt: Stmt) -> str:
    symbol = _SYMBOLS.get(stmt.reducer or stmt.scatter or "", "=")
    along = f" along {stmt.along}" if stmt.along else ""
    when = f" when {_commas(stmt.when)}" if stmt.when else ""
    targets = "scatter " * bool(stmt.scatter) + ", ".join(stmt.targets)
    return f"{targets}[{_commas(stmt.index)}] {symbol} {_commas(stmt.values)}{along}{when}"


def _show_loop(loop: Loop) -> str:
    kind = "" if loop.kind == "serial" else f"@{loop.kind}"
    return f"{loop.name}:{loop.extent}{kind}" + ("" if loop.option is None else f"({loop.option})")


def _show_items(items: Sequence[Block | Stmt], bars: str) -> Iterator[str]:
    for item in items:
        if isinstance(item, Stmt):
            yield bars + show_stmt(item)
            continue
        loops = [item.loop]
        while len(item.body) == 1 and isinstance(item.body[0], Block):
            item = item.body[0]
            loops.append(item.loop)
        yield bars + " ".join(map(_show_loop, loops))
        yield from _show_items(item.body, bars + "| ")


def _settings(nest: Nest) -> Iterator[str]:
    yield f"warps {nest.warps}"
    if nest.tma:
        yield f"tma {' '.join(nest.tma)}"
    if nest.programs:
        yield f"programs {nest.programs}"
    if nest.approximate:
        yield "approximate"
    if nest.stacked:
        yield "stacked"
    if nest.persist:
        yield "persist {} {}x{} {} {} {}".format(*astuple(nest.persist))


def show(program: Program) -> str:
    lines = [HEADER, " ".join(["inputs", *program.inputs]), " ".join(["outputs", *program.outputs])]
    lines += [" ".join(["frozen", *program.frozen])] if program.frozen else []
    for name, buffer in program.buffers.items():
        strides = "" if buffer.contiguous else f" strides {list(buffer.strides)}"
        lines.append(f"{name}: {buffer.dtype}[{_commas([*map(lift, buffer.actual_shape)])}]{strides}")
    for step in program.steps:
        lines.append("")
        if isinstance(step, Call):
            lines.append(f"call {step}")
            continue
        lines.append("; ".join([f"nest {' '.join(loop.name for loop in step.loops)}", *_settings(step)]))
        lines += [f"let {axis.name}:{axis.extent} = {show_expr(axis.value)}" for axis in step.derived]
        lines += _show_items(tree(step), "")
    return "\n".join(lines) + "\n"


def parse(text: str) -> Program:
    """The inverse of `show`. Raises Illegal, naming the paragraph, for anything else."""
    paragraphs = [[line.strip() for line in part.splitlines()] for part in re.split(r"\n\s*\n", text.strip())]
    lines = paragraphs[0]
    if lines[:1] != [HEADER]:
        raise Illegal(f"a program starts with the line '{HEADER}'")
    try:
        inputs, outputs = (tuple(line.split()[1:]) for line in lines[1:3])
        frozen = tuple(lines.pop(3).split()[1:]) if lines[3:] and lines[3].startswith("frozen ") else ()
        buffers = dict(map(_parse_buffer, lines[3:]))
        steps = []
        for lines in paragraphs[1:]:
            steps.append(_parse_call(lines[0]) if lines[0].startswith("call ") else _parse_nest(lines))
            if unknown := (steps[-1].reads | steps[-1].writes).difference(buffers):
                raise ValueError(f"{min(unknown)} is not declared")
    except (ValueError, SyntaxError, KeyError, RecursionError) as error:
        raise Illegal(f"cannot read the part that starts '{lines[0]}': {error}") from None
    return Program(buffers, inputs, outputs, steps, frozen)


def _match(pattern: re.Pattern[str] | str, line: str) -> tuple[str, ...]:
    found = re.fullmatch(pattern, line)
    if not found:
        raise ValueError(f"unexpected '{line}'")
    return found.groups("")


def _parse_buffer(line: str) -> tuple[str, Buffer]:
    name, dtype, shape, strides = _match(_BUFFER, line)
    if dtype not in (*TORCH_DTYPES, ANY):
        raise ValueError(f"there is no dtype {dtype}")
    buffer = Buffer.dense(dtype, (size if size.sizes else int(show_expr(size)) for size in _parse_exprs(shape[1:-1])))
    return name, replace(buffer, strides=tuple(ast.literal_eval(strides))) if strides else buffer


def size_operand(size: int | Expr) -> Operand:
    """A size as a call takes it."""
    if not isinstance(size, Expr):
        return size
    sizes = sorted(size.sizes, key=repr)
    holes: dict[Expr, Expr] = {each: Var(f"{{{place}}}") for place, each in enumerate(sizes)}
    return Code(show_expr(rewrite(size, holes.get)), tuple(Var(each.name) for each in sizes))


def _parse_call(line: str) -> Call:
    targets, name, arguments = _match(r"call ([\w, ]+) = ([\w.]+)\((.*)\)", line)
    text = f"_( {arguments} )".encode()  # the parser counts bytes
    match ast.parse(text, mode="eval").body:
        case ast.Call(ast.Name("_"), args, keywords) if all(each.arg for each in keywords):
            named = {str(each.arg): _parse_operand(each.value, text) for each in keywords}
            return Call(tuple(targets.split(", ")), name, tuple(_parse_operand(arg, text) for arg in args), named)
    raise ValueError(f"unexpected '{arguments}'")


def _parse_operand(node: ast.expr, text: bytes) -> Operand:
    match node:
        case ast.Constant(None | bool() | int() | float() as value):
            return value
        case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as number)):
            return -number
        case ast.List(items):
            return tuple(_parse_operand(item, text) for item in items)
    if name := _name_in(node):
        return name
    first, last = node.col_offset, node.end_col_offset or 0
    while text[first - 1 : first] + text[last : last + 1] == b"()":  # the parser leaves its brackets out
        first, last = first - 1, last + 1
    names = [each for each in ast.walk(node) if isinstance(each, ast.expr) and _name_in(each)]
    names.sort(key=lambda each: each.col_offset)
    starts, ends = [first, *(each.end_col_offset for each in names)], [*(each.col_offset for each in names), last]
    between = (Code.verbatim(text[start:end].decode()).template for start, end in zip(starts, ends, strict=True))
    return Code("{}".join(between), tuple(map(_name_in, names)))


def _name_in(node: ast.expr) -> str | Var | None:
    """The tensor or the run-time size that a part of a call's arguments stands for."""
    match node:
        case ast.Call(ast.Name("size"), [ast.Constant(str() as name)]):
            return Var(name)
        case ast.Name(name) if name not in ("torch", "device", "float", "complex", "size") and name[0] != "_":
            return name
    return None


def _parse_loop(word: str) -> Loop:
    name, extent, kind, option = _match(_LOOP, word)
    if kind and kind not in LOOP_KINDS:
        raise ValueError(f"there is no kind of loop @{kind}")
    return Loop(name, int(extent), kind or "serial", int(option) if option.isdecimal() else option or None)


def _parse_persistence(text: str) -> Persistence:
    number, sms, per_sm, *choices = _match(r"(\d+) (\d+)x(\d+) (\w+) (\w+) (\w+)", text)
    return Persistence(int(number), int(sms), int(per_sm), *choices)


def _parse_nest(lines: Sequence[str]) -> Nest:
    order, warps, tma, programs, approximate, stacked, persist = _match(_NEST, lines[0])
    loops: dict[str, Loop] = {}
    derived, stmts = [], []
    enclosing: list[list[Loop]] = []
    for line in lines[1:]:
        if line.startswith("let "):
            name, extent, value = _match(r"let ([\w.]+):(\d+) = (.*)", line)
            derived.append(Derived(name, int(extent), *_parse_exprs(value)))
            continue
        bars, rest = _match(r"((?:\| )*)(.*)", line)
        del enclosing[len(bars) // 2 :]
        if "[" not in rest:
            enclosing.append([_parse_loop(word) for word in rest.split()])
            loops |= {loop.name: loop for loop in enclosing[-1]}
            continue
        scatter, targets, index, symbol, values, along, when = _match(_STMT, rest)
        names = frozenset(loop.name for level in enclosing for loop in level)
        reducer = None if symbol == "=" else _BY_SYMBOL[symbol]
        stmt = Stmt(tuple(targets.split(", ")), _parse_exprs(index[1:-1]), _parse_exprs(values), names, reducer)
        stmt = replace(stmt, reducer=None, scatter=reducer or "set") if scatter else stmt
        stmts.append(replace(stmt, along=along or None, when=_parse_exprs(when)))
    nest = Nest(tuple(loops[name] for name in order.split()), tuple(stmts), tuple(derived), int(warps))
    nest = replace(nest, tma=tuple(tma.split()), programs=int(programs or 0), approximate=bool(approximate))
    return check(replace(nest, stacked=bool(stacked), persist=_parse_persistence(persist) if persist else None))


def _parse_exprs(text: str) -> tuple[Expr, ...]:
    listed = ast.parse(f"[{text}]", mode="eval").body
    if not isinstance(listed, ast.List):
        raise ValueError(f"unexpected '{text}'")
    return tuple(map(_from_python, listed.elts))


def _from_python(node: ast.expr) -> Expr:
    match node:
        case ast.Constant(value=bool() | int() | float() as value):
            return Const(value)
        case ast.Name(id="inf" | "nan" as word):
            return Const(math.inf if word == "inf" else math.nan)
        case ast.Name() | ast.Attribute():
            return Var(ast.unparse(node))
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            inner = _from_python(operand)
            return Const(-inner.value) if isinstance(inner, Const) else -inner
        case ast.BinOp(left=left, op=symbol, right=right) | ast.Compare(left=left, ops=[symbol], comparators=[right]):
            return op(_OPERATORS[type(symbol)], _from_python(left), _from_python(right))
        case ast.Call(func=ast.Name(id="size"), args=[ast.Name(id=name), ast.Constant(value=int() as bound)]):
            return Size(name, bound)
        case ast.Call(func=ast.Name(id=name), args=args, keywords=[]):
            return op(name, *map(_from_python, args))
        case ast.Subscript(value=ast.Name(id=name), slice=index):
            return Load(name, tuple(map(_from_python, index.elts if isinstance(index, ast.Tuple) else [index])))
    raise ValueError(f"unexpected '{ast.unparse(node)}'")
