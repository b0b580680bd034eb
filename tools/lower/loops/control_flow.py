"""torch's `scan` and `associative_scan` as Python loops, which are then rolled like any other."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib import import_module
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

_tracing = threading.local()
_replacing = threading.Lock()


@contextmanager
def as_loops(around: Callable[[], Any]) -> Iterator[None]:
    """Within it, on this thread, each such loop runs under the context `around()`. No mode of torch's would see it."""
    with ExitStack() as undo:
        if _replacing.acquire(blocking=False):
            undo.callback(_replacing.release)
            _replace(undo)
        _tracing.around = around
        undo.callback(delattr, _tracing, "around")
        yield


def _replace(undo: ExitStack) -> None:
    def put(owner: Any, name: str, value: Any) -> None:
        undo.callback(setattr, owner, name, getattr(owner, name, None))
        setattr(owner, name, value)

    serial, parallel = (import_module(f"torch._higher_order_ops.{name}") for name in ("scan", "associative_scan"))
    put(serial, "_maybe_compile_and_run_fn", partial(_either, _scan, serial._maybe_compile_and_run_fn))
    # Users import this one by name, and it may refuse a CPU's tensors before it calls anything that can be replaced.
    function = parallel.associative_scan
    original = FunctionType(function.__code__, function.__globals__, None, function.__defaults__)
    put(parallel, "_hotloop_hook", partial(_either, _associative_scan, original))
    put(function, "__code__", (lambda *args, **kwargs: globals()["_hotloop_hook"](*args, **kwargs)).__code__)


def _either(loop: Callable[..., Any], original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not hasattr(_tracing, "around"):
        return original(*args, **kwargs)
    with _tracing.around():
        return loop(*args, **kwargs)


def _scan(_run: Any, combine: Callable[..., Any], init: list[Tensor], xs: list[Tensor]) -> tuple[Any, Any]:
    """torch has flattened the arguments, and put the steps first and in order."""
    carry, results = init, []
    for step in range(xs[0].shape[0]):
        carry, result = combine(*pytree.tree_leaves(carry), *(x[step] for x in xs))
        results.append(result)
    return carry, pytree.tree_map(lambda *each: None if each[0] is None else torch.stack(each), *results)


def _associative_scan(
    combine_fn: Callable[..., Any], xs: Any, dim: int, reverse: bool = False, combine_mode: str = "pointwise"
) -> Any:
    """The first step is like the others, but drops what it combines."""
    (leaves, structure), results = pytree.tree_flatten(xs), []
    dim, order = dim % leaves[0].ndim, slice(None, None, -1 if reverse else 1)
    steps = range(leaves[0].shape[dim])[order]
    is_first = torch.arange(len(steps), device=leaves[0].device) == steps[0]
    state = [x.select(dim, steps[0]).detach() for x in leaves]
    for step in steps:
        new, first = [x.select(dim, step) for x in leaves], is_first[step]
        combined = pytree.tree_leaves(combine_fn(structure.unflatten(state), structure.unflatten(new)))
        state = [torch.where(first, *pair) for pair in zip(new, combined, strict=True)]
        results.append(state)
    return structure.unflatten([torch.stack(each[order]).movedim(0, dim) for each in zip(*results, strict=True)])
