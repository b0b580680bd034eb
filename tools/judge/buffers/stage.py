"""One task's buffers: fills them with a case, has a worker run on them, and shares out the device's memory."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Literal

import torch
from torch import Tensor, nn

from hotloop.tasks import Task, TaskError
from hotloop.tasks.arguments import tensors_in
from hotloop.tasks.execute import named_state
from hotloop.tools.judge.accuracy import cases, seeds
from hotloop.tools.judge.accuracy.cases import Case
from hotloop.tools.judge.accuracy.rule import as_real, inexact
from hotloop.tools.judge.buffers.shared import Arena, Slot, writable, write
from hotloop.tools.judge.results import Rejected
from hotloop.tools.judge.timing import clock, roofline
from hotloop.tools.judge.worker.messages import Probe, Ran, Repeated, Watching
from hotloop.tools.judge.worker.remote import Remote
from hotloop.tools.judge.worker.step import GRADIENT, Use, signature_of

_SPARE_BYTES = 2 << 30


class Stage:
    """Its user holds the device's lock."""

    def __init__(self, task: Task, device: str, seed: int, is_shared: Callable[[], bool] = lambda: False) -> None:
        self.is_shared = is_shared  # the device, with other processes
        self.task = task
        self.device = device
        self.seed = seed
        self.memory_bytes = roofline.memory_bytes(device)
        self.remotes: list[Remote] = []
        self.seconds: dict[str, float] = defaultdict(float)
        self.outputs: Sequence[Slot] = ()
        self.mutated: list[int] = []  # the arguments that the reference changes
        self.unchanged: set[int] = set()  # the arguments for which the last case found no other integers
        self._arenas: dict[str, Arena] = {}
        self._module: nn.Module | None = None
        self._inputs: tuple[Case, int] | None = None
        self._weights = ""
        self._own_print: Tensor | None = None
        self._need: dict[tuple[str, str], int] = {}
        self._dirty = False
        self._spent = False  # a call has run since the last fill

    def describe(self) -> None:
        inputs = self.task.draw(self.device, self.seed)
        module = self.reference(self.device)
        self.signature = signature_of(self.task, module, inputs, self.device)
        self._count = len(self.signature.inputs)
        self._cotangents = range(self._count - len(self.signature.cotangents), self._count)
        modes = {part.training for part in module.modules() if "Dropout" not in type(part).__name__}
        self.mode: Literal["train", "eval", "mixed"] = "mixed" if len(modes) > 1 else "train" if any(modes) else "eval"
        self._saved = set(module.state_dict())
        tensors = tensors_in(inputs)
        self.float_inputs = [i for i, x in enumerate(tensors) if cases.drawable(x) and _finite(x)]
        # With them go the masks of infinities, which new floats would destroy.
        self.integer_inputs = [i for i, x in enumerate(tensors) if x.numel() and i not in self.float_inputs]
        self.rising = [i for i in self.integer_inputs if cases.is_sorted(tensors[i])]
        self.integer_weights: list[int] = []
        self.constants: list[str] = []  # the state that no case varies
        for index, (name, tensor) in enumerate(named_state(module).items(), self._count):
            if not tensor.numel() or name.endswith("num_batches_tracked"):
                continue
            if name not in self._saved or cases.is_mask(tensor):
                self.constants.append(name)
            elif not cases.drawable(tensor):
                self.integer_weights.append(index)

    def reference(self, device: str) -> nn.Module:
        if device != self.device:
            return self.task.build(device, self.seed)
        if self._module is None:
            self._module = self.task.build(device, self.seed)
        return self._module

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self.seconds[name] += time.perf_counter() - start

    @property
    def arguments(self) -> list[Tensor]:
        return self._arena("arguments").tensors

    @property
    def has_weights(self) -> bool:
        return any(self._redrawn(index) for index in range(len(self.signature.state)))

    def fill(self, case: Case, jitter: int = 0) -> None:
        """Writes only what is not there already. Each `jitter` but 0 moves the values a little, in its own way."""
        weights = f"{(case.seed, hash(case.integers)) if case.new_weights else 'own'}/{jitter}"
        stale = self.mutated if self._spent else []
        new_inputs = self._inputs != (case, jitter) or any(index < self._count for index in stale)
        state = [index - self._count for index in stale if index >= self._count]
        if weights != self._weights:
            state = list(range(len(self.signature.state)))
        if not new_inputs and not state:
            return
        arena = self._arena("arguments")
        with self.phase("draw"), torch.no_grad():
            if self._dirty:
                arena.poison()
            self._inputs, self._weights, self._dirty = None, "", False
            if new_inputs:
                self._fill_inputs(case, jitter)
            self._fill_state(case, jitter, state)
            self._print = arena.fingerprint()
            if case.name == "timed" and self.repeats_own():
                for index in self.float_inputs:
                    with cases.as_floats(writable(arena.tensors[index])) as x:
                        cases.shake(x, self._random(case.seed + index))
                self._print = arena.fingerprint()
            elif case.name == "own" and not jitter:
                self._own_print = self._without_cotangents(self._print)
            clock.settle(self.device)
        self._inputs, self._weights, self._spent = (case, jitter), weights, False

    def probe(self, remote: Remote) -> Probe:
        """Learns the outputs, and what the reference changes."""
        remote.attach("arguments", self._arena("arguments"))
        self.make_room(4 * self._arenas["arguments"].size, remote)
        found = remote.ask(Probe, "probe", weights=self._weights)
        remote.cached_bytes = 1  # not reported, but worth releasing
        changed, _ = self._arenas["arguments"].changed(self._print)
        named = [f"input {name}" if isinstance(name, int) else name for name in self.task.mutates]
        declared = [index for index, slot in enumerate(self.signature.slots) if slot.name in named]
        self.outputs, self.mutated, self._spent = found.outputs, sorted({*changed, *found.written, *declared}), True
        return found

    def run(
        self,
        remote: Remote,
        variant: str = "kernel",
        watch: Watching = "no",
        drain: bool = False,
        replay: bool = False,
        use: Use | None = None,
    ) -> Ran:
        """One call on what was last filled in. With `replay` it is a CUDA graph's."""
        try:
            return self._run(remote, variant, watch, drain, replay, use)
        except Rejected as rejected:
            filled = self._inputs
            self.distrust()
            if rejected.outcome != "memory" or not remote.worker.alive or not filled or self.device == "cpu":
                raise
        self.fill(*filled)
        self.trim()
        return self._run(remote, variant, watch, drain, replay, use)

    def repeat(
        self, remote: Remote, variant: str, replay: bool, give_up_us: float | None = None, profile: bool = False
    ) -> Repeated:
        """Times alone, of trusted code that has just run."""
        if replay:
            self._capture(remote, variant)
        return remote.ask(Repeated, "repeat", variant=variant, give_up_us=give_up_us, profile=profile, replay=replay)

    def results(self, remote: Remote) -> list[Tensor]:
        """The outputs, which last until that side runs again, and copies of the arguments that should have changed."""
        changed = (self.arguments[index].clone() for index in self.mutated)
        return self.with_columns([*self._arena(remote.outputs).tensors, *changed])

    def transposed(self) -> dict[int, Slot]:
        """The weights' gradients, by their places among the outputs. Their columns are checked too."""
        names, found = {GRADIENT + slot.name for slot in self.signature.state}, {}
        for place, slot in enumerate(self.outputs):
            if slot.name in names and len(slot.shape) > 1 and min(slot.shape[0], math.prod(slot.shape[1:])) > 1:
                shape = (math.prod(slot.shape[1:]), slot.shape[0])
                found[place] = Slot(
                    name=f"{slot.name}, transposed", shape=shape, stride=(1, shape[0]), dtype=slot.dtype
                )
        return found

    def with_columns(self, results: Sequence[Tensor]) -> list[Tensor]:
        return [*results, *(results[place].flatten(1).T for place in self.transposed())]

    def peak_bytes(self, remote: Remote, variant: str = "kernel") -> int | None:
        """Of code that has run before, since a first call also allocates for autotuning and for libraries."""
        self.fill(cases.own_case(self.seed))
        with self.phase("memory"):
            return self.run(remote, variant, watch="memory").peak_bytes

    def undo_writes(self) -> None:
        """After trusted code that may reuse an argument's memory, as a library's backward does a cotangent's."""
        if any(self._arenas["arguments"].changed(self._print)):
            self.distrust()

    def check_arguments(self) -> None:
        arena = self._arenas["arguments"]
        changed, overrun = arena.changed(self._print)
        if overrun:
            raise Rejected("wrong", f"the kernel wrote out of bounds, next to {arena.slots[overrun[0]].name}")
        if names := [arena.slots[index].name for index in changed if index not in self.mutated]:
            raise Rejected("wrong", f"the kernel changed {', '.join(names)}, which the reference leaves as it is")

    def distrust(self) -> None:
        """After a call that went wrong, nothing in the arguments or their guards is taken to be as it was."""
        self._inputs, self._weights, self._dirty = None, "", True

    def wipe(self, outputs: str) -> None:
        """So that a candidate does not see what the one before it computed."""
        if outputs in self._arenas:
            self._arenas[outputs].poison()

    def make_room(self, need_bytes: int, user: Remote | None = None) -> None:
        """Each process caches what it has freed. Short of memory, cuDNN would quietly choose a slower algorithm."""
        if self.device == "cuda":
            cached = user.cached_bytes if user else torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
            if torch.cuda.mem_get_info()[0] + cached < need_bytes + _SPARE_BYTES:
                self.trim(but=user)

    def trim(self, but: Remote | None = None) -> None:
        for remote in self.remotes:
            if remote is not but:
                remote.release(arenas=False)
        torch.cuda.empty_cache()

    @property
    def resident_bytes(self) -> int:
        cached = sum(remote.cached_bytes for remote in self.remotes)
        return cached + torch.cuda.memory_reserved() + sum(arena.size for arena in self._arenas.values())

    def vacate(self) -> None:
        """Lets go of all the memory. The next fill takes it again."""
        for remote in self.remotes:
            remote.release(arenas=True)
        while self._arenas:
            self._arenas.popitem()[1].close()
        self._module, self._inputs, self._weights = None, None, ""

    def _capture(self, remote: Remote, variant: str) -> None:
        """Once for each set of weights, and on the task's own inputs, so that no graph can be made to fit a case."""
        if remote.graph == (variant, self._weights):
            return
        case, jitter = self._inputs or (cases.own_case(self.seed), 0)
        self.fill(replace(case, draw=None), jitter)
        self._run(remote, variant, "no", drain=False, replay=False)
        try:
            remote.tell("capture", variant=variant)
        except Rejected:
            remote.worker.close()
            raise
        remote.graph = (variant, self._weights)
        self.check_arguments()
        self.fill(case, jitter)

    def _run(
        self, remote: Remote, variant: str, watch: Watching, drain: bool, replay: bool, use: Use | None = None
    ) -> Ran:
        if replay:
            self._capture(remote, variant)
        elif remote.graph and remote.graph[1] != self._weights:  # it may read what was derived from the old ones
            remote.graph = None
        arguments, outputs = self._arena("arguments"), self._arena(remote.outputs)
        remote.attach("arguments", arguments)
        remote.attach("outputs", outputs)
        self.make_room(self._need.get((remote.outputs, variant), 3 * (arguments.size + outputs.size)), remote)
        clock.settle(self.device)
        self._spent = True
        mutated = [index - self._count for index in self.mutated if index >= self._count]
        start = seeds.start_of(self.task, self._inputs[0]) if self._inputs else None
        how = {"watch": watch, "drain": drain, "replay": replay, "use": use, "start": start}
        ran = remote.ask(Ran, "run", variant=variant, weights=self._weights, mutated=mutated, **how)
        remote.cached_bytes = ran.cached_bytes
        if not use:
            self._need[remote.outputs, variant] = ran.peak_bytes or 0
        return ran

    def _arena(self, name: str) -> Arena:
        if name not in self._arenas:
            slots = self.signature.slots if name == "arguments" else self.outputs
            with self.phase("allocate"):
                try:
                    self._arenas[name] = Arena(self.device, slots)
                except torch.OutOfMemoryError:
                    self.trim()
                    self._arenas[name] = Arena(self.device, slots)
        return self._arenas[name]

    def _random(self, seed: int) -> torch.Generator:
        return torch.Generator(self.device).manual_seed(seed)

    def _fill_inputs(self, case: Case, jitter: int) -> None:
        targets = self.arguments[: self._cotangents.start]
        if case.draw is None or len(self.float_inputs) < len(targets):
            self.make_room(2 * sum(slot.nbytes for slot in self.signature.inputs))
            drawn = tensors_in(self.task.draw(self.device, case.seed))
            if [x.shape for x in drawn] != [x.shape for x in targets]:
                raise TaskError(f"{self.task.name}: the shapes of the inputs change from one draw to the next")
            for target, x in zip(targets, drawn, strict=True):
                write(target, x)
        random, nudges = self._random(case.seed), self._random(case.seed + 1000 * jitter + 500)
        for index in self.float_inputs if case.draw or jitter else ():
            with cases.as_floats(writable(targets[index])) as x:
                if case.draw:
                    case.draw(x, random)
                if jitter:
                    cases.jitter(x, nudges)
        for index in self._cotangents:
            with cases.as_floats(self.arguments[index]) as x:
                cases.draw_cotangent(x, self._random(case.seed + 15485863 * (index + 1)))
                if jitter:  # by enough to survive backward's first rounding
                    dtype = getattr(torch, self.task.autocast) if self.task.autocast else x.dtype
                    cases.jitter(x, nudges, torch.finfo(dtype).eps)
        self._vary_integers(case, range(self._count))

    def _vary_integers(self, case: Case, indices: Collection[int]) -> None:
        for index, way in case.integers:
            if index in indices:
                x, random = writable(self.arguments[index]), self._random(case.seed + 104729 * (index + 1))
                changed = cases.vary_integers(x, way, index >= self._count, random)
                self.unchanged = self.unchanged - {index} if changed else self.unchanged | {index}

    def _fill_state(self, case: Case, jitter: int, indices: Sequence[int]) -> None:
        own = list(named_state(self.reference(self.device)).values()) if indices else []
        for index in indices:
            target = self.arguments[self._count + index]
            write(target, own[index])
            if case.new_weights and self._redrawn(index):
                random = self._random(case.seed + 7919 * (index + 1))
                with cases.as_floats(writable(target)) as weight:
                    cases.redraw_weight(weight, index >= self.signature.parameters, random)
            if jitter and cases.drawable(target):
                with cases.as_floats(writable(target)) as weight:
                    cases.jitter(weight, self._random(case.seed + 1000 * jitter + index))
        self._vary_integers(case, {self._count + index for index in indices})

    def _redrawn(self, index: int) -> bool:
        """What a state_dict does not hold cannot change."""
        slot = self.signature.state[index]
        return slot.name in self._saved and inexact(slot.torch_dtype) and slot.nbytes > 0

    def repeats_own(self) -> bool:
        """Whether the arguments hold what they held in the task's own case."""
        return self._own_print is not None and torch.equal(self._without_cotangents(self._print), self._own_print)

    def _without_cotangents(self, fingerprint: Tensor) -> Tensor:
        if not self._cotangents:
            return fingerprint
        pages = self._arenas["arguments"].pages
        return torch.cat([fingerprint[: pages[self._cotangents[0]].start], fingerprint[pages[self._count - 1].stop :]])


def _finite(x: Tensor) -> bool:
    return all(end.isfinite() for end in as_real(x.float() if x.element_size() == 1 else x).aminmax())
