"""Draws short programs over all dtypes, with casts, views, aliases and updates in place.

Each line is drawn from a table of templates and tried in eager, which decides what is a valid program.
"""

import copy
import random
import re
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from hotloop.evals.differential.templates import TEMPLATES

_FLOATS = ("float32", "float32", "float32", "bfloat16", "bfloat16", "float16")
_DTYPES = (*_FLOATS, *_FLOATS, "float64", "int64", "int32", "int32", "int16", "int8", "uint8", "bool", "complex64")
_NUMBERS = ("0", "1", "2", "3", "-1", "7", "0.5", "0.1", "-0.3", "1.5", "1e-3", "100", "257", "-10000.0", "1103515245")
_SIZES = (1, 2, 3, 4, 5, 6, 8, 8, 12, 16, 17, 33, 70)
_MOST_ELEMENTS = 1 << 15
_TRIES = 400


@dataclass(frozen=True)
class Drawn:
    source: str  # defines `forward`
    inputs: list[Tensor]

    @property
    def function(self) -> Callable[..., Any]:
        names: dict[str, Any] = {"torch": torch, "F": F}
        exec(self.source, names)
        return names["forward"]

    def __str__(self) -> str:
        layouts = (f"# x{at}: {x.dtype}{list(x.shape)} by {list(x.stride())}" for at, x in enumerate(self.inputs))
        return "\n".join([*layouts, self.source])


def draw(seed: int, device: str = "cpu") -> Drawn:
    """A seed gives the same program on every device."""
    chance, values = random.Random(seed), torch.Generator().manual_seed(seed)
    shape = [chance.choice(_SIZES[: 13 - 2 * axis]) for axis in reversed(range(chance.choice((1, 2, 2, 2, 3, 3, 4))))]
    recipes = [_input(chance, values, shape) for _ in range(chance.randint(2, 4))]
    inputs = [view(base.clone()) for base, view in recipes]
    tensors = {f"x{place}": x for place, x in enumerate(inputs)}
    parameters, lines, length = ", ".join(tensors), list[str](), chance.randint(3, 9)
    for _ in range(_TRIES):
        line, trial = _line(chance, tensors), copy.deepcopy(tensors)
        try:
            with _Defined():
                value = eval(line, {"torch": torch, "F": F, **trial})
        except (RuntimeError, TypeError, ValueError, IndexError, AssertionError, OverflowError, ZeroDivisionError):
            continue
        tensors = trial if value is None else trial | {f"t{len(lines)}": value}
        lines.append(line if value is None else f"t{len(lines)} = {line}")
        if len(lines) == length:
            break
    returned = [*chance.choices([*tensors], k=chance.randint(0, 2)), *[*tensors][-chance.randint(1, 3) :]]
    body = "\n".join([*lines, f"return {', '.join(returned)}"])
    source = f"def forward({parameters}):\n{textwrap.indent(body, '    ')}\n"
    return Drawn(source, [view(base.to(device)) for base, view in recipes])


def _input(chance: random.Random, values: torch.Generator, shape: list[int]) -> tuple[Tensor, Callable[..., Tensor]]:
    """A tensor, and the view of it that is the input."""
    shape = chance.choice([shape] * 6 + [shape[1:], shape[-1:], [*shape[:-1], 1], []])
    dtype, layout = getattr(torch, chance.choice(_DTYPES)), chance.random() if shape else 1
    whole = shape[::-1] if layout < 0.2 else [*shape[:-1], 2 * shape[-1]] if layout < 0.3 else shape
    normal = torch.randn(whole, generator=values, dtype=dtype if dtype.is_complex else torch.float32)
    if dtype.is_floating_point:  # whole numbers and sentinels meet ties and boundaries, which normal values never do
        base = chance.choice([normal, normal, normal * 30, (normal * 6).round(), (normal * 4).round() / 10])
        base = base.masked_fill(normal > 1, chance.choice([-10000.0, 1000.0, 0.1])) if chance.random() < 0.2 else base
    else:
        base = (
            normal
            if dtype.is_complex
            else normal > 0
            if dtype == torch.bool
            else (normal * 9 ** chance.choice([1, 1, 3, 9])).long()
        )
    return base.to(
        dtype
    ), lambda x: x.permute(*range(x.dim())[::-1]) if layout < 0.2 else x[..., ::2] if layout < 0.3 else x


def _line(chance: random.Random, tensors: dict[str, Tensor]) -> str:
    template = chance.choice(re.split(r"; |\n +", chance.choice([*TEMPLATES.values()]).strip()))
    first = chance.choice([*tensors, *[*tensors][-2:] * 2])
    shape = tensors[first].shape or (1,)
    axis = chance.randrange(len(shape))
    integers = [name for name, x in tensors.items() if not (x.is_floating_point() or x.is_complex())]
    words = {"a": first, "b": chance.choice([*tensors]), "i": chance.choice(integers or [*tensors]), "d": axis}
    words |= {"e": chance.randrange(len(shape)), "n": shape[axis], "k": chance.randint(1, 3)}
    words |= {name: chance.choice(_NUMBERS) for name in "st"} | {
        name: f"torch.{chance.choice(_DTYPES)}" for name in "TU"
    }
    return re.sub(r"(?<![\w.])[abideknstTU]\b", lambda word: str(words[word[0]]), template)


class _Defined(TorchDispatchMode):
    """Refuses what PyTorch leaves undefined, and overflow to infinity, which a float32 kernel may avoid."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, Tensor)]
        name = func.overloadpacket.__name__
        if func._schema.is_mutable and "out" not in (kwargs or {}):
            shared = any(x.untyped_storage().data_ptr() == args[0].untyped_storage().data_ptr() for x in tensors[1:])
            if shared or torch._debug_has_internal_overlap(args[0]) == 1 or _repeats(args[0]):
                raise ValueError("an update of overlapping memory")
        result = func(*args, **(kwargs or {}))
        for value in (leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor) and "empty" not in name):
            if value.numel() > _MOST_ELEMENTS:
                raise ValueError("too large")
            if value.is_floating_point() or value.is_complex():
                size = value.to(torch.complex128).abs()
                meant = name.startswith(("masked_fill", "scalar_tensor", "where"))
                if not meant and not ((size == 0) | ((size > 1e-25) & (size < 1e15))).all():
                    raise ValueError("out of range")
            elif value.dtype != torch.bool and name in ("_to_copy", "copy_", "sum", "cumsum"):
                _require_fit(tensors[-1], value.dtype)
            elif value.dtype == torch.bool and name == "view" and tensors[0].dtype != torch.bool:
                raise ValueError("bits that are no bool")
        return result


def _repeats(tensor: Tensor) -> bool:
    places = torch.arange(tensor.untyped_storage().nbytes()).as_strided(tensor.shape, tensor.stride())
    return places.unique().numel() < tensor.numel()


def _require_fit(source: Tensor, dtype: torch.dtype) -> None:
    if source.is_floating_point() or source.is_complex():
        wide, limits = source.to(torch.complex128).real, torch.iinfo(dtype)
        if not ((wide >= limits.min * 0.9) & (wide <= limits.max * 0.9)).all():
            raise ValueError("a float that the integer cannot hold")
