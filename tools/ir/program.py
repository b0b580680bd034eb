"""Programs: tensors, and steps that are either a nest of loops or a call to PyTorch.

A program means this: each statement runs to its end, over all of its loops, before the next begins. The order of a
nest's loops and their kinds only say how to get that result, so they cannot change it.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Set
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from hotloop.tools.ir.call import ASSUMPTION, COTANGENTS, Call
from hotloop.tools.ir.expr import Size
from hotloop.tools.ir.nest import (
    Buffer,
    Illegal,
    Nest,
    Stmt,
)
from hotloop.tools.ir.steps import Overlay, Steps

Step = Nest | Call


@dataclass(frozen=True, init=False)
class Program:
    """Changing a step, and asking which steps use a tensor, take no longer in a long program than in a short one."""

    buffers: Overlay[str, Buffer]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    steps: Steps
    frozen: tuple[str, ...]  # the inputs that are the same at every call

    def __init__(
        self,
        buffers: Mapping[str, Buffer],
        inputs: tuple[str, ...],
        outputs: tuple[str, ...],
        steps: Iterable[Step],
        frozen: tuple[str, ...] = (),
    ) -> None:
        vars(self).update(
            buffers=Overlay(dict(buffers)), inputs=inputs, outputs=outputs, steps=Steps(steps), frozen=frozen
        )

    @cached_property
    def _given(self) -> frozenset[str]:
        return frozenset(self.inputs)

    @cached_property
    def _ends(self) -> frozenset[str]:
        return self._given.union(self.outputs)

    @property
    def nests(self) -> Iterator[Nest]:
        return (step for step in self.steps if isinstance(step, Nest))

    @property
    def stored(self) -> Set[str]:
        """The tensors that live in memory. Any other is made and used up inside one nest."""
        return _Stored(self)

    @cached_property
    def sizes(self) -> dict[Size, tuple[str, int]]:
        """Each run-time size, with an input and the axis of it that has this size."""
        shapes = ((name, self.buffers[name].varying) for name in reversed(self.inputs))
        found = {size: (name, axis) for name, shape in shapes for axis, size in enumerate(shape)}
        return {size: found[size] for size in sorted(found, key=repr) if isinstance(size, Size)}

    @cached_property
    def cotangents(self) -> tuple[str, ...]:
        """None, unless the program has a backward pass."""
        calls = (step for step in self.steps if isinstance(step, Call) and step.op == COTANGENTS)
        return tuple(name for call in calls for name in call.targets if name != "_")

    @property
    def assumes(self) -> bool:
        return any(isinstance(step, Call) and step.op == ASSUMPTION for step in self.steps)

    def writers(self, tensors: Iterable[str], start: int = 0, stop: int | None = None) -> list[Step]:
        """Those of steps[start:stop] that write any of the tensors."""
        return self.steps.using(tensors, True, start, stop)

    def readers(self, tensors: Iterable[str], start: int = 0, stop: int | None = None) -> list[Step]:
        return self.steps.using(tensors, False, start, stop)

    def written_once(self, tensor: str) -> bool:
        return tensor not in self._given and self.steps.count_using(tensor, True) == 1

    def find(self, at: str) -> tuple[Nest, Stmt]:
        """The statement that writes a tensor. Where several do, `y:1` names the second."""
        tensor, _, number = at.partition(":")
        found = [step for step in self.writers([tensor]) if isinstance(step, Nest)]
        place = int(number) if number.isdecimal() else 0
        if place >= len(found):
            raise Illegal(f"no statement writes {at}; name the target of one")
        return found[place], found[place].writers[tensor]

    def label(self, nest: Nest, stmt: Stmt | None = None) -> str:
        """What `find` takes to come back to this statement, or to the nest's first."""
        tensor = (stmt or nest.stmts[0]).name
        earlier = [] if self.written_once(tensor) else self.writers([tensor], stop=self.position(nest))
        place = sum(isinstance(step, Nest) for step in earlier)
        return f"{tensor}:{place}" if place else tensor

    def position(self, step: Step) -> int:
        return self.steps.position(step)

    def swap(self, old: Step, *new: Step, buffers: Mapping[str, Buffer] | None = None) -> Program:
        return self._with(self.steps.swap(old, new), buffers or {})

    def declaring(self, buffers: Mapping[str, Buffer]) -> Program:
        return self._with(self.steps, buffers)

    def _with(self, steps: Steps, buffers: Mapping[str, Buffer | None]) -> Program:
        program = object.__new__(Program)  # what is cached follows from the inputs and outputs, so it holds
        _ = self._ends, self.sizes, self.cotangents
        vars(program).update(vars(self), steps=steps, buffers=self.buffers.updated(buffers))
        return program

    def pruned(self, tensors: Iterable[str] | None = None) -> Program:
        """Without the statements, calls and tensors that no result depends on.

        A move names the `tensors` that may have lost a reader, and only those and their sources are looked at.
        """
        program, suspects = self, list(self.buffers if tensors is None else tensors)
        while suspects:
            tensor = suspects.pop()
            if tensor in self._ends:
                continue
            for step in reversed(program.writers([tensor])):
                if (kept := program._needed(step)) is not step:
                    program = program.swap(step, kept) if kept else program.swap(step)
                    suspects += step.reads | step.writes
            if not (program.steps.count_using(tensor, True) or program.steps.count_using(tensor, False)):
                program = program._with(program.steps, {tensor: None})
        return program

    def _needed(self, step: Step) -> Step | None:
        later = self.position(step) + 1
        live = {name for name in step.writes if name in self._ends or self.readers([name], later)}
        if not live:
            return None
        return step if isinstance(step, Call) else step.making(live)


@dataclass(frozen=True, eq=False)
class _Stored(Set[str]):
    program: Program

    _from_iterable = frozenset

    def __contains__(self, tensor: Any) -> bool:
        program = self.program
        if tensor in program._ends:
            return True
        writers = program.writers([tensor])
        inside = sum(isinstance(step, Nest) and tensor in step.reads for step in writers)
        return program.steps.count_using(tensor, False) > inside or any(isinstance(step, Call) for step in writers)

    def __iter__(self) -> Iterator[str]:
        return filter(self.__contains__, self.program.buffers)

    def __len__(self) -> int:
        return sum(1 for _ in self)
