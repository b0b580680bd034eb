"""A folder of results belongs to one process at a time."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from hotloop.memory.files import StorageError, storage_errors
from hotloop.tasks import TaskError

RUNS = Path("hotloop-runs")
WAIT_S = 5.0  # for the last owner, if it was only just killed


def folder_name(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_]+", "-", text)[:80].strip("-") or "task"


def candidate_path(folder: Path, candidate: str) -> Path:
    return folder / "candidates" / f"{candidate}.py"


@contextmanager
def own_folder(folder: Path) -> Iterator[None]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        held = FileLock(folder / ".lock").acquire(timeout=WAIT_S)
    except Timeout:
        raise TaskError(f"another hotloop process is working in {folder}. Wait for it, or pass another --out") from None
    except OSError as error:
        cause = "it is a file" if folder.is_file() else error.strerror
        raise StorageError(f"cannot write to {folder}: {cause}") from None
    with held, storage_errors(folder):
        yield
