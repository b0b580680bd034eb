"""Files that are whole or absent, whenever the process is killed, and the error for storage that fails."""

import errno
import os
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from hotloop.tasks import TaskError

FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
LEAST_FREE_BYTES = 1 << 20


class StorageError(TaskError):
    """A file of hotloop's own cannot be written, or is damaged. No task and no kernel is to blame."""


@contextmanager
def storage_errors(place: Path | str) -> Iterator[None]:
    """Turns an OSError into a StorageError. `place` is for those that name no file."""
    try:
        yield
    except OSError as error:
        where = f"cannot use {error.filename}" if error.filename else f"cannot write to {place}"
        raise StorageError(f"{where}: {error.strerror or error}") from error


def lack_of_room(folder: Path) -> str:
    """The system's words for why little more fits there, or nothing. For failures that do not give their cause."""
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            os.posix_fallocate(file.fileno(), 0, LEAST_FREE_BYTES)
    except OSError as error:
        return str(error.strerror) if error.errno in FULL else ""
    return ""


def sqlite_cause(error: sqlite3.Error, path: Path) -> str:
    """SQLite calls many a full disk an I/O error."""
    full = isinstance(error, sqlite3.OperationalError) and lack_of_room(path.parent)
    return str(error)[:200] + (f" ({full})" if full else "")


def write_whole(path: Path, content: str | bytes) -> None:
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with _writing(path):
            with partial.open("wb") as file:
                file.write(content.encode() if isinstance(content, str) else content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
    finally:
        with suppress(OSError):
            partial.unlink()


def append(path: Path, data: bytes, sync: bool = False) -> None:
    """A kill or a full disk may leave a part of `data`, which the file's reader must allow for."""
    with _writing(path), path.open("ab") as file:
        file.write(data)
        if sync:
            file.flush()
            os.fsync(file.fileno())


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(f"cannot write {path}: {error.strerror}") from error
