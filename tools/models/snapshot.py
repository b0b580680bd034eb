"""What a model's Python could see when it ran, to tell quickly whether it would do the same again.

tasks/reads knows more exactly what was read, but it patches classes and needs several calls, which a user's own process
cannot allow. This takes in all that the model holds, read or not, and the globals of the code that ran.
"""

import sys
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from operator import is_
from types import CellType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as modules

from hotloop.tasks.reads.check import ABSENT, in_library

_OURS = ("hotloop.tools.models.", "hotloop.tools.partition.")
_NOT_IN_A_FORWARD = ("_state_dict_", "_load_state_dict_", "_non_persistent_", "_forward_hooks_")
_GLOBAL_HOOKS = (modules._global_forward_hooks, modules._global_forward_pre_hooks, modules._global_backward_hooks)


class Snapshot:
    def __init__(self, model: nn.Module) -> None:
        self.tensors: list[Tensor] = []
        self._settings = _settings()
        self._seen: dict[int, object] = {}
        self._containers: list[Any] = []
        self._lengths: list[int] = []
        self._views: list[Any] = []  # of the containers that hold something
        self._items: list[object] = []
        self._globals: dict[tuple[int, str], tuple[dict[str, Any], str, object]] = {}
        self._cells: list[tuple[CellType, object]] = []
        waiting: list[object] = [model, *_GLOBAL_HOOKS]
        while waiting:
            waiting += self._enter(waiting.pop())
        self._places = self._places_now()

    def holds(self) -> bool:
        return (
            [*map(len, self._containers)] == self._lengths
            and all(map(is_, chain.from_iterable(self._views), self._items))
            and self._places_now() == self._places
            and all(space.get(name, ABSENT) is value for space, name, value in self._globals.values())
            and all(cell.cell_contents is value for cell, value in self._cells)
            and _settings() == self._settings
        )

    @contextmanager
    def following(self) -> Iterator[None]:
        """Adds the globals that each function names, as they are when it is first entered."""

        def entered(frame: FrameType, event: str, _: object) -> None:
            if event == "call" and self._is_new(frame.f_code) and _is_theirs(frame.f_globals.get("__name__")):
                for name in frame.f_code.co_names:
                    if (value := frame.f_globals.get(name, ABSENT)) is not ABSENT:
                        self._globals.setdefault((id(frame.f_globals), name), (frame.f_globals, name, value))
                    if isinstance(value, dict | list | set | deque) and self._is_new(value):
                        self._watch(value)

        before = sys.getprofile()
        if before is None:  # a profiler that is written in C could not be put back
            sys.setprofile(entered)
        try:
            yield
        finally:
            if before is None:
                sys.setprofile(None)

    def _places_now(self) -> list[int]:
        return [*map(Tensor.data_ptr, self.tensors)]

    def _is_new(self, value: object) -> bool:
        known = id(value) in self._seen
        self._seen[id(value)] = value
        return not known

    def _watch(self, container: Any) -> list[object]:
        view = container.values() if hasattr(container, "keys") else container
        self._containers.append(container)
        self._lengths.append(len(container))
        self._views += [view] * bool(len(container))
        self._items += (items := list(view))
        return items

    def _enter(self, value: Any) -> list[object]:
        """Notes an object, and gives those that it leads to."""
        kind = type(value)
        if kind in (int, bool, float, str, ModuleType) or value is None or not self._is_new(value):
            return []
        if isinstance(value, Tensor):
            self.tensors += [value] * (kind in (Tensor, nn.Parameter) and value.layout is torch.strided)
        elif isinstance(value, dict | list | set | deque):
            return self._watch(value)
        elif isinstance(value, tuple):
            return list(value)
        elif isinstance(value, type):
            if _is_theirs(value.__module__):
                self._watch(vars(value))
            return list(value.__bases__)
        elif kind is MethodType:
            return [value.__self__, value.__func__]
        elif kind is FunctionType:
            cells = [(cell, cell.cell_contents) for cell in value.__closure__ or () if cell != CellType()]
            self._cells += cells
            return [contents for _, contents in cells]
        elif isinstance(value, nn.Module):
            self._watch(vars(value))
            return [kind, *(each for name, each in vars(value).items() if not name.startswith(_NOT_IN_A_FORWARD))]
        elif hasattr(value, "__dict__") and (_is_theirs(kind.__module__) or kind.__module__ == "types"):
            return [kind, vars(value)]
        return []


def has_hooks(model: nn.Module, backward: bool = False) -> bool:
    """Below its root. transformers leaves some for good, which do nothing unless a call asks for hidden states."""
    layers = [*model.modules()][1:]
    hooks = (hook for each in layers for hook in (*each._forward_hooks.values(), *each._forward_pre_hooks.values()))
    if backward and any(each._backward_hooks or each._backward_pre_hooks for each in layers):
        return True
    homes = {getattr(hook, "__module__", "") for hook in hooks}
    return any(_GLOBAL_HOOKS) or bool(homes - {"transformers.utils.output_capturing"})


def _is_theirs(home: object) -> bool:
    return not in_library(home) and not str(home).startswith(_OURS)


def _settings() -> tuple[object, ...]:
    """Those of torch's that choose its kernels."""
    cuda = torch.backends.cuda
    cudnn: Any = torch.backends.cudnn
    return (
        torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
        torch.get_default_dtype(),
        torch.are_deterministic_algorithms_enabled(),
        torch.cuda.is_initialized() and torch.cuda.current_device(),
        (cuda.matmul.fp32_precision, cudnn.conv.fp32_precision, cudnn.enabled, cudnn.deterministic),
        (cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled()),
    )
