"""The driver's end of a lane: starts the process, sends it orders, and ends it."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from hotloop.agents.options import Options
from hotloop.evals.journal import Job

COMMAND = (sys.executable, "-P", "-m", "hotloop.evals.lane")
START_S = 300.0


class Lane:
    def __init__(self, gpu: str | None, options: Options, compile_workers: int, log: Path) -> None:
        self.gpu = gpu
        self.log = log
        self.ready = False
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
        self._send({"options": options.model_dump(), "compile_workers": compile_workers})

    def fileno(self) -> int:
        return self._replies.fileno()

    @property
    def ended(self) -> bool:
        return self._process.poll() is not None

    def assign(self, job: Job, options: Options, folder: Path, timeout_s: float) -> None:
        self.job, self.since = job, time.monotonic()
        self.deadline = self.since + timeout_s
        self._send({"spec": job.spec, "options": options.model_dump(), "folder": str(folder)})

    def receive(self) -> dict[str, Any] | None:
        """The one reply that the lane owes, once all of it is there. Call when the pipe is readable."""
        chunk = os.read(self.fileno(), 1 << 20)
        if not chunk:
            raise EOFError
        self._unread += chunk
        if not self._unread.endswith(b"\n"):
            return None
        line, self._unread = self._unread, b""
        return json.loads(line)

    def interrupt(self) -> None:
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

    def _send(self, message: dict[str, Any]) -> None:
        with suppress(BrokenPipeError):  # the driver learns of a death from the other pipe
            self._orders.write(json.dumps(message).encode() + b"\n")
            self._orders.flush()
