"""Input specs such as `x=bf16[1,128,4096]`, `ids=i64[4,128]:0..32000` and `eps=1e-5`."""

import ast
import re
from collections.abc import Collection, Sequence

from hotloop.tasks.errors import TaskError
from hotloop.tasks.formats.syntax import tuple_of

_SPELLINGS = {
    "float32": ("f32", "fp32", "float"),
    "float16": ("f16", "fp16", "half"),
    "bfloat16": ("bf16",),
    "float64": ("f64", "fp64", "double"),
    "int64": ("i64", "long"),
    "int32": ("i32", "int"),
    "int16": ("i16",),
    "int8": ("i8",),
    "uint8": ("u8",),
    "bool": (),
}
_DTYPES = {spelling: dtype for dtype, others in _SPELLINGS.items() for spelling in (dtype, *others)}
_TENSOR = re.compile(r"(?P<dtype>[\w.]+)\[(?P<shape>[^\]]*)\](:(?P<low>.+?)\.\.(?P<high>.+))?")
_EXAMPLE = "write it like 'x=bf16[1,128,4096]', 'ids=i64[128]:0..32000' or 'eps=1e-5'"


def float_dtype(text: str) -> str:
    dtype = _DTYPES.get(text.strip().lower().removeprefix("torch."), "")
    if "float" not in dtype:
        raise TaskError(f"there is no floating-point dtype {text!r}; choose fp32, bf16, fp16 or fp64")
    return dtype


def autocast_dtype(text: str) -> str:
    dtype = _DTYPES.get(str(text).strip().lower().removeprefix("torch."))
    if dtype not in ("bfloat16", "float16"):
        raise TaskError(f"autocast cannot use {text!r}; choose bf16 or fp16")
    return dtype


def parse_inputs(specs: Sequence[str], dims: Collection[str] = ()) -> dict[str, str]:
    """Each input's name, and a Python expression that draws it. A size may be one of the names in `dims`."""
    expressions: dict[str, str] = {}
    for spec in specs:
        name, equals, value = (part.strip() for part in spec.partition("="))
        try:
            if not equals or not name.isidentifier():
                raise ValueError(_EXAMPLE)
            if name in expressions:
                raise ValueError(f"{name} is given twice")
            tensor = _TENSOR.fullmatch("".join(value.split()))
            expressions[name] = _tensor(tensor, dims) if tensor else _constant(value)
        except ValueError as error:
            raise TaskError(f"--input {spec!r}: {error}") from None
    return expressions


def _tensor(match: re.Match[str], dims: Collection[str]) -> str:
    dtype = _DTYPES.get(match["dtype"].lower().removeprefix("torch."))
    if dtype is None:
        raise ValueError(f"there is no dtype {match['dtype']!r}; choose f32, bf16, f16, f64, i64, i32, i8, u8 or bool")
    sizes = match["shape"].removesuffix(",").split(",") if match["shape"] else []
    for size in sizes:
        if size not in dims and (not size.isdecimal() or int(size) == 0):
            advice = f"; give it a range, like --dim {size}=1:4096" if size.isidentifier() else ""
            raise ValueError(f"the size {size!r} is not a positive whole number{advice}")
    shape = tuple_of(size if size in dims else str(int(size)) for size in sizes)
    if dtype == "bool":
        return f"torch.rand({shape}) < 0.5"
    if match["low"] is None:
        if "int" in dtype:
            raise ValueError(f"integers need a range, such as {match[0]}:0..100 for 0 to 99")
        return f"torch.randn({shape}, dtype=torch.{dtype})"
    number = int if "int" in dtype else float
    low, high = number(match["low"]), number(match["high"])
    if not float("-inf") < low < high < float("inf"):
        raise ValueError(f"the range {low}..{high} is empty or endless")
    if "int" in dtype:
        return f"torch.randint({low}, {high}, {shape}, dtype=torch.{dtype})"
    return f"torch.empty({shape}, dtype=torch.{dtype}).uniform_({low}, {high})"


def _constant(text: str) -> str:
    text = {"true": "True", "false": "False"}.get(text, text)
    try:
        ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise ValueError(_EXAMPLE) from None
    return ast.unparse(ast.parse(text))
