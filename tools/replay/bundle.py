"""A Triton kernel with all that it calls, as one module that needs only Triton."""

import ast
import functools
import inspect
import sys
import textwrap
from collections.abc import Callable
from types import ModuleType
from typing import Any

from hotloop.tools.partition import Unfit

_JIT_OPTIONS = ("do_not_specialize", "do_not_specialize_on_alignment", "noinline")


def bundle(kernel: Any) -> tuple[str, frozenset[str]]:
    """The module's text, which ends with the kernel, and the files that it came from."""
    return _bundle(kernel.fn, _options(kernel))


@functools.cache
def _bundle(function: Callable[..., Any], options: tuple[str, ...]) -> tuple[str, frozenset[str]]:
    module = _Module()
    module.names[function.__name__] = function
    module.add_function(function.__name__, function, options)
    header = sorted(module.lines, key=lambda line: (not line.startswith("import"), not line.startswith("from"), line))
    return "\n\n\n".join(["\n".join(header), *module.functions]) + "\n", frozenset(module.files)


def _options(kernel: Any) -> tuple[str, ...]:
    given = getattr(kernel, "kwargs", None) or vars(kernel)  # the interpreter keeps them unread
    return tuple(repr(given.get(name)) for name in _JIT_OPTIONS)


class _Module:
    def __init__(self) -> None:
        import triton
        import triton.language as tl

        self.names: dict[str, Any] = {"triton": triton, "tl": tl}
        self.lines = {"import triton", "import triton.language as tl"}
        self.functions: list[str] = []
        self.files: set[str] = set()

    def add_function(self, name: str, function: Any, options: tuple[str, ...]) -> None:
        try:
            (node,) = ast.parse(textwrap.dedent(inspect.getsource(function))).body
        except (OSError, SyntaxError, ValueError):
            raise Unfit(f"the source of {name} cannot be read") from None
        assert isinstance(node, ast.FunctionDef)
        self.files.add(function.__code__.co_filename)
        given = [f"{key}={text}" for key, text in zip(_JIT_OPTIONS, options, strict=True) if ast.literal_eval(text)]
        node.name, node.decorator_list = name, []
        scope = function.__globals__ | dict(inspect.getclosurevars(function).nonlocals)
        own = {*function.__code__.co_varnames, *function.__code__.co_cellvars}
        text = ast.unparse(_Resolver(self, {key: scope[key] for key in scope.keys() - own}).visit(node))
        self.functions.append(f"@triton.jit{'(' + ', '.join(given) + ')' if given else ''}\n{text}")

    def name_for(self, name: str, value: Any) -> str:
        """Defines a global that a kernel mentions, under its own name unless that means something else already."""
        identity = value.fn if _is_kernel(value) else value
        while name in self.names and self.names[name] is not identity:
            name += "_"
        if name not in self.names:
            self.names[name] = identity
            if _is_kernel(value) and not _in_triton(value.fn.__module__):
                self.add_function(name, value.fn, _options(value))
            else:
                self.lines.add(_definition(name, value))
        return name


class _Resolver(ast.NodeTransformer):
    def __init__(self, module: _Module, scope: dict[str, Any]) -> None:
        self._module, self._scope = module, scope

    def visit_Name(self, node: ast.Name) -> ast.AST:
        if node.id not in self._scope:
            return node
        return ast.Name(self._module.name_for(node.id, self._scope[node.id]), node.ctx)

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        """`helpers.silu` is taken in like `silu`, since the module `helpers` will not be there."""
        owner = self._value(node.value)
        if isinstance(owner, ModuleType) and not _in_triton(owner.__name__) and hasattr(owner, node.attr):
            return ast.Name(self._module.name_for(node.attr, getattr(owner, node.attr)), node.ctx)
        return self.generic_visit(node)

    def _value(self, node: ast.expr) -> Any:
        if isinstance(node, ast.Attribute):
            return getattr(self._value(node.value), node.attr, None)
        return self._scope.get(node.id) if isinstance(node, ast.Name) else None


def _is_kernel(value: Any) -> bool:
    return type(value).__name__ in ("JITFunction", "InterpretedFunction")


def _in_triton(module: str | None) -> bool:
    return (module or "").partition(".")[0] in ("triton", "math")


def _definition(name: str, value: Any) -> str:
    if isinstance(value, ModuleType) and _in_triton(value.__name__):
        return f"import {value.__name__}" + f" as {name}" * (name != value.__name__)
    origin = value.fn if _is_kernel(value) else value
    module, attribute = getattr(origin, "__module__", None), getattr(origin, "__name__", "")
    if _in_triton(module) and hasattr(sys.modules.get(module or ""), attribute):
        return f"from {module} import {attribute}" + f" as {name}" * (name != attribute)
    return f"{name} = {_spelled(name, value)}"


def _spelled(name: str, value: Any) -> str:
    kind = type(value).__name__ if _in_triton(type(value).__module__) else type(value)
    if kind == "constexpr":
        return f"tl.constexpr({_spelled(name, value.value)})"
    if kind == "dtype":
        return f"tl.dtype({value.name!r})"
    if kind is float:
        return f"float({str(value)!r})"
    if kind in (bool, int, str, type(None)):
        return repr(value)
    raise Unfit(f"it uses {name}, a {type(value).__name__}, which cannot be stored")
