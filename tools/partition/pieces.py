"""Makes a region a task."""

from collections.abc import Sequence
from pathlib import Path

from torch import Tensor

from hotloop.tasks import Task, from_live
from hotloop.tasks.dims import Dims
from hotloop.tools.partition.effects import Effects
from hotloop.tools.partition.graphs import forward_of


def task_name(key: str) -> str:
    return f"region_{key}"


def region_task(
    key: str,
    source: str,
    inputs: Sequence[Tensor],
    folder: Path,
    gradients: Sequence[int] = (),
    autocast: str | None = None,
    homes: Sequence[Path] = (),
    dims: Dims = (),
) -> Task:
    """Its hash leaves the values out, so that memory knows the region in any program, with any weights."""
    forward = forward_of(source)
    computing = Effects.of(forward, inputs, bool(gradients), autocast).computing(forward)
    examples = [x.detach().requires_grad_(place in gradients) for place, x in enumerate(inputs)]
    task = from_live(computing, examples, folder, dims=dims, backward=bool(gradients), autocast=autocast, homes=homes)
    return task.model_copy(update={"name": task_name(key), "data_hash": key})
