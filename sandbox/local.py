"""The two runners that fork their workers from a zygote: plain process and bubblewrap."""

import atexit
import dataclasses
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress

from hotloop.sandbox import environment, mounts, wire
from hotloop.sandbox.runner import Ending, SandboxError, WorkerSpec
from hotloop.sandbox.time_limit import WAKE_S, stop_if_expired

_STOP_S = 30.0  # freeing many gigabytes of device memory takes seconds
_BOOT = "import json, sys; sys.path[:] = json.loads(sys.argv[1]); from hotloop.sandbox.zygote import main; main()"


class PlainRunner:
    """Contains accidents (crashes, hangs, leaks), but no attack."""

    name = "none"
    confined = False

    def start(self, spec: WorkerSpec) -> "Forked":
        return Forked(spec, bwrap=None)

    def describe(self) -> str:
        return "plain process, no sandbox"


class BubblewrapRunner:
    name = "bwrap"
    confined = True

    def __init__(self) -> None:
        program = shutil.which("bwrap")
        if program is None:
            raise SandboxError("bwrap is not on PATH; install the package bubblewrap")
        self._program = program

    def start(self, spec: WorkerSpec) -> "Forked":
        return Forked(spec, bwrap=[self._program, *mounts.arguments(spec)])

    def describe(self) -> str:
        return f"bubblewrap ({self._program})"


class Forked:
    """A worker, and the line to its monitor. When this process dies the line drops, and the monitor ends the worker."""

    def __init__(self, spec: WorkerSpec, bwrap: list[str] | None) -> None:
        self._channel, channel = socket.socketpair()
        self._monitor, monitor = socket.socketpair()
        self._output, output = os.pipe()
        self._ending: Ending | None = None
        self._monitored = False
        self._owner = spec.owner
        self._stopping = threading.Lock()
        caches = environment.cache_environment() if spec.share_caches else {}
        order = {**dataclasses.asdict(spec), "bwrap": bwrap, "caches": caches}
        with channel, monitor, open(output, "wb"):
            _zygote.submit(order, [channel.fileno(), monitor.fileno(), output])

    def connect(self, timeout_s: float) -> tuple[socket.socket, int]:
        self._monitor.settimeout(WAKE_S)
        deadline = time.monotonic() + timeout_s
        with suppress(OSError, EOFError):
            while not self._monitored and time.monotonic() < deadline:
                stop_if_expired(self._owner)
                with suppress(TimeoutError):
                    wire.receive(self._monitor)  # the monitor says that it exists, in one small write
                    self._monitored = True
        return self._channel, self._output

    def stop(self, grace_s: float = 0.0) -> Ending:
        with self._stopping:
            if self._ending is None:
                self._ending = Ending("killed", "the worker was killed, cause unknown")
                # A worker that was never waited for may still be queued behind an import. It ends by itself.
                with self._monitor, self._channel, open(self._output, "rb"), suppress(OSError, EOFError):
                    if self._monitored:
                        self._ending = self._ask_monitor(grace_s)
            return self._ending

    def _ask_monitor(self, grace_s: float) -> Ending:
        self._monitor.settimeout(grace_s + _STOP_S)
        with suppress(ConnectionError):  # it may have left its report and gone
            wire.send(self._monitor, {"grace_s": grace_s})
        return Ending(**wire.receive(self._monitor)[0])


class _Zygote:
    """One for all pools, started on first use, and again if it died or the environment changed."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._retired: list[subprocess.Popen[bytes]] = []
        self._settings: object = None

    def submit(self, order: wire.Message, fds: list[int]) -> None:
        variables, path = environment.inherited(), mounts.import_path()
        with self._lock:
            if self._process is None or self._process.poll() is not None or self._settings != (variables, path):
                self._start(variables, path)
            wire.send(self._line, order, fds)

    def _start(self, variables: dict[str, str], path: list[str]) -> None:
        if self._process is None:
            atexit.register(self._hang_up)
        else:
            self._hang_up()
            self._retired = [old for old in [*self._retired, self._process] if old.poll() is None]
        self._settings = (variables, path)
        self._line, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-P", "-X", "utf8", "-c", _BOOT, json.dumps(path)],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=variables | {"PYTHONPATH": os.pathsep.join(mounts.pythonpath())},
                cwd="/",
                start_new_session=True,  # Ctrl-C is for us to handle
            )

    def _hang_up(self) -> None:
        self._line.close()


_zygote = _Zygote()
