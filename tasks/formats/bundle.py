"""Reads a Python file, and folds in the neighbours that it imports, so that the task is one self-contained text."""

import ast
import sys
from dataclasses import dataclass
from importlib.util import decode_source, find_spec
from pathlib import Path

from hotloop.tasks.errors import TaskError
from hotloop.tasks.formats.files import read_bytes
from hotloop.tasks.formats.syntax import SourceFile, bound_name, is_docstring, unused_name

MAX_NEIGHBOURS = 64
_NEVER_LOCAL = {*sys.stdlib_module_names, "torch", "triton", "numpy"}
_NOT_ON_IMPORT = {"__name__ == '__main__'", "'__main__' == __name__", "TYPE_CHECKING", "typing.TYPE_CHECKING"}


def read_program(path: Path) -> str:
    """Without its `__main__` block."""
    try:
        return _Bundle(path).text()
    except RecursionError:
        raise TaskError(f"{path} is nested too deeply") from None


def _read_script(path: Path) -> SourceFile:
    try:
        source = decode_source(read_bytes(path))
        compile(source, str(path), "exec", dont_inherit=True)
    except SyntaxError as error:
        where = f"{path}, line {error.lineno}" if error.lineno else str(path)
        raise TaskError(f"{where}: syntax error: {error.msg}") from None
    except ValueError as error:
        raise TaskError(f"{path} is not Python source in UTF-8: {error}") from None
    script = SourceFile(source)
    script.body = [kept for statement in script.body for kept in _on_import(statement)]
    return script


def _on_import(statement: ast.stmt) -> list[ast.stmt]:
    if isinstance(statement, ast.If) and ast.unparse(statement.test) in _NOT_ON_IMPORT:
        return statement.orelse
    return [statement]


class _Bundle:
    def __init__(self, path: Path) -> None:
        self.main_path = path.absolute()
        self.root = self.main_path.parent
        self._path = path
        self._main = _read_script(path)
        self._taken = dict.fromkeys(self._main.mentioned()) | self._main.defined()
        self._exports: dict[Path, dict[str, str] | None] = {path.absolute(): None}  # None: being read
        self._parts: list[str] = []
        self._future: list[ast.stmt] = []

    def text(self) -> str:
        imports = _Imports(self, self.main_path)
        self._taken |= dict.fromkeys(imports.local_names(self._main))
        imports.rewrite(self._main)
        if not self._parts:
            return self._main.render()
        self._future += self._main.take_future_imports()
        head = [*sorted({ast.unparse(node) for node in self._future}), "from types import SimpleNamespace"]
        return "\n\n".join(["\n".join(head) + "\n", *self._parts, f"# From {self._path.name!r}\n{self._main.render()}"])

    def exports(self, path: Path) -> dict[str, str]:
        """Fold a neighbour in, once. Maps its globals to their names in the bundle."""
        if not path.exists():  # a folder without __init__.py
            return {}
        if path not in self._exports:
            if len(self._exports) > MAX_NEIGHBOURS:
                advice = "install them as a package, and move the task to another folder"
                raise TaskError(f"{self._path} imports more than {MAX_NEIGHBOURS} files beside it; {advice}")
            self._exports[path] = None
            self._exports[path] = self._fold_in(path)
        exports = self._exports[path]
        if exports is None:
            raise TaskError(f"{self._path}: {path.name} is part of a circular import")
        return exports

    def _fold_in(self, path: Path) -> dict[str, str]:
        script = _read_script(path)
        script.body = [statement for statement in script.body if not is_docstring(statement)]
        self._future += script.take_future_imports()
        imports = _Imports(self, path)
        imports.spell_out_stars(script)
        defined = script.defined() | dict.fromkeys(imports.local_names(script))
        prefix = path.parent.name if path.stem == "__init__" else path.stem
        names = {}
        for name, meaning in defined.items():
            clashes = name in self._taken and (meaning is None or meaning != self._taken[name])
            names[name] = unused_name(f"{prefix}_{name}", [*self._taken, *script.mentioned()]) if clashes else name
            self._taken[names[name]] = meaning
        self._taken = dict.fromkeys(script.mentioned()) | self._taken
        script.rename({name: new for name, new in names.items() if name != new})
        imports.rewrite(script)
        self._parts.append(f"# From {path.name!r}\n{script.render()}")
        return names


@dataclass
class _Imports(ast.NodeTransformer):
    """Turns one file's imports of neighbours into assignments."""

    bundle: _Bundle
    path: Path

    def rewrite(self, script: SourceFile) -> None:
        self.spell_out_stars(script)
        self._dotted = [alias.name for node in script.walk() if isinstance(node, ast.Import) for alias in node.names]
        self._attributes: set[object] = {node.attr for node in script.walk() if isinstance(node, ast.Attribute)}
        self._attributes |= {node.value for node in script.walk() if isinstance(node, ast.Constant)}  # for getattr
        script.body = self.visit(ast.Module(script.body, [])).body

    def spell_out_stars(self, script: SourceFile) -> None:
        wanted = script.mentioned() | {"Model", "get_inputs", "get_init_inputs"}
        for node in script.walk():
            if isinstance(node, ast.ImportFrom) and node.names[0].name == "*" and (file := self._source_of(node)):
                public = {name for name in self.bundle.exports(file) if not name.startswith("_")}
                passes_on = self.path != self.bundle.main_path  # others may import them from this file
                node.names = [ast.alias(name) for name in sorted(public if passes_on else public & wanted)]

    def local_names(self, script: SourceFile) -> list[str]:
        names: list[str] = []
        for node in script.walk():
            if isinstance(node, ast.ImportFrom) and self._source_of(node):
                names += map(bound_name, node.names)
            elif isinstance(node, ast.Import):
                names += [bound_name(alias) for alias in node.names if self._find(alias.name)]
        return [name for name in names if name in script.defined()]

    def visit_Import(self, node: ast.Import) -> list[ast.stmt]:
        if not any(self._find(alias.name) for alias in node.names):
            return [node]
        statements: list[ast.stmt] = []
        for alias in node.names:
            if self._find(alias.name):
                value = self._package(alias.name if alias.asname else bound_name(alias))
                statements += ast.parse(f"{bound_name(alias)} = {value}").body
            else:
                statements.append(ast.Import([alias]))
        return statements

    def visit_ImportFrom(self, node: ast.ImportFrom) -> list[ast.stmt]:
        file = self._source_of(node)
        if file is None:
            return [node]
        lines = [f"{bound_name(alias)} = {self._member(file, alias.name)}" for alias in node.names]
        return ast.parse("\n".join(lines)).body

    def _member(self, file: Path, name: str) -> str:
        submodule = _module_file(file.parent / name) if file.name == "__init__.py" else None
        if submodule and not self._is_reexported(file, name):
            return self._namespace(self.bundle.exports(submodule))
        exports = self.bundle.exports(file)
        if name not in exports:
            raise TaskError(f"{self.path}: cannot import {name} from {file}")
        return exports[name]

    def _is_reexported(self, package: Path, name: str) -> bool:
        """After `from .gelu import gelu` in a package, the name means the function."""
        if not package.exists() or self.path.is_relative_to(package.parent):
            return False
        return name in self.bundle.exports(package)

    def _package(self, module: str) -> str:
        """A module as a value, with those of its submodules that this file imports."""
        below = (name.removeprefix(f"{module}.") for name in self._dotted if name.startswith(f"{module}."))
        children = {child: self._package(f"{module}.{child}") for child in (name.partition(".")[0] for name in below)}
        file = self._find(module)
        return self._namespace((self.bundle.exports(file) if file else {}) | children)

    def _namespace(self, members: dict[str, str]) -> str:
        """Only what this file reads, since a module may define a name on some machines and not on others."""
        wanted = members.keys() if self.path.name == "__init__.py" else self._attributes
        fields = [f"{name}={value}" for name, value in members.items() if name in wanted]
        return f"SimpleNamespace({', '.join(fields)})"

    def _source_of(self, node: ast.ImportFrom) -> Path | None:
        if not node.level:
            return self._find(node.module or "")
        package = self.path.parents[min(node.level, len(self.path.parents)) - 1]
        return _module_file(package.joinpath(*node.module.split("."))) if node.module else package / "__init__.py"

    def _find(self, module: str) -> Path | None:
        parts = module.split(".")
        top = None if parts[0] in _NEVER_LOCAL else _module_file(self.bundle.root / parts[0])
        if top is None or (not top.exists() and _is_installed(parts[0])):  # a bare folder yields to a real package
            return None
        file = _module_file(self.bundle.root.joinpath(*parts))
        return None if file == self.path else file  # einops.py that imports einops means the installed one


def _is_installed(package: str) -> bool:
    spec = find_spec(package)
    return spec is not None and spec.has_location


def _module_file(stem: Path) -> Path | None:
    file, package = stem.with_name(f"{stem.name}.py"), stem / "__init__.py"
    if file.is_file() and not package.is_file():
        return file
    return package if stem.is_dir() and any(stem.glob("*.py")) else None
