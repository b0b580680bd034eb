"""Our own suite of ops."""

import ast
import re
from pathlib import Path

from hotloop.tasks.errors import TaskError

_FOLDER = Path(__file__).parent / "ops"
_SIZES = re.compile(r'^SIZES = (?P<table>\{.*?\})\n(?P<names>[\w, ]+) = SIZES\["cpu"\]$', re.MULTILINE | re.DOTALL)


def suite_names() -> list[str]:
    return sorted(path.stem for path in _FOLDER.glob("[a-z]*.py"))


def suite_source(name: str, size: str) -> str:
    """The op's file, with one row of its table of sizes in place of the table."""
    source = (_FOLDER / f"{name}.py").read_text(encoding="utf-8")
    match = _SIZES.search(source)
    assert match, f"{name} has no table of sizes"
    table = ast.literal_eval(match["table"])
    if size not in table:
        raise TaskError(f"there is no size {size!r}; choose {', '.join(table)}")
    return source.replace(match[0], f"{match['names']} = {', '.join(map(str, table[size]))}")
