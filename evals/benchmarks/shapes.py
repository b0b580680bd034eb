"""Our suite's ops at sizes of a benchmark's own choosing."""

import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

from hotloop.tasks import Task, load_task
from hotloop.tasks.suite import suite_source

_SIZES = re.compile(r"^([\w, ]+ = )\d+(?:, \d+)*$", re.MULTILINE)


def at_sizes(name: str, sizes: Sequence[int]) -> Task:
    """`sizes` takes the place of a row of the op's table of sizes."""
    source, count = _SIZES.subn(rf"\g<1>{', '.join(map(str, sizes))}", suite_source(name, "tiny"), count=1)
    assert count, f"{name} has no row of sizes"
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"{name}.py")
        path.write_text(source, encoding="utf-8")
        return load_task(str(path), device="cpu").model_copy(update={"path": None})
