"""Runs torch's `scan` and `associative_scan` as ordinary ops, which can be watched, widened to float64 and traced."""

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

_here = threading.local()
_lock, _undo = threading.Lock(), ExitStack()
_users: list[object] = []  # of torch's functions as they are replaced, on all threads


def in_a_loop(combine: Callable[..., Any], init: list[Tensor], xs: list[Tensor]) -> tuple[Any, Any]:
    """For `scan`, once torch has flattened its arguments, and put the steps first and in order."""
    carry, results = init, []
    for step in range(xs[0].shape[0]):
        carry, result = combine(*pytree.tree_leaves(carry), *(x[step] for x in xs))
        results.append(result)
    return carry, pytree.tree_map(lambda *each: None if each[0] is None else torch.stack(each), *results)


@contextmanager
def replaced(scan: Callable[..., Any] = in_a_loop, associative: Callable[..., Any] | None = None) -> Iterator[None]:
    """On this thread. `associative` gets the function, the tensors, `dim` and `reverse`. Without it, the mode is
    `generic`."""
    outer, _here.functions = getattr(_here, "functions", None), (scan, associative)
    with _lock:
        if not _users:
            _replace()
        _users.append(scan)
    try:
        yield
    finally:
        _here.functions = outer
        with _lock:
            _users.pop()
            if not _users:
                _undo.close()


def _replace() -> None:
    def put(owner: Any, name: str, value: Any) -> None:
        _undo.callback(setattr, owner, name, getattr(owner, name, None))
        setattr(owner, name, value)

    serial, parallel = (import_module(f"torch._higher_order_ops.{name}") for name in ("scan", "associative_scan"))
    put(serial, "_maybe_compile_and_run_fn", partial(_scan, serial._maybe_compile_and_run_fn))
    # Users import this one by name, and it may refuse a meta tensor before it calls anything that can be replaced.
    function = parallel.associative_scan
    original = FunctionType(function.__code__, function.__globals__, None, function.__defaults__)
    parallel.__dict__["_hotloop_hook"] = partial(_associative_scan, original)
    put(function, "__code__", (lambda *args, **kwargs: globals()["_hotloop_hook"](*args, **kwargs)).__code__)


def _scan(original: Callable[..., Any], run: Any, *arguments: Any) -> Any:
    functions = getattr(_here, "functions", None)
    return functions[0](*arguments) if functions else original(run, *arguments)


def _associative_scan(
    original: Callable[..., Any],
    combine_fn: Any,
    xs: Any,
    dim: int,
    reverse: bool = False,
    combine_mode: str = "pointwise",
) -> Any:
    if not (functions := getattr(_here, "functions", None)):
        return original(combine_fn, xs, dim, reverse, combine_mode)
    return (functions[1] or partial(original, combine_mode="generic"))(combine_fn, xs, dim, reverse)
