"""Captures a module as a functional graph of ATen ops, without touching its data."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils import _pytree as pytree

from hotloop.tasks.dims import Dim, dynamic_shapes


class Untraceable(Exception):
    """The compiler cannot take this module. The message says why."""


@dataclass(frozen=True)
class Argument:
    """Where one argument of the generated `run` comes from."""

    kind: Literal["input", "state"]
    key: int | str  # position among forward's flattened arguments, or the dotted name of a tensor of the module


@dataclass(frozen=True)
class Exported:
    program: torch.export.ExportedProgram
    arguments: tuple[Argument, ...]  # one for each input of the graph that is not a constant
    returns: str
    dims: tuple[Dim, ...] = ()  # those that vary


class _Hole(int):
    def __repr__(self) -> str:
        return f"out[{int(self)}]"


def export(module: nn.Module, inputs: Sequence[Any], keep: frozenset[str], dims: Sequence[Dim] = ()) -> Exported:
    """Decomposes all ops but those named in `keep`."""
    leaves, structure = pytree.tree_flatten(tuple(inputs))
    state = _state(module)
    tensors = {Argument("input", place): leaf for place, leaf in enumerate(leaves) if isinstance(leaf, Tensor)}
    tensors |= {Argument("state", name): tensor for name, tensor in state.items()}
    returns = []

    class Functional(nn.Module):
        def forward(self, *flat: Tensor) -> tuple[Tensor, ...]:
            given = dict(zip(tensors, flat, strict=True))
            args = [given.get(Argument("input", place), leaf) for place, leaf in enumerate(leaves)]
            named = {name: given[Argument("state", name)] for name in state}
            result = torch.func.functional_call(module, named, pytree.tree_unflatten(args, structure))
            outputs: list[Tensor] = []
            returns.append(_describe(result, outputs))
            return tuple(outputs)

    with FakeTensorMode(allow_non_fake_inputs=True):
        fakes = tuple(_stand_in(tensor) for tensor in tensors.values())
    varying = {Argument("input", place): symbols for place, symbols in dynamic_shapes(dims).items()}
    shapes = (tuple(map(varying.get, tensors)),) if varying else None
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            program = torch.export.export(Functional(), fakes, dynamic_shapes=shapes, strict=False)
            program = program.run_decompositions(_decompositions(keep))
    except Exception as error:  # tracing runs the user's code, which may raise anything
        if varying and "Constraints violated" in str(error):
            names = " or ".join(dim.name for dim in dims)
            advice = "do not branch on it, and write x.shape[0] for len(x) and n ** 0.5 for math.sqrt(n)"
            raise Untraceable(f"the code does not take the same path for every {names}: {advice}") from error
        raise Untraceable(f"torch.export failed: {(str(error).strip() or repr(error)).splitlines()[0]}") from error
    return Exported(program, tuple(tensors), returns[-1], tuple(dim for dim in dims if dim.low < dim.high))


def _state(module: nn.Module) -> dict[str, Tensor]:
    state: dict[str, Tensor] = {**dict(module.named_parameters()), **dict(module.named_buffers())}
    for prefix, part in module.named_modules():
        loose = {name: value for name, value in vars(part).items() if isinstance(value, Tensor)}
        state |= {f"{prefix}.{name}".lstrip("."): value for name, value in loose.items()}
    return state


def _stand_in(tensor: Tensor) -> Tensor:
    device = "cpu" if tensor.is_meta else tensor.device
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)


def _describe(result: Any, outputs: list[Tensor]) -> str:
    """Python for rebuilding a result from `out`, the tuple of the tensors that this adds to `outputs`."""

    def holes(value: Any) -> Any:
        if isinstance(value, Tensor):
            outputs.append(value)
            return _Hole(len(outputs) - 1)
        if type(value) in (tuple, list):
            return type(value)(map(holes, value))
        if type(value) is dict and all(isinstance(key, str | int) for key in value):
            return {key: holes(item) for key, item in value.items()}
        if value is None or type(value) in (bool, int, str):
            return value
        raise Untraceable(f"forward returns a {type(value).__name__}; return tensors in tuples, lists or dicts")

    return repr(holes(result))


@cache
def _decompositions(keep: frozenset[str]) -> dict[Any, Any]:
    def kept(overload: Any) -> bool:
        name = overload.__name__
        return name in keep or name.partition(".")[0] in keep

    return {overload: how for overload, how in torch.export.default_decompositions().items() if not kept(overload)}
