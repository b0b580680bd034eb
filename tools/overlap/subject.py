"""One rank's share of a task: its module, its values in each case, and the accuracy rule applied to its results.

The rule is the judge's. What differs is that truth and noise need the other ranks, so all take every step together.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed._functional_collectives import AsyncCollectiveTensor

from hotloop.tasks import Task, TaskError
from hotloop.tasks.arguments import tensors_in
from hotloop.tasks.execute import named_state
from hotloop.tools.judge.accuracy import cases
from hotloop.tools.judge.accuracy.cases import Case
from hotloop.tools.judge.accuracy.oracle import RERUNS, case_result, relative_rms
from hotloop.tools.judge.accuracy.rule import Errors, Expected, errors, explain, passes
from hotloop.tools.judge.accuracy.truth import Truth
from hotloop.tools.judge.buffers.shared import Slot, writable
from hotloop.tools.judge.results import CaseResult
from hotloop.tools.judge.worker.calling import Signature, flat_outputs, generator_states

_RANK_STRIDE = 1_000_003  # between the seeds of two ranks


class Subject:
    def __init__(self, task: Task, rank: int, seed: int, on_any_rank: Callable[[bool], bool]) -> None:
        self._task = task
        self._offset = rank * _RANK_STRIDE
        self._on_any_rank = on_any_rank
        self.own = cases.own_case(seed)
        self.module = task.build(task.device, seed + self._offset)
        self._own_state = {name: tensor.clone() for name, tensor in named_state(self.module).items()}
        inputs = self.fill(self.own)
        self._signature = Signature.of(self.module, inputs)

        before = [tensor.clone() for tensor in self._arguments(inputs)]
        generators = generator_states(task.device)
        outputs = self.call(self.module, inputs)
        if not torch.equal(generators, generator_states(task.device)):
            raise TaskError(f"{task.name}: forward draws random numbers, so no result can be checked against it")
        if not outputs or any(type(each) not in (Tensor, nn.Parameter) for each in [*outputs, *before]):
            raise TaskError(f"{task.name}: forward must return plain tensors, and the module must hold plain tensors")
        # By their values, since a collective writes without telling autograd.
        changes = zip(before, self._arguments(inputs), strict=True)
        self._mutated = [index for index, (old, new) in enumerate(changes) if errors(new, old).worst.any()]
        slots = [Slot.like(f"output {index}", output) for index, output in enumerate(outputs)]
        self._slots = [*slots, *(self._signature.slots[index] for index in self._mutated)]
        self._truth = Truth(self._signature, slots, self._mutated, whole_bytes=0)
        self._allowed = self._own_allowance()

    def fill(self, case: Case, jitter: int = 0) -> list[Any]:
        """Sets the module's state, and gives new inputs. Each `jitter` but 0 moves the values a little."""
        seed, device = case.seed + self._offset, self._task.device
        random, nudges = (torch.Generator(device).manual_seed(seed + n) for n in (0, 1000 * jitter + 500))
        inputs, saved = self._task.draw(device, seed), self.module.state_dict().keys()
        for x in map(writable, filter(_drawable, tensors_in(inputs))):
            if case.draw and not x.isinf().any():  # an additive mask stays as it is
                case.draw(x, random)
            if jitter:
                cases.jitter(x, nudges)
        for name, weight in named_state(self.module).items():
            writable(weight).copy_(writable(self._own_state[name]))
            if case.new_weights and name in saved and _drawable(weight):
                cases.redraw_weight(writable(weight), not isinstance(weight, nn.Parameter), random)
            if jitter and _drawable(weight):
                cases.jitter(writable(weight), nudges)
        return inputs

    @property
    def mutates(self) -> bool:
        return bool(self._mutated)

    def call(self, forward: Callable[..., Any], inputs: Sequence[Any]) -> list[Tensor]:
        outputs = flat_outputs(forward(*inputs), self._task.device)
        return [each.wait() if isinstance(each, AsyncCollectiveTensor) else each for each in outputs]

    def results(self, outputs: Sequence[Tensor], inputs: Sequence[Any]) -> list[Tensor]:
        """The outputs, then the inputs and buffers that the module changes. Copies, since `fill` writes the state."""
        arguments = self._arguments(inputs)
        return [each.clone() for each in [*outputs, *(arguments[index] for index in self._mutated)]]

    def run(self, forward: Callable[..., Any], case: Case, jitter: int = 0) -> list[Tensor]:
        inputs = self.fill(case, jitter)
        return self.results(self.call(forward, inputs), inputs)

    def problem(self, case: Case, results: Sequence[Tensor]) -> str:
        """Agreement with the module as written is enough. Anything less goes before float64."""
        triples = zip(results, self.run(self.module, case), self._allowed, strict=True)
        if not self._on_any_rank(not all(passes(errors(ours, theirs), limit) for ours, theirs, limit in triples)):
            return ""
        verdict = self.judge(case, results)
        return verdict.note if verdict.status == "failed" else ""

    def judge(self, case: Case, results: Sequence[Tensor]) -> CaseResult:
        expected = self._expected(case)
        found, noise = _errors(results, expected), _errors(self.run(self.module, case), expected)
        if self._on_any_rank(any(each.mismatches for each in noise)):
            return CaseResult(name=case.name, status="skipped", note="the module itself differs from float64")
        reference_error = relative_rms(noise, expected)
        jittered = any(slot.torch_dtype in (torch.float32, torch.float64) for slot in self._signature.slots)
        reruns = iter(range(1, 1 + RERUNS * self._on_any_rank(jittered)))
        while True:
            allowed = [one.allowed(heard, "match") for one, heard in zip(expected, noise, strict=True)]
            wrong = next((index for index, limit in enumerate(allowed) if not passes(found[index], limit)), None)
            if not self._on_any_rank(wrong is not None) or not (jitter := next(reruns, 0)):
                break
            heard = _errors(self.run(self.module, case, jitter), expected)
            noise = [old.widened(new) for old, new in zip(noise, heard, strict=True)]
        note = "" if wrong is None else explain(case, results[wrong], expected[wrong], found[wrong], allowed[wrong])
        return case_result(case, found, expected, reference_error, note)

    def _own_allowance(self) -> list[Errors]:
        expected = self._expected(self.own)
        noise = _errors(self.run(self.module, self.own), expected)
        return [one.allowed(heard, "match") for one, heard in zip(expected, noise, strict=True)]

    def _expected(self, case: Case) -> list[Expected]:
        """Always whole: one rank cannot turn to slices or to the host alone."""
        values = self._truth.whole(self.module, self._arguments(self.fill(case)))
        values = [each.wait() if isinstance(each, AsyncCollectiveTensor) else each for each in values]
        return [Expected.of(slot.name, true, slot.torch_dtype) for slot, true in zip(self._slots, values, strict=True)]

    def _arguments(self, inputs: Sequence[Any]) -> list[Tensor]:
        return [*tensors_in(inputs), *named_state(self.module).values()]


def _errors(results: Sequence[Tensor], expected: Sequence[Expected]) -> list[Errors]:
    return [errors(result, one.values) for result, one in zip(results, expected, strict=True)]


def _drawable(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.element_size() > 1 and tensor.numel() > 0
