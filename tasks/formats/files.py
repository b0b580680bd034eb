"""Reads a file that a user named."""

from pathlib import Path

from hotloop.tasks.errors import TaskError

MAX_BYTES = 16 * 2**20


def read_bytes(path: Path) -> bytes:
    try:
        if not path.is_file():
            raise TaskError(f"{path} is not a file" if path.exists() else f"{path}: no such file")
        if path.stat().st_size > MAX_BYTES:
            raise TaskError(f"{path} is larger than {MAX_BYTES // 2**20} MiB")
        return path.read_bytes()
    except OSError as error:
        raise TaskError(f"{path}: {error.strerror}") from None
