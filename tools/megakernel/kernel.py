"""Writes a plan as one Triton kernel, and the lines that launch it.

The kernel walks the stages in order, with equal layers as a loop. It needs no table in memory, and the launch keeps
nothing from call to call, so it can be captured in a CUDA graph or run on several streams at once.
"""

import textwrap
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass

from hotloop.tools.codegen.host import Merged, parameters
from hotloop.tools.codegen.module import INDENT, Kernel, KernelLaunch
from hotloop.tools.codegen.triton.kernel import ASSERTING, JIT
from hotloop.tools.ir.nest import MOST_TENSORS, TORCH_DTYPES, Illegal, fresh
from hotloop.tools.megakernel import device
from hotloop.tools.megakernel.plan import FAILED, TICKETS, Groups, TaskPlan, TaskStage
from hotloop.tools.target import NVIDIA

MARKS = 4  # for each task of a timed kernel: its multiprocessor, and when it started, stopped waiting and ended
_SPACING = 32  # each counter has a cache line to itself, so that polls of one do not delay another
_ALIGNMENT = 128  # elements
_WIDTH = 104
_GAVE_UP = "a megakernel gave up waiting for a tile, so its results are wrong"


@dataclass(frozen=True)
class Repeat:
    """Equal layers in the sequence of stages. Their code is written and compiled once."""

    start: int
    period: int
    turns: int

    def places(self, offset: int) -> range:
        """Where one stage of the period stands in each turn."""
        return range(self.start + offset, self.start + self.period * self.turns, self.period)


class Megakernel:
    def __init__(self, plan: TaskPlan, function_of: Callable[[TaskStage], Kernel], timed: bool) -> None:
        """`function_of` gives the function that runs a stage's tiles."""
        self.plan, self.timed, program = plan, timed, plan.program
        self.functions = [function_of(stage) for stage in plan.stages]
        self.helpers = {name for function in self.functions for name in function.helpers}
        self.static, self.programs = plan.settings.schedule == "static", plan.settings.programs
        outside = [step for place, step in enumerate(program.steps) if place not in plan.places]
        shared = {*program.inputs, *program.outputs}.union(*(step.reads | step.writes for step in outside))
        used = dict.fromkeys(name for stage in plan.stages for name in parameters(program, stage.nest))
        self.tensors = [name for name in used if name in shared]
        if len(self.tensors) > MOST_TENSORS:
            raise Illegal(f"a persistent kernel takes {MOST_TENSORS} tensors, not {len(self.tensors)}; cut it in two")

        self.own: dict[str, tuple[str, int]] = {}  # what the launch allocates: each tensor's dtype and size
        self.places = {name: (f"{name}_ptr", 0) for name in self.tensors}
        for name in used:
            if name not in shared:
                self.places[name] = self._scratch(name)
        self.counters = fresh("counters", program.buffers)
        self.marks = fresh("marks", program.buffers)
        self.own[self.counters] = ("i32", plan.counters * _SPACING)
        if timed:
            self.own[self.marks] = ("i64", plan.tasks * MARKS)

    def _scratch(self, name: str) -> tuple[str, int]:
        """Tensors that only this kernel uses share one allocation for each dtype. None is reused for another."""
        buffer = self.plan.program.buffers[name]
        arena = fresh(f"scratch_{buffer.dtype}", self.plan.program.buffers)
        offset = self.own.get(arena, ("", 0))[1]
        span = 1 + sum((size - 1) * stride for size, stride in zip(buffer.shape, buffer.strides, strict=True))
        self.own[arena] = (buffer.dtype, offset + -(-span // _ALIGNMENT) * _ALIGNMENT)
        if self.own[arena][1] >= 2**31:
            raise Illegal("a persistent kernel holds fewer than 2**31 intermediate elements of a dtype; cut it in two")
        return f"{arena}_ptr", offset

    def merged(self, name: str) -> Merged:
        nests = [stage.nest for stage in self.plan.stages]
        reads = frozenset(self.tensors) & frozenset().union(*(nest.reads for nest in nests))
        writes = frozenset(self.tensors) & frozenset().union(*(nest.writes for nest in nests))
        return Merged(self.plan.places, reads, writes, tuple(self._launch(name)))

    def _launch(self, name: str) -> list[str | KernelLaunch]:
        lines = [
            f"{tensor} = torch.{'zeros' if tensor == self.counters else 'empty'}"
            f"({size}, dtype=torch.{TORCH_DTYPES[dtype]}, device=device)"
            for tensor, (dtype, size) in self.own.items()
        ]
        launch = KernelLaunch(self._kernel(name), (*self.tensors, *self.own), programs=str(self.programs))
        kept = f'run.__dict__.setdefault("marks", {{}})[{self.plan.settings.number}] = {self.marks}'
        return [*lines, launch, *[kept] * self.timed]

    def _kernel(self, name: str) -> Kernel:
        warps = max(stage.nest.warps for stage in self.plan.stages)
        registers = NVIDIA.registers // (NVIDIA.warp_size * warps * self.plan.settings.per_sm) // 8 * 8
        options = [("num_warps", warps), *[("maxnreg", registers)] * (registers < 256), ("enable_fp_fusion", True)]
        # The driver refuses a cooperative launch that cannot be resident.
        options += [("launch_cooperative_grid", self.static), *ASSERTING]
        dtypes = [*(self.plan.program.buffers[each].dtype for each in self.tensors), *(d for d, _ in self.own.values())]
        tail = self._tail()  # this finds the helpers
        texts = {helper: text for helper, text in device.HELPERS.items() if helper in self.helpers}
        functions = (*texts.items(), *{each.name: each.text for each in self.functions}.items())
        return Kernel(name, JIT, tail, frozenset(self.helpers), tuple(dtypes), tuple(options), functions=functions)

    def _tail(self) -> str:
        """The kernel's text after its name."""
        plan, how = self.plan, "take them in turn" if self.static else "take the next when free"
        lines = [f'"""{len(plan.stages)} kernels as {plan.tasks} tasks. {self.programs} programs {how}."""']
        lines.append(f"failed = {self.counters}_ptr + {FAILED}".removesuffix(" + 0"))
        lines += ["first = 0  # the number of the stage's first task"] * (self.timed or not self.static)
        lines.append(f"tile = {'tl.program_id(0)' if self.static else self._ticket()}")
        kinds = [(function.name, *_pattern(stage)) for function, stage in zip(self.functions, plan.stages, strict=True)]
        for repeat in repeats(kinds):
            self.helpers.update(["pick"] * (repeat.turns > 1))
            period = [line for offset in range(repeat.period) for line in self._stage(repeat, offset)]
            lines += [f"for turn in range({repeat.turns}):", *indented(period)] if repeat.turns > 1 else period
        lines.append(f'tl.device_assert(tl.atomic_add(failed, 0, sem="relaxed") == 0, "{_GAVE_UP}")')
        head = call("", [f"{tensor}_ptr" for tensor in (*self.tensors, *self.own)])
        return "\n".join(["\n".join(head) + ":", *indented(lines)]) + "\n"

    def _ticket(self) -> str:
        self.helpers.add("take_ticket")
        return f"take_ticket({self.counters}_ptr + {TICKETS * _SPACING})"

    def _stage(self, repeat: Repeat, offset: int) -> list[str]:
        """`tile` is the program's next task, counted from the first of the stage."""
        places = repeat.places(offset)
        stages, program = [self.plan.stages[place] for place in places], self.plan.program
        stage, programs = stages[0], self.programs
        arguments = ["tile"]
        for tensors in zip(*(parameters(program, each.nest) for each in stages), strict=True):
            arguments.append(pointer_by_turn([self.places[tensor] for tensor in tensors]))
        for waits in zip(*(each.waits for each in stages), strict=True):
            target = by_turn([wait.target for wait in waits])
            arguments.append(self._counter([wait.counter for wait in waits], waits[0].groups, stage))
            arguments.append(f"tl.where(tile < {programs}, {target}, 0)" if waits[0].once else target)
        arguments += ["failed"] * bool(stage.waits)

        marks = f"{self.marks}_ptr + (first + tile) * {MARKS}"
        task = call(self.functions[places[0]].name, arguments + [marks] * self.timed)
        for signals in zip(*(each.signals for each in stages), strict=True):
            self.helpers.add("signal_to")
            line = f"signal_to({self._counter([signal.counter for signal in signals], signals[0].groups, stage)})"
            task += [f"if tile >= {stage.tiles - programs}:", INDENT + line] if signals[0].once else [line]
        if self.timed:
            self.helpers.add("mark_start")
            task = [f"mark_start({marks})", *task, f"mark_time({marks} + 3)"]
        task.append(f"tile += {programs}" if self.static else f"tile = {self._ticket()} - first")
        enter = "if" if self.static and stage.tiles <= programs else "while"
        lines = [f"{enter} tile < {stage.tiles}:", *indented(task), f"tile -= {stage.tiles}"]
        return lines + [f"first += {stage.tiles}"] * (self.timed or not self.static)

    def _counter(self, firsts: Sequence[int], groups: Groups, stage: TaskStage) -> str:
        code = pointer_by_turn([(f"{self.counters}_ptr", first * _SPACING) for first in firsts])
        if groups.count == 1:
            return code
        digit = "tile" + f" // {groups.step}" * (groups.step > 1)
        return f"{code} + {digit}{f' % {groups.count}' * (groups.step * groups.count < stage.tiles)} * {_SPACING}"


def _pattern(stage: TaskStage) -> tuple[object, ...]:
    """What must be equal in two stages, besides their function, for the same lines to run both."""
    return tuple(tuple((each.groups, each.once) for each in part) for part in (stage.waits, stage.signals))


def indented(lines: Sequence[str]) -> list[str]:
    return [INDENT + line if line else line for line in lines]


def call(head: str, arguments: Sequence[str]) -> list[str]:
    if len(line := f"{head}({', '.join(arguments)})") <= _WIDTH:
        return [line]
    lines = [""]
    for argument in arguments:
        if len(lines[-1]) + len(argument) > _WIDTH:
            lines.append("")
        lines[-1] += f"{argument}, "
    wrapped = [part for line in lines for part in textwrap.wrap(line, _WIDTH + 2, subsequent_indent=INDENT)]
    return [f"{head}(", *indented(wrapped), ")"]


def repeats(kinds: Sequence[Hashable]) -> Iterator[Repeat]:
    """Covers the sequence from the left, each time with the repeat that saves the most."""
    numbers: dict[Hashable, int] = {}
    codes = [numbers.setdefault(kind, len(numbers)) for kind in kinds]
    start = 0
    while start < len(codes):
        periods = range(1, (len(codes) - start) // 2 + 1)
        found = [Repeat(start, 1, 1), *(Repeat(start, period, _turns(codes, start, period)) for period in periods)]
        best = max(found, key=lambda repeat: repeat.period * (repeat.turns - 1))
        yield best
        start += best.period * best.turns


def _turns(codes: Sequence[int], start: int, period: int) -> int:
    end = start + period
    while end < len(codes) and codes[end] == codes[end - period]:
        end += 1
    return (end - start) // period


def by_turn(values: Sequence[int]) -> str:
    """Code for values[turn]."""
    step = values[1] - values[0] if len(values) > 1 else 0
    if any(value != values[0] + step * turn for turn, value in enumerate(values)):
        return f"pick(turn, {tuple(values)})"
    return f"{values[0]} + turn * {step}".removeprefix("0 + ") if step else str(values[0])


def pointer_by_turn(places: Sequence[tuple[str, int]]) -> str:
    """Code for one of these pointers, each with its offset."""
    if len({pointer for pointer, _ in places}) == 1:
        return f"{places[0][0]} + {by_turn([offset for _, offset in places])}".removesuffix(" + 0")
    options = (f"{pointer} + {offset}" if offset else pointer for pointer, offset in places)
    return f"pick(turn, ({', '.join(options)}))"
