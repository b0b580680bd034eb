"""A step that stays with PyTorch, and its arguments."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from hotloop.tools.ir.expr import Var

ASSUMPTION = "aten._assert_async.default"  # stops the program if data takes another path than the trace did
CONVOLUTION, CONVOLUTION_BACKWARD = "aten.convolution.default", "aten.convolution_backward.default"
COTANGENTS = "hotloop.cotangents.default"  # stands between a forward pass and its backward: see passes.py
EINSUM = "aten.einsum.default"
INT_MM, SCALED_MM = "aten._int_mm.default", "aten._scaled_mm.default"
GROUPED_MM = "aten._grouped_mm.default"
SLICE = "aten.slice.Tensor"  # moves use it with a tensor, an axis, a start and a stop
SPLIT_AXES = "aten._unsafe_view.default"  # moves use it only to split a result's axes, which any layout allows

# Fused attention that keeps each row's log-sum-exp, and its backward. Torch has another pair of ops for each device.
# Both take (query, key, value, bias, causal, scale), and the second also (cotangent, result, log-sum-exp).
ATTENTION, ATTENTION_BACKWARD = "hotloop.attention.default", "hotloop.attention_backward.default"
_CUDNN, _CPU = (f"torch.ops.aten._scaled_dot_product_{name}" for name in ("cudnn_attention", "flash_attention_for_cpu"))
_NO_SEED = "q.new_empty((), dtype=torch.int64)"  # only dropout reads it
_BY_DEVICE = {
    ATTENTION: "(lambda q, k, v, bias, causal, scale: "
    f"{_CUDNN}.default(q, k, v, bias, True, 0.0, causal, False, scale=scale)[:2] if q.is_cuda else "
    f"(lambda y, lse: (y, lse[..., None]))(*{_CPU}.default(q, k, v, 0.0, causal, attn_mask=bias, scale=scale)))",
    ATTENTION_BACKWARD: "(lambda q, k, v, bias, causal, scale, dy, y, lse: "
    f"{_CUDNN}_backward.default(dy, q, k, v, y, lse, {_NO_SEED}, {_NO_SEED}, bias, None, None, "
    "q.shape[2], k.shape[2], 0.0, causal, scale=scale) if q.is_cuda else "
    f"{_CPU}_backward.default(dy, q, k, v, y, lse[..., 0], 0.0, causal, attn_mask=bias, scale=scale))",
}


@dataclass(frozen=True)
class Code:
    """Python with a {} for each operand: Code("{}.t()", ("w",)).

    The template may name `torch`, the program's `device`, and the variables of its own lambdas, which start with _.
    """

    template: str
    operands: tuple[Operand, ...] = ()

    @staticmethod
    def verbatim(python: str) -> Code:
        return Code(python.replace("{", "{{").replace("}", "}}"))


# A string names a tensor, a Var is the run-time size of its name, and a tuple is a list.
Operand = str | Var | bool | int | float | Code | tuple["Operand", ...] | None
DEVICE = Code("device")


@dataclass(frozen=True, eq=False)
class Call:
    """targets = torch.ops.<op>(*arguments, **keywords), as in Call(("y",), "aten.mm.default", ("x", "w")).

    A target named _ is dropped. A call with no other target is there to raise, and one whose target is an input
    changes it in place.
    """

    targets: tuple[str, ...]
    op: str
    arguments: tuple[Operand, ...]
    keywords: Mapping[str, Operand] = field(default_factory=dict)

    @property
    def function(self) -> str:
        """In Python."""
        return _BY_DEVICE.get(self.op, f"torch.ops.{self.op}")

    @property
    def allocates(self) -> bool:
        """Whether its result is sure to be new memory. Other calls may return a view of an argument."""
        name = self.op.split(".")[1]
        products = ("mm", "bmm", "addmm", "linear", "einsum", "convolution", "convolution_backward")
        return self.op in (INT_MM, SCALED_MM, GROUPED_MM, "aten.cat.default") or name in products

    @cached_property
    def tensors(self) -> tuple[str, ...]:
        """Each mention of a tensor among the arguments, in order."""
        return tuple(_tensors((*self.arguments, *self.keywords.values())))

    @cached_property
    def reads(self) -> frozenset[str]:
        return frozenset(self.tensors)

    @cached_property
    def writes(self) -> frozenset[str]:
        return frozenset(self.targets) - {"_"}

    def as_mm(self) -> Call:
        """Itself, unless it is an einsum of two matrices. That makes a dozen views on its way to the product."""
        match self.arguments:
            case (Code("'ac,bc->ab'"), (left, right)) if self.op == EINSUM:
                return Call(self.targets, "aten.mm.default", (left, Code("{}.t()", (right,))))
        return self

    def renamed(self, names: Mapping[str, str]) -> Call:
        """With other names for some of the tensors that it reads or writes."""
        targets = tuple(names.get(target, target) for target in self.targets)
        keywords = {key: _renamed(operand, names) for key, operand in self.keywords.items()}
        return Call(targets, self.op, tuple(_renamed(operand, names) for operand in self.arguments), keywords)

    def show_arguments(self, size: str = 'size("{}")') -> str:
        """As Python. `size` is the template for a run-time size."""
        named = (f"{key}={_show(operand, size)}" for key, operand in self.keywords.items())
        return ", ".join([*(_show(operand, size) for operand in self.arguments), *named])

    @cached_property
    def _text(self) -> str:
        return f"{', '.join(self.targets)} = {self.op}({self.show_arguments()})"

    def __str__(self) -> str:
        return self._text

    def __eq__(self, other: object) -> bool:
        """By the printed form, so that 1, 1.0 and True differ and NaN equals itself."""
        return isinstance(other, Call) and self._text == other._text

    def __hash__(self) -> int:
        return hash(self._text)


def as_strided(tensor: str, shape: Iterable[object], strides: Iterable[int], start: int) -> Code:
    moved = f", {{0}}.storage_offset() + {start}" if start else ""
    return Code(f"{{0}}.as_strided({list(shape)}, {list(strides)}{moved})", (tensor,))


def _tensors(operands: Iterable[Operand]) -> Iterator[str]:
    for operand in operands:
        if isinstance(operand, str):
            yield operand
        elif isinstance(operand, tuple | Code):
            yield from _tensors(operand.operands if isinstance(operand, Code) else operand)


def _renamed(operand: Operand, names: Mapping[str, str]) -> Operand:
    if isinstance(operand, tuple):
        return tuple(_renamed(item, names) for item in operand)
    if isinstance(operand, Code):
        return replace(operand, operands=tuple(_renamed(item, names) for item in operand.operands))
    return names.get(operand, operand) if isinstance(operand, str) else operand


def _show(operand: Operand, size: str) -> str:
    match operand:
        case Var(name):
            return size.format(name)
        case Code(template, operands):
            return template.format(*(_show(item, size) for item in operands))
        case tuple():
            return f"[{', '.join(_show(item, size) for item in operand)}]"
        case float() if not math.isfinite(operand):
            return f"float('{operand}')"
    return str(operand)
