"""Watches a program's torch ops, to find the functions that make good regions and to time all the rest.

A function is watched for regions when it starts again after a call that was fit: one with few ops, a module's forward,
or a longer one that does much of its work itself. The outermost such function takes in those that it calls.
"""

import functools
import inspect
import os
import sys
import sysconfig
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from hotloop import tools
from hotloop.tasks.arguments import tensors_in
from hotloop.tools.partition.effects import is_random
from hotloop.tools.replay.hooks import site_of
from hotloop.tools.replay.recording import FunctionSite, Rest, Spot
from hotloop.tools.replay.stopwatch import Stopwatch, in_cuda_graph

FEW_OPS, MOST_OPS = 32, 20_000  # in a call, not counting views
OWN_SHARE = 0.25  # of a longer function's ops. A loop around a step is better cut at that step
MOST_FUNCTIONS = 200

_TORCH = os.path.dirname(torch.__file__) + os.sep
_COMPILED = _TORCH + os.path.join("_dynamo", "eval_frame.py")
_TRANSFORMS = _TORCH + "_functorch" + os.sep
_OURS = os.path.dirname(tools.__file__) + os.sep
_STANDARD = sysconfig.get_path("stdlib") + os.sep
_RESUMES = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_RANDOM = "draws random numbers"
_ELSEWHERE = FunctionSite(name="other threads", path="", line=0)
_BACKWARD = FunctionSite(name="autograd", path="", line=0)


@dataclass
class _Call:
    frame: int  # its id. Holding the frame would keep a finished call's locals alive
    code: CodeType
    ops: int = 0
    own_ops: int = 0
    device: str = "cpu"
    trains: bool = False
    random: bool = False
    obstacle: str = ""

    @property
    def flaw(self) -> str:
        if self.obstacle or (self.random and not self.trains):
            return self.obstacle or _RANDOM
        if self.ops > MOST_OPS:
            return f"has over {MOST_OPS} ops in a call"
        is_loop = self.ops > FEW_OPS and self.code.co_name != "forward" and self.own_ops < OWN_SHARE * self.ops
        return "most of its ops are in functions that it calls" * is_loop


class RegionFinder(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, stopwatch: Stopwatch, capture: Callable[[CodeType, str], None]) -> None:
        super().__init__()
        self.rest: dict[object, Rest] = {}
        self.stopped = False
        self._aside: set[int] = set()  # threads
        self._stopwatch, self._capture = stopwatch, capture
        self._thread = threading.get_ident()
        self._calls: list[_Call] = []
        self._flaws: dict[CodeType, str] = {}  # of each function's last finished call
        self._devices: dict[CodeType, str] = {}
        self._starts: Counter[CodeType] = Counter()
        self._captured: set[tuple[str, int, str]] = set()

    @property
    def paused(self) -> bool:
        return self.stopped or threading.get_ident() in self._aside

    def is_in_program(self) -> bool:
        """And not on another thread, in a backward pass, or in the capture of a CUDA graph."""
        return threading.get_ident() == self._thread and not _in_backward() and not in_cuda_graph()

    def stop(self) -> None:
        self.stopped = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or torch.compile would do nothing while this mode is on

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.paused or getattr(func, "is_view", False) or in_cuda_graph():
            return func(*args, **kwargs)
        tensors = tensors_in((args, kwargs))
        trains = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
        device = next((tensor.device for tensor in tensors if tensor.is_cuda), kwargs.get("device"))
        on_gpu = device is not None and device.type == "cuda"
        tally = self.note(1, on_gpu=on_gpu, trains=trains, random=is_random(func, args, kwargs))
        with self._stopwatch.timing(tally, device, (func, *((x.numel(), x.dtype) for x in tensors))):
            return func(*args, **kwargs)

    def note_region(self, spot: Spot) -> None:
        ops = spot.source.count("\n    t")  # each call is a line
        self.note(ops, on_gpu=spot.device == "cuda", trains=bool(spot.gradients), random=spot.random)

    @contextmanager
    def aside(self) -> Iterator[None]:
        """For work that is timed as a whole, and for our own."""
        thread = threading.get_ident()
        with ExitStack() as stack:
            if thread not in self._aside:
                self._aside.add(thread)
                stack.callback(self._aside.remove, thread)
            if torch._C._len_torch_dispatch_stack() == 1 and thread == self._thread:
                stack.enter_context(_disable_current_modes())
            yield

    def note(
        self, ops: int, obstacle: str = "", on_gpu: bool = False, trains: bool = False, random: bool = False
    ) -> Rest:
        """Counts ops for every function on the stack. Returns the tally of the innermost one."""
        if _in_backward():
            return self.rest.setdefault(_BACKWARD, Rest(site=_BACKWARD, why="backward passes, also those of regions"))
        if threading.get_ident() != self._thread:
            return self.rest.setdefault(None, Rest(site=_ELSEWHERE, why="not the main thread"))
        frames, tracer = _program_frames()
        self._follow(frames)
        for call in self._calls:
            call.ops, call.obstacle = call.ops + ops, call.obstacle or obstacle or tracer
            call.trains, call.random = call.trains or trains, call.random or random
            call.device = "cuda" if on_gpu else call.device
        if not self._calls:
            return self.rest.setdefault(None, Rest(site=_ELSEWHERE, why="no function of the program is running"))
        next((call for call in reversed(self._calls) if not _never(call.code)), self._calls[-1]).own_ops += ops
        call, code = self._calls[-1], self._calls[-1].code
        if (name := _name(code)) not in self.rest:
            self.rest[name] = Rest(site=site_of(code), why="")
        if self._is_inside_captured(len(self._calls)):
            self.rest[name].why = "first calls, and ops that no region can hold"
        else:
            self.rest[name].why = _never(code) or self._flaws.get(code) or call.flaw or "called once"
        return self.rest[name]

    def _is_inside_captured(self, depth: int) -> bool:
        return any(_name(call.code) in self._captured for call in self._calls[:depth])

    def _follow(self, frames: list[FrameType]) -> None:
        same = 0
        for frame, call in zip(frames, self._calls, strict=False):
            if id(frame) != call.frame or not frame.f_trace_opcodes:
                break
            same += 1
        for frame in frames[same:]:
            # A mark, which does nothing unless a tracer is set: the next call's frame often gets the same id.
            frame.f_trace_opcodes = True
        for call in self._calls[same:]:
            code = call.code
            self._devices[code] = call.device
            if self._flaws.get(code) != _RANDOM:  # as in the functions that initialise weights, some to constants
                self._flaws[code] = call.flaw
        self._calls[same:] = [_Call(id(frame), frame.f_code) for frame in frames[same:]]
        for depth, code in enumerate((frame.f_code for frame in frames[same:]), same):
            self._starts[code] += 1
            fresh = _name(code) not in self._captured and len(self._captured) < MOST_FUNCTIONS
            recursive = sum(frame.f_code is code for frame in frames) > 1
            fit = fresh and self._flaws.get(code) == "" and not recursive and not _never(code)
            if fit and not self._is_inside_captured(depth) and not any(map(self._may_take_in, self._calls[:depth])):
                self._captured.add(_name(code))
                self._capture(code, self._devices[code])

    def _may_take_in(self, call: _Call) -> bool:
        """A small module that is still being watched. Its parts would be taped and stored for a few calls only."""
        watched = call.code.co_name == "forward" and self._starts[call.code] <= 2
        return watched and call.ops <= FEW_OPS and not call.flaw and not self._flaws.get(call.code)


def _program_frames() -> tuple[list[FrameType], str]:
    """Outermost first, and the tracer that the stack goes on in, if any, whose frames are its own."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_filename.startswith((_OURS, _COMPILED, f"{_TORCH}_compile.py")):
        frame = frame.f_back
    frames: list[FrameType] = []
    tracer = ""
    while frame:
        # An optimiser and a checkpoint switch Dynamo off through the same file.
        if frame.f_code.co_filename == _COMPILED and not frame.f_code.co_qualname.startswith("DisableContext"):
            frames, tracer = [], "uses torch.compile"
        elif frame.f_code.co_filename.startswith(_TRANSFORMS):
            frames, tracer = [], "uses torch.func"
        elif _of_the_program(frame.f_code.co_filename, frame.f_code.co_name):
            frames.append(frame)
        frame = frame.f_back
    return frames[::-1], tracer


@functools.cache
def _of_the_program(path: str, name: str) -> bool:
    if path.startswith(_TORCH):
        return name == "forward" and path.startswith(os.path.join(_TORCH, "nn", "modules"))
    standard = path.startswith((_STANDARD, "<frozen")) and "-packages" not in path
    return not standard and not path.startswith(_OURS) and f"{os.sep}triton{os.sep}runtime{os.sep}" not in path


@functools.cache
def _never(code: CodeType) -> str:
    if not code.co_flags & inspect.CO_OPTIMIZED:
        return "not in a function"
    if code.co_flags & _RESUMES or code.co_name in ("__init__", "<listcomp>", "<dictcomp>", "<setcomp>"):
        return "a constructor, generator or comprehension"
    if code.co_flags & inspect.CO_VARARGS and code.co_flags & inspect.CO_VARKEYWORDS and code.co_name != "forward":
        return "passes its arguments on, as a decorator does"  # one code object then stands for many functions
    return "" if os.path.isfile(code.co_filename) else "not in a file"


def _in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def _name(code: CodeType) -> tuple[str, int, str]:
    return code.co_filename, code.co_firstlineno, code.co_qualname
