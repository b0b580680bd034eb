"""A region as a Task."""

from collections.abc import Sequence
from pathlib import Path

from torch import Tensor

from hotloop.tasks import Task, from_live
from hotloop.tools.partition.effects import Effects
from hotloop.tools.partition.graphs import forward_of


def task_name(key: str) -> str:
    return f"region_{key}"


def region_task(key: str, source: str, inputs: Sequence[Tensor], folder: Path) -> Task:
    """Its hash leaves the values out, so that memory knows the region in any program, with any weights."""
    forward = forward_of(source)
    task = from_live(Effects.of(forward, inputs).computing(forward), list(inputs), folder)
    return task.model_copy(update={"name": task_name(key), "data_hash": key})
