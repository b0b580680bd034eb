"""What the three runners have in common: what a worker may use, and the ways in which it fails."""

import os
import signal
import socket
from dataclasses import dataclass, field
from typing import Literal, Protocol

MIB = 2**20
GIB = 2**30

FaultKind = Literal["timeout", "crash", "memory", "output", "killed"]


def _half_of_memory() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // 2


def _enough_threads() -> int:
    return 256 + 8 * (os.cpu_count() or 1)


@dataclass(frozen=True)
class Limits:
    memory_bytes: int = field(default_factory=_half_of_memory)  # host memory, over all its processes
    processes: int = field(default_factory=_enough_threads)  # processes and threads together
    disk_bytes: int = 2 * GIB  # of its folder, and again of /dev/shm
    output_bytes: int = 4 * MIB  # printed during one call
    reply_bytes: int = 16 * MIB
    start_s: float = 180.0


class SandboxError(Exception):
    """A runner cannot work on this machine. No candidate is to blame."""


class WorkerFault(Exception):
    """A call ended without a reply. The worker is gone."""

    def __init__(self, kind: FaultKind, reason: str, log: str = "") -> None:
        super().__init__(kind, reason, log)
        self.kind = kind
        self.reason = reason
        self.log = log  # the end of what it printed, without control characters

    def __str__(self) -> str:
        return f"{self.reason}\n{self.log}".rstrip()


@dataclass(frozen=True)
class WorkerSpec:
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

    def start(self, spec: WorkerSpec) -> Process:
        """Returns before the worker is ready."""

    def describe(self) -> str: ...


def ending_of(status: int) -> Ending:
    """From an exit status, negative for a signal."""
    if status == -signal.SIGKILL:
        return Ending("killed", "the worker was killed, cause unknown")
    return Ending("crash", f"the worker {exit_words(status)}")


def exit_words(status: int) -> str:
    return f"died of signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"exited with status {status}"
