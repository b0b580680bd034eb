"""Tells a full disk or a damaged cache from a kernel's or a baseline's own failure. Workers report both alike."""

import os
import shutil
import signal
from pathlib import Path

from hotloop.memory.files import FULL, StorageError, lack_of_room
from hotloop.sandbox import home
from hotloop.sandbox.caches import drop_damaged

WORKERS_FOLDERS = Path("/tmp")  # whatever TMPDIR says, since workers do not inherit it
_SIGNS = (*map(os.strerror, FULL), str(signal.strsignal(signal.SIGXFSZ)))


class CacheMended(StorageError):
    """A damaged file has been removed. Workers that have seen it must not be used again."""


def require_room(failure: str, trusted: bool = True) -> None:
    """Raises StorageError if the disk may be the cause. What a stranger's kernel says of it is not believed."""
    places = [next(filter(os.path.isdir, (path, *path.parents))) for path in (home() / "cache", WORKERS_FOLDERS)]
    for place in places:
        if cause := lack_of_room(place):
            raise StorageError(f"cannot compile in {place}: {cause}")
    # A compiler removes what it could not finish, which leaves some room.
    if trusted and (sign := next((sign for sign in _SIGNS if sign in failure), None)):
        raise StorageError(f"cannot compile in {min(places, key=lambda place: shutil.disk_usage(place).free)}: {sign}")


def require_sound_caches(failure: str) -> None:
    """For a failure of trusted code. Raises StorageError, or CacheMended if another try may work."""
    require_room(failure)
    if dropped := drop_damaged(failure):
        raise CacheMended(f"{dropped[0]} was damaged, and is removed. Run the same command again")
