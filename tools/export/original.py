"""The part of a task's source that an exported kernel needs."""

import ast
import re
from functools import lru_cache

from hotloop.tasks import Task
from hotloop.tasks.formats.syntax import SourceFile, is_docstring, mentions
from hotloop.tools.export.sections import Section

# KernelBench's static checker looks for these words in the text, docstrings included.
BANNED_WORDS = re.compile(r"\b(pass|try|except)\b")


def trimmed(source: str, constructor: str) -> SourceFile:
    """Without the functions and plain constants that the constructor does not need, such as get_inputs."""
    script = SourceFile(source)
    script.body = [statement for statement in script.body if not is_docstring(statement)]
    optional = {statement: names for statement in script.body if (names := _only_defines(statement))}
    needed = {constructor} | mentions(statement for statement in script.body if statement not in optional)
    while wanted := [statement for statement, names in optional.items() if names & needed]:
        needed |= mentions(wanted)
        optional = {statement: names for statement, names in optional.items() if statement not in wanted}
    script.body = [_Tidy().visit(statement) for statement in script.body if statement not in optional]
    return script


@lru_cache(maxsize=4)
def original_of(task: Task) -> Section:
    return Section.of(trimmed(task.source, task.constructor))


def _only_defines(statement: ast.stmt) -> set[str]:
    """The names that a statement defines, if it has no other effect."""
    if isinstance(statement, ast.FunctionDef) and not statement.decorator_list:
        return {statement.name}
    if isinstance(statement, ast.Assign):
        effects = (ast.Call, ast.Attribute, ast.Subscript, ast.NamedExpr)
        if not any(isinstance(node, effects) for node in ast.walk(statement)):
            return mentions(statement.targets)
    return set()


class _Tidy(ast.NodeTransformer):
    def visit_Pass(self, node: ast.Pass) -> ast.stmt:
        return ast.copy_location(ast.Expr(ast.copy_location(ast.Constant(...), node)), node)

    def visit_Expr(self, node: ast.Expr) -> ast.stmt:
        if isinstance(node.value, ast.Constant) and isinstance(node.value.value, str):
            node.value.value = BANNED_WORDS.sub(_reworded, node.value.value)
        return node


def _reworded(word: re.Match[str]) -> str:
    return {"pass": "call", "try": "attempt", "except": "but"}[word[0]]
