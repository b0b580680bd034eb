"""Gets between a program and its functions without changing a file."""

import ast
import builtins
import gc
import importlib.util
import inspect
import os
import sys
from collections.abc import Callable, Mapping
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any
from weakref import WeakKeyDictionary

from hotloop.tools.partition import Function, digest_of
from hotloop.tools.replay.recording import FunctionSite

Decorator = Callable[[Function], Function]

originals: WeakKeyDictionary[Function, Function] = WeakKeyDictionary()  # by the wrapper that replay puts around each
_after_import: dict[str, Callable[[], None]] = {}
_decorators: dict[str, dict[tuple[int, str], str]] = {}  # by file, then by line and name: a name among the builtins


def site_of(code: CodeType) -> FunctionSite:
    path = code.co_filename if code.co_filename.startswith("<") else os.path.realpath(code.co_filename)
    return FunctionSite(name=code.co_qualname, path=path, line=code.co_firstlineno)


def after_import(name: str, action: Callable[[], None]) -> None:
    if name in sys.modules:
        action()
    else:
        _after_import[name] = action
        _watch_imports()


def decorate_at_import(decorators: Mapping[FunctionSite, Decorator]) -> None:
    """As if each of these functions had one more decorator, the innermost."""
    for site, decorator in decorators.items():
        _decorators.setdefault(site.path, {})[site.line, site.name.rpartition(".")[2]] = _publish(decorator)
    _watch_imports()


def decorate_live(code: CodeType, decorator: Decorator) -> None:
    """The functions that have this code stay the objects that they are, so every reference to them follows."""
    for function in gc.get_referrers(code):
        if type(function) is FunctionType and function.__code__ is code:
            original = FunctionType(code, function.__globals__, None, function.__defaults__, function.__closure__)
            original.__kwdefaults__ = function.__kwdefaults__
            function.__code__ = _forwarding(code, _publish(decorator(original)))


def compile_file(path: str) -> CodeType:
    tree = ast.parse(Path(path).read_bytes(), path)
    tree = _Decorating(_decorators.get(os.path.realpath(path), {})).visit(tree)
    return compile(ast.fix_missing_locations(tree), path, "exec", dont_inherit=True)


def _publish(value: object) -> str:
    name = f"__hotloop_{id(value):x}__"
    setattr(builtins, name, value)
    return name


def _forwarding(code: CodeType, target: str) -> CodeType:
    """Code with the same parameters and free variables, which only calls `target`."""
    positional = list(code.co_varnames[: code.co_argcount])
    others = iter(code.co_varnames[code.co_argcount :])
    keywords = [next(others) for _ in range(code.co_kwonlyargcount)]
    star = [f"*{next(others)}"] if code.co_flags & inspect.CO_VARARGS else []
    stars = [f"**{next(others)}"] if code.co_flags & inspect.CO_VARKEYWORDS else []
    parameters = [*positional, *(star or ["*"] * bool(keywords)), *keywords, *stars]
    if code.co_posonlyargcount:
        parameters.insert(code.co_posonlyargcount, "/")
    arguments = [*positional, *star, *(f"{name}={name}" for name in keywords), *stars]
    free = ", ".join(code.co_freevars)
    inner = f"lambda {', '.join(parameters)}: {target}({', '.join(arguments)}) if True else ({free})"
    made = eval(f"lambda {free}: {inner}", {})(*code.co_freevars).__code__
    names = {"co_name": code.co_name, "co_qualname": code.co_qualname, "co_filename": code.co_filename}
    return made.replace(co_firstlineno=code.co_firstlineno, **names)


class _Decorating(ast.NodeTransformer):
    def __init__(self, names: Mapping[tuple[int, str], str]) -> None:
        self._names = names

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        self.generic_visit(node)
        first = node.decorator_list[0] if node.decorator_list else node
        if name := self._names.get((first.lineno, node.name)):
            node.decorator_list.append(ast.copy_location(ast.Name(name, ast.Load()), first))
        return node

    def visit_Lambda(self, node: ast.Lambda) -> ast.AST:
        self.generic_visit(node)
        name = self._names.get((node.lineno, "<lambda>"))
        return ast.copy_location(ast.Call(ast.Name(name, ast.Load()), [node], []), node) if name else node


class _Loader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType | None:
        return compile_file(self.path) if os.path.realpath(self.path) in _decorators else super().get_code(fullname)

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        if action := _after_import.pop(self.name, None):
            action()


class _Finder:
    def find_spec(self, name: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        endings = (f"/{name.rpartition('.')[2]}.py", f"/{name.rpartition('.')[2]}/__init__.py")
        if name not in _after_import and not any(file.endswith(endings) for file in _decorators):
            return None
        finders = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        if spec and spec.origin and type(spec.loader) is SourceFileLoader:
            spec.loader = _Loader(name, spec.origin)
        return spec


def _watch_imports() -> None:
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())


def import_text(text: str, folder: Path) -> Any:
    """Triton reads a kernel's source back, so it must be in a real file."""
    path = folder / f"kernel_{digest_of(text)}.py"
    if path.stem not in sys.modules:
        path.write_text(text, encoding="utf-8")
        spec = importlib.util.spec_from_file_location(path.stem, path)
        assert spec and spec.loader
        sys.modules[path.stem] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[path.stem])
        except BaseException:
            del sys.modules[path.stem]
            raise
    return sys.modules[path.stem]
