"""What this machine offers: a device, a C compiler, cores and room on disk.

Workers report a full disk or a damaged cache like a kernel's own failure, so these are told apart here.
"""

import os
import shutil
import signal
from pathlib import Path

from hotloop.memory.files import FULL, StorageError, lack_of_room
from hotloop.sandbox import home
from hotloop.sandbox.caches import drop_damaged
from hotloop.tasks import TaskError
from hotloop.tools.target import Device

WORKERS_FOLDERS = Path("/tmp")  # whatever TMPDIR says, since workers do not inherit it
_SIGNS = (*map(os.strerror, FULL), str(signal.strsignal(signal.SIGXFSZ)))


def choose_device(wanted: Device | None) -> Device:
    import torch

    if wanted != "cpu" and torch.cuda.is_available():
        return "cuda"
    if wanted == "cuda":
        cause = "no GPU is visible" if torch.version.cuda or torch.version.hip else "this torch has no GPU support"
        raise TaskError(f"--device cuda needs a GPU, and {cause}. Use --device cpu, or see `hotloop doctor`")
    return "cpu"


def require_c_compiler() -> str:
    """The C back end needs one, and so does Triton for its launchers."""
    chosen = os.environ.get("CC", "").split()[:1]
    found = next(filter(None, map(shutil.which, chosen or ["cc", "gcc", "clang"])), None)
    if found is None:
        cause = f"CC is {chosen[0]!r}, which is not a program" if chosen else "none is on PATH"
        raise TaskError(f"hotloop needs a C compiler, and {cause}. Install gcc, or set CC")
    return found


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def free_bytes(device: Device) -> int:
    if device == "cuda":
        import torch

        return torch.cuda.mem_get_info()[0]
    available = Path("/proc/meminfo").read_text().partition("MemAvailable:")[2].split()[0]
    limit = Path("/sys/fs/cgroup/memory.max")  # a container's
    most = limit.read_text().strip() if limit.exists() else "max"
    return int(available) * 1024 if most == "max" else min(int(available) * 1024, int(most))


class CacheMended(StorageError):
    """A damaged file has been removed. Workers that have seen it must not be used again."""


def require_room(failure: str, trusted: bool = True) -> None:
    """Raises StorageError if the disk may be the cause. What an untrusted kernel says of it is not believed."""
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
