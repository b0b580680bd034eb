"""What the three runners have in common."""

import signal
import socket
from dataclasses import dataclass
from typing import Protocol

from hotloop.sandbox.limits import FaultKind, Limits


@dataclass(frozen=True)
class Job:
    entry: str  # "package.module:function"
    device: str
    limits: Limits
    preload: tuple[str, ...] = ()
    share_caches: bool = False
    owner: int = 0  # the thread whose time limit ends the worker's calls, whichever thread makes them


@dataclass(frozen=True)
class Ending:
    kind: FaultKind
    reason: str


class Process(Protocol):
    def connect(self, timeout_s: float) -> tuple[socket.socket, int]:
        """The channel to the worker, and the pipe that carries what it prints. The process owns both."""

    def stop(self, grace_s: float = 0.0) -> Ending:
        """Give it time to end by itself, then end all that it started, remove its folder and say how it ended."""


class Runner(Protocol):
    name: str
    confined: bool  # fit for code that a model or a stranger wrote

    def start(self, job: Job) -> Process:
        """Returns before the worker is ready."""

    def describe(self) -> str: ...


def ending_of(status: int) -> Ending:
    """From an exit status, negative for a signal."""
    if status == -signal.SIGKILL:
        return Ending("killed", "the worker was killed, cause unknown")
    if status < 0:
        return Ending("crash", f"the worker died of signal {-status} ({signal.strsignal(-status)})")
    return Ending("crash", f"the worker exited with status {status}")
