"""Our own tasks, by name: ops such as `gelu`, and workloads such as `workloads/attention/sinks`.

Each file has a table of sizes. A workload also lists which of them are lengths, and `workloads-odd` makes those odd.
"""

import ast
import re
from functools import cache
from pathlib import Path

from hotloop.tasks.errors import TaskError

SUITE, WORKLOADS, ODD_WORKLOADS = "suite", "workloads", "workloads-odd"

_FOLDER = Path(__file__).parent
_SIZES = re.compile(
    r'^SIZES = (?P<table>\{.*?\})\n(LENGTHS = (?P<lengths>\[.*?\])\n)?(?P<names>[\w, ]+) = SIZES\["cpu"\]$',
    re.MULTILINE | re.DOTALL,
)


@cache
def _files() -> dict[str, Path]:
    ops = {path.stem: path for path in sorted(_FOLDER.glob("ops/[a-z]*.py"))}
    paths = sorted(_FOLDER.glob("workloads/*/[a-z]*.py"))
    return ops | {f"{top}/{path.parent.name}/{path.stem}": path for top in (WORKLOADS, ODD_WORKLOADS) for path in paths}


def is_ours(spec: str) -> bool:
    return spec in _files()


def suite_names(suite: str = SUITE) -> list[str]:
    """The tasks of a suite, or of a group such as `workloads/train`. Any other word has none."""
    if suite == SUITE:
        return [name for name in _files() if "/" not in name]
    return [name for name in _files() if name.startswith(f"{suite.removesuffix('/')}/")]


def suite_source(name: str, size: str) -> str:
    """The task's file, with one row of its table of sizes in place of the table."""
    source = _files()[name].read_text(encoding="utf-8")
    match = _SIZES.search(source)
    assert match, f"{name} has no table of sizes"
    table = ast.literal_eval(match["table"])
    if size not in table:
        raise TaskError(f"there is no size {size!r}; choose {', '.join(table)}")
    sizes = dict(zip(match["names"].split(", "), table[size], strict=True))
    if name.startswith(f"{ODD_WORKLOADS}/"):  # upwards, which leaves a last tile nearly empty
        sizes |= {length: sizes[length] | 1 for length in ast.literal_eval(match["lengths"])}
    return source.replace(match[0], f"{match['names']} = {', '.join(map(str, sizes.values()))}")
