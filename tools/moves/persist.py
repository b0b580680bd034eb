"""The moves that run many nests as one kernel."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from hotloop.tools.ir.call import Call
from hotloop.tools.ir.levels import levels
from hotloop.tools.ir.nest import APART, MOST_TENSORS, Illegal, Nest, Persistence
from hotloop.tools.ir.program import Program
from hotloop.tools.moves.base import Move, require_fixed_sizes
from hotloop.tools.target import NVIDIA


@dataclass(frozen=True)
class Persist(Move):
    """The nests from this one to that of `until` become one GPU kernel of sms * per_sm programs. Tile them first.

    Each tile is a task. `schedule` is static (dealt out in turn; all programs must fit the GPU at once) or tickets.
    `sync` is counters (wait for the tiles needed) or barriers. `weights` load early, before the wait, or late.
    """

    until: str
    sms: int = 128
    per_sm: int = 1
    schedule: str = "tickets"
    sync: str = "counters"
    weights: str = "early"

    def apply(self, program: Program) -> Program:
        nests = _plain_run(program, self.at, self.until)
        if self.schedule == APART:
            raise Illegal("schedule is static or tickets; nests that need nothing of each other take Together")
        warps = max(nest.warps for nest in nests)
        if warps * self.per_sm > NVIDIA.warps:
            raise Illegal(f"{self.per_sm} programs of {warps} warps exceed a multiprocessor's {NVIDIA.warps} warps")
        number = max((nest.persist.number for nest in program.nests if nest.persist), default=0) + 1
        mark = Persistence(number, self.sms, self.per_sm, self.schedule, self.sync, self.weights)
        for nest in nests:
            program = program.swap(nest, replace(nest, warps=warps, persist=mark))
        return program

    @classmethod
    def proposals(cls, program: Program, nest: Nest) -> "Iterator[Persist]":
        """From this nest as far as it can go."""
        last = nest
        for step in program.steps[program.position(nest) + 1 :]:
            if isinstance(step, Call) or step.persist:
                break
            last = step
        yield cls(program.label(nest), program.label(last))


@dataclass(frozen=True)
class Together(Move):
    """The nests from this one to that of `until` are put in order of their dependence, and those that need nothing of
    each other share a launch. Tile them first. Each tile is still a GPU program of its own, and none waits."""

    until: str

    def apply(self, program: Program) -> Program:
        nests = _plain_run(program, self.at, self.until)
        first, ordered = program.position(nests[0]), list[Nest]()
        number = max((nest.persist.number for nest in program.nests if nest.persist), default=0)
        for level in levels(nests):
            for launch in _launches(program, sorted(level, key=lambda nest: -nest.points)):
                number, warps = number + 1, max(nest.warps for nest in launch)
                mark = Persistence(number, 1, 1, APART, "barriers", "late")
                ordered += [replace(nest, warps=warps, persist=mark) for nest in launch] if launch[1:] else launch
        steps = (*program.steps[:first], *ordered, *program.steps[first + len(nests) :])
        return Program(program.buffers, program.inputs, program.outputs, steps, program.frozen)

    @classmethod
    def proposals(cls, program: Program, nest: Nest) -> Iterator[Move]:
        return (cls(move.at, move.until) for move in Persist.proposals(program, nest))


def _launches(program: Program, nests: Sequence[Nest]) -> Iterator[list[Nest]]:
    launch, tensors = list[Nest](), set[str]()
    for nest in nests:
        own = {name for name in nest.reads | nest.writes if name in program.stored}
        if launch and len(tensors | own) > MOST_TENSORS:
            yield launch
            launch, tensors = [], set()
        launch.append(nest)
        tensors |= own
    yield launch


def _plain_run(program: Program, at: str, until: str) -> list[Nest]:
    require_fixed_sizes(program, "persist")
    first, last = (program.position(program.find(each)[0]) for each in (at, until))
    if last <= first:
        raise Illegal(f"{until} must be written by a later nest than {at}")
    nests = []
    for step in program.steps[first : last + 1]:
        if isinstance(step, Call):
            raise Illegal(f"{step.op} is a PyTorch call; persist the nests on each side of it apart")
        if step.persist:
            raise Illegal(f"{step.stmts[0].name} is already in a persistent kernel")
        if step.tma or step.programs or step.approximate:
            raise Illegal(f"{step.stmts[0].name} has TMA, a grid-stride loop or cheap forms; a megakernel has none")
        nests.append(step)
    return nests
