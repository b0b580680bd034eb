"""Traces a long Python loop over an elementwise state as one scan.

A trace first only watches for a tensor that is taken step by step. If there is one, it starts again as a survey, which
notes every call and makes few, and finds the loops. The third trace puts off the calls of those loops, checks them all
again, and traces each loop at once. All else is traced as it would have been.
"""

import logging
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from hotloop.tools.lower.loops import control_flow
from hotloop.tools.lower.loops.periods import Loop, find_loops
from hotloop.tools.lower.loops.results import Results
from hotloop.tools.lower.loops.tape import (
    FEWEST_STEPS,
    Answer,
    Entry,
    Form,
    NotRolled,
    StandIn,
    Tape,
    form_of,
    indexing,
    listed,
    parts,
)

_log = logging.getLogger(__name__)

T = TypeVar("T")
# Runs a forward. It gives its result, and the function that gives the traced tensor for each tensor in that.
Runner = Callable[[Callable[[], Any]], tuple[Any, Callable[[Tensor], Tensor]]]


class _Again(BaseException):
    """Ends a trace that has served its purpose. No handler in the user's code is meant to see it."""


class _Span(NamedTuple):
    start: int
    period: int
    steps: int

    @property
    def stop(self) -> int:
        return self.start + self.period * self.steps


def as_it_is(forward: Callable[[], Any]) -> tuple[Any, Callable[[Tensor], Tensor]]:
    return forward(), lambda tensor: tensor


def rolled(trace: Callable[[Runner], T], final: tuple[type[Exception], ...]) -> T:
    """`trace` runs the forward through the runner that it is given, and is called until one trace is complete.
    Unrolling would not cure the errors in `final`."""
    try:
        return trace(_watched)
    except _Again:
        pass
    answers: dict[Hashable, Answer] = {}
    spans: list[_Span] = []
    try:
        try:
            trace(lambda forward: _Survey(answers, spans).through(forward))
        except _Again:
            if spans:
                return trace(lambda forward: _Rolling(answers, spans).through(forward))
    except final:
        raise
    except Exception:  # if the code is at fault, the plain trace says so
        _log.debug("a loop is unrolled", exc_info=True)
    return trace(as_it_is)


def _again() -> Any:
    raise _Again


def _watched(forward: Callable[[], Any]) -> tuple[Any, Callable[[Tensor], Tensor]]:
    with control_flow.as_loops(_again), _Watch(FEWEST_STEPS):
        return as_it_is(forward)


def has_loop(forward: Callable[[], Any], steps: int) -> bool:
    """Whether it takes a tensor in at least so many steps, before it ends or fails. Meta tensors will do."""
    try:
        with torch.no_grad(), _Watch(steps), suppress(Exception):
            forward()
    except _Again:
        return True
    return False


class _Watch(TorchFunctionMode):
    def __init__(self, steps: int) -> None:
        super().__init__()
        self._steps = steps
        self._taken: dict[int, tuple[Tensor, set[Any]]] = {}  # by its id, a tensor and the parts of it

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not torch.compiler.is_dynamo_compiling():
            taken: Collection[Any] = parts(func, args, kwargs)
            if picks := indexing(func, args, kwargs):
                _, taken = self._taken.setdefault(id(args[0]), (args[0], set()))
                taken.add(picks)
            if len(taken) >= self._steps:
                raise _Again
        return func(*args, **kwargs)


class _Survey(Tape):
    """Only shapes matter here, so any traced tensor of its form will do for a stand-in."""

    def __init__(self, answers: dict[Hashable, Answer], spans: list[_Span]) -> None:
        super().__init__(answers)
        self._spans = spans
        self._examples: dict[Form, Tensor] = {}
        self._control_flow: list[range] = []

    def through(self, forward: Callable[[], Any]) -> Any:
        with control_flow.as_loops(self._noting), self:
            forward()
        loops = find_loops(self.entries)
        if all(any(loop.start in each for loop in loops) for each in self._control_flow):  # or those stay calls
            self._spans += [_Span(loop.start, loop.period, loop.steps) for loop in loops]
        raise _Again

    @contextmanager
    def _noting(self) -> Iterator[None]:
        start = len(self.entries)
        yield
        self._control_flow.append(range(start, len(self.entries)))

    def puts_off(self, known: bool) -> bool:
        return known

    def run(self, entry: Entry) -> Any:
        operands = [self._examples[x.form] if isinstance(x, StandIn) else x for x in entry.operands]
        result = self.make(entry, operands)
        real = (each for each in listed(result) if isinstance(each, Tensor) and not isinstance(each, StandIn))
        self._examples |= {form_of(each): each for each in real}
        return result


class _Rolling(Tape):
    def __init__(self, answers: dict[Hashable, Answer], spans: Sequence[_Span]) -> None:
        super().__init__(dict(answers))
        self._waiting = list(spans)
        self._results = Results()

    def through(self, forward: Callable[[], Any]) -> tuple[Any, Callable[[Tensor], Tensor]]:
        with control_flow.as_loops(nullcontext), self:
            result = forward()
        if self._waiting:
            raise NotRolled("the code took another path than before")
        return result, self._results.real

    def puts_off(self, known: bool) -> bool:
        within = bool(self._waiting) and len(self.entries) >= self._waiting[0].start
        if within and not (known and torch.is_grad_enabled() == self._results.with_gradients):
            raise NotRolled("the code took another path than before, or hides a loop from autograd")
        return within

    def noted(self) -> None:
        if self._waiting and len(self.entries) == self._waiting[0].stop:
            self._results.add(Loop(self.entries, *self._waiting[0]))
            del self._waiting[0]

    def run(self, entry: Entry) -> Any:
        hidden = self._results.with_gradients and not torch.is_grad_enabled()
        if hidden and any(isinstance(each, StandIn) for each in entry.operands):
            raise NotRolled("an autograd.Function may have been given a stand-in, whose gradient would be lost")
        joined = self._results.joined(entry)
        return self.make(entry, [*map(self._results.real, entry.operands)]) if joined is None else joined
