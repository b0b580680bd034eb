"""Runs one function of a program through Dynamo, whose guards decide when a graph stands for a call."""

import functools
import logging
import warnings
from collections.abc import Callable
from typing import Any

from hotloop.tools.replay.hooks import Function

MOST_GRAPHS = 32  # of one function. Further shapes run its own code

_SETTINGS = {
    "recompile_limit": 2 * MOST_GRAPHS,
    "suppress_errors": True,  # a bug of Dynamo's must not end the program
    "trace_numpy": False,  # or NumPy's random numbers would come from torch
}

Backend = Callable[[Any], Function]


def captured(function: Function, backend: Backend) -> Function:
    """Nothing is imported before the first call: a function may be defined before torch is, or inside torch."""
    runner: Function | None = None
    target, graphs = _traceable(function), 0

    def counting(graph: Any, inputs: list[Any]) -> Function:
        import torch

        nonlocal runner, graphs
        graphs += 1
        if graphs >= MOST_GRAPHS:
            runner = torch._dynamo.run(target)
        return backend(graph)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        import torch

        nonlocal runner
        if torch.compiler.is_compiling():  # as part of a larger region, or of the program's own torch.compile
            return function(*args, **kwargs)
        if runner is None:
            _hush_dynamo()
            runner = torch.compile(target, backend=counting, dynamic=False)
        with torch._dynamo.config.patch(_SETTINGS):
            return runner(*args, **kwargs)

    return call


def _traceable(function: Function) -> Function:
    """Dynamo starts no trace in torch's own files, though it follows a call into them."""
    if not function.__globals__.get("__name__", "").startswith("torch."):
        return function

    def enter(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    enter.__code__ = enter.__code__.replace()  # Dynamo keeps its graphs, and their count, by code object
    return enter


@functools.cache
def _hush_dynamo() -> None:
    """What Dynamo has to say about a function that the program never asked it to compile is not the program's."""
    import torch._dynamo  # noqa: F401 (sets its loggers' levels)

    logging.getLogger("torch._dynamo").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module=r"torch\._dynamo")
