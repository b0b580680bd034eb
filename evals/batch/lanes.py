"""The driver's end of a lane: starts the process, sends it orders, and ends it."""

import json
import os
import select
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from hotloop.agents.search.options import Options
from hotloop.agents.search.result import Result
from hotloop.evals.batch.journal import Agent, Job
from hotloop.tasks import TaskError

COMMAND = (sys.executable, "-P", "-m", "hotloop.evals.batch.lane")
START_S = 300.0
POLL_S = 0.2
EXIT_S = 5.0  # a lane that has closed its pipe gets this long to report its own exit status


class Lane:
    def __init__(self, gpu: str | None, options: Options, agent: Agent, compile_workers: int, log: Path) -> None:
        self.log = log
        self.ready = False
        self.warning = ""
        self.job: Job | None = None
        self.since = time.monotonic()
        self.deadline = self.since + START_S
        with log.open("ab") as output:
            self._process = subprocess.Popen(
                COMMAND,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=output,
                env=os.environ | ({} if gpu is None else {"CUDA_VISIBLE_DEVICES": gpu}),
                start_new_session=True,
            )
        assert self._process.stdin and self._process.stdout
        self._orders, self._replies = self._process.stdin, self._process.stdout
        self._unread = b""
        self._interrupted = False
        self._send({"options": options.model_dump(), "agent": agent, "compile_workers": compile_workers})

    def fileno(self) -> int:
        return self._replies.fileno()

    def assign(self, job: Job, options: Options, folder: Path, timeout_s: float, **contents: Any) -> None:
        """On a machine that lacks the task's files, `contents` holds its `program`, or the `task` itself."""
        self.job, self.since = job, time.monotonic()
        self.deadline = self.since + timeout_s
        order = {"spec": job.spec, "kernel": job.kernel, "options": options.model_dump(), "folder": str(folder)}
        self._send(order | contents)

    def hear(self, readable: bool) -> tuple[Result | None, bool]:
        """A result if the lane's job has ended, and whether the lane lives on."""
        try:
            reply = self._receive() if readable else None
        except EOFError:
            return self._lose("crash", self.close(EXIT_S)), False
        if reply is None:
            if self._process.poll() is not None and not readable and not select.select([self], [], [], 0)[0]:
                return self._lose("crash", self.close()), False  # a child of the lane still holds its pipe
            if time.monotonic() > self.deadline and (self.job or not self.ready):
                self.close()
                return self._lose("timeout", f"gave no answer in {self.deadline - self.since:.0f} s"), False
            return None, True
        if "error" in reply:
            raise TaskError(reply["error"])
        self.ready, self.job, self.warning = True, None, reply.get("warning") or ""
        if not reply.get("healthy", True):
            self.close()
        return Result(**reply["result"]) if "result" in reply else None, reply.get("healthy", True)

    def wait(self) -> tuple[Result | None, bool]:
        """As `hear`, once the lane has started, answered or ended."""
        while True:
            result, alive = self.hear(bool(select.select([self], [], [], POLL_S)[0]))
            if not alive or (self.ready and not self.job):
                return result, alive

    def interrupt(self) -> None:
        self._interrupted = True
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
        return (
            f"died of signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"exited with status {status}"
        )

    def _receive(self) -> dict[str, Any] | None:
        """The one reply that the lane owes, once all of it is there."""
        chunk = os.read(self.fileno(), 1 << 20)
        if not chunk:
            raise EOFError
        self._unread += chunk
        if not self._unread.endswith(b"\n"):
            return None
        line, self._unread = self._unread, b""
        return json.loads(line)

    def _lose(self, stop_reason: str, ending: str) -> Result | None:
        if not self.ready and not self._interrupted:
            raise TaskError(f"a batch process {ending} before it took a task. See {self.log}")
        if self.job is None:
            return None
        return Result(
            task=self.job.name,
            status="failed",
            reason=f"the task's process {ending}. See {self.log}",
            stop_reason=stop_reason,
            seconds=round(time.monotonic() - self.since, 3),
        )

    def _send(self, message: dict[str, Any]) -> None:
        with suppress(BrokenPipeError):  # the driver learns of a death from the other pipe
            self._orders.write(json.dumps(message).encode() + b"\n")
            self._orders.flush()
