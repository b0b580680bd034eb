"""hotloop.optimize, for Python."""

import os
import time
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from pydantic import Field

from hotloop import applying
from hotloop.agents.search.folders import RUNS
from hotloop.agents.search.loading import capture_guarded, in_time, name_of
from hotloop.agents.search.options import Options
from hotloop.agents.search.result import Result
from hotloop.agents.search.size_range import search_any
from hotloop.agents.search.workbench import Workbench
from hotloop.memory.files import storage_errors
from hotloop.settings import load_settings
from hotloop.tasks import Task, TaskError, from_live
from hotloop.tasks.arguments import tensors_in
from hotloop.tasks.dims import Ranges
from hotloop.tools.judge.certificate import read_text
from hotloop.tools.models.applied import twin_of
from hotloop.tools.models.example import Example
from hotloop.tools.models.ranges import NamedAxes


class Optimized(Result):
    load: Callable[[], Callable[..., Any]] = Field(exclude=True, repr=False)
    put: Callable[[Any], Any] = Field(lambda model: model, exclude=True, repr=False)

    @cached_property
    def module(self) -> Callable[..., Any]:
        """The original, unless the status is `improved`. A model's code first runs outside the sandbox here."""
        return self.load()

    def apply(self, model: applying.Model) -> applying.Model:
        """Puts the kernels into the model, which keeps its class and its state's names, and returns it."""
        return self.put(applying.checked(model))


def optimize(
    module_or_fn: Callable[..., Any],
    inputs: Sequence[Any] | None = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
    jobs: int | None = None,
    dims: Mapping[str, tuple[int, int]] | None = None,
    axes: NamedAxes = (),
    start_from: str | os.PathLike[str] | None = None,
    out: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Optimized:
    """Looks for a faster kernel for `module_or_fn(*inputs)`. Options are the command's flags, such as effort="quick".

    The device, dtypes and mode are those of the arguments, unless options name others. Bad input raises TaskError.
    With `dims={"seq": (1, 8192)}` and `axes=[{1: "seq"}]`, one op serves every such size of the first input's axis 1.
    `backward=True` also gives the op a backward pass. It is the default when an input requires a gradient.

    With `kwargs`, even empty ones, the module is a whole model that is called as `model(*inputs, **kwargs)`. Each of
    its distinct regions is searched, `jobs` at a time, and `apply` puts the winners into it. With
    `decode=True` the arguments are those of a transformers model's `generate`, which is then what gets faster.
    Its `axes` may go by keyword, and by default `batch` is axis 0 and `seq` is axis 1.
    """
    started = time.monotonic()
    settings = load_settings(lambda name: f"the argument {name}", **options)
    if kwargs is None and inputs is None:
        raise TaskError("give an example call: a list of inputs, or kwargs for a whole model")
    if not isinstance(kwargs, Mapping | None):
        raise TaskError(f"kwargs must be a dict of the model's keyword arguments, not a {type(kwargs).__name__}")
    if options.get("backward") is None and not (settings.frozen_weights or settings.cuda_graphs or settings.decode):
        trains = any(tensor.requires_grad for tensor in tensors_in((inputs, dict(kwargs or {}))))
        settings = settings.model_copy(update={"backward": settings.backward or trains})
    folder = Path(out) if out else None
    if kwargs is not None or inputs is None or settings.decode:
        if start_from:
            raise TaskError("a whole model takes no start_from")
        if dims and settings.decode:
            raise TaskError("decoding has one batch size, and serves a prompt of any length: leave out `dims`")
        args = [inputs] if isinstance(inputs, torch.Tensor) else list(inputs or ())
        model, name = applying.checked(module_or_fn), name_of(module_or_fn)
        call = Example(name, model, args, dict(kwargs or {}), settings.backward, settings.autocast)
        return _whole(call, settings, folder, jobs, dims or {}, axes)
    own_kernel = read_text(Path(start_from)) if start_from else None
    # The certificate refers to the tensors, so they stay with the results.
    placed: dict[str, Any] = {key: options.get(key) for key in ("device", "dtype", "mode")}
    placed |= {"backward": settings.backward, "autocast": settings.autocast}
    placed |= {"dims": dims, "axes": axes}
    capture = partial(from_live, module_or_fn, inputs, folder or RUNS, **placed)
    with storage_errors(folder or RUNS):
        task = in_time(partial(capture_guarded, capture, module_or_fn), name_of(module_or_fn), settings, started)
        if isinstance(task, Result):
            return Optimized(**dict(task), load=lambda: module_or_fn)
        settings = settings.model_copy(update={"device": task.device})
        with Workbench(settings) as bench:
            result = search_any(task, settings, bench, folder, None, started, own_kernel)
    if result.kernel is None:
        return Optimized(**dict(result), load=lambda: module_or_fn)
    kernel, source = Path(result.kernel), Path(result.kernel).read_bytes()
    load = partial(_adopt, kernel, source, task, module_or_fn)
    return Optimized(**dict(result), load=load, put=partial(applying.apply_kernel, kernel, source))


def _whole(
    call: Example, settings: Options, folder: Path | None, jobs: int | None, dims: Ranges, axes: NamedAxes
) -> Optimized:
    from hotloop.agents.models.buckets import optimize_sizes
    from hotloop.display.model_page import write_page

    if settings.device not in (None, call.device):
        raise TaskError(f"{call.name} is on the {call.device}; move it and its inputs, and leave out `device`")
    if given := [name for name in ("dtype", "mode", "frozen_weights", "cuda_graphs") if getattr(settings, name)]:
        raise TaskError(f"a whole model is optimised as it runs, so leave out `{given[0]}`")
    with storage_errors(folder or RUNS):
        result = optimize_sizes(call, dims, axes, settings, folder, jobs=jobs)
    write_page(result)
    plan = applying.read_plan(Path(str(result.folder)))
    put = partial(applying.apply_plan, plan)
    return Optimized(**dict(result), load=lambda: put(twin_of(call.model)), put=put)


def _adopt(kernel: Path, source: bytes, task: Task, original: Callable[..., Any]) -> Callable[..., Any]:
    """The kernel's module, on the original's own parameters."""
    kind = applying.drop_in_class(kernel, source)
    if hasattr(kind, "from_module"):
        return kind.from_module(original)
    module = task.build(task.device, constructor=kind)
    if isinstance(original, torch.nn.Module):
        module.load_state_dict(original.state_dict(keep_vars=True), assign=True)
    return module
