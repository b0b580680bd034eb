"""The definition and workload files of SOL-ExecBench and flashinfer-bench, which share one schema."""

import ast
import io
import json
import operator
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, NonNegativeInt, ValidationError

from hotloop.tasks.errors import TaskError, first_problem
from hotloop.tasks.formats.files import read_bytes

_OPERATORS: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: pow,
}
_Record = TypeVar("_Record", bound=BaseModel)


class Axis(BaseModel):
    type: Literal["const", "var", "expr"]
    value: NonNegativeInt | None = None
    expression: str | None = None


class Operand(BaseModel):
    shape: list[str | int] | None  # None: a Python scalar
    dtype: str


class Source(BaseModel):
    type: Literal["random", "scalar", "safetensors", "custom"]
    value: bool | int | float | None = None
    path: str = ""
    tensor_key: str = ""


class Workload(BaseModel):
    uuid: str
    axes: dict[str, NonNegativeInt]
    inputs: dict[str, Source]


class Definition(BaseModel):
    name: str
    op_type: str | None = None
    axes: dict[str, Axis]
    inputs: dict[str, Operand]
    outputs: dict[str, Operand]
    reference: str
    custom_inputs_entrypoint: str | None = None

    def sizes(self, workload: Workload) -> dict[str, int]:
        sizes = {}
        for name, axis in self.axes.items():
            size = axis.value if axis.type == "const" else workload.axes.get(name)
            if axis.type != "expr" and size is None:
                giver = "the definition" if axis.type == "const" else f"workload {workload.uuid}"
                raise TaskError(f"{self.name}: {giver} gives no size for the axis {name}")
            if size is not None:
                sizes[name] = size
        for name, axis in self.axes.items():
            if axis.type == "expr":
                sizes[name] = evaluate(axis.expression or "", sizes)
        return sizes


def evaluate(expression: str, sizes: Mapping[str, int]) -> int:
    """Arithmetic over axes."""

    def value_of(node: ast.expr) -> float:
        match node:
            case ast.Constant(int() | float() as number):
                return float(number)  # a float overflows at once, where an integer power would run for hours
            case ast.Name(name) if name in sizes:
                return float(sizes[name])
            case ast.UnaryOp(ast.USub(), operand):
                return -value_of(operand)
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](value_of(left), value_of(right))
        raise ValueError(f"{ast.unparse(node)} is neither an axis nor arithmetic")

    try:
        value = value_of(ast.parse(expression.strip(), mode="eval").body)
        if value < 0 or not value.is_integer():
            raise ValueError(f"it gives {value}")
    except (SyntaxError, ValueError, TypeError, ArithmeticError, RecursionError) as error:
        raise TaskError(f"the size {expression!r} is not valid: {error}") from None
    return int(value)


def read_definition(path: Path) -> Definition:
    return _validated(Definition, _parsed(_text(path), str(path)), str(path))


def workload_lines(path: Path) -> list[tuple[str, str]]:
    """Where each workload is, and its text. They are parsed one by one, so that a bad line costs one task."""
    lines = enumerate(io.StringIO(_text(path), newline=None), start=1)
    return [(f"{path}, line {number}", line) for number, line in lines if line.strip()]


def read_workload(where: str, line: str) -> Workload:
    record = _parsed(line, where)
    is_trace = isinstance(record, dict) and "workload" in record  # flashinfer-bench wraps each in a trace
    return _validated(Workload, record["workload"] if is_trace else record, where)


def _text(path: Path) -> str:
    data = read_bytes(path)
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise TaskError(f"{path} is not UTF-8: {error}") from None


def _parsed(text: str, where: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise TaskError(f"{where} is not valid JSON: {error}") from None


def _validated(model: type[_Record], record: Any, where: str) -> _Record:
    try:
        return model.model_validate(record)
    except ValidationError as error:
        raise TaskError(f"{where} is not a {model.__name__.lower()}: {first_problem(error)}") from None
