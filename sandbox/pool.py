"""Workers started ahead of need."""

import threading
from collections import deque
from collections.abc import Sequence
from typing import Self

from hotloop.sandbox.runner import Limits, Runner, SandboxError, WorkerSpec
from hotloop.sandbox.wire import Message
from hotloop.sandbox.worker import Worker


class Pool:
    """Hands out fresh workers that run `entry(message, fds) -> reply`, named as "package.module:function".

    The entry's module and `preload` are imported once, before workers fork, so importing them must not use CUDA or
    run a torch op. `share_caches` lets plain workers use the compile caches of HOTLOOP_HOME; confined ones never do.
    """

    def __init__(
        self,
        runner: Runner,
        entry: str,
        device: str = "cpu",
        limits: Limits | None = None,
        warm: int = 1,
        *,
        preload: Sequence[str] = (),
        share_caches: bool = True,
    ) -> None:
        self.runner = runner
        shared = share_caches and not runner.confined
        self._spec = WorkerSpec(entry, device, limits or Limits(), tuple(preload), shared, threading.get_ident())
        self._lock = threading.RLock()
        self._calling = threading.Lock()
        self._closed = False
        self._taken: list[Worker] = []
        self._current: Worker | None = None
        self._spares = deque(self._start() for _ in range(warm))

    def take(self) -> Worker:
        """A ready worker that has run nothing yet. Close it when done; closing the pool does so too."""
        with self._lock:
            if self._closed:
                raise SandboxError("the pool is closed")
            # A spare is closed if the wait for it is interrupted.
            self._spares = deque(worker if worker.alive else self._start() for worker in self._spares)
            self._spares.append(self._start())
            worker = self._spares.popleft()
            self._taken = [other for other in self._taken if other.alive] + [worker]
        worker.wait_until_ready()
        return worker

    def call(self, message: Message, fds: Sequence[int] = (), timeout_s: float = 60.0) -> Message:
        """Call a worker that is kept from call to call, and replaced after a fault."""
        with self._calling:
            if self._current is None or not self._current.alive:
                self._current = self.take()
            return self._current.call(message, fds, timeout_s)

    def settle(self) -> None:
        """Wait until no spare worker is still starting, since that would disturb a timing."""
        with self._lock:
            for worker in self._spares:
                if worker.alive:
                    worker.wait_until_ready()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for worker in [*self._taken, *self._spares]:
                worker.close()
            self._taken.clear()
            self._spares.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _start(self) -> Worker:
        return Worker(self.runner.start(self._spec), self._spec.limits, self._spec.owner)
