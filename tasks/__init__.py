"""The Task type, readers for task formats, and our own suites. Importing this does not import torch."""

from typing import TYPE_CHECKING, Any

from hotloop.tasks.errors import TaskError
from hotloop.tasks.load import expand, load_task
from hotloop.tasks.suites import is_ours, suite_names
from hotloop.tasks.task import Task

if TYPE_CHECKING:
    from hotloop.tasks.capture.live import from_live

__all__ = ["Task", "TaskError", "expand", "from_live", "is_ours", "load_task", "suite_names"]


def __getattr__(name: str) -> Any:
    if name == "from_live":
        from hotloop.tasks.capture.live import from_live

        return from_live
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
