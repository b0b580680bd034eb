"""Makes a task's file register its ops as copies, since its code runs more than once in a process: as the user's own
module, as the task, and inside each kernel."""

import ast
from functools import cache
from pathlib import Path

from hotloop.tasks.formats.syntax import SourceFile, imported_names, is_docstring

_DEFINING = {"custom_op", "triton_op", "define", "Library"}
_PLACEHOLDER = "<op_copies>"


@cache
def copies_source() -> str:
    """It defines `op_copies`."""
    script = SourceFile(Path(__file__).with_name("op_copies.py").read_text("utf-8"))
    script.body = script.body[1:]
    return script.render()


def registering_copies(source: str) -> str:
    """The same source, if it defines no op."""
    if "library" not in source:
        return source
    script = SourceFile(source)
    if "OpCopies" in script.defined():  # an exported kernel, or a task's own source
        return source
    redirect = _Redirect(script)
    script.body = [redirect.visit(statement) for statement in script.body]
    if not redirect.used & _DEFINING:
        return source
    ours, theirs = SourceFile(copies_source()), script.defined()
    clashes = [name for name, meaning in ours.defined().items() if name in theirs and theirs[name] != (meaning or "")]
    ours.rename({name: f"{name}_of_hotloop" for name in clashes})
    script.rename({_PLACEHOLDER: "op_copies_of_hotloop" if "op_copies" in clashes else "op_copies"})
    head = [ast.unparse(statement) for statement in script.take_future_imports()]
    script.body = [statement for statement in script.body if not is_docstring(statement)]
    return "\n\n".join([*head, ours.render(), script.render()])


class _Redirect(ast.NodeTransformer):
    def __init__(self, script: SourceFile) -> None:
        self.used: set[str] = set()
        self._imported = dict(imported_names(script.walk()))

    def visit_Name(self, node: ast.Name | ast.Attribute) -> ast.AST:
        module, _, function = self._path(node).rpartition(".")
        registers = function in _DEFINING or function.startswith(("impl", "register_"))
        if module != "torch.library" or not registers or not isinstance(node.ctx, ast.Load):
            return self.generic_visit(node)
        self.used.add(function)
        return ast.Attribute(ast.Name(_PLACEHOLDER, ast.Load()), function, ast.Load())

    visit_Attribute = visit_Name

    def _path(self, node: ast.expr) -> str:
        if isinstance(node, ast.Attribute):
            return f"{self._path(node.value)}.{node.attr}"
        return self._imported.get(node.id, "") if isinstance(node, ast.Name) else ""
