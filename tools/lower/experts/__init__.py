"""Traces a loop over experts as one expression.

The rule: rows are picked where keys equal a constant, put through ops that treat each row apart, and added or assigned
to a tensor. If the steps for a range of constants differ only in their weights, they are one computation on all rows,
each with the weights that its key selects.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv, free_unbacked_symbols
from torch.overrides import TorchFunctionMode

from hotloop.tasks import results
from hotloop.tasks.capture.tracing import NeedsValues, quiet
from hotloop.tools.lower.experts.history import READS, Refused, as_indexing, leaves, name_of
from hotloop.tools.lower.experts.recording import Recording, picks
from hotloop.tools.lower.experts.row_wise import MANY
from hotloop.tools.lower.loops import Runner, as_it_is

MOST_PRODUCTS = 24  # of sizes that depend on data. Each takes long to trace, and stays a call that waits for the device
_PRODUCTS = ("linear", "matmul", "mm", "bmm", "addmm", "einsum")
_ADVICE = "write the sorted form: sort the rows by expert, and call torch._grouped_mm"
_OTHER_COUNTS = (lambda key: key % 2, lambda key: 1 - key % 2, lambda key: 2 << key % 12)  # of rows, by key
_T = TypeVar("_T")


class LongLoop(Exception):
    """A loop over experts that the rule does not take."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"the loop over experts cannot be compiled, since {reason}; {_ADVICE}")


class _Picking(BaseException):
    """Ends the first trace, if the rule may apply. No handler in the user's code is meant to see it."""


class _Watch(TorchFunctionMode):
    def __init__(self, refusal: str | None) -> None:
        super().__init__()
        self.refusal, self.products = refusal, 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():  # a branch of torch.cond
            return func(*args, **(kwargs or {}))
        name, kwargs = name_of(func), kwargs or {}
        plain, given = as_indexing(func, args)
        starts = name in ("bincount", "unique") or picks(name_of(plain), given, kwargs) or _tests(name, args)
        if self.refusal is None and starts:
            raise _Picking
        if name in _PRODUCTS and any(free_unbacked_symbols(each.shape) for each in leaves(args, Tensor)):
            self.products += 1
            if self.products > MOST_PRODUCTS:
                raise LongLoop(self.refusal or "no mask picks its rows")
        return func(*args, **kwargs)


def _tests(name: str, args: Any) -> bool:
    """Whether Python reads an integer or a flag, as a loop does to skip an expert without rows."""
    return name in READS and not args[0].is_floating_point()


class ExpertLoops:
    """`trace` makes the attempts, and forward must do its work through `run`."""

    def __init__(self, training: bool) -> None:
        self._recording: Recording | None = None
        self._refusal = "it has a backward pass" if training else None

    def run(self, runner: Runner, forward: Callable[[], Any]) -> tuple[Any, Callable[[Tensor], Tensor]]:
        with self._recording or _Watch(self._refusal):
            result, traced = runner(forward)
        if self._recording:
            self._recording.finish([leaf for leaf in results.leaves(result) if isinstance(leaf, Tensor)])
        return result, traced

    def trace(
        self,
        as_written: Callable[[], _T],
        record: Callable[[Runner], _T],
        forward: Callable[..., Any],
        examples: Sequence[Tensor],
    ) -> _T:
        """`record` makes one trace, which follows no real values, and `forward` runs the code with no trace."""
        try:
            return as_written()
        except _Picking:
            first = Recording({}, lambda _: MANY)
        try:
            self._check(first, forward, examples)
            self._recording = Recording({})
            return record(as_it_is)
        except Refused as error:
            self._refusal = str(error)
        except Exception:  # whatever the code does with a stand-in, it may yet be traced without them
            self._refusal = "its steps are not row-wise ops on rows that `keys == c` picks"
        finally:
            self._recording = None
        try:
            return as_written()
        except NeedsValues as error:
            if first.lists_keys:
                raise LongLoop(self._refusal) from None
            if first.counts_keys:
                raise NeedsValues(f"{error}. For a loop over experts, {_ADVICE}") from error
            raise

    def _check(self, first: Recording, forward: Callable[..., Any], examples: Sequence[Tensor]) -> None:
        """Runs the code with no trace, which is quick. If it asks how many rows a key has, it must do the same with
        one row and with a few, and with none either the same or nothing."""
        with FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True), quiet():
            fakes = [torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device) for x in examples]
            self._recording = first
            forward(as_it_is, *fakes)
            for rows in _OTHER_COUNTS if first.asked else ():
                self._recording = other = Recording(first.history.digests, rows)
                forward(as_it_is, *fakes)
                usual, seen = ([x for x in run.effects if x[0] is None or rows(x[0])] for run in (first, other))
                if seen != usual:
                    raise Refused("what it computes depends on how many rows an expert has")
