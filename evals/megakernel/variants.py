"""Builds a program with one setting of the knobs, as a megakernel and as the same tiles in separate kernels."""

import os
from dataclasses import dataclass, field, replace

from hotloop.tools import compiler, megakernel
from hotloop.tools.codegen import triton
from hotloop.tools.compiler import Illegal, Knobs
from hotloop.tools.ir.text import parse, show
from hotloop.tools.megakernel.plan import plans
from hotloop.tools.schedules import persistent
from hotloop.tools.target import Target


@dataclass(frozen=True)
class Variant:
    knobs: Knobs
    ir: str = ""
    source: str = ""
    apart: str = ""  # the same tiles, with a launch for each nest
    facts: dict[str, float] = field(default_factory=dict)
    error: str | None = None


def tried(first: Knobs) -> list[Knobs]:
    """The neighbours of the strategy's first seed: the start of what the tuner would search."""
    size, warps = int(first["tile_kb"]), int(first["warps"])
    changes: list[Knobs] = [
        {},
        {"per_sm": 1, "warps": 8},
        {"per_sm": 1, "warps": 2 * warps, "tile_kb": 2 * size},
        {"warps": 12 - warps, "tile_kb": size // 2 if warps == 8 else 2 * size},
        {"per_sm": 4, "warps": 4, "tile_kb": max(size // 2, 1), "late_kb": 16},
        {"schedule": "tickets"},
    ]
    return [{**first, **change} for change in changes]


def build(ir: str, target: Target, compiles: bool, knobs: Knobs) -> Variant:
    """Takes and gives text, so that it can run in another process. The knob `timed` adds the timeline's marks."""
    try:
        program = persistent.schedule(parse(ir), target, knobs).program
        module = megakernel.generate(program, timed="timed" in knobs)
    except Illegal as refusal:
        return Variant(knobs, error=str(refusal))
    found = list(plans(program))
    facts: dict[str, float] = {
        "nests": len(program.steps),
        "launches": len(program.steps) - sum(len(plan.stages) - 1 for plan in found),
        "tasks": sum(plan.tasks for plan in found),
        "lines": module.source.count("\n"),
    }
    variant = Variant(knobs, show(program), module.source, triton.generate(program).source, facts)
    if not compiles:
        return variant
    start_s = _cpu_s()
    compiled = compiler.precompile(module.unit(), target)
    more = {**compiled.stats, "compile_cpu_s": round(_cpu_s() - start_s, 1)}
    return replace(variant, facts=facts | more, error=compiled.error)


def _cpu_s() -> float:
    """Of this process and of the assembler that it ran."""
    return sum(os.times()[:4])
