"""Records one run of a program, from outside it."""

from pathlib import Path
from typing import IO

from hotloop.tasks import TaskError
from hotloop.tools.replay.command import Command
from hotloop.tools.replay.recording import Recording, path_of, read, save


def record(
    command: Command, folder: Path, instances: int, max_bytes: int, stdout: IO[bytes] | int | None = None
) -> tuple[int, Recording | None]:
    """The program's exit status, and what was recorded. That is None if Python itself did not start."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()):
            raise TaskError(f"{folder} is not empty. Delete it, or pass another --out")
        save(folder, Recording(command=[]))
    except OSError as error:
        raise TaskError(f"cannot write to {folder}: {error.strerror}") from None
    job = {"folder": str(folder.absolute()), "command": command.words, "instances": instances, "max_bytes": max_bytes}
    try:
        status = command.run({"do": "record", **job}, stdout=stdout).status
    finally:
        recording = read(folder, Recording)
        if recording is None or not recording.command:
            recording = None
            path_of(folder, Recording).unlink(missing_ok=True)
    if recording:
        recording.status = status
        save(folder, recording)
    return status, recording
