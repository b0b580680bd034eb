"""What a worker may use, and the ways in which it fails."""

import os
from dataclasses import dataclass, field
from typing import Literal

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
