"""Calls a new task a few times: to fail early, to learn what it changes, and to say what a kernel must assume."""

import ast
import inspect
import operator
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, redirect_stdout, suppress
from functools import partial
from typing import Any

import numpy
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_structure

from hotloop.tasks import dropout, gradients, results
from hotloop.tasks.arguments import STATISTICS, tensors_in, written_arguments
from hotloop.tasks.errors import TaskError, blame
from hotloop.tasks.execute import first_call, lazy_layers, named_state, run_source, seeded
from hotloop.tasks.flex import unfused, with_checked_blocks
from hotloop.tasks.masks import SAMPLERS, Masked
from hotloop.tasks.reads.graph import Graph
from hotloop.tasks.reads.record import Reads
from hotloop.tasks.task import Assumptions, Task

_RECURRENT = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)
_ASKS_IF_TRACED = {"is_compiling", "is_exporting"}
_ASKS_FOR_GRADIENTS = {"requires_grad", "grad_fn"}


def rehearse(task: Task, backward: bool = False) -> Task:
    """Meta tensors cost nothing. Only code that needs values, or that is at fault, runs on a real device.

    With `backward` it also finds what needs a gradient."""
    task.namespace()
    if "cpp_extension" not in task.source:  # compiled code would follow a meta tensor's null pointer
        with suppress(TaskError), _OnMeta():
            return _observe(task, "meta", backward)
    return _observe(task, task.device if task.device == "cuda" and torch.cuda.is_available() else "cpu", backward)


class _OnMeta(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.data_ptr and args[0].is_meta:  # Triton or ctypes would follow it, and end the process
            raise RuntimeError("a meta tensor has no memory")
        if func in _RECURRENT and len(args) == 9 and isinstance(args[3], bool) and args[0].is_meta:
            axis = int(args[8])  # each step takes milliseconds in Python, and one shows all shapes
            output, *states = func(args[0].narrow(axis, 0, 1), *args[1:])
            return output.new_empty((*args[0].shape[:2], output.shape[2])), *states
        return func(*args, **(kwargs or {}))


def _observe(task: Task, device: str, backward: bool) -> Task:
    if not backward:
        return _observed(task, device)
    keys = gradients.wanted(task.name, task.build(device), examples := task.examples(device))
    return gradients.for_possible(
        keys, examples, lambda some: _observed(task.model_copy(update={"gradients": some}), device)
    )


def _observed(task: Task, device: str) -> Task:
    reads = Reads()
    try:
        task = task.model_copy(update=_assumed_in_file(task, device, reads))
        task = _with_writes(task, device, reads.samples or bool(task.tensors and SAMPLERS.search(task.source)))
        if task.gradients:
            task = task.model_copy(update={"seeded": _try_backward(task, device)})
        return task
    finally:
        reads.put_dicts_back()  # a global cache must not hand this device's tensors to a later trace


def _try_backward(task: Task, device: str) -> bool:
    """Whether forward applies dropout or samples."""
    gradients.refuse_writes(task.name, task.gradients, task.mutates)
    module, inputs = task.build(device), gradients.tracked(task.draw(device), task.gradients)
    with blame(f"{task.name}: the reference's backward pass"), redirect_stdout(sys.stderr), unfused():
        with gradients.forward_mode(True, task.autocast, task.device), Masked(0) as masked:
            result = module(*inputs)
        gradients.of_call(task.name, result, list(gradients.named(module, inputs, task.gradients).values()))
    return masked.count > 0


def _with_writes(task: Task, device: str, may_sample: bool) -> Task:
    module, inputs, masked = task.build(device), task.draw(device), Masked(0)
    watched = {key: value for key, value in enumerate(tree_leaves(inputs)) if isinstance(value, torch.Tensor)}
    tensors: dict[Any, torch.Tensor] = {**watched, **named_state(module)}
    versions = {key: tensor._version for key, tensor in tensors.items()}
    with (
        blame(f"{task.name}: the reference"),
        gradients.forward_mode(False, task.autocast, task.device),
        masked if task.gradients or may_sample else nullcontext(),  # which leaves the caller's generator alone
        redirect_stdout(sys.stderr),
        unfused(with_checked_blocks),
    ):
        output = module(*inputs)

    after: dict[Any, torch.Tensor] = {**watched, **named_state(module)}
    changed = {key for key in tensors if after.get(key) is not tensors[key] or tensors[key]._version != versions[key]}
    statistics = _running_statistics(module)
    if not changed and not any(isinstance(leaf, torch.Tensor) for leaf in results.leaves(output)):
        kind = type(output).__name__
        raise TaskError(f"{task.name}: the reference returns no tensor, but a {kind}, and updates none in place")
    facts = {
        "mutates": tuple(key for key in tensors if key in changed | statistics),
        "statistics": tuple(key for key in tensors if key in statistics),
        "seeded": masked.samplers > 0,
    }
    return task.model_copy(update=facts)


def _assumed_in_file(task: Task, device: str, reads: Reads) -> dict[str, Any]:
    """A live module's program is only looked at for its dropout, since the facts are those of the module itself."""
    has_calls = dropout.has_dropout_calls(task.source, bool(task.gradients))
    if task.tensors:
        return {"dropout": has_calls}
    arguments = task.init_inputs()
    with blame(f"{task.name}: building {task.constructor}"), seeded(device, 0):
        module = (_as_written(task) if has_calls else vars(task.namespace()))[task.constructor](*arguments)
        if not isinstance(module, nn.Module):
            raise TaskError(f"{task.name}: {task.constructor} gave a {type(module).__name__}, not an nn.Module")
        has_layers = dropout.has_dropout(module, bool(task.gradients))
        task.prepare(module, device)
    inputs = task.draw(device)
    with blame(f"{task.name}: the reference"), torch.random.fork_rng(_gpus(inputs)), redirect_stdout(sys.stderr):
        fields = _observe_calls(module, module, inputs, task.device, reads, task.gradients, task.autocast)
    return fields | {"dropout": has_layers or has_calls}


def _as_written(task: Task) -> dict[str, Any]:
    """The task's own namespace has zero in the place of each dropout rate, and so reads less than the user's code."""
    namespace = {"__name__": task.namespace().__name__, "__file__": task.namespace().__file__}
    run_source(task.source, f"<task {task.hash[:16]} as written>.py", namespace)
    return namespace


def assumptions(
    original: Callable[..., Any],
    stand_in: nn.Module,
    inputs: Sequence[Any],
    keys: gradients.Keys = (),
    autocast: str | None = None,
) -> dict[str, Any]:
    """The fields of a Task that say what a live module's trace depends on. `stand_in` is the copy that is traced: it
    is left as `Task.prepare` leaves dropout, and with its caches filled."""
    has_dropout = dropout.has_dropout(stand_in, bool(keys))
    dropout.switch_off(stand_in, bool(keys))
    root = stand_in if isinstance(original, nn.Module) else original
    name = getattr(original, "__name__", type(original).__name__)
    with blame(f"calling {name}"), torch.random.fork_rng(_gpus(inputs)), redirect_stdout(sys.stderr), Undo():
        fields = _observe_calls(root, stand_in, inputs, "cuda" if _gpus(inputs) else "cpu", Reads(), keys, autocast)
    if refusal := fields["assumes"].refusal:
        raise TaskError(f"{name}: {refusal}")
    return fields | {"dropout": has_dropout}


def _gpus(inputs: Sequence[Any]) -> list[torch.device]:
    return list({tensor.device for tensor in tensors_in(inputs) if tensor.is_cuda})


def _running_statistics(module: nn.Module) -> set[str]:
    """Norm kernels write these without telling autograd."""
    return {
        f"{prefix}.{name}".removeprefix(".")
        for prefix, part in module.named_modules()
        if isinstance(part, nn.modules.batchnorm._NormBase) and part.training
        for name in ("running_mean", "running_var")
    }


@torch.no_grad()
def _observe_calls(
    root: Callable[..., Any],
    module: nn.Module,
    inputs: Sequence[Any],
    device: str,
    reads: Reads,
    keys: gradients.Keys,
    autocast: str | None,
) -> dict[str, Any]:
    """Fields of a Task. `root` is `module`, or the function that it stands for.

    The first call may set things up, and shows whose classes to watch. What the second changes, every call changes.
    """

    reads.trains, tainted = bool(keys), list[str]()

    def run(classes: set[type]) -> bool:
        """Whether the call left the lists and dicts among its arguments alone."""
        with gradients.forward_mode(bool(keys), autocast, device):
            arguments = tree_map_only(torch.Tensor, torch.clone, gradients.tracked(inputs, keys))
            leaves, nesting = tree_flatten(arguments)
            named = {f"input {place}": leaf for place, leaf in enumerate(leaves)} | dict(module.named_buffers())
            plain = [name for name, each in named.items() if not getattr(each, "requires_grad", True)]
            reads.run(partial(root, *arguments), classes, [*gradients.named(module, arguments, keys).values()])
        tainted.extend(name for name in plain if named[name].requires_grad)
        return tree_structure(arguments) == nesting and all(map(operator.is_, tree_leaves(arguments), leaves))

    if is_lazy := bool(lazy_layers(module)):
        first_call(module, inputs)
    cold = _surface(module)
    keeps_arguments = run({type(part) for part in module.modules()})
    graph = Graph(root, reads)
    on_meta = any(tensor.is_meta for tensor in tensors_in(inputs))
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
        refusal=_refusal(changed, graph.unreadable()) or (_training_refusal(graph, tainted) if keys else ""),
        settles=settles,
        memoises=graph.has_own_cache() or (bool(reads.written) and ("values", None) in graph.steps()),
        drops=reads.drops,
        switches=tuple(sorted(reads.switches.items())),
        asks_gradients=bool(keys and graph.mentioned & _ASKS_FOR_GRADIENTS),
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


def _training_refusal(graph: Graph, tainted: Sequence[str]) -> str:
    if layer := graph.backward_hook():
        return f"{layer} has a backward hook, which a kernel would not run; remove it first"
    if calls := sorted(graph.mentioned & {"register_hook", "retain_grad"}):
        return f"forward calls {calls[0]} on a tensor, and a kernel keeps no gradient in between; remove it"
    if tainted:
        return f"forward writes values that need a gradient into {tainted[0]}; return them instead, or detach them"
    return ""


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
    by_keyword = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
    return {
        "positional": tuple(each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD),
        "keywords": tuple(each.name for each in parameters if each.kind in by_keyword),
        "defaults": tuple((each.name, repr(each.default)) for each in parameters if _is_literal(each.default)),
    }


def _is_literal(value: object) -> bool:
    """Whether it has a literal, and cannot change."""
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
        written = written_arguments(func, args, kwargs, STATISTICS) if isinstance(func, torch._ops.OpOverload) else []
        for key, storage in _storages(written).items():
            if key not in self._new and key not in self._saved:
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
