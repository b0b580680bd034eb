"""Changes the sizes of a task, by rewriting the integer constants that it sets."""

import ast
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

from hotloop.tasks import Task, load_task
from hotloop.tasks.suites import suite_source

_KEPT = 11  # windows, strides, paddings and axis numbers are no larger than this
_ODD = (5, 7, 9, 13, 17, 19, 23, 29, 31, 35, 37, 41, 43, 47)

_SIZES = re.compile(r"^([\w, ]+ = )\d+(?:, \d+)*$", re.MULTILINE)


def _odd(size: int) -> int:
    return _ODD[min(max(size.bit_length() - 5, 0), len(_ODD) - 1)]


def _roomy(size: int) -> int:
    return _odd(size) + 8


def _multiple(groups: int, size: int) -> int:
    return groups * _odd(size)


def _proportional(size: int) -> int:
    """For tasks in which one size must be a multiple of another."""
    return max(size * 3 // 16, 3) if size <= 128 else 48


def shrunken(source: str) -> Iterator[str]:
    """Versions of a task, smallest first. Sizes constrain each other, so the caller takes the first that runs."""
    thirds, quarters = partial(_multiple, 3), partial(_multiple, 4)
    for resize, channels in (
        (_odd, _odd),
        (_roomy, _odd),
        (_odd, thirds),
        (_odd, quarters),
        (_proportional, _proportional),
        (thirds, thirds),
    ):
        tree = ast.parse(source)
        for statement in tree.body:
            if isinstance(statement, ast.Assign):
                _resize(statement, resize, channels)
            elif isinstance(statement, ast.FunctionDef) and statement.name == "get_inputs":
                statement.body = [_Sizes(resize, 64).visit(each) for each in statement.body]
        yield ast.unparse(ast.fix_missing_locations(tree))


def made_odd(source: str) -> str:
    """The task with each size above 3 lowered to an odd one. Channels stay a multiple of any number of groups."""
    tree = ast.parse(source)
    settings = {ast.unparse(each.targets[0]): each for each in tree.body if isinstance(each, ast.Assign)}
    groups = [ast.literal_eval(each.value) for name, each in settings.items() if "groups" in name]
    for name, assignment in settings.items():
        grouped = groups and _is_channels(name)
        step = _below(groups[0], 1) if grouped else 1
        assignment.value = _Sizes(partial(_below, step=step), 3).visit(assignment.value)
    return ast.unparse(ast.fix_missing_locations(tree))


def _is_channels(name: str) -> bool:
    return any(word in name for word in ("channels", "features"))


def _below(size: int, step: int) -> int:
    """The largest odd multiple of the step that is not above the size."""
    return max((size // step - 1) | 1, 1) * step


def _resize(assignment: ast.Assign, resize: Callable[[int], int], channels: Callable[[int], int]) -> None:
    name = ast.unparse(assignment.targets[0])
    if "groups" in name and isinstance(assignment.value, ast.Constant):
        assignment.value = ast.Constant(min(ast.literal_eval(assignment.value), 3))
    elif name == "batch_size":
        assignment.value = _Sizes(lambda size: 3 if size < 256 else _odd(size), 3).visit(assignment.value)
    else:
        assignment.value = _Sizes(channels if _is_channels(name) else resize, _KEPT).visit(assignment.value)


class _Sizes(ast.NodeTransformer):
    def __init__(self, resize: Callable[[int], int], kept: int) -> None:
        self.resize, self.kept = resize, kept

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        left, right = node.left, node.right
        if isinstance(node.op, ast.Mult) and isinstance(left, ast.Constant) and isinstance(right, ast.Constant):
            return self.visit(ast.Constant(ast.literal_eval(left) * ast.literal_eval(right)))
        return self.generic_visit(node)

    def visit_Constant(self, node: ast.Constant) -> ast.AST:
        return ast.Constant(self.resize(node.value)) if type(node.value) is int and node.value > self.kept else node


def at_sizes(name: str, sizes: Sequence[int]) -> Task:
    """An op of our suite, with `sizes` in place of a row of its table."""
    source, count = _SIZES.subn(rf"\g<1>{', '.join(map(str, sizes))}", suite_source(name, "tiny"), count=1)
    assert count, f"{name} has no row of sizes"
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"{name}.py")
        path.write_text(source, encoding="utf-8")
        return load_task(str(path), device="cpu").model_copy(update={"path": None})
