"""The Task type, readers for task formats, and our own suite."""

from hotloop.tasks.errors import TaskError
from hotloop.tasks.load import load_task
from hotloop.tasks.task import Task

__all__ = ["Task", "TaskError", "load_task"]
