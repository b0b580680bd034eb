"""Compiles a function, and says how its kernel differs from eager: in values, types, strides, aliases or arguments.

The tolerance comes from eager itself, run again with an error put into each result that it had to round.
"""

import copy
import itertools
import random
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypeGuard

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from hotloop.evals.benchmarks import coverage
from hotloop.tasks import results
from hotloop.tasks.arguments import STATISTICS, named_arguments
from hotloop.tools import compiler
from hotloop.tools.codegen.host import load, run_all
from hotloop.tools.target import H100, detect

Run = Callable[..., Any]  # given generated source, its tensors and any cotangents, it gives the program's outputs
Status = Literal["lowered", "left", "untraceable", "wrong"]

_RERUNS = 64  # at most: each can only widen the tolerance, so they stop once it is wide enough
_EPSILON = 2.0**-23
_BASIC = {"add", "sub", "mul", "div", "neg", "abs", "where", "clamp", "maximum", "minimum", "floor", "ceil", "round"}
_SUMS = {"sum", "mean", "prod", "cumsum", "cumprod"}  # given a dtype, they cast first and then round as they go
_CASTS = {"_to_copy", "copy", "fill", "masked_fill", "scalar_tensor", "full", "full_like", "new_full", "index_put"}


class Function(nn.Module):
    """The layers are the function's first arguments."""

    def __init__(self, function: Callable[..., Any], *layers: nn.Module) -> None:
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, *inputs: Any) -> Any:
        return self.function(*self.layers, *inputs)


@dataclass(frozen=True)
class Finding:
    status: Status  # left: right, with at least one op that stays a call to PyTorch
    note: str = ""
    lowered: frozenset[str] = frozenset()  # ATen ops
    left: frozenset[str] = frozenset()


def run_here(source: str, tensors: list[Tensor], cotangents: Sequence[Tensor] = ()) -> Sequence[Tensor]:
    with tempfile.TemporaryDirectory() as folder:
        return run_all(load(source, Path(folder)), tensors, cotangents)


def check(function: Callable[..., Any], inputs: list[Tensor], backend: str, seed: int, run: Run = run_here) -> Finding:
    """`backend` is c or triton. The seed chooses among the schedules that a search starts from."""
    module = Function(function)
    try:
        trace = compiler.trace(module, inputs)
    except compiler.Untraceable as refusal:
        return Finding("untraceable", str(refusal))
    eager = results.leaves(module(*copy.deepcopy(inputs)))
    trace = trace.with_strides([torch.as_tensor(leaf).stride() for leaf in eager])
    return finding(trace, backend, seed, lambda built: difference(built, module, inputs, run))


def finding(trace: compiler.Trace, backend: str, seed: int, test: Callable[[compiler.Built], str | None]) -> Finding:
    chance = random.Random(seed)
    # With one multiprocessor to fill, a small program gets the fusions that a large one would.
    target = detect("cpu") if backend == "c" else replace(H100, cores=chance.choice([1, H100.cores]))
    strategies = compiler.strategies(trace, target, tolerance=0.0)
    seeds = [knobs for each in strategies for knobs in each.seeds if knobs.get("arithmetic") != "f16"]
    built = compiler.build(trace, target, chance.choice(seeds or strategies[0].seeds))
    left = frozenset(built.fallback_ops)
    names = (str(node.target) for node in trace.exported.program.graph.nodes if node.meta.get("val") is not None)
    lowered = frozenset(name for name in names if name.startswith("aten.")) - left - {*built.library_ops}
    note = test(built)
    if note and any(name.startswith(("aten.topk", "aten.sort")) for name in lowered):
        with _StableOrders():
            note = test(built)
    return Finding("wrong" if note else "left" if left else "lowered", note or "", lowered, left)


class _StableOrders(TorchDispatchMode):
    """Eager may give equal values in any order, and a kernel keeps theirs."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in (torch.ops.aten.topk.default, torch.ops.aten.sort.default, torch.ops.aten.sort.stable):
            given = named_arguments(func, args, kwargs or {})
            dim, descending = given["dim"], given.get("largest", given.get("descending"))
            for own, stable in zip(result, args[0].sort(dim=dim, descending=descending, stable=True), strict=True):
                own.copy_(stable.narrow(dim, 0, own.shape[dim]) if own.ndim else stable)
        return result


def difference(built: compiler.Built, module: nn.Module, inputs: Sequence[Any], run: Run) -> str | None:
    def kernel(twin: nn.Module, *given: Any) -> Any:
        return coverage.call(built, twin, given, lambda *tensors: run(built.source, [*tensors]))

    return between(module, kernel, inputs)


@torch.no_grad()
def between(module: nn.Module, kernel: Callable[..., Any], inputs: Sequence[Any]) -> str | None:
    """`kernel` takes a copy of the module, and then the inputs."""
    (shape, wanted), (found_shape, found) = (_outcome(call, module, inputs) for call in (nn.Module.__call__, kernel))
    if found_shape != shape:
        return f"it returns {found_shape}, and eager {shape}"
    for (name, one), other in zip(wanted.items(), found.values(), strict=True):
        if _layout(one) != _layout(other):
            return f"{name} is {_layout(other)}, and in eager {_layout(one)}"
    for pair in itertools.combinations(wanted, 2):
        ours, theirs = (_relation(*map(side.__getitem__, pair)) for side in (found, wanted))
        if ours != theirs:
            return f"{pair[0]} and {pair[1]} are {ours}, and in eager {theirs}"

    gaps = {name: _gap(found[name], value) for name, value in wanted.items()}
    allowed = {name: _floor(value) for name, value in wanted.items()}
    reruns = _reruns(module, inputs)
    while wrong := next((name for name in gaps if (gaps[name] > allowed[name]).any()), None):
        if (rerun := next(reruns, None)) is None:
            at = int((gaps[wrong] - allowed[wrong]).nan_to_num(0).argmax())
            got, right = (_wide(side[wrong]).flatten()[at].item() for side in (found, wanted))
            return f"element {at} of {wrong} is {got}, and in eager {right}"
        for name, value in wanted.items():
            if rerun[name].shape == value.shape:
                allowed[name] = allowed[name].maximum(_floor(value) + 4 * _gap(rerun[name], value))
    return None


def _outcome(call: Callable[..., Any], module: nn.Module, inputs: Sequence[Any]) -> tuple[str, dict[str, Tensor]]:
    """The outline of the result of one call on copies, and all the tensors that it returns or may have changed."""
    module, inputs = copy.deepcopy((module, inputs))
    result = call(module, *inputs)
    tensors = {f"result {place}": torch.as_tensor(leaf) for place, leaf in enumerate(results.leaves(result))}
    tensors |= {f"input {place}": leaf for place, leaf in enumerate(tree_leaves(inputs)) if isinstance(leaf, Tensor)}
    return results.outline(result), tensors | dict(module.named_buffers())


def _layout(tensor: Tensor) -> str:
    strides = [step if size > 1 and tensor.numel() else "_" for size, step in zip(tensor.shape, tensor.stride())]  # noqa: B905
    return f"{tensor.dtype}{list(tensor.shape)} by {strides} on {tensor.device.type}"


def _relation(one: Tensor, other: Tensor) -> str:
    if not (one.numel() and other.numel()) or one.untyped_storage().data_ptr() != other.untyped_storage().data_ptr():
        return "apart"
    return "one tensor" if one is other else f"views {other.data_ptr() - one.data_ptr()} bytes apart"


def _is_inexact(tensor: Any) -> TypeGuard[Tensor]:
    return isinstance(tensor, Tensor) and (tensor.is_floating_point() or tensor.is_complex())


def _wide(tensor: Tensor) -> Tensor:
    """A copy."""
    dtype = torch.complex128 if tensor.is_complex() else torch.float64 if _is_inexact(tensor) else tensor.dtype
    return tensor.to(dtype, copy=True)


def _gap(found: Tensor, wanted: Tensor) -> Tensor:
    """Infinite where integers, infinities or NaNs differ."""
    found, wanted = _wide(found), _wide(wanted)
    same = (found == wanted) | (found.isnan() & wanted.isnan())
    apart = (found - wanted).abs().nan_to_num(torch.inf, torch.inf) if _is_inexact(found) else torch.inf
    return torch.where(same, 0.0, apart)


def _size(tensor: Tensor) -> Tensor:
    return _wide(tensor).abs().nan_to_num(0, 0, 0)


def _largest(tensor: Tensor) -> float:
    return float(_size(tensor).max()) if tensor.numel() else 0.0


def _floor(value: Tensor) -> Tensor:
    if not _is_inexact(value) or value.element_size() == 1:
        return torch.zeros(value.shape, dtype=torch.float64, device=value.device)
    limits = torch.finfo(value.dtype)
    tiny = max(limits.tiny * limits.eps, 2.0**-126)  # GPUs flush float32's subnormals
    return _size(value) * limits.eps + 8 * min(limits.eps, _EPSILON) * _largest(value) + tiny


def _reruns(module: nn.Module, inputs: Sequence[Any]) -> Iterator[dict[str, Tensor]]:
    def call(seed: int, twin: nn.Module, *given: Any) -> Any:
        with _Rounding(seed):
            return twin(*given)

    for seed in range(_RERUNS):
        with suppress(RuntimeError, IndexError):  # the errors may leave an op's domain
            yield _outcome(partial(call, seed), module, inputs)[1]


class _Rounding(TorchDispatchMode):
    """Moves each float that differs from its float64 value by a few ulps. A cast is meant, so it is left alone."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._random = torch.Generator().manual_seed(seed)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__.removesuffix("_")
        operands = [leaf for leaf in tree_leaves((args, kwargs)) if _is_inexact(leaf)]
        if func.is_view or (name in _CASTS and args[-1] is not True):  # but for index_put's sums
            return func(*args, **kwargs)
        truths, scale = None, max(map(_largest, operands), default=0.0)
        with suppress(RuntimeError, TypeError):  # not every op takes float64
            wide_args, wide_kwargs = tree_map_only(Tensor, _wide, (args, kwargs))
            if name in _SUMS and (dtype := kwargs.get("dtype")) and dtype.is_floating_point:
                wide_args, wide_kwargs = (_wide(args[0].to(dtype)), *args[1:]), kwargs | {"dtype": None}
            truths = tree_leaves(func(*wide_args, **wide_kwargs))
        result = func(*args, **kwargs)
        for place, value in enumerate(tree_leaves(result)):
            if _is_inexact(value) and value.element_size() > 1 and value.numel():
                rounded = _gap(value, truths[place]) > 0 if truths else torch.ones_like(value, dtype=torch.bool)
                if name not in _BASIC and (not operands or (truths and truths[place].dtype == value.dtype)):
                    rounded = torch.ones_like(rounded) if value.ne(value.real.round()).any() else rounded
                own = _gap(value, truths[place]).nan_to_num(0, 0) if truths else torch.zeros(())
                self._move(value, rounded if torch.Tag.pointwise in func.tags else rounded.any(), own, name, scale)
        given = named_arguments(func, args, kwargs)
        for value in filter(_is_inexact, map(given.get, STATISTICS) if given.get("training") else ()):
            batch_error = torch.tensor(torch.finfo(value.dtype).eps * scale)  # the batch's mean is rounded first
            self._move(value, torch.ones(()), batch_error, name, scale)
        return result

    def _move(self, value: Tensor, rounded: Tensor, own: Tensor, name: str, scale: float) -> None:
        """Any but the basic ops may cancel inside, so its error also follows the size of its operands."""
        epsilon = torch.finfo(value.dtype).eps
        error = own + _size(value) * max(epsilon, 2 * _EPSILON if epsilon >= _EPSILON else 0)
        if name not in _BASIC:
            error = error + 2 * min(epsilon, _EPSILON) * max(scale, _largest(value))
        noise = torch.empty(value.shape, dtype=torch.float64).uniform_(-1, 1, generator=self._random).to(value.device)
        value.copy_(_wide(value) + noise * error * rounded)
