"""Decides whether a call is the one that was verified. A full check says why not; a quick one, that nothing changed."""

import collections
import math
import operator
import types
import typing

import torch
from torch._C._dynamo.guards import TensorGuards

from hotloop.tasks.reads.check import Facts, Reading

# `gradient` says whether the tensor may need one. It is None if the kernel has no backward.
Layout = collections.namedtuple("Layout", "shape stride dtype gradient", defaults=[None])
Layouts = typing.Sequence[tuple[str, Layout]]


def same_value(value: typing.Any, expected: typing.Any) -> bool:
    if type(value) is not type(expected):
        return False
    if type(expected) is tuple:
        return len(value) == len(expected) and all(map(same_value, value, expected))
    if type(expected) is float and expected == 0 and not torch.compiler.is_compiling():
        return repr(value) == repr(expected)  # the sign
    return bool(value == expected)


def tensor_difference(value: typing.Any, expected: Layout, device: object) -> str:
    tracing = torch.compiler.is_compiling()
    kinds = (torch.Tensor, torch.nn.Parameter, torch.nn.Buffer)  # only torch.compile gives a tensor the last
    plain = type(value) in kinds or (tracing and type(value).__name__ == "FakeTensor")
    if not plain or value.layout != torch.strided or value.is_nested:
        return "is not a plain tensor"
    if value.shape != expected.shape:
        return f"has shape {tuple(value.shape)}, not {expected.shape}"
    if value.dtype != expected.dtype:
        return f"has dtype {value.dtype}, not {expected.dtype}"
    if value.stride() != expected.stride and 0 not in expected.shape:
        steps = zip(expected.shape, value.stride(), expected.stride, strict=True)
        if any(size > 1 and step != verified for size, step, verified in steps):
            return f"has strides {value.stride()}, not {expected.stride}"
    if value.device != device:
        return f"is on device {value.device}, not {device}"
    if value.requires_grad and torch.is_grad_enabled() and not expected.gradient:
        if expected.gradient is None:
            return "needs a gradient, and the kernel has no backward (optimise with --backward, or use torch.no_grad())"
        return "needs a gradient, which it did not when the kernel was made"
    if tracing:
        return ""
    if torch._C._functorch.is_functorch_wrapped_tensor(value) or value.is_neg() or value.is_conj():
        return "is not a plain tensor"
    return "is not aligned to 16 bytes" if value.data_ptr() % 16 and value.numel() else ""


def tensors_difference(tensors: typing.Sequence[typing.Any], layouts: Layouts, kind: str) -> str:
    device: object = torch.device(kind)
    if kind == "cuda" and torch.compiler.is_compiling():
        device = next((each.device for each in tensors if getattr(each, "is_cuda", False)), kind)
    elif kind == "cuda":
        device = torch.device(kind, current_gpu())
    for value, (name, expected) in zip(tensors, layouts, strict=True):
        if reason := tensor_difference(value, expected, device):
            return f"{name} {reason}"
    return ""


def current_gpu() -> int:
    """A kernel is launched there, wherever its tensors are."""
    return torch._C._cuda_getDevice() if torch.cuda._initialized else 0


def end_of(tensor: torch.Tensor) -> int:
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr() + (last + 1) * tensor.element_size()


def overlaps(written: typing.Sequence[torch.Tensor], others: typing.Sequence[torch.Tensor]) -> bool:
    """Whether one of the first shares memory with any other tensor."""
    tensors = [*written, *others]
    if not torch.compiler.is_compiling():
        storages = [each.untyped_storage().data_ptr() for each in tensors]
        if len(set(storages)) == len(storages):
            return False
    for place, one in enumerate(written):
        for other in (each for each in tensors[place + 1 :] if one.numel() and each.numel()):
            if one is other:
                return True
            addressed = not torch.compiler.is_compiling()
            if addressed and one.data_ptr() < end_of(other) and other.data_ptr() < end_of(one):
                return True
    return False


def context_difference(
    device: str, dtype: torch.dtype, being_judged: bool, autocast: torch.dtype | None = None, selective: bool = False
) -> str:
    """What would change the original's ops or record them, and cannot see into a kernel.

    `selective` says that the dispatch mode is that of selective checkpointing, which is given the kernel as an op."""
    if (torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None) != autocast:
        return f"it is not under autocast to {autocast}" if autocast else "autocast is on"
    if torch.autograd.forward_ad._current_level >= 0:
        return "forward-mode gradients are on"
    if torch._C._are_functorch_transforms_active():
        return "it is inside a transform of torch.func"
    if being_judged:  # the judge watches kernels through a mode of its own, in a process with torch's defaults
        return ""
    if torch.get_default_dtype() is not dtype:
        return f"the default dtype is not {dtype}"
    if torch.compiler.is_dynamo_compiling():
        return function_mode(device) if torch._C._len_torch_function_stack() else ""
    if torch._C._get_tracing_state():
        return "torch.jit.trace is recording"
    if not (torch._C._len_torch_dispatch_stack() or torch._C._len_torch_function_stack()):
        return ""
    if torch.compiler.is_compiling():  # these modes are those of torch.export, which records the kernel's op
        return ""
    if torch._C._len_torch_dispatch_stack() and not selective:
        return "it is not a plain tensor operation, since a tracer or another dispatch mode is active"
    return function_mode(device)


def function_mode(device: str) -> str:
    for mode in torch.overrides._get_current_function_mode_stack():
        if type(mode).__name__ != "DeviceContext" or mode.device.type != device:
            return f"the function mode {type(mode).__name__} is active"
    return ""


class ModuleCheck:
    """The outcome of a full check of the module. It stands for as long as its reading holds."""

    def __init__(self, reading: Reading, facts: Facts, start: int, state: typing.Sequence[str]) -> None:
        self.state = tuple(reading.member(name) for name in state)
        self.accepted: dict[object, tuple[list[typing.Any], typing.Any]] = {}
        reading.checked_elsewhere.update(map(id, self.state))
        hooks = torch.nn.modules.module
        if reading.watch(hooks._global_forward_hooks) + reading.watch(hooks._global_forward_pre_hooks):
            self.reason = "a hook is registered for all modules"
        else:
            self.reason = reading.difference(facts, start) if facts else ""
        self.holds = reading.quick_check()

    def difference(self, inputs: tuple[typing.Any, ...], layouts: Layouts, device: str, sizes: object = None) -> str:
        """Of the tensors. torch's own guards, made from those of an accepted call, compare all but the address."""
        key = (sizes, torch.is_grad_enabled(), device == "cuda" and current_gpu())
        if known := self.accepted.get(key):
            alike = all(map(operator.call, known[0], inputs)) and known[1](*self.state)
            if alike and math.gcd(16, *map(torch.Tensor.data_ptr, inputs + self.state)) == 16:
                return ""
        if reason := tensors_difference(inputs + self.state, layouts, device):
            return reason
        if len(self.accepted) > 1024:
            self.accepted.clear()
        self.accepted[key] = [guard_like(each) for each in inputs], guard_like(*self.state)  # one takes no tensor twice
        return ""


def guard_like(*tensors: torch.Tensor) -> typing.Any:
    return TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


class Guard(types.ModuleType):
    """torch.compile does not trace into an attribute of a Python module, but reads it again before each call of a
    graph that used it. So `reason` ties a graph to all that the original reads."""

    def __init__(self, find: typing.Callable[[], ModuleCheck]) -> None:
        super().__init__("guard")
        self.find = find
        self.finding: ModuleCheck | None = None

    def current(self) -> ModuleCheck:
        finding = self.finding
        if finding is None or not finding.holds():
            finding = self.finding = self.find()
        return finding

    @property
    def reason(self) -> str:
        return self.current().reason
