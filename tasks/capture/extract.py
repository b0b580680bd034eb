"""Copies live functions as source, with the imports, functions, classes and constants that they name."""

import ast
import builtins
import copy
import inspect
import linecache
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.util import resolve_name
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch

from hotloop.tasks import results
from hotloop.tasks.capture.program import MAX_CONSTANT_ELEMENTS, tensor_literal
from hotloop.tasks.capture.rebuild import is_installed_module
from hotloop.tasks.errors import TaskError
from hotloop.tasks.formats.syntax import SourceFile, bound_name, unused_name

MAX_DEFINITIONS = 200
_OWN = "being_copied"  # a definition's name while the others in it are looked up


@dataclass(frozen=True)
class _Scope:
    file: str
    values: Mapping[str, Any]

    @classmethod
    def of(cls, function: FunctionType) -> "_Scope":
        return cls(function.__code__.co_filename, function.__globals__ | closure_of(function))

    @classmethod
    def of_module(cls, module: Any) -> "_Scope":
        return cls(getattr(module, "__file__", None) or "<string>", vars(module))

    def nodes(self) -> list[Any]:
        if self.file == "<string>" and "-c" in sys.orig_argv[:-1]:
            return _nodes(sys.orig_argv[sys.orig_argv.index("-c") + 1])
        linecache.checkcache(self.file)
        return _nodes("".join(linecache.getlines(self.file)))


def closure_of(function: FunctionType) -> dict[str, Any]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # the variable has no value yet
            values[name] = cell.cell_contents
    return values


class Extract:
    def __init__(self, taken: Iterable[str]) -> None:
        self._taken = {*taken, *vars(builtins), _OWN}
        self._names: dict[Any, tuple[str, Any]] = {id(torch): ("torch", torch)}  # the value keeps its id in use
        self._statements: list[str] = []

    def source(self) -> str:
        return SourceFile("\n".join(self._statements)).render()

    def function(self, function: Any) -> str:
        """Its name in `source`."""
        hint = getattr(function, "__name__", "")
        return self._name(function, hint if hint.isidentifier() else "function", _Scope("", {}))

    def _name(self, value: Any, hint: str, scope: _Scope) -> str:
        key = id(value) if callable(value) or isinstance(value, ModuleType) else (id(value), hint)
        if key not in self._names:
            if len(self._names) > MAX_DEFINITIONS:
                raise TaskError(f"its code names over {MAX_DEFINITIONS} definitions; install it as a package")
            name = unused_name(hint, self._taken)
            self._taken.add(name)
            self._names[key] = name, value
            statement = self._statement(value, hint, scope)
            statement.rename({_OWN: name})
            self._statements.append(statement.render())
        return self._names[key][0]

    def _statement(self, value: Any, hint: str, scope: _Scope) -> SourceFile:
        if isinstance(value, ModuleType) and value.__name__ in sys.modules:
            if _is_users(value):
                raise TaskError(f"its code passes the module {value.__name__} around; name what it needs of it")
            return SourceFile(f"import {value.__name__} as {_OWN}")
        if op := _op_path(value):
            return SourceFile(f"def {_OWN}(*args, **kwargs):\n    return torch.ops.{op}(*args, **kwargs)")
        if isinstance(value, FunctionType) and not is_installed_module(value.__globals__["__name__"]):
            return self._resolved(self._bare(value), _Scope.of(value), kept=self._defaults(value))
        if isinstance(value, type) and _is_users(home := sys.modules.get(value.__module__)):
            scope = _Scope.of_module(home)
            return self._resolved(_class(scope, value.__name__), scope)
        if (inner := _wrapped(value)) and not is_installed_module(inner.__globals__["__name__"]):
            return self._resolved(_definition(inner), _Scope.of(inner))  # with its decorators, such as triton.jit
        module, name = getattr(value, "__module__", None), getattr(value, "__name__", "")
        if isinstance(module, str) and is_installed_module(module) and getattr(sys.modules[module], name, 0) is value:
            return SourceFile(f"from {module} import {name} as {_OWN}")
        with suppress(TaskError):
            if not results.helpers(literal := results.spell(value, _tensor)):
                return SourceFile(f"{_OWN} = {literal}")
        return self._as_written(value, hint, scope)

    def _as_written(self, value: Any, name: str, scope: _Scope) -> SourceFile:
        """The one statement of the file that binds the name."""
        found = [node for node in scope.nodes() if name in _bound(node)]
        if len(found) != 1:
            raise TaskError(f"its code uses {name}, a {type(value).__name__} that no single statement makes")
        if not isinstance(found[0], ast.ImportFrom):
            return self._resolved(ast.Assign([ast.Name(_OWN, ast.Store())], found[0].value, lineno=0), scope)
        original = next(alias.name for alias in found[0].names if bound_name(alias) == name)
        module = resolve_name("." * found[0].level + (found[0].module or ""), scope.values.get("__package__"))
        if _is_users(sys.modules[module]):
            return self._as_written(value, original, _Scope.of_module(sys.modules[module]))
        return SourceFile(f"from {module} import {original} as {_OWN}")

    def _bare(self, function: FunctionType) -> ast.stmt:
        """Without decorators and annotations, and with the defaults that it has now."""
        node, names = _definition(function), self._defaults(function)
        node.args.defaults = [ast.Name(name) for name in names[: len(node.args.defaults)]]
        rest = iter(names[len(node.args.defaults) :])
        node.args.kw_defaults = [each and ast.Name(next(rest)) for each in node.args.kw_defaults]
        if isinstance(node, ast.Lambda):
            return ast.Assign([ast.Name(_OWN, ast.Store())], node, lineno=0)
        node.decorator_list, node.returns = [], None
        for each in ast.walk(node):
            if isinstance(each, ast.arg):
                each.annotation = None
            elif isinstance(each, ast.Nonlocal) and set(each.names) <= set(function.__code__.co_freevars):
                each.__class__ = ast.Global  # type: ignore[assignment]
        return node

    def _defaults(self, function: FunctionType) -> list[str]:
        parameters = inspect.signature(function, follow_wrapped=False).parameters.values()
        given = [each for each in parameters if each.default is not each.empty]
        return [self._name(each.default, f"default_{each.name}", _Scope.of(function)) for each in given]

    def _resolved(self, node: Any, scope: _Scope, kept: Iterable[str] = ()) -> SourceFile:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            node.name = _OWN
        script = SourceFile(ast.unparse(node))
        outer = {name: scope.values[name] for name in script.mentioned() - {_OWN, *kept} if name in scope.values}
        self._taken |= {each.id for each in ast.walk(node) if isinstance(each, ast.Name)} - outer.keys()
        self._taken |= {each.arg for each in ast.walk(node) if isinstance(each, ast.arg)} - outer.keys()
        members = _Members(outer)
        script.body = [members.visit(statement) for statement in script.body]
        for module in members.submodules:
            self._name(module, module.__name__.replace(".", "_"), scope)
        names = {mark: self._name(value, hint, home) for mark, (value, hint, home) in members.found.items()}
        names |= {name: self._name(outer[name], name, scope) for name in sorted(script.mentioned() & outer.keys())}
        script.rename(names)
        return script


class _Members(ast.NodeTransformer):
    """Marks what the code takes from the user's other modules, and notes the submodules that it reaches in others."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = values
        self.found: dict[str, tuple[Any, str, _Scope]] = {}
        self.submodules: list[ModuleType] = []

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        module = self._module(node.value)
        if _is_users(module) and hasattr(module, node.attr) and not self._module(node):
            mark = f"<{module.__name__}.{node.attr}>"
            self.found[mark] = getattr(module, node.attr), node.attr, _Scope.of_module(module)
            return ast.Name(mark, node.ctx)
        if module and isinstance(node.value, ast.Attribute) and module.__name__.partition(".")[0] != "torch":
            self.submodules.append(module)
        return self.generic_visit(node)

    def _module(self, node: ast.expr) -> Any:
        if isinstance(node, ast.Attribute):
            value = getattr(self._module(node.value), "__dict__", {}).get(node.attr)
        else:
            value = self._values.get(node.id) if isinstance(node, ast.Name) else None
        return value if isinstance(value, ModuleType) and sys.modules.get(value.__name__) is value else None


def _is_users(module: Any) -> bool:
    """A compiled extension is imported wherever it lies."""
    file = getattr(module, "__file__", None) or ".py"
    return isinstance(module, ModuleType) and not is_installed_module(module.__name__) and file.endswith(".py")


def _op_path(value: Any) -> str | None:
    if isinstance(value, torch.library.CustomOpDef):
        value = value._opoverload
    return str(value) if isinstance(value, torch._ops.OpOverload | torch._ops.OpOverloadPacket) else None


def _wrapped(value: Any) -> FunctionType | None:
    """The function under decorators. Triton's keep it as `fn`."""
    for _ in range(10):
        inner = getattr(value, "__wrapped__", None) or getattr(value, "fn", None)
        if not callable(inner):
            break
        value = inner
    return value if isinstance(value, FunctionType) else None


def _tensor(tensor: torch.Tensor) -> str:
    if tensor.numel() > MAX_CONSTANT_ELEMENTS:
        raise TaskError("too large")
    return tensor_literal(tensor, repr(tensor.device.type))


@cache
def _nodes(source: str) -> list[Any]:
    with suppress(SyntaxError):  # the file has changed since
        return list(ast.walk(ast.parse(source)))
    return []


def _bound(node: ast.AST) -> list[str]:
    if isinstance(node, ast.ImportFrom):
        return list(map(bound_name, node.names))
    if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
        targets = node.targets if isinstance(node, ast.Assign) else [node.target]
        return [target.id for target in targets if isinstance(target, ast.Name)]
    return []


def _class(scope: _Scope, name: str) -> ast.ClassDef:
    found = [node for node in scope.nodes() if isinstance(node, ast.ClassDef) and node.name == name]
    if len(found) != 1:
        raise TaskError(f"{scope.file} does not define {name} exactly once")
    return copy.deepcopy(found[0])


def _definition(function: FunctionType) -> Any:
    code = function.__code__
    found = [node for node in _Scope.of(function).nodes() if _defines(node, code)]
    if not found:
        raise TaskError(f"the source of {code.co_name} cannot be read from {code.co_filename}; define it in a file")
    return copy.deepcopy(found[-1])  # the innermost of nested lambdas


def _defines(node: ast.AST, code: CodeType) -> bool:
    if isinstance(node, ast.FunctionDef):
        first = min([node.lineno, *(each.lineno for each in node.decorator_list)])
        return (node.name, first) == (code.co_name, code.co_firstlineno)
    if not isinstance(node, ast.Lambda) or (code.co_name, code.co_firstlineno) != ("<lambda>", node.lineno):
        return False
    start, end = (node.lineno, node.col_offset), (node.end_lineno or 0, node.end_col_offset or 0)
    spots = [(line or 0, column or 0) for line, _, column, last in code.co_positions() if last]
    return all(start <= spot <= end for spot in spots)
