"""hotloop.optimize, for Python."""

import importlib.util
import linecache
import os
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from pydantic import Field

from hotloop.agents.search.folders import RUNS
from hotloop.agents.search.loading import capture_guarded, in_time, name_of
from hotloop.agents.search.result import Result
from hotloop.agents.search.size_range import search_any
from hotloop.agents.search.workbench import Workbench
from hotloop.memory.files import storage_errors
from hotloop.settings import load_settings
from hotloop.tasks import Task, from_live
from hotloop.tasks.arguments import tensors_in
from hotloop.tools.judge.certificate import read_text


class Optimized(Result):
    load: Callable[[], Callable[..., Any]] = Field(exclude=True, repr=False)

    @cached_property
    def module(self) -> Callable[..., Any]:
        """The original, unless the status is `improved`. A model's code first runs outside the sandbox here."""
        return self.load()


def optimize(
    module_or_fn: Callable[..., Any],
    inputs: Sequence[Any],
    *,
    dims: Mapping[str, tuple[int, int]] | None = None,
    axes: Sequence[Mapping[int, str] | None] = (),
    start_from: str | os.PathLike[str] | None = None,
    out: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Optimized:
    """Looks for a faster kernel for `module_or_fn(*inputs)`. Options are the command's flags, such as effort="quick".

    The device, dtypes and mode are those of the arguments, unless options name others. Bad input raises TaskError.
    With `dims={"seq": (1, 8192)}` and `axes=[{1: "seq"}]`, one op serves every such size of the first input's axis 1.
    `backward=True` also gives the op a backward pass. It is the default when an input requires a gradient.
    """
    started = time.monotonic()
    settings = load_settings(lambda name: f"the argument {name}", **options)
    if options.get("backward") is None and not (settings.frozen_weights or settings.cuda_graphs):
        trains = any(tensor.requires_grad for tensor in tensors_in(inputs))
        settings = settings.model_copy(update={"backward": settings.backward or trains})
    own_kernel = read_text(Path(start_from)) if start_from else None
    folder = Path(out) if out else None
    # The certificate refers to the tensors, so they stay with the results.
    placed: dict[str, Any] = {key: options.get(key) for key in ("device", "dtype", "mode")}
    placed |= {"backward": settings.backward, "autocast": settings.autocast}
    capture = partial(from_live, module_or_fn, inputs, folder or RUNS, dims=dims, axes=axes, **placed)
    with storage_errors(folder or RUNS):
        task = in_time(partial(capture_guarded, capture, module_or_fn), name_of(module_or_fn), settings, started)
        if isinstance(task, Result):
            return Optimized(**dict(task), load=lambda: module_or_fn)
        settings = settings.model_copy(update={"device": task.device})
        with Workbench(settings) as bench:
            result = search_any(task, settings, bench, folder, None, started, own_kernel)
    if result.kernel is None:
        return Optimized(**dict(result), load=lambda: module_or_fn)
    kernel = Path(result.kernel)
    return Optimized(**dict(result), load=partial(_adopt, kernel, kernel.read_bytes(), task, module_or_fn))


def _adopt(kernel: Path, source: bytes, task: Task, original: Callable[..., Any]) -> Callable[..., Any]:
    """The kernel's module, on the original's own parameters."""
    spec = importlib.util.spec_from_file_location(f"hotloop_kernel_{time.monotonic_ns()}", kernel)
    assert spec and spec.loader
    namespace = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    text = source.decode()  # Triton and torch.save read it back, and the file may be a later run's by now
    linecache.cache[str(kernel)] = (len(text), None, text.splitlines(keepends=True), str(kernel))
    exec(compile(source, kernel, "exec"), vars(namespace))  # a .pyc could be an earlier kernel's
    if hasattr(namespace.ModelNew, "from_module"):
        return namespace.ModelNew.from_module(original)
    module = task.build(task.device, constructor=namespace.ModelNew)
    if isinstance(original, torch.nn.Module):
        module.load_state_dict(original.state_dict(keep_vars=True), assign=True)
    return module
