"""Triton launches as they are made, on a GPU or in the interpreter."""

import ast
import functools
import inspect
import itertools
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from torch import Tensor

from hotloop.tools.partition import Unfit, digest_of
from hotloop.tools.replay.recording import Constant, Grid, RecordedLaunch, View
from hotloop.tools.replay.storages import Storages, over

MOST_BLOCKS = 3
SMALLEST_BLOCK, LARGEST_BLOCK = 16, 1 << 16


def intercept(handler: Callable[..., Any]) -> None:
    """Each launch becomes handler(run, kernel, args, kwargs, grid), after any autotuner has chosen its settings."""
    from triton.runtime.interpreter import InterpretedFunction
    from triton.runtime.jit import JITFunction

    def wrap(plain: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(plain)
        def run(kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
            launch = functools.partial(plain, kernel, *args, grid=grid, warmup=warmup, **kwargs)
            return launch() if warmup else handler(launch, kernel, args, kwargs, grid)

        return run

    for kind in (JITFunction, InterpretedFunction):
        kind.run = wrap(kind.run)


@dataclass(frozen=True)
class TritonCall:
    kernel: Any
    arguments: dict[str, Any]
    options: dict[str, Any]
    grid: Grid

    @classmethod
    def bind(cls, kernel: Any, args: Sequence[Any], kwargs: Mapping[str, Any], grid: Any) -> Self:
        defaults, _ = _parameters(kernel.fn)
        arguments = defaults | dict(zip(defaults, args, strict=False))
        arguments |= {name: value for name, value in kwargs.items() if name in defaults}
        options = {name: value for name, value in kwargs.items() if name not in defaults}
        return cls(kernel, arguments, options, tuple(map(int, grid(arguments) if callable(grid) else grid)))

    @property
    def tensors(self) -> list[Tensor]:
        return [value for value in self.arguments.values() if isinstance(value, Tensor)]

    @property
    def facts(self) -> tuple[Any, ...]:
        """All that a variant may count on: everything but the values of tensors and of run-time floats."""
        _, constexprs = _parameters(self.kernel.fn)
        facts: list[Any] = [self.grid, repr(self.options)]
        storages: dict[int, int] = {}
        for name, value in self.arguments.items():
            if isinstance(value, Tensor):
                shared = storages.setdefault(value.untyped_storage().data_ptr(), len(storages))
                facts.append((value.dtype, value.shape, value.stride(), value.is_cuda, value.data_ptr() % 16, shared))
            elif type(value) is float and name not in constexprs:
                facts.append(float)
            else:
                facts.append(repr(value) if _is_constant(value) else type(value))
        return tuple(facts)

    def key(self, source: str) -> str:
        return digest_of(source, self.facts)

    def encode(self, storages: Storages) -> dict[str, View | Constant]:
        return {name: _encode(name, value, storages) for name, value in self.arguments.items()}

    def describe(self, grid: Any) -> RecordedLaunch:
        if not all(isinstance(value, bool | int | str | None) for value in self.options.values()):
            raise Unfit(f"its options, {self.options}, cannot be stored")
        blocks = dict(itertools.islice(self._blocks(), MOST_BLOCKS))
        grids = {}
        for sizes in itertools.product(*blocks.values()):
            if found := self._grid_for(grid, dict(zip(blocks, sizes, strict=True))):
                grids[",".join(map(str, sizes))] = found
        return RecordedLaunch(
            entry=self.kernel.fn.__name__,
            grid=self.grid,
            options=self.options,
            blocks=blocks,
            grids=grids,
            interpreted=type(self.kernel).__name__ == "InterpretedFunction",
        )

    def _blocks(self) -> Iterator[tuple[str, list[int]]]:
        for name in _parameters(self.kernel.fn)[1]:
            size = self.arguments[name]
            is_power_of_two = type(size) is int and size > 0 and size.bit_count() == 1
            if is_power_of_two and re.search("block|tile", name, re.IGNORECASE):
                near = [size * 2**step // 8 for step in range(7)]
                yield name, [each for each in near if min(size, SMALLEST_BLOCK) <= each <= max(size, LARGEST_BLOCK)]

    def _grid_for(self, grid: Any, sizes: dict[str, int]) -> Grid | None:
        """A tuple does not say how it was computed. A wrong guess gives a wrong result, which is rejected."""
        if callable(grid):
            try:
                return tuple(map(int, grid(self.arguments | sizes)))
            except Exception:  # the program's function need not take sizes that the program never gives it
                return None
        lengths = [value for name, value in self.arguments.items() if type(value) is int and name not in sizes]
        lengths += [length for tensor in self.tensors for length in (tensor.numel(), *tensor.shape)]
        axes, free = list(self.grid), list(range(len(self.grid)))
        for name, size in sizes.items():
            fits = ((axis, n) for axis in free for n in lengths if math.ceil(n / self.arguments[name]) == axes[axis])
            if fit := next(fits, None):
                axes[fit[0]] = math.ceil(fit[1] / size)
                free.remove(fit[0])
        return tuple(axes)


def decode(arguments: Mapping[str, View | Constant], storages: Sequence[Tensor]) -> dict[str, Any]:
    import triton.language as tl

    readers: dict[str, Callable[[str], Any]] = {"literal": ast.literal_eval, "float": float, "dtype": tl.dtype}
    return {
        name: over(value, storages) if isinstance(value, View) else readers[value.kind](value.text)
        for name, value in arguments.items()
    }


@functools.cache
def _parameters(function: Callable[..., Any]) -> tuple[dict[str, Any], tuple[str, ...]]:
    """Their defaults, and which of them are compile-time constants."""
    parameters = inspect.signature(function).parameters
    constexprs = tuple(name for name, each in parameters.items() if "constexpr" in str(each.annotation))
    return {name: each.default for name, each in parameters.items()}, constexprs


def _is_constant(value: Any) -> bool:
    if type(value) is tuple:
        return all(type(item) in (bool, int, str) for item in value)
    kind = type(value)
    ours = kind.__module__.startswith("triton") and kind.__name__ in ("dtype", "constexpr")
    return ours or kind in (bool, int, float, str, type(None))


def _encode(name: str, value: Any, storages: Storages) -> View | Constant:
    if isinstance(value, Tensor):
        return storages.view(value)
    if type(value).__name__ == "constexpr":
        value = value.value
    if not _is_constant(value):
        raise Unfit(f"its argument {name} is a {type(value).__name__}, which cannot be stored")
    if type(value).__name__ == "dtype":
        return Constant(kind="dtype", text=value.name)
    return Constant(kind="float" if type(value) is float else "literal", text=repr(value))
