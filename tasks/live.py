"""A live module or function as a Task: a program written from its exported graph, and a safetensors file."""

import copy
import hashlib
import inspect
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from hotloop.tasks import dropout, recorded
from hotloop.tasks.axes import Axes, declared, resized
from hotloop.tasks.dims import Ranges, dims_from, dynamic_shapes
from hotloop.tasks.errors import TaskError, blame
from hotloop.tasks.execute import place, place_module
from hotloop.tasks.load import checked_options
from hotloop.tasks.program import Writer
from hotloop.tasks.rehearse import assumptions, rehearse
from hotloop.tasks.task import Task


def from_live(
    module_or_function: Callable[..., Any],
    inputs: Sequence[Any] | torch.Tensor,
    folder: str | os.PathLike[str],
    *,
    device: str | None = None,
    dtype: str | None = None,
    mode: str | None = None,
    dims: Ranges | None = None,
    axes: Axes = (),
) -> Task:
    """Leaves the module and the inputs as they are. The tensors file goes into `folder`."""
    target = module_or_function
    if not callable(target) or isinstance(target, type):
        raise TaskError(f"expected a module or a function, not {target!r}")
    if not isinstance(inputs, torch.Tensor | list | tuple):
        raise TaskError(f"the inputs must be a tensor or a list of arguments, not a {type(inputs).__name__}")
    inputs = [inputs] if isinstance(inputs, torch.Tensor) else list(inputs)
    tensors = [leaf for leaf in pytree.tree_leaves(inputs) if isinstance(leaf, torch.Tensor)]
    if not tensors:
        raise TaskError("the inputs hold no tensor")
    varying = declared(dims_from(dims or {}), axes, inputs)
    options = checked_options(device or ("cuda" if any(each.is_cuda for each in tensors) else "cpu"), dtype, mode)
    name = getattr(target, "__name__", type(target).__name__).strip("<>")

    module = _stand_in(target) if isinstance(target, nn.Module) else _Function(target)
    if mode:
        module.train(mode == "train")
    if dtype:
        place_module(module, str(tensors[0].device), options["dtype"])
        inputs = place(inputs, str(tensors[0].device), options["dtype"])
    facts = assumptions(target, module, inputs)
    dropout.switch_off(module)
    with blame(f"{name}: torch.export"), torch.no_grad():
        # Export merges arguments that are one tensor, and a later call may pass two.
        examples = tuple(pytree.tree_map_only(torch.Tensor, torch.detach, resized(inputs, varying)))
        shapes: Any = torch.export.ShapesCollection()
        for position, symbols in dynamic_shapes(varying).items():
            shapes[pytree.tree_leaves(examples)[position]] = symbols
        exported = torch.export.export(module, examples, dynamic_shapes=shapes if varying else None)
    state = _state_of(module, exported)
    source = Writer(exported, state, _parameter_names(target, len(inputs))).program(name)

    Path(folder).mkdir(parents=True, exist_ok=True)
    scratch = Path(folder).absolute() / f"tensors-{os.getpid()}.partial"
    recorded.save(scratch, state, inputs)
    with scratch.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    path = scratch.replace(scratch.with_name(f"tensors-{digest[:12]}.safetensors"))

    task = Task(name=name, source=source, get_init_inputs=None, get_inputs=None, tensors=str(path), data_hash=digest)
    task = task.model_copy(update=options | {"dtype": None, "mode": "train" if module.training else "eval"})
    task = rehearse(task.sized(varying))
    facts["dropout"] |= task.dropout
    statistics = tuple(_written_statistics(exported))
    mutates = (*task.mutates, *(key for key in statistics if key not in task.mutates))
    return task.model_copy(update=facts | {"mutates": mutates, "statistics": statistics})


class _Function(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self._function = function

    def forward(self, *inputs: Any) -> Any:
        return self._function(*inputs)


def _stand_in(module: nn.Module) -> nn.Module:
    """A copy whose tensors share the original's memory, so that changing its mode or dtype harms nobody."""
    shared: dict[int, Any] = {id(buffer): buffer.detach() for buffer in module.buffers()}
    shared |= {id(each): nn.Parameter(each.detach(), each.requires_grad) for each in module.parameters()}
    attributes = (value for part in module.modules() for value in vars(part).values())
    shared |= {id(value): value.detach() for value in attributes if isinstance(value, torch.Tensor)}
    with blame(f"copying the {type(module).__name__}"):
        return copy.deepcopy(module, shared)


def _state_of(module: nn.Module, exported: ExportedProgram) -> dict[str, torch.Tensor]:
    state: dict[str, torch.Tensor] = dict(module.named_parameters(remove_duplicate=False))
    state |= dict(module.named_buffers(remove_duplicate=False))
    for path, part in module.named_modules():
        attributes = {f"{path}.{name}".removeprefix("."): value for name, value in vars(part).items()}
        state |= {name: value for name, value in attributes.items() if name in exported.constants}
    return state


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
    usable = len(names) >= count and not {"self", "torch"} & set(names)
    return names[:count] if usable else [f"input{index}" for index in range(count)]
