"""A live module or function as a Task: a program written from its exported graph, and a safetensors file."""

import copy
import inspect
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from hotloop.tasks import dropout, gradients
from hotloop.tasks.arguments import tensors_in
from hotloop.tasks.axes import Axes, declared
from hotloop.tasks.capture import custom_ops, recorded
from hotloop.tasks.capture.backward import Gradients, check_program, of_module
from hotloop.tasks.capture.program import RESERVED, ProgramPrinter
from hotloop.tasks.capture.tracing import calls, capture, written
from hotloop.tasks.dims import Dim, Dims, Ranges, dims_from
from hotloop.tasks.errors import TaskError, blame
from hotloop.tasks.execute import first_call, lazy_layers, loose_tensors, named_state, place, place_module
from hotloop.tasks.load import checked_options
from hotloop.tasks.rehearse import assumptions, rehearse
from hotloop.tasks.task import Task


@torch.inference_mode(False)  # updates in place are seen by version counters, which inference tensors lack
def from_live(
    module_or_function: Callable[..., Any],
    inputs: Sequence[Any] | torch.Tensor,
    folder: str | os.PathLike[str],
    *,
    device: str | None = None,
    dtype: str | None = None,
    mode: str | None = None,
    dims: Ranges | Dims | None = None,
    axes: Axes = (),
    backward: bool = False,
    autocast: str | None = None,
    homes: Sequence[Path] = (),
) -> Task:
    """Changes neither the module, unless its layers are lazy, nor the inputs. The tensors file goes into `folder`.

    `homes` are files that hold the inputs' storages already.
    """
    target = module_or_function
    if not callable(target) or isinstance(target, type):
        raise TaskError(f"expected a module or a function, not {target!r}")
    if not isinstance(inputs, torch.Tensor | list | tuple):
        raise TaskError(f"the inputs must be a tensor or a list of arguments, not a {type(inputs).__name__}")
    inputs = [inputs] if isinstance(inputs, torch.Tensor) else list(inputs)
    recorded.check_inputs(inputs)
    tensors = tensors_in(inputs)
    if not tensors:
        raise TaskError("the inputs hold no tensor")
    is_declared = isinstance(dims, tuple) and all(isinstance(dim, Dim) for dim in dims)
    varying: Any = dims if is_declared else declared(dims_from(dims or {}), axes, inputs)  # type: ignore[arg-type]
    options = checked_options(
        device or ("cuda" if any(each.is_cuda for each in tensors) else "cpu"), dtype, mode, autocast
    )
    name = getattr(target, "__name__", type(target).__name__).strip("<>")

    if any(torch.is_autocast_enabled(each) for each in ("cpu", "cuda")):
        raise TaskError('autocast is on; call this outside it, and pass autocast="bf16" or autocast="fp16"')

    if isinstance(target, nn.Module) and lazy_layers(target):
        with blame(f"{name}: the first call"):
            first_call(target, inputs)
    examples, cast = inputs, options["autocast"]
    home = "cuda" if any(each.is_cuda for each in tensors) else "cpu"
    inputs = place(inputs, str(tensors[0].device), options["dtype"]) if dtype else inputs

    def stand_in() -> nn.Module:
        return _stand_in(target) if isinstance(target, nn.Module) else _Function(target)

    def tried(keys: gradients.Keys) -> tuple[gradients.Keys, nn.Module, dict[str, Any], Gradients | None]:
        module = stand_in()
        if mode:
            module.train(mode == "train")
        if dtype:
            place_module(module, str(tensors[0].device), options["dtype"])
        facts = assumptions(target, module, inputs, keys, cast)
        dropout.switch_off(module, backward)
        return keys, module, facts, of_module(name, module, inputs, keys, (cast, home)) if keys else None

    keys = gradients.wanted(name, stand_in(), examples) if backward else ()
    keys, module, facts, live = gradients.for_possible(keys, examples, tried)
    exported, result = capture(name, module, inputs, varying, keys, cast)
    state = _state_of(module, exported)
    ops = custom_ops.copies([node.target for node in calls(exported)], str(options["device"]))
    printer = ProgramPrinter(exported, state, _parameter_names(target, len(inputs)), bool(keys), bool(cast))
    source = printer.program(name, result, ops)
    updated = _updated(exported, state)
    path, digest = recorded.store(Path(folder), state, inputs, homes)

    task = Task(name=name, source=source, get_init_inputs=None, get_inputs=None, tensors=str(path), data_hash=digest)
    task = task.model_copy(update=options | {"dtype": None, "mode": "train" if module.training else "eval"})
    task = task.sized(varying).model_copy(update={"gradients": keys})
    gradients.refuse_writes(name, keys, tuple(updated))
    if live:
        check_program(task, inputs, home, live)
    task = rehearse(task)
    facts["dropout"] |= task.dropout
    statistics = tuple(_written_statistics(exported))
    mutates = tuple(dict.fromkeys([*task.mutates, *statistics, *updated]))
    return task.model_copy(update=facts | {"mutates": mutates, "statistics": statistics})


class _Function(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self._function = function

    def forward(self, *inputs: Any) -> Any:
        return self._function(*inputs)


def _stand_in(module: nn.Module) -> nn.Module:
    """A copy whose tensors share the original's memory, so that changing its mode or dtype harms nobody."""
    for name, tensor in named_state(module).items():
        recorded.check_tensor(name, tensor)
    shared: dict[int, Any] = {id(buffer): buffer.detach() for buffer in module.buffers()}
    for each in module.parameters():
        shared[id(each)] = nn.Parameter(each.detach(), each.requires_grad and not each.is_inference())
    shared |= {id(tensor): tensor.detach() for tensor in loose_tensors(module).values()}
    with blame(f"copying the {type(module).__name__}"):
        return copy.deepcopy(module, shared)


def _state_of(module: nn.Module, exported: ExportedProgram) -> dict[str, torch.Tensor]:
    state: dict[str, torch.Tensor] = dict(module.named_parameters(remove_duplicate=False))
    state |= dict(module.named_buffers(remove_duplicate=False))
    return state | {name: tensor for name, tensor in loose_tensors(module).items() if name in exported.constants}


def _updated(exported: ExportedProgram, state: dict[str, torch.Tensor]) -> list[int | str]:
    """What the ops write, by their schemas: the user's own ops need not tell autograd."""
    specs, names = exported.graph_signature.input_specs, written(exported)
    given = [spec.arg.name for spec in specs if spec.kind == InputKind.USER_INPUT]
    held = [str(spec.target) for spec in specs if spec.kind != InputKind.USER_INPUT and spec.arg.name in names]
    if any(key not in state for key in held):
        raise TaskError("forward writes to a tensor from outside; pass it as an input, or make it part of the module")
    first = {id(tensor): key for key, tensor in reversed(state.items())}  # a tied tensor goes by its first name
    return [*(place for place, name in enumerate(given) if name in names), *(first[id(state[key])] for key in held)]


def _written_statistics(exported: ExportedProgram) -> list[str]:
    """Norm kernels write their running statistics without telling autograd."""
    buffers = exported.graph_signature.inputs_to_buffers
    norms = (torch.ops.aten.batch_norm.default, torch.ops.aten.instance_norm.default)
    calls = [node for node in exported.graph.nodes if node.target in norms and node.args[5]]
    return [buffers[each.name] for call in calls for each in call.args[3:5] if each and each.name in buffers]


def _parameter_names(target: Callable[..., Any], count: int) -> list[str]:
    function = target.forward if isinstance(target, nn.Module) else target
    parameters = [] if inspect.isbuiltin(function) else inspect.signature(function).parameters.values()
    names = [each.name for each in parameters if each.kind == each.POSITIONAL_OR_KEYWORD]
    usable = len(names) >= count and not RESERVED & set(names)
    return names[:count] if usable else [f"input{index}" for index in range(count)]
