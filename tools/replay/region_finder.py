"""Watches a program's torch ops, to find the functions that make good regions and to time all the rest.

A function becomes a region when it starts again after a call with at most MOST_OPS ops, none of them random or in need
of a gradient. The outermost such function takes in those that it calls.
"""

import functools
import inspect
import os
import re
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

from hotloop.tasks.arguments import tensors_in
from hotloop.tools.partition.effects import is_random
from hotloop.tools.replay.hooks import site_of
from hotloop.tools.replay.recording import FunctionSite, Rest
from hotloop.tools.replay.stopwatch import Stopwatch, in_cuda_graph

MOST_OPS = 32  # not counting views
MOST_FUNCTIONS = 200
DIFFERS_WHEN_TRACED = "it takes another path when it is traced"

_TORCH = os.path.dirname(torch.__file__) + os.sep
_COMPILED = _TORCH + os.path.join("_dynamo", "eval_frame.py")
_OURS = os.path.dirname(__file__) + os.sep
_STANDARD = sysconfig.get_path("stdlib") + os.sep
_RESUMES = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_READS = (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.equal.default)
_RANDOM = "draws random numbers"
_ELSEWHERE = FunctionSite(name="other threads", path="", line=0)


@dataclass
class _Call:
    frame: int  # its id. Holding the frame would keep a finished call's locals alive
    code: CodeType
    reads_before: int
    ops: int = 0
    flaw: str = ""


class RegionFinder(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, stopwatch: Stopwatch, capture: Callable[[CodeType], None]) -> None:
        super().__init__()
        self.rest: dict[object, Rest] = {}
        self.stopped = False
        self._aside: set[int] = set()  # threads
        self.depth = 0  # of captured functions on the stack
        self.reads = 0  # of a tensor's value, by Python
        self.always_reads: dict[CodeType, bool] = {}  # in each of a function's finished calls
        self._stopwatch, self._capture = stopwatch, capture
        self._thread = threading.get_ident()
        self._calls: list[_Call] = []
        self._flaws: dict[CodeType, str] = {}  # of each function's last finished call
        self._starts: Counter[CodeType] = Counter()
        self._captured: set[tuple[str, int, str]] = set()

    @property
    def paused(self) -> bool:
        return self.stopped or threading.get_ident() in self._aside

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
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            flaw = "needs gradients"
        else:
            flaw = _RANDOM if is_random(func, args, kwargs) else ""
        device = next((tensor.device for tensor in tensors if tensor.is_cuda), kwargs.get("device"))
        tally = self.note(1, flaw)
        if func in _READS:
            self._note_read()
        with self._stopwatch.timing(tally, device, (func, *((x.numel(), x.dtype) for x in tensors))):
            return func(*args, **kwargs)

    def _note_read(self) -> None:
        """A function that reads a value, and asks whether it is traced, likely skips the read in a trace."""
        self.reads += 1
        asks = False
        for call in reversed(self._calls if threading.get_ident() == self._thread else []):
            asks = asks or _asks_about_tracing(call.code)
            call.flaw = call.flaw or (DIFFERS_WHEN_TRACED if asks else "")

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

    def note(self, ops: int, flaw: str = "") -> Rest:
        """Counts ops for every function on the stack. Returns the tally of the innermost one."""
        if threading.get_ident() != self._thread:
            return self.rest.setdefault(None, Rest(site=_ELSEWHERE, why="not the main thread, as in a backward pass"))
        frames, compiled = _program_frames()
        self._follow(frames)
        for call in self._calls:
            call.ops += ops
            call.flaw = call.flaw or flaw or ("uses torch.compile" if compiled and not self.depth else "")
            if call.ops > MOST_OPS:
                call.flaw = call.flaw or f"has over {MOST_OPS} ops in a call"
        if not self._calls:
            return self.rest.setdefault(None, Rest(site=_ELSEWHERE, why="no function of the program is running"))
        call, code = self._calls[-1], self._calls[-1].code
        if (name := _name(code)) not in self.rest:
            self.rest[name] = Rest(site=site_of(code), why="")
        otherwise = "first calls, and ops between its graphs" if name in self._captured else "called once"
        self.rest[name].why = _never(code) or call.flaw or self._flaws.get(code) or otherwise
        return self.rest[name]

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
            self.always_reads[code] = self.always_reads.get(code, True) and self.reads > call.reads_before
            if self._flaws.get(code) != _RANDOM:  # as in the functions that initialise weights, some to constants
                self._flaws[code] = call.flaw
        self._calls[same:] = [_Call(id(frame), frame.f_code, self.reads) for frame in frames[same:]]
        for depth, code in enumerate((frame.f_code for frame in frames[same:]), same):
            self._starts[code] += 1
            fresh = _name(code) not in self._captured and len(self._captured) < MOST_FUNCTIONS
            recursive = sum(frame.f_code is code for frame in frames) > 1
            fit = fresh and self._flaws.get(code) == "" and not recursive and not _never(code)
            if fit and not any(map(self._may_take_in, self._calls[:depth])):
                self._captured.add(_name(code))
                self._capture(code)

    def _may_take_in(self, call: _Call) -> bool:
        """A module that is still being watched. Its parts would be traced and stored for a few calls only."""
        watched = call.code.co_name == "forward" and self._starts[call.code] <= 2
        return watched and not call.flaw and not self._flaws.get(call.code)


def _program_frames() -> tuple[list[FrameType], bool]:
    """Outermost first, and whether the stack goes on in compiled code, whose frames are Dynamo's own."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_filename.startswith((_OURS, _COMPILED, f"{_TORCH}_compile.py")):
        frame = frame.f_back
    frames: list[FrameType] = []
    compiled = False
    while frame:
        if frame.f_code.co_filename == _COMPILED:
            frames, compiled = [], True
        elif _of_the_program(frame.f_code.co_filename, frame.f_code.co_name):
            frames.append(frame)
        frame = frame.f_back
    return frames[::-1], compiled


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


@functools.cache
def _asks_about_tracing(code: CodeType) -> bool:
    return any(re.fullmatch(r"is_\w*(compiling|tracing)", name) for name in code.co_names)


def _name(code: CodeType) -> tuple[str, int, str]:
    return code.co_filename, code.co_firstlineno, code.co_qualname
