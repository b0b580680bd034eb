"""One workload of a SOL-ExecBench or flashinfer-bench definition as a task. The two share one schema."""

import ast
import glob
import hashlib
import io
import json
import keyword
import operator
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, NonNegativeInt, ValidationError

from hotloop.tasks.errors import TaskError, first_problem
from hotloop.tasks.formats.files import read_bytes
from hotloop.tasks.formats.syntax import SourceFile, unused_name
from hotloop.tasks.task import Task

_INTEGER_BOUNDS = {"int8": 128, "int16": 1024, "int32": 1024, "int64": 1024}  # as the benchmarks draw them
_SOURCE = """{reference}

import torch


class {constructor}(torch.nn.Module):
    def forward(self, {parameters}):
        results = {run}({arguments})
        return tuple(results[name] for name in {outputs!r}) if isinstance(results, dict) else results


def {get_inputs}():
{setup}    return [
{inputs}
    ]
"""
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
                sizes[name] = _evaluate(axis.expression or "", sizes)
        return sizes


def _evaluate(expression: str, sizes: Mapping[str, int]) -> int:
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


def _workload_lines(path: Path) -> list[tuple[str, str]]:
    """Where each workload is, and its text. They are parsed one by one, so that a bad line costs one task."""
    lines = enumerate(io.StringIO(_text(path), newline=None), start=1)
    return [(f"{path}, line {number}", line) for number, line in lines if line.strip()]


def _read_workload(where: str, line: str) -> Workload:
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


def is_definition(spec: str) -> bool:
    file, _ = _split(spec)
    return file.suffix == ".json"


def is_definition_file(path: Path) -> bool:
    """For sorting a folder's JSON files. One in a definition's place counts even if it is broken."""
    if path.name == "definition.json" or "definitions" in path.parts[-3:-1]:
        return True
    try:
        return b'"reference"' in (data := read_bytes(path)) and b'"axes"' in data
    except TaskError:
        return False


def workload_specs(spec: str) -> list[str]:
    file, selector = _split(spec)
    try:
        count = 0 if selector else len(_workload_lines(_workload_file(file, read_definition(file))))
    except TaskError:
        count = 0  # loading it will say why
    return [f"{file}#{number}" for number in range(1, count + 1)] or [spec]


def read_task(spec: str) -> Task:
    """`definition.json#3` is the third workload, and `#uuid` names one. It may be left out if there is only one."""
    file, selector = _split(spec)
    definition = read_definition(file)
    number, workload = _select(file, definition, selector)
    sizes = definition.sizes(workload)
    if bad := [name for name in definition.inputs if not name.isidentifier() or keyword.iskeyword(name)]:
        raise TaskError(f"{file}: {bad[0]!r} cannot be the name of an input")
    if unknown := workload.inputs.keys() - definition.inputs.keys():
        raise TaskError(f"{file}: workload {number} has an input {min(unknown)!r} that the definition lacks")
    reference = _reference(file, definition)
    taken = {*reference.mentioned(), *definition.inputs}
    run = unused_name("reference", taken)
    reference.rename({"run": run})

    drawer = _Drawer(file, definition, workload, sizes)
    inputs = [f"        {drawer.expression(name, operand)},  # {name}" for name, operand in definition.inputs.items()]
    names = {"constructor": unused_name("Model", taken), "get_inputs": unused_name("get_inputs", taken)}
    source = _SOURCE.format(
        reference=reference.render(),
        run=run,
        arguments=", ".join(_call_order(reference, run, list(definition.inputs))),
        parameters=", ".join(definition.inputs),
        outputs=tuple(definition.outputs),
        setup="".join(f"    {line}\n" for line in drawer.setup),
        inputs="\n".join(inputs),
        **names,
    )
    label = re.sub(r"[^\w-]", "_", definition.name)
    fields = {"path": str(file.absolute()), "data_hash": drawer.data_hash, "get_init_inputs": None, **names}
    return Task.model_validate({"name": f"{label}.{number}", "source": source, **fields})


def _split(spec: str) -> tuple[Path, str]:
    whole = os.path.expanduser(spec)
    name, mark, selector = whole.rpartition("#")
    file, selector = (Path(name), selector) if mark and not os.path.exists(whole) else (Path(whole), "")
    return file / "definition.json" if os.path.isfile(file / "definition.json") else file, selector


def _workload_file(file: Path, definition: Definition) -> Path:
    places = [file.with_suffix(".jsonl"), file.with_name("workload.jsonl")]
    for folder in file.absolute().parents:
        if folder.name == "definitions":
            places += sorted(folder.with_name("workloads").rglob(f"{glob.escape(Path(definition.name).name)}.jsonl"))
    for place in places:
        if place.is_file():
            return place
    raise TaskError(
        f"{file} has no workloads: expected workload.jsonl beside it, or workloads/**/{definition.name}.jsonl"
    )


def _select(file: Path, definition: Definition, selector: str) -> tuple[int, Workload]:
    lines = _workload_lines(_workload_file(file, definition))
    if not lines:
        raise TaskError(f"{_workload_file(file, definition)} is empty")
    if not selector and len(lines) > 1:
        raise TaskError(f"{file} has {len(lines)} workloads; name one as {file}#1, or use `hotloop batch` for all")
    selector = selector or "1"
    if selector.isdecimal() and 1 <= int(selector) <= len(lines):
        return int(selector), _read_workload(*lines[int(selector) - 1])
    for number, (where, line) in enumerate(lines, start=1):
        if selector in line and (workload := _read_workload(where, line)).uuid == selector:
            return number, workload
    raise TaskError(f"{file} has no workload {selector!r}; give a uuid, or a number from 1 to {len(lines)}")


def _reference(file: Path, definition: Definition) -> SourceFile:
    try:
        script = SourceFile(definition.reference.replace("\r\n", "\n"))
    except (SyntaxError, ValueError, RecursionError) as error:
        raise TaskError(f"{file}: the reference has a syntax error: {error}") from None
    for function in filter(None, ["run", definition.custom_inputs_entrypoint]):
        if function not in script.defined():
            raise TaskError(f"{file}: the reference defines no {function}()")
    return script


def _call_order(reference: SourceFile, run: str, inputs: list[str]) -> list[str]:
    """A tool that sorts JSON keys reorders the inputs, so the function's own order wins where the names agree."""
    functions = [node for node in reference.body if isinstance(node, ast.FunctionDef) and node.name == run]
    parameters = [parameter.arg for parameter in functions[-1].args.args] if functions else []
    return parameters if sorted(parameters) == sorted(inputs) else inputs


class _Drawer:
    """Writes the body of get_inputs."""

    def __init__(self, file: Path, definition: Definition, workload: Workload, sizes: dict[str, int]) -> None:
        self._file, self._definition, self._workload, self._sizes = file, definition, workload, sizes
        self.setup: dict[str, None] = {}  # lines, each once
        self.data_hash = ""

    def expression(self, name: str, operand: Operand) -> str:
        source = self._workload.inputs.get(name, Source(type="random"))
        if source.type == "scalar":
            if source.value is None:
                raise TaskError(f"{self._file}: the scalar {name} has no value")
            return repr(source.value)
        if source.type == "custom":
            return self._custom(name)
        if source.type == "safetensors":
            return self._stored(source)
        if operand.shape is None:  # a kernel bakes scalars in, so this one must not change with the seed
            return {"bool": "True"}.get(operand.dtype, "1" if operand.dtype in _INTEGER_BOUNDS else "0.5")
        drawn = self._random(tuple(_evaluate(str(axis), self._sizes) for axis in operand.shape), operand.dtype)
        return f"{drawn}.softmax(-1)" if (self._definition.op_type, name) == ("sampling", "probs") else drawn

    def _random(self, shape: tuple[int, ...], dtype: str) -> str:
        if dtype in ("float64", "float32", "float16", "bfloat16"):
            return f"torch.randn({shape}, dtype=torch.{dtype})"
        if dtype in ("float8_e4m3fn", "float8_e5m2"):
            return f"torch.randn({shape}).clamp(-2, 2).to(torch.{dtype})"
        if bound := _INTEGER_BOUNDS.get(dtype):
            return f"torch.randint({-bound}, {bound}, {shape}, dtype=torch.{dtype})"
        if dtype == "bool":
            return f"torch.rand({shape}) < 0.5"
        raise TaskError(f"{self._file}: random inputs of dtype {dtype!r} are not supported")

    def _custom(self, name: str) -> str:
        function = self._definition.custom_inputs_entrypoint
        if function is None:
            raise TaskError(f"{self._file}: {name} is a custom input, but there is no custom_inputs_entrypoint")
        scalars = {key: source.value for key, source in self._workload.inputs.items() if source.type == "scalar"}
        self.setup[f"custom = {function}({self._sizes | scalars!r}, torch.get_default_device())"] = None
        return f"custom[{name!r}]"

    def _stored(self, source: Source) -> str:
        places = (folder / source.path for folder in self._file.absolute().parents)
        path = next((place for place in places if os.path.isfile(place)), None)
        if path is None:
            raise TaskError(f"{self._file}: found no {source.path} in its folder or in any above it")
        with path.open("rb") as stored:
            digest = hashlib.file_digest(stored, "sha256").hexdigest()
        self.data_hash = hashlib.sha256(f"{self.data_hash}{digest}".encode()).hexdigest()
        self.setup["from safetensors import safe_open"] = None
        return f'safe_open({str(path)!r}, "pt").get_tensor({source.tensor_key!r}).clone()'
