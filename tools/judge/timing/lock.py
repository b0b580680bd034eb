"""Keeps two hotloop processes from working on one device at once."""

import fcntl
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch


class DeviceLock:
    """Reentrant. The kernel drops it when its process dies, so it is never stale."""

    def __init__(self, device_id: str) -> None:
        folder = Path(tempfile.gettempdir())
        self._turn = _open(folder / f"hotloop-{device_id}.lock")
        self._presence = _open(folder / f"hotloop-{device_id}.users")
        self._files = [self._turn, self._presence]
        fcntl.lockf(self._presence, fcntl.LOCK_SH)
        self.depth = 0
        self.held_s = 0.0

    @contextmanager
    def hold(self) -> Iterator[None]:
        if not self.depth:
            fcntl.flock(self._turn, fcntl.LOCK_EX)
        got = time.perf_counter()
        self.depth += 1
        try:
            yield
        finally:
            self.depth -= 1
            if not self.depth:
                fcntl.flock(self._turn, fcntl.LOCK_UN)
                self.held_s += time.perf_counter() - got

    def shared(self) -> bool:
        """Whether another process has a judge on this device, and so may need its memory."""
        try:
            fcntl.lockf(self._presence, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            return True
        fcntl.lockf(self._presence, fcntl.LOCK_SH)
        return False

    def close(self) -> None:
        while self._files:
            os.close(self._files.pop())


def lock_for(device: str) -> DeviceLock:
    """Of the CPU, or of the first GPU that this process sees."""
    return DeviceLock(str(torch.cuda.get_device_properties(0).uuid) if device == "cuda" else "cpu")


def _open(path: Path) -> int:
    """All users of a machine share the file, and Linux refuses O_CREAT on another's file in a sticky folder."""
    try:
        fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL)
    except FileExistsError:
        return os.open(path, os.O_RDWR | os.O_NOFOLLOW)
    os.fchmod(fd, 0o666)
    return fd
