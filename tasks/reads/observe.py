"""Calls a module a few times under observation, and says what a kernel that stands in for it must assume."""

import ast
import inspect
import operator
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import numpy
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_structure

from hotloop.tasks import lazy
from hotloop.tasks.errors import TaskError
from hotloop.tasks.reads.graph import Graph
from hotloop.tasks.reads.record import Reads
from hotloop.tasks.task import Assumptions

_ASKS_IF_TRACED = {"is_compiling", "is_exporting"}


@torch.no_grad()
def observe(
    root: Callable[..., Any], module: nn.Module, inputs: Sequence[Any], device: str, reads: Reads
) -> dict[str, Any]:
    """Fields of a Task. `root` is `module`, or the function that it stands for.

    The first call may set things up, and shows whose classes to watch. What the second changes, every call changes.
    """

    def run(classes: set[type]) -> bool:
        """Whether the call left the lists and dicts among its arguments alone."""
        arguments = tree_map_only(torch.Tensor, torch.clone, list(inputs))
        leaves, nesting = tree_flatten(arguments)
        reads.run(partial(root, *arguments), classes)
        return tree_structure(arguments) == nesting and all(map(operator.is_, tree_leaves(arguments), leaves))

    if is_lazy := bool(lazy.waiting(module)):
        lazy.initialise(module, inputs)
    cold = _surface(module)
    keeps_arguments = run({type(part) for part in module.modules()})
    graph = Graph(root, reads)
    on_meta = any(leaf.is_meta for leaf in tree_leaves(inputs) if isinstance(leaf, torch.Tensor))
    if on_meta and (graph.unreadable() or graph.asks_for_device()):
        raise TaskError("what it reads can only be seen on a real device")
    set_up = [key for key, _ in _surface(module).items() ^ cold.items() if key not in reads.derived]
    settles = bool(is_lazy or reads.written or set_up)

    generators, lines = _generators(), reads.line_count()
    run(graph.classes())
    changed, took_new_path = graph.changed(), reads.line_count() > lines
    if (took_new_path and not changed) or _has_ranks():  # ranks may communicate, so all must call equally often
        graph = Graph(root, reads)
        run(graph.classes())
        changed = graph.changed()
    if _generators() != generators:
        changed = "the state of a random generator"
    if not keeps_arguments:
        changed = "a list or a dict among its arguments"
    if graph.mentioned & _ASKS_IF_TRACED:  # the trace may take another path, and read other things
        with suppress(Exception), _as_if_exporting():
            run(set())

    graph = Graph(root, reads)
    assumes = Assumptions(
        facts=graph.facts(device),
        refusal=_refusal(changed, graph.unreadable()),
        settles=settles,
        memoises=graph.has_own_cache() or (bool(reads.written) and ("values", None) in graph.steps()),
        drops=reads.drops,
        switches=tuple(sorted(reads.switches.items())),
        default_dtype=str(torch.get_default_dtype()),
        **_signature(root),
    )
    return {
        "assumes": assumes,
        "reads_mode": any(key == "training" for _, key in graph.steps()),
        "training": tuple(path for path, part in module.named_modules() if part.training),
    }


def _has_ranks() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def _refusal(changed: str, unreadable: str) -> str:
    if nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks:
        return "a hook is registered for all modules, and a kernel would not run it; remove it first"
    if changed:
        advice = "return the value instead, or keep it in a buffer that is updated in place"
        return f"every call changes {changed}, which a kernel would leave as it is; {advice}"
    return unreadable and f"the values of {unreadable} cannot be compared; make it an input or a buffer"


def _surface(module: nn.Module) -> dict[tuple[int, str], object]:
    """Enough of each layer to see that a call has set something up."""

    def mark(value: object) -> object:
        return len(value) if isinstance(value, list | dict | set) else id(value)

    marks = {(id(part), name): mark(value) for part in module.modules() for name, value in vars(part).items()}
    buffers = ((id(part), name, value) for part in module.modules() for name, value in part._buffers.items())
    return marks | {(owner, name): getattr(value, "shape", None) for owner, name, value in buffers}


def _generators() -> object:
    _, key, *position = numpy.random.get_state()
    return random.getstate(), numpy.asarray(key).tobytes(), position


@contextmanager
def _as_if_exporting() -> Iterator[None]:
    flags = {name: vars(torch.compiler)[name] for name in ("_is_compiling_flag", "_is_exporting_flag")}
    vars(torch.compiler).update(dict.fromkeys(flags, True))
    try:
        yield
    finally:
        vars(torch.compiler).update(flags)


def _signature(root: Callable[..., Any]) -> dict[str, Any]:
    """Nothing where a hook or a `__call__` sees the arguments first, since it can tell a keyword from a position."""
    if isinstance(root, nn.Module):
        if root._forward_hooks or root._forward_pre_hooks or type(root).__call__ is not nn.Module.__call__:
            return {}
        root = root.forward
    try:
        parameters = inspect.signature(root).parameters.values()
    except ValueError:  # one of torch's builtins
        return {}
    return {
        "positional": tuple(each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD),
        "keywords": tuple(
            each.name for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)
        ),
        "defaults": tuple((each.name, repr(each.default)) for each in parameters if _is_literal(each.default)),
    }


def _is_literal(value: object) -> bool:
    """And one that cannot change."""
    if type(value) is tuple:
        return all(map(_is_literal, value))
    with suppress(ValueError):  # inf and nan
        return type(value) in (type(None), bool, int, float, str) and ast.literal_eval(repr(value)) == value
    return False


class Undo(TorchDispatchMode):
    """On exit, puts back what was written into memory that was there before."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self._new: set[int] = set()
        self._saved: dict[int, tuple[torch.UntypedStorage, torch.UntypedStorage]] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        arguments = func._schema.arguments if isinstance(func, torch._ops.OpOverload) else []
        given = dict(zip((each.name for each in arguments), args, strict=False)) | kwargs
        names = [each.name for each in arguments if each.alias_info and each.alias_info.is_write]
        for key, storage in _storages([given.get(name) for name in (*names, "running_mean", "running_var")]).items():
            if key not in self._new and key not in self._saved:  # a norm's schema does not say that it writes
                self._saved[key] = storage, storage.clone()
        result = func(*args, **kwargs)
        self._new |= _storages(result).keys() - _storages([args, kwargs]).keys()
        return result

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        for storage, before in self._saved.values():
            storage[: len(before)].copy_(before)


def _storages(nest: Any) -> dict[int, torch.UntypedStorage]:
    plain = (leaf for leaf in tree_leaves(nest) if type(leaf) in (torch.Tensor, nn.Parameter))
    return {leaf.untyped_storage()._cdata: leaf.untyped_storage() for leaf in plain if leaf.layout == torch.strided}
