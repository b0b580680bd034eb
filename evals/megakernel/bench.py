"""Runs generated code for one live module: its accuracy, its time in a CUDA graph, and launches on poisoned memory."""

import copy
import tempfile
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from operator import attrgetter
from pathlib import Path
from statistics import median
from typing import Any

import torch
from torch import Tensor, nn

from hotloop.tools import compiler
from hotloop.tools.codegen.host import load
from hotloop.tools.judge.timing import clock
from hotloop.tools.judge.timing.race import Side, race

Call = Callable[[], object]


def _error(result: Tensor, truth: Tensor) -> float:
    return float((result.double() - truth).norm() / truth.norm())


class ModuleBench:
    """The module must give one tensor, and calling it again with the same inputs must change nothing more."""

    def __init__(self, module: nn.Module, inputs: Sequence[Tensor], trace: compiler.Trace, folder: Path) -> None:
        self.module, self.inputs, self.folder, self.device = module, inputs, folder, inputs[0].device.type
        self.trace = trace
        self.tensors = [
            inputs[int(each.key)] if each.kind == "input" else attrgetter(str(each.key))(module).detach()
            for each in self.trace.lowered.arguments
        ]
        exact = copy.deepcopy(module).double()
        self.truth = exact(*(x.double() if x.is_floating_point() else x for x in inputs))
        # Where a call writes the module's buffers, and what belongs there.
        pairs = zip(module.buffers(), exact.buffers(), strict=True)
        found = ((buffer, buffer != new, new) for buffer, new in pairs)
        self.writes = [(buffer, changed, new[changed]) for buffer, changed, new in found if changed.any()]
        self.eager_error = self.error(lambda: module(*inputs))

    @property
    def bytes(self) -> int:
        """What a call must read: each weight and each cache, once."""
        return sum(each.nbytes for each in (*self.module.parameters(), *(buffer for buffer, *_ in self.writes)))

    def load(self, source: str) -> Any:
        return load(source, Path(tempfile.mkdtemp(dir=self.folder))).run

    def call(self, run: Any) -> Callable[[], Tensor]:
        return lambda: run(*self.tensors)[0]

    def _poison(self) -> None:
        for buffer, changed, _ in self.writes:
            buffer.masked_fill_(changed, torch.nan)

    def error(self, call: Callable[[], Tensor]) -> float:
        """Relative RMS error against float64: of the result, or of a buffer's new elements if that is larger."""
        self._poison()
        errors = [_error(call(), self.truth), *(_error(buffer[changed], new) for buffer, changed, new in self.writes)]
        return float(torch.tensor(errors).max())

    def graphed(self, call: Call) -> Call:
        call()
        return call if self.device == "cpu" else clock.capture(call)

    def reduce_overhead(self) -> Call:
        compiled = torch.compile(self.module, mode="reduce-overhead", fullgraph=True, disable=self.device == "cpu")

        def call() -> object:
            torch.compiler.cudagraph_mark_step_begin()
            return compiled(*self.inputs)

        for _ in range(3):  # it warms up, records, then replays
            call()
        return call

    def race(self, calls: Mapping[str, Call], rounds: int) -> dict[str, float]:
        """Median microseconds, by the judge's race."""
        sides = {name: Side(partial(self._time_us, call)) for name, call in calls.items()}
        race(list(sides.values()), self.device, rounds)
        return {name: round(median(side.us), 1) for name, side in sides.items()}

    def _time_us(self, call: Call) -> float:
        return clock.time_call(call, self.device, drain=False).us

    def wrong_launches(self, call: Callable[[], Tensor], launches: int) -> int:
        """How many differ in any bit from the first, when all that a launch must write starts as NaN.

        A wait that gives up raises.
        """
        expected = [each.clone() for each in (call(), *(buffer for buffer, *_ in self.writes))]
        wrong = torch.zeros((), dtype=torch.int64, device=self.device)

        def checked() -> None:
            self._poison()
            results = zip((call(), *(buffer for buffer, *_ in self.writes)), expected, strict=True)
            wrong.add_(torch.stack([(result != right).any() for result, right in results]).any())

        before = torch.are_deterministic_algorithms_enabled()
        torch.use_deterministic_algorithms(True)  # fills what torch.empty gives with NaN, in a graph too
        try:
            launch = self.graphed(checked)
        finally:
            torch.use_deterministic_algorithms(before)
        for number in range(launches):
            if number % 8 == 0:  # a cold cache shifts the programs against each other
                clock.flush(self.device)
            launch()
        return int(wrong)
