"""From what a user types to a Task."""

from collections.abc import Sequence
from pathlib import Path

from hotloop.tasks.task import Task


def load_task(
    spec: str, *, device: str, inputs: Sequence[str] = (), dtype: str | None = None, mode: str | None = None
) -> Task:
    from hotloop.tasks.rehearse import rehearse

    task = Task(name=Path(spec).stem, source=Path(spec).read_text("utf-8-sig"), dtype=dtype, mode=mode)
    return rehearse(task, device)
