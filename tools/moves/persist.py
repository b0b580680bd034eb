"""The move that makes a megakernel."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from hotloop.tools.ir.call import Call
from hotloop.tools.ir.program import Illegal, Nest, Persistence, Program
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
        require_fixed_sizes(program, "persist")
        first, last = (program.position(program.find(at)[0]) for at in (self.at, self.until))
        if last <= first:
            raise Illegal(f"{self.until} must be written by a later nest than {self.at}")
        nests = []
        for step in program.steps[first : last + 1]:
            if isinstance(step, Call):
                raise Illegal(f"{step.op} is a PyTorch call; persist the nests on each side of it apart")
            if step.persist:
                raise Illegal(f"{step.stmts[0].name} is already in a persistent kernel")
            if step.tma or step.programs or step.approximate:
                raise Illegal(f"{step.stmts[0].name} has TMA, a grid-stride loop or cheap forms; a megakernel has none")
            nests.append(step)
        warps = max(nest.warps for nest in nests)
        if warps * self.per_sm > NVIDIA.warps:
            raise Illegal(f"{self.per_sm} programs of {warps} warps exceed a multiprocessor's {NVIDIA.warps} warps")
        number = max((nest.persist.number for nest in program.nests if nest.persist), default=0) + 1
        mark = Persistence(number, self.sms, self.per_sm, self.schedule, self.sync, self.weights)
        for nest in nests:
            program = program.swap(nest, replace(nest, warps=warps, persist=mark))
        return program

    @classmethod
    def proposals(cls, program: Program, nest: Nest) -> Iterator[Move]:
        """From this nest as far as it can go."""
        last = nest
        for step in program.steps[program.position(nest) + 1 :]:
            if isinstance(step, Call) or step.persist:
                break
            last = step
        yield cls(program.label(nest), program.label(last))
