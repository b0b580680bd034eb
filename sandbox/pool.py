"""The host's end of workers, and the pool that starts them ahead of need. Nothing that comes back is believed."""

import json
import os
import re
import select
import threading
import time
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack
from typing import NoReturn, Self

from hotloop.sandbox import wire
from hotloop.sandbox.runner import FaultKind, Limits, Process, Runner, SandboxError, WorkerFault, WorkerSpec
from hotloop.sandbox.time_limit import WAKE_S, stop_if_expired

LOG_TAIL_BYTES = 6000
_CHUNK_BYTES = 1 << 16
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class Worker:
    """One process that runs an entry point, a call at a time."""

    def __init__(self, process: Process, limits: Limits, owner: int = 0) -> None:
        self._process = process
        self._limits = limits
        self._owner = owner
        self._tail = b""
        self._busy = threading.RLock()
        self._copies = ExitStack()
        self.folder = ""  # its working directory and one writable folder, as the worker sees it
        self.alive = True

    @property
    def log(self) -> str:
        """The end of what it printed."""
        return _CONTROL.sub("", self._tail.decode(errors="replace"))

    def wait_until_ready(self) -> None:
        with self._busy:
            if self.folder:
                return
            try:
                channel, output = self._process.connect(self._limits.start_s)
                # Copies of our own stay valid when another thread stops the process in the middle of a call.
                self._channel = self._copies.enter_context(channel.dup())
                self._output = os.dup(output)
                self._copies.callback(os.close, self._output)
                os.set_blocking(self._output, False)
                self.folder = self._await_reply(time.monotonic(), self._limits.start_s)["folder"]
            except (WorkerFault, OSError) as error:
                raise SandboxError(f"a worker did not start: {without_frames(str(error))}") from None
            finally:
                if not self.folder:
                    self.close()

    def call(self, message: wire.Message, fds: Sequence[int] = (), timeout_s: float = 60.0) -> wire.Message:
        """The entry point's reply. The worker gets copies of `fds`. If the entry point raises, that is a crash."""
        return self._exchange({"call": message}, fds, timeout_s)

    def put(self, name: str, text: str) -> str:
        """Write a file in the worker's folder, and return its path there."""
        self._exchange({"put": name, "text": text}, (), self._limits.start_s)
        return f"{self.folder}/{name}"

    def close(self) -> None:
        """End it and all that it started. From another thread, this makes a running call raise WorkerFault."""
        self.alive = False
        self._process.stop()
        with self._busy:
            self._copies.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _exchange(self, request: wire.Message, fds: Sequence[int], timeout_s: float) -> wire.Message:
        with self._busy:
            if not self.alive:
                raise WorkerFault("killed", "the worker has already ended", self.log)
            self.wait_until_ready()
            started = time.monotonic()
            try:
                self._channel.settimeout(timeout_s)
                wire.send(self._channel, request, fds)
                return self._await_reply(started, timeout_s)
            except TimeoutError:
                self._fail("timeout", f"the worker did not read its call within {timeout_s:g} s")
            except ConnectionError:
                self._died()
            except BaseException:
                self.close()  # after Ctrl-C, its reply would be taken for that of the next call
                raise

    def _await_reply(self, started: float, timeout_s: float) -> wire.Message:
        poller = select.poll()
        poller.register(self._channel, select.POLLIN)
        poller.register(self._output, select.POLLIN)
        data, printed = bytearray(), 0
        while (reply := self._parse(data)) is None:
            left_s = started + timeout_s - time.monotonic()
            if left_s <= 0:
                self._fail("timeout", f"the worker gave no answer within {timeout_s:g} s")
            stop_if_expired(self._owner)
            events = dict(poller.poll(min(left_s, WAKE_S) * 1000))
            if self._output in events:
                count = self._read_output()
                printed += count
                if not count:
                    poller.unregister(self._output)
                if printed > self._limits.output_bytes:
                    self._fail("output", f"the worker printed more than {self._limits.output_bytes} bytes")
            if self._channel.fileno() in events:
                data += self._read_channel()
        return reply

    def _parse(self, data: bytearray) -> wire.Message | None:
        if len(data) < wire.HEADER.size:
            return None
        (length,) = wire.HEADER.unpack_from(data)
        if length > self._limits.reply_bytes:
            self._fail("output", f"the worker's reply is longer than {self._limits.reply_bytes} bytes")
        if len(data) < wire.HEADER.size + length:
            return None
        try:
            reply = json.loads(data[wire.HEADER.size :])
        except (ValueError, RecursionError):
            reply = None
        if not isinstance(reply, dict):
            self._fail("crash", "the worker's reply is not one JSON object")
        return reply

    def _read_channel(self) -> bytes:
        try:
            chunk = self._channel.recv(_CHUNK_BYTES)  # a plain recv drops any descriptor sent along
        except ConnectionError:
            chunk = b""
        if not chunk:
            self._died()
        return chunk

    def _read_output(self) -> int:
        try:
            chunk = os.read(self._output, _CHUNK_BYTES)
        except BlockingIOError:
            return 0
        self._tail = (self._tail + chunk)[-LOG_TAIL_BYTES:]
        return len(chunk)

    def _died(self) -> NoReturn:
        self._read_output()
        ending = self._process.stop(grace_s=5.0)
        self._fail(ending.kind, ending.reason)

    def _fail(self, kind: FaultKind, reason: str) -> NoReturn:
        self.close()
        raise WorkerFault(kind, reason, self.log)


def without_frames(log: str) -> str:
    return "; ".join(line for line in log.splitlines() if line and not line.startswith((" ", "Traceback")))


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

    def call(self, message: wire.Message, fds: Sequence[int] = (), timeout_s: float = 60.0) -> wire.Message:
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
