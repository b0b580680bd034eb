"""Our suite's ops at sizes of a benchmark's own choosing."""

import re
from collections.abc import Sequence

from hotloop.tasks import Task, load_task


def at_sizes(name: str, sizes: Sequence[int], device: str = "cpu") -> Task:
    """`sizes` takes the place of a row of the op's table of sizes."""
    task = load_task(name, device=device, size="tiny")
    source, count = re.subn(
        r"(?m)^([\w, ]+ = )\d+(?:, \d+)*$", rf"\g<1>{', '.join(map(str, sizes))}", task.source, count=1
    )
    assert count, f"{name} has no row of sizes"
    return task.model_copy(update={"source": source})
