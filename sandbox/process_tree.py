"""All descendants of this process, found through /proc. It needs no cgroup, and works with CUDA's huge mappings."""

import os
import signal
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Usage:
    memory_bytes: int
    threads: int


class ProcessTree:
    """The caller must adopt orphans, so that no descendant can leave."""

    def __init__(self) -> None:
        self._ours: dict[int, bool] = {}

    def members(self) -> list[int]:
        alive = {int(name) for name in os.listdir("/proc") if name.isdigit()}
        self._ours = {pid: ours for pid, ours in self._ours.items() if pid in alive}
        return [pid for pid in alive if self._descends(pid)]

    def usage(self, limit_bytes: int) -> Usage:
        statuses = {pid: _fields(pid, "status") for pid in self.members()}
        resident = {pid: _bytes(status, "RssAnon", "RssShmem", "VmSwap") for pid, status in statuses.items()}
        files = {inode: size for pid in statuses for inode, size in _memory_files(pid).items()}
        memory = sum(resident.values()) + sum(files.values())
        if memory > limit_bytes:  # that sum counts shared pages many times; the exact one is slower
            memory = _exact_bytes(resident, sum(files.values()))
        return Usage(memory, sum(int(status.get("Threads", 0)) for status in statuses.values()))

    def end(self) -> None:
        while True:
            for pid in self.members():
                with suppress(ProcessLookupError, PermissionError):
                    os.kill(pid, signal.SIGKILL)
            try:
                while os.waitpid(-1, os.WNOHANG)[0]:
                    continue
            except ChildProcessError:
                return
            self._ours.clear()  # a number may have been reused
            time.sleep(0.002)

    def _descends(self, pid: int) -> bool | None:
        """None when a process on the way up has just gone."""
        if pid not in self._ours:
            try:
                parent = int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])
            except (OSError, IndexError):
                return None
            ours = parent == os.getpid() or (parent > 1 and self._descends(parent))
            if ours is None:
                return None
            self._ours[pid] = ours
        return self._ours[pid]


def _exact_bytes(resident: dict[int, int], files_bytes: int) -> int:
    private = shared = 0
    for pid, rough in resident.items():
        shares = _fields(pid, "smaps_rollup")
        private += _bytes(shares, "Pss_Anon", "SwapPss") if "Pss_Anon" in shares else rough
        shared += _bytes(shares, "Pss_Shmem")
    return private + max(shared, files_bytes)  # a memfd is usually mapped as well as open


def _memory_files(pid: int) -> dict[int, int]:
    """Bytes by inode. What is written to a memfd belongs to no process's resident set."""
    sizes = {}
    with suppress(OSError):
        for entry in os.scandir(f"/proc/{pid}/fd"):
            with suppress(OSError):
                if os.readlink(entry).startswith("/memfd:"):
                    sizes[entry.stat().st_ino] = entry.stat().st_blocks * 512
    return sizes


def _fields(pid: int, file: str) -> dict[str, str]:
    try:
        lines = Path(f"/proc/{pid}/{file}").read_text(errors="replace").split("\n")
    except OSError:
        return {}
    return {name: value for name, _, value in (line.partition(":") for line in lines)}


def _bytes(fields: dict[str, str], *names: str) -> int:
    return 1024 * sum(int(fields[name].split()[0]) for name in names if name in fields)
