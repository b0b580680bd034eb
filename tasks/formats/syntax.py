"""Edits a Python module's top level, keeping the text and comments of every statement that stays the same."""

import ast
from collections.abc import Iterable, Iterator, Mapping

Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef


class SourceFile:
    """Change `body` freely, then `render`."""

    def __init__(self, source: str) -> None:
        self.body = ast.parse(source).body
        self._texts: dict[ast.stmt, tuple[str, str]] = {}
        lines = source.split("\n")
        ends = [0, *(statement.end_lineno or 0 for statement in self.body)]
        starts = [*(statement.lineno for statement in self.body), len(lines) + 1]
        for index, statement in enumerate(self.body):
            if ends[index] < starts[index] and ends[index + 1] < starts[index + 1]:  # it shares no line
                self._texts[statement] = (ast.dump(statement), "\n".join(lines[ends[index] : ends[index + 1]]))

    def render(self) -> str:
        text, after_block, after_import = "", False, False
        for statement in self.body:
            dump, original = self._texts.get(statement, ("", ""))
            code = original if dump == ast.dump(statement) else ast.unparse(ast.fix_missing_locations(statement))
            is_block = isinstance(statement, Definition)
            spaced = code.startswith("\n") or (after_import and not is_import(statement))
            text += ("\n\n" if is_block or after_block else "\n" * spaced) + code.strip() + "\n"
            after_block, after_import = is_block, is_import(statement)
        return text.lstrip("\n")

    def defined(self) -> dict[str, str | None]:
        """Its globals. A name that is only ever imported maps to what it imports, so equal imports do not clash."""
        names: dict[str, str | None] = {}
        for name, meaning in _bindings(self.body):
            names[name] = meaning if names.get(name, meaning) == meaning else None
        return names

    def mentioned(self) -> set[str]:
        """The globals and builtins that it defines or uses."""
        return mentions(self.body)

    def walk(self) -> list[ast.AST]:
        return [node for statement in self.body for node in ast.walk(statement)]

    def rename(self, names: Mapping[str, str]) -> None:
        """Rename globals, leaving alone the locals, attributes and keywords that are spelled the same."""
        for node, name in list(_global_names(self.body, frozenset(), frozenset())):
            if name not in names:
                continue
            if isinstance(node, ast.Name):
                node.id = names[name]
            elif isinstance(node, ast.alias):
                node.name = node.name if node.asname else name
                node.asname = names[name]
            elif isinstance(node, ast.Global):
                node.names[node.names.index(name)] = names[name]
            elif isinstance(node, Definition | ast.ExceptHandler):
                node.name = names[name]

    def take_future_imports(self) -> list[ast.stmt]:
        taken = [node for node in self.body if isinstance(node, ast.ImportFrom) and node.module == "__future__"]
        self.body = [node for node in self.body if node not in taken]
        return list(taken)


def mentions(statements: Iterable[ast.AST]) -> set[str]:
    return {name for _, name in _global_names(statements, frozenset(), frozenset())}


def unused_name(wanted: str, taken: Iterable[str]) -> str:
    taken = set(taken)
    while wanted in taken:
        wanted += "_"
    return wanted


def tuple_of(parts: Iterable[str]) -> str:
    items = list(parts)
    return f"({', '.join(items)}{',' * (len(items) == 1)})"


def imported_names(nodes: Iterable[ast.AST]) -> list[tuple[str, str]]:
    """Each name that an import among these nodes binds, and the dotted path of what it imports."""
    return [(name, str(path)) for name, path in _bindings(filter(is_import, nodes))]


def is_import(node: ast.AST) -> bool:
    return isinstance(node, ast.Import | ast.ImportFrom)


def is_docstring(node: ast.AST) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant) and isinstance(node.value.value, str)


def bound_name(alias: ast.alias) -> str:
    return alias.asname or alias.name.partition(".")[0]


def _bindings(nodes: Iterable[ast.AST]) -> Iterator[tuple[str, str | None]]:
    """The names that these nodes bind in their own scope."""
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from ((bound_name(alias), alias.name if alias.asname else bound_name(alias)) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = "." * node.level + (node.module or "")
            yield from ((bound_name(alias), f"{module}.{alias.name}") for alias in node.names if alias.name != "*")
        elif isinstance(node, Definition):
            yield node.name, None
        elif isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            yield node.id, None
        elif not isinstance(node, ast.Lambda | ast.comprehension):
            yield from _bindings(ast.iter_child_nodes(node))


def _global_names(
    nodes: Iterable[ast.AST], local: frozenset[str], closure: frozenset[str]
) -> Iterator[tuple[ast.AST, str]]:
    """`local` hides globals here, and `closure` in nested functions. The two differ only in a class body."""
    for node in nodes:
        yield from ((node, name) for name in _names_in(node) if name not in local)
        if not isinstance(node, Function | ast.ClassDef):
            yield from _global_names(ast.iter_child_nodes(node), local, closure)
            continue
        body: list[ast.AST] = [*node.body] if isinstance(node.body, list) else [node.body]
        yield from _global_names((part for part in ast.iter_child_nodes(node) if part not in body), local, closure)
        if isinstance(node, ast.ClassDef):
            yield from _class_globals(body, closure)
        else:
            inner = _function_locals(node, body, closure)
            yield from _global_names(body, inner, inner)


def _class_globals(body: list[ast.AST], closure: frozenset[str]) -> Iterator[tuple[ast.AST, str]]:
    """In `class A: width = width`, the left side is an attribute and the right side a global."""
    local = closure
    for statement in body:
        for node, name in _global_names([statement], local, closure):
            is_target = isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
            if node is not statement and not (is_target and name in dict(_bindings([statement]))):
                yield node, name
        local |= dict(_bindings([statement])).keys()


def _function_locals(function: Function, body: list[ast.AST], closure: frozenset[str]) -> frozenset[str]:
    parameters = {node.arg for node in ast.iter_child_nodes(function.args) if isinstance(node, ast.arg)}
    declared = {name for node in ast.walk(function) if isinstance(node, ast.Global) for name in node.names}
    return (closure | parameters | dict(_bindings(body)).keys()) - declared


def _names_in(node: ast.AST) -> list[str]:
    if isinstance(node, ast.Name):
        return [node.id]
    if isinstance(node, ast.alias):
        return [bound_name(node)]
    if isinstance(node, ast.Global):
        return list(node.names)
    return [node.name] if isinstance(node, Definition | ast.ExceptHandler) and node.name else []
