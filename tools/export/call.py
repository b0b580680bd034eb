"""The one call that a kernel is verified for, in the pieces of Python that check for it."""

import ast
import inspect
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree as pytree

from hotloop.tasks import Task, TaskError
from hotloop.tasks.capture.rebuild import plain_class_name
from hotloop.tasks.reads.check import code_digest, functions_in, is_plain
from hotloop.tasks.rehearse import rehearse
from hotloop.tasks.task import Assumptions
from hotloop.tools.export.sections import trimmed

_UNKNOWN = Assumptions(facts=(repr(("as it was traced, since that was not recorded", ())),))


@dataclass(frozen=True)
class Leaf:
    value: Any
    name: str  # for people
    expression: str  # over `given`, the tuple of arguments


@dataclass(frozen=True)
class VerifiedCall:
    module: nn.Module
    names: list[str]
    leaves: list[Leaf]
    nesting: list[str]  # conditions on `given`
    defaults: dict[str, str]  # of the arguments that a call may leave out, or give with these values
    assumes: Assumptions
    digests: tuple[str, ...]  # of a file's functions that kernel.py has a copy of, in order
    trace_digest: str  # of the forward that stands for a live module
    function_node: int  # among the facts, the function to which forward only hands its arguments on, or 0


@lru_cache(maxsize=4)
def verified_call(task: Task) -> VerifiedCall:
    """Raises TaskError if no kernel can stand in for it."""
    assumes = task.assumes or (None if task.tensors else rehearse(task).assumes) or _UNKNOWN
    if assumes.refusal:
        raise TaskError(f"{task.name}: {assumes.refusal}")
    module, inputs = task.sketch()
    parameters = inspect.signature(module.forward).parameters.values()
    names = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    names = [*names, *(f"input {index}" for index in range(len(names), len(inputs)))][: len(inputs)]
    leaves = [
        Leaf(leaf, name + pytree.keystr(path), f"given[{place}]{pytree.keystr(path)}")
        for place, (name, nest) in enumerate(zip(names, inputs, strict=True))
        for path, leaf in pytree.tree_leaves_with_path(nest)
    ]
    nesting = [each for place, nest in enumerate(inputs) for each in _nesting(nest, f"given[{place}]")]
    if task.tensors:
        digests, trace_digest, function_node = [], code_digest(type(module).forward.__code__), 0
    else:
        tree = ast.Module(trimmed(task.source, task.constructor).body, [])
        digests = [*map(code_digest, functions_in(compile(tree, "", "exec", dont_inherit=True)))]
        trace_digest, function_node = "", _function_node(tree, task.constructor, assumes)
    verified = dict(zip(assumes.positional, inputs, strict=False))
    defaults = {
        name: text
        for name, text in assumes.defaults
        if name not in verified or (is_plain(verified[name]) and repr(verified[name]) == text)
    }
    return VerifiedCall(module, names, leaves, nesting, defaults, assumes, tuple(digests), trace_digest, function_node)


def _nesting(nest: Any, expression: str) -> Iterator[str]:
    if pytree.tree_is_leaf(nest):
        return
    if type(nest) in (tuple, list, dict):
        yield f"type({expression}) is {type(nest).__name__}"
    else:
        name = plain_class_name(type(nest).__name__)
        yield f"type({expression}).__name__ in {(name, f'original_{name}')!r}"
    if isinstance(nest, dict):
        yield f"list({expression}) == [{', '.join(map(literal, nest))}]"
    elif isinstance(nest, tuple | list):
        yield f"len({expression}) == {len(nest)}"
    for path, part in pytree.tree_leaves_with_path(nest, is_leaf=lambda value: value is not nest):
        yield from _nesting(part, expression + pytree.keystr(path))


def _function_node(tree: ast.Module, constructor: str, assumes: Assumptions) -> int:
    """A task that names a function is such a module, and the user has the function."""
    classes = [node for node in tree.body if isinstance(node, ast.ClassDef) and node.name == constructor]
    match classes[-1].body if classes else None:
        case [ast.FunctionDef(args=parameters, body=[ast.Return(ast.Call(ast.Name(name), arguments, []))])]:
            if ["self", *map(ast.unparse, arguments)] != [each.arg for each in parameters.args]:
                return 0
        case _:
            return 0
    node = 0
    for wanted in (("attribute", "forward"), ("global", (name, 0))):
        edges = ast.literal_eval(assumes.facts[node])[1]
        if not (node := next((target for *step, target in edges if tuple(step) == wanted), 0)):
            break
    return node


def layout(tensor: torch.Tensor, varying: Mapping[int, str], gradient: bool | None) -> str:
    kind = f"{tensor.dtype}" if gradient is None else f"{tensor.dtype}, gradient={gradient}"
    if not varying:
        return f"Layout({tuple(tensor.shape)}, {tensor.stride()}, {kind})"
    sizes, order = [varying.get(axis, str(size)) for axis, size in enumerate(tensor.shape)], tensor.dim_order()
    inner = ([sizes[each] for each in order[order.index(axis) + 1 :]] for axis in range(len(sizes)))
    strides = [" * ".join(size for size in factors if size != "1") or "1" for factors in inner]  # dense, in that order
    return f"Layout(({', '.join(sizes)},), ({', '.join(strides)},), {kind})"


def literal(value: Any) -> str:
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    if not isinstance(value, torch.dtype):
        try:
            ast.literal_eval(repr(value))
        except (ValueError, SyntaxError):
            raise TaskError(f"an input is a {type(value).__name__}, which an exported kernel cannot check") from None
    return repr(value)
