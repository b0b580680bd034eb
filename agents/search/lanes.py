"""Long-lived processes that run one search after another, for a driver at the other end of their stdin and stdout.

A lane is given its setup and says that it is ready. Then it answers each order with one line of JSON.
"""

import faulthandler
import json
import os
import queue
import select
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import IO, Any

import torch

from hotloop.sandbox import SandboxError
from hotloop.sandbox.runner import exit_words
from hotloop.tasks import TaskError

Message = dict[str, Any]

START_S = 300.0
POLL_S = 0.2
EXIT_S = 5.0  # a lane that has closed its pipe gets this long to report its own exit status


class LaneLost(Exception):
    """The process is gone. `ending` says how, in words that follow "the process"."""

    def __init__(self, stop_reason: str, ending: str) -> None:
        super().__init__(ending)
        self.stop_reason, self.ending = stop_reason, ending


class LaneProcess:
    """The driver's end."""

    def __init__(self, command: Sequence[str], setup: Message, log: Path, gpu: str | None = None) -> None:
        self.log = log
        self.ready = self.interrupted = False
        with log.open("ab") as output:
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=output,
                env=os.environ | ({} if gpu is None else {"CUDA_VISIBLE_DEVICES": gpu}),
                start_new_session=True,
            )
        assert self._process.stdin and self._process.stdout
        self._orders, self._replies = self._process.stdin, self._process.stdout
        self._unread = b""
        self.send(setup, START_S)

    def fileno(self) -> int:
        return self._replies.fileno()

    def send(self, order: Message, timeout_s: float) -> None:
        self.since, self._owes_reply = time.monotonic(), True
        self.deadline = self.since + timeout_s
        with suppress(BrokenPipeError):  # the driver learns of a death from the other pipe
            self._orders.write(json.dumps(order).encode() + b"\n")
            self._orders.flush()

    def reply(self, readable: bool) -> Message | None:
        """Once all of it is there. A lane that says it is not healthy is closed. Raises LaneLost and TaskError."""
        try:
            reply = self._receive() if readable else None
        except EOFError:
            raise LaneLost("crash", self.close(EXIT_S)) from None
        if reply is None:
            if self._process.poll() is not None and not readable and not select.select([self], [], [], 0)[0]:
                raise LaneLost("crash", self.close())  # a child of the lane still holds its pipe
            if time.monotonic() > self.deadline and self._owes_reply:
                self.close()
                raise LaneLost("timeout", f"gave no answer in {self.deadline - self.since:.0f} s")
            return None
        if "error" in reply:
            raise TaskError(reply["error"])
        self.ready, self._owes_reply = True, False
        if not reply.setdefault("healthy", True):
            self.close()
        return reply

    def interrupt(self) -> None:
        self.interrupted = True
        self._process.send_signal(signal.SIGINT)

    def close(self, grace_s: float = 0.0) -> str:
        """Ends the lane and all that it started. Says how it ended."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(grace_s)
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        status = self._process.wait()
        with suppress(BrokenPipeError):
            self._orders.close()
        self._replies.close()
        return exit_words(status)

    def _receive(self) -> Message | None:
        chunk = os.read(self.fileno(), 1 << 20)
        if not chunk:
            raise EOFError
        self._unread += chunk
        if not self._unread.endswith(b"\n"):
            return None
        line, self._unread = self._unread, b""
        reply: Message = json.loads(line)
        return reply


def compile_workers(cores: int, lanes: int) -> int:
    """Lanes seldom compile at the same moment, so each may use more than its share of the cores."""
    return min(cores, max(2, 2 * cores // lanes))


def serve(start: Callable[[Message], AbstractContextManager[Callable[[Message], Message]]]) -> None:
    """The lane's end. `start` takes the setup, and gives what answers an order. A TaskError ends all of the work."""
    # The two pipes move to other descriptors, where a task's print() and input() cannot reach them.
    orders: queue.SimpleQueue[Message] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(os.fdopen(os.dup(0)), orders), daemon=True).start()
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    faulthandler.enable()  # so that the log says where a task crashed
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it as ignored

    def reply(**message: Any) -> None:
        print(json.dumps(message), file=replies, flush=True)

    try:
        with start(orders.get()) as answer, suppress(KeyboardInterrupt):
            flags = _global_flags()
            reply(ready=True)
            while True:
                found = answer(orders.get())
                reply(**found, healthy=_device_works() and _global_flags() == flags)
    except (TaskError, SandboxError) as error:
        reply(error=str(error))


def _listen(pipe: IO[str], orders: queue.SimpleQueue[Message]) -> None:
    for line in pipe:
        orders.put(json.loads(line))
    os.killpg(os.getpid(), signal.SIGKILL)  # the driver is gone, perhaps killed: leave nothing behind


def _global_flags() -> tuple[object, ...]:
    """What a task file may set as it is imported, and the next task must not inherit."""
    return (
        torch.get_default_dtype(),
        torch.get_default_device(),
        torch.get_num_threads(),
        torch.is_grad_enabled(),
        torch.are_deterministic_algorithms_enabled(),
        torch.backends.cuda.matmul.fp32_precision,
        torch.backends.cudnn.conv.fp32_precision,  # type: ignore[attr-defined]
        torch.backends.cudnn.benchmark,
        os.getcwd(),
    )


def _device_works() -> bool:
    """After an illegal access or a device-side assert, every later CUDA call in this process fails."""
    if not torch.cuda.is_initialized():
        return True
    try:
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
    except RuntimeError:
        return False
    return True
