"""The free baselines, as a worker runs them: eager and torch.compile, with cudnn.benchmark and autocast."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch
from torch import nn

from hotloop.tasks import Task
from hotloop.tools.judge.buffers.shared import Slot
from hotloop.tools.judge.results import Effort, Precision
from hotloop.tools.judge.worker.calling import Signature, flat_outputs
from hotloop.tools.judge.worker.step import Step, is_gradient

T = TypeVar("T")

BENCHMARK = "+cudnn.benchmark"
AUTOCAST = "+autocast"
MASKS = "+masks"  # dropout and samplers take a kernel's numbers. That is slow, so only its values count
_MODES = {"compile": "default", "max-autotune": "max-autotune-no-cudagraphs"}
_MANY_WEIGHTS = 48  # a model with so many has enough kernels to repay the seconds that Inductor's pool takes to start
_MOST_COMPILERS = 8

# torch keeps cuDNN's choices for each thread, whichever way they were made. On one thread, the first of the two
# settings to run would choose for both.
_benchmark_thread = ThreadPoolExecutor(1)


class _OnlyCompiling(Exception):
    """Stops a compiled function before it runs."""


def variant_names(precision: Precision, effort: Effort, compiled: bool, cudnn: bool) -> list[str]:
    names = ["eager"]
    if compiled:
        names += ["compile"] if effort == "quick" else ["compile", "max-autotune"]
    if precision == "half":
        names += [name + AUTOCAST for name in names]
    return names + [name + BENCHMARK for name in names] if cudnn else names


def comparable(task: Task, variant: str) -> str:
    """The variant whose values stand for this one's."""
    return "eager" + "".join(f"+{each}" for each in variant.split("+")[1:]) + MASKS if task.seeded else variant


def under(variant: str, job: Callable[[], T]) -> T:
    """Does the job with the variant's cuDNN setting, and without autograd unless a step turns it on."""
    job = torch.no_grad()(job)
    if BENCHMARK not in variant:
        return job()
    torch.backends.cudnn.benchmark = True
    try:
        return _benchmark_thread.submit(job).result()
    finally:
        torch.backends.cudnn.benchmark = False


@contextlib.contextmanager
def _on_many_cores(wanted: bool) -> Iterator[None]:
    """The pool starts while Dynamo traces, and is gone before anything is timed."""
    if not wanted:
        yield
        return
    from torch._inductor import async_compile

    with torch._inductor.config.patch(compile_threads=min(len(os.sched_getaffinity(0)), _MOST_COMPILERS)):
        try:
            async_compile.AsyncCompile.wakeup()
            yield
        finally:
            async_compile.shutdown_compile_workers()


class Variants:
    def __init__(self, module: nn.Module, signature: Signature, device: str) -> None:
        torch.compiler.reset()
        self._module = module
        self._signature = signature
        self._device = device
        self._compiled: dict[str, Callable[..., Any]] = {}
        self._only_compiling = False
        self._is_deep = device == "cuda" and len(signature.state) >= _MANY_WEIGHTS

    def function(self, variant: str, outputs: Sequence[Slot]) -> Callable[..., Any]:
        name = variant.replace(BENCHMARK, "").removesuffix(MASKS)
        kind = name.replace(AUTOCAST, "")
        if kind != "eager" and name not in self._compiled:
            self._compiled[name] = torch.compile(self._module, mode=_MODES[kind], dynamic=False)
        inner = self._compiled.get(name, self._module)
        if AUTOCAST not in name:
            return inner
        outputs = [slot for slot in outputs if not is_gradient(slot)]

        def in_half(*inputs: Any) -> Any:
            with self._autocast(name):
                results = flat_outputs(inner(*inputs), self._device)
            return [result.to(slot.torch_dtype) for result, slot in zip(results, outputs, strict=True)]

        return in_half

    def compile_ahead(self, variant: str) -> None:
        """Default torch.compile with no device time and no memory for inputs, so that it needs no lock.

        The inputs point at nothing, so nothing may run. A model that does not compile as one graph would run in
        part: it is left to `function`. A backward pass, which torch would compile at its first call, is compiled too.
        """
        from torch._inductor.compile_fx import compile_fx

        def inductor(graph: torch.fx.GraphModule, examples: list[Any]) -> Callable[..., Any]:
            with torch._functorch.config.patch(force_non_lazy_backward_lowering=True):
                compiled: Any = compile_fx(graph, examples)

            def run(*arguments: Any) -> Any:
                if self._only_compiling:
                    raise _OnlyCompiling
                return compiled(*arguments)

            return run

        anchor = torch.empty(16, device=self._device)
        storage: Any = torch._C._construct_storage_from_data_pointer
        hollow = [slot.over(storage(anchor.data_ptr(), anchor.device, slot.nbytes)) for slot in self._signature.inputs]
        function = torch.compile(self._module, backend=inductor, fullgraph=True, dynamic=False)
        self._only_compiling = True
        try:
            with torch.no_grad(), self._autocast(variant), _on_many_cores(self._is_deep):
                Step(function, self._signature, hollow, {}, self._device).forward()
        except _OnlyCompiling:
            self._compiled[variant] = function
        except Exception:  # a real failure comes again in `function`, and is reported from there
            return
        finally:
            self._only_compiling = False

    def _autocast(self, variant: str) -> contextlib.AbstractContextManager[Any]:
        return torch.autocast(self._device, torch.bfloat16) if AUTOCAST in variant else contextlib.nullcontext()
