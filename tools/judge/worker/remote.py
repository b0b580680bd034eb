"""The judge's end of its workers: where each kind of code runs, and how its answers are parsed as mere claims."""

import hashlib
import threading
import time
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from hotloop.sandbox import Pool, SandboxError, Worker, WorkerFault, choose_runner
from hotloop.tools.judge.buffers.shared import Arena
from hotloop.tools.judge.results import JudgeError, Outcome, Rejected, Sandbox
from hotloop.tools.judge.worker.messages import Failed, WorkerSetup

Answer = TypeVar("Answer", bound=BaseModel)

_FAULTS: dict[str, Outcome] = {"timeout": "timeout", "memory": "memory"}

_ENTRY = "hotloop.tools.judge.worker.entry:handle"


class Remote:
    def __init__(self, worker: Worker, outputs: str, timeout_s: float) -> None:
        self.worker = worker
        self.outputs = outputs  # the name of the one arena of results that it may see
        self.timeout_s = timeout_s
        self.attached: set[str] = set()
        self.cached_bytes = 0
        self.graph: tuple[str, str] | None = None  # the variant that it holds as a CUDA graph, and for which weights
        self.wall_us = 0.0  # of the last call, by the judge's clock

    def replace(self, worker: Worker) -> None:
        self.worker, self.attached, self.cached_bytes, self.graph = worker, set(), 0, None

    def open(self, setup: WorkerSetup, source: str | None = None) -> None:
        self.graph = None
        if source is not None:
            name = f"kernel_{hashlib.sha256(source.encode()).hexdigest()[:12]}.py"
            try:
                setup = setup.model_copy(update={"path": self.worker.put(name, source)})
            except WorkerFault as fault:
                raise Rejected("crash", str(fault)) from None
        self.tell("open", **setup.model_dump())

    def attach(self, role: str, arena: Arena) -> None:
        if role not in self.attached:
            self.tell("attach", [arena.fd], role=role, slots=[slot.model_dump() for slot in arena.slots])
            self.attached.add(role)

    def release(self, arenas: bool) -> None:
        """A worker that cannot let go of its memory is ended."""
        if self.worker.alive and (self.cached_bytes or (arenas and self.attached)):
            try:
                self.tell("release", arenas=arenas)
            except Rejected:
                self.worker.close()
        self.cached_bytes = 0
        if arenas:
            self.attached.clear()
            self.graph = None

    def ask(self, answer: type[Answer], operation: str, /, **arguments: Any) -> Answer:
        return self._parse(answer, self.tell(operation, **arguments))

    def tell(self, operation: str, fds: Sequence[int] = (), /, **arguments: Any) -> dict[str, Any]:
        start = time.perf_counter()
        try:
            reply = self.worker.call({"do": operation, **arguments}, fds, self.timeout_s)
        except WorkerFault as fault:
            raise Rejected(_FAULTS.get(fault.kind, "crash"), str(fault)) from None
        self.wall_us = (time.perf_counter() - start) * 1e6
        if "failed" in reply:
            failure = self._parse(Failed, reply)
            if failure.failed == "crash":
                self.worker.close()
            raise Rejected(failure.failed, failure.reason)
        return reply

    def _parse(self, answer: type[Answer], reply: dict[str, Any]) -> Answer:
        try:
            return answer.model_validate(reply)
        except ValidationError as error:
            first = error.errors()[0]
            raise Rejected("invalid", f"the worker's report is impossible: {first['loc']}: {first['msg']}") from None


class Workers:
    """Two plain workers last from task to task: one for baselines and one for our compiler's kernels. Any other
    kernel gets a fresh worker, in the sandbox unless it is trusted.
    """

    def __init__(self, device: str, sandbox: Sandbox, entry: str | None = None) -> None:
        """Workers with another `entry` than the judge's start only when they are asked for."""
        self._device = device
        self._sandbox = sandbox
        preload = () if entry else ("hotloop.tools.judge.worker.preload",)
        self._pool = partial(Pool, entry=entry or _ENTRY, device=device, warm=0 if entry else 1, preload=preload)
        self._plain = self._pool(choose_runner("none", device))
        self._pools = [self._plain]
        self._kept: dict[str, Worker] = {}
        self._closing: list[threading.Thread] = []

    @cached_property
    def _confined(self) -> Pool:
        """Only on first use: a run without a model needs no sandbox."""
        runner = choose_runner(self._sandbox, self._device)
        self._pools.append(self._pool(runner, share_caches=False))
        return self._pools[-1]

    def kept(self, role: str) -> Worker:
        if role not in self._kept or not self._kept[role].alive:
            self._kept[role] = self.fresh(trusted=True)
        return self._kept[role]

    def fresh(self, trusted: bool) -> Worker:
        try:
            return (self._plain if trusted else self._confined).take()
        except SandboxError as error:
            raise JudgeError(str(error)) from None

    def describe(self, trusted: bool) -> str:
        return (self._plain if trusted else self._confined).runner.name

    def settle(self) -> None:
        """Waits for workers that are starting or ending, since they would disturb a timing."""
        for pool in self._pools:
            pool.settle()
        while self._closing:
            self._closing.pop().join()

    def dismiss(self, worker: Worker, wait: bool) -> None:
        """A GPU context takes a while to go. Only a stranger's must be gone before the next kernel runs."""
        if wait or self._device == "cpu":
            worker.close()
            return
        self._closing.append(threading.Thread(target=worker.close))
        self._closing[-1].start()

    def close(self) -> None:
        while self._closing:
            self._closing.pop().join()
        for pool in self._pools:
            pool.close()
