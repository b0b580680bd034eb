"""Files that are whole or absent, whenever the process is killed, and the error for storage that fails."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from hotloop.tasks import TaskError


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


def write_whole(path: Path, text: str) -> None:
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with _writing(path):
            with partial.open("w", encoding="utf-8", newline="") as file:
                file.write(text)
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
