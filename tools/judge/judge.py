"""The judge of one device."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cached_property

import torch

from hotloop.tasks import Task
from hotloop.tools.judge.bench import Bench, Terms
from hotloop.tools.judge.certificate import Certificate
from hotloop.tools.judge.results import Effort, JudgeError, Precision, Sandbox
from hotloop.tools.judge.timing.lock import lock_for
from hotloop.tools.judge.timing.rivals import Rival
from hotloop.tools.judge.trial import Trial
from hotloop.tools.judge.worker.remote import Workers
from hotloop.tools.target import Device, Target, detect


def check_graphs(device: Device, cuda_graphs: bool) -> None:
    if cuda_graphs and device != "cuda":
        raise JudgeError("CUDA graphs need an NVIDIA GPU, and the device is the CPU: leave out --cuda-graphs")


class Judge(AbstractContextManager["Judge"]):
    """Serves many tasks in turn, from one thread at a time. Workers start at once, so create it early.

    `timeout_s` bounds a candidate's import and each of its calls, compilation included.
    """

    def __init__(self, device: Device, sandbox: Sandbox = "auto", timeout_s: float = 240.0) -> None:
        if device == "cuda" and (not torch.cuda.is_available() or torch.version.hip):
            raise JudgeError("torch sees no NVIDIA GPU here; use --device cpu")
        self.device = device
        self._timeout_s = timeout_s
        self._workers = Workers(device, sandbox)
        self._lock = lock_for(device)

    @cached_property
    def target(self) -> Target:
        return detect(self.device)

    @property
    def gpu_seconds(self) -> float:
        """How long this judge has held the device."""
        return self._lock.held_s

    def alone(self) -> AbstractContextManager[None]:
        """Keeps the device from one verdict to the next. Other processes wait."""
        return self._lock.hold()

    def open(
        self,
        task: Task,
        precision: Precision = "match",
        effort: Effort = "quick",
        seed: int = 0,
        frozen_weights: bool = False,
        *,
        compiled: bool = True,
        cuda_graphs: bool = False,
        own_kernel: str | None = None,
        meanwhile: Callable[[], object] | None = None,
        rivals: Sequence[Rival] = (),
        compiled_by: float = math.inf,
    ) -> Trial:
        """Times the baselines. Close the trial before opening the next.

        Without `compiled`, only eager baselines run. `own_kernel` is the source of a kernel to beat as well.
        With `cuda_graphs`, kernels and baselines are timed as replays of CUDA graphs.
        `meanwhile` is called on this thread while a worker runs torch.compile. `rivals` compile then too.
        torch.compile is dropped, with a warning, if it is still compiling at `compiled_by`, by time.monotonic.
        """
        check_graphs(self.device, cuda_graphs)
        if cuda_graphs and task.gradients:
            raise JudgeError("a backward pass is not timed as a CUDA graph: leave out --cuda-graphs")
        terms = Terms(precision, effort, seed, frozen_weights, compiled, cuda_graphs, compiled_by)
        bench = Bench(task, terms, self.device, self._workers, self._lock)
        trial = Trial(bench, self.target, self._timeout_s)

        def while_compiling() -> None:
            trial.invited = trial.invite(rivals)
            if meanwhile:
                meanwhile()

        try:
            bench.prepare(while_compiling)
            if own_kernel is not None:
                trial.enter_own_kernel(own_kernel)
        except BaseException:
            trial.close()
            raise
        return trial

    def recheck(self, old: Certificate) -> Certificate:
        """Judges a certificate's kernel again, here and now, on the same terms. Its task runs as trusted code."""
        old.check_hashes()
        compiled = any(entry.name == "compile" for entry in old.baselines.entries)
        terms = (old.precision, old.effort, old.seed, old.frozen_weights)
        with self.open(old.task, *terms, compiled=compiled, cuda_graphs=old.cuda_graphs) as trial:
            return trial.certify(old.kernel)

    def close(self) -> None:
        self._workers.close()
        self._lock.close()

    def __exit__(self, *exception: object) -> None:
        self.close()
