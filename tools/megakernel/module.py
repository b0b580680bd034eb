"""Puts a program's persistent kernels, and its ordinary ones, into one module."""

from dataclasses import replace

from hotloop.tools.codegen import triton
from hotloop.tools.ir.program import Program, fresh
from hotloop.tools.megakernel.body import Body, Form, title
from hotloop.tools.megakernel.device import helpers_for
from hotloop.tools.megakernel.kernel import Megakernel
from hotloop.tools.megakernel.plan import Stage, plans
from hotloop.tools.megakernel.simulator import simulate


def generate(program: Program, timed: bool = False) -> str:
    """Each plan is simulated before it is written. With `timed`, a call leaves its timelines in `run.marks`."""
    if not any(nest.persist for nest in program.nests):
        return triton.generate(program)
    names: dict[Form, str] = {}
    bodies: list[str] = []

    def function_of(stage: Stage) -> str:
        if (form := Form.of(program, stage)) not in names:
            names[form] = fresh(f"{title(program, stage)}_tile", names.values())
            bodies.append(Body(program, stage, timed).source(names[form]))
        return names[form]

    merged, taken = [], set(program.buffers)
    for plan in plans(program):
        simulate(plan, seed=0)
        taken.add(name := fresh("megakernel", taken))
        merged.append(Megakernel(plan, function_of, timed).merged(name))
    helpers = helpers_for("".join([*bodies, *(each.source for each in merged)]))
    merged[0] = replace(merged[0], source="\n\n".join([*helpers, *bodies, merged[0].source]))
    return triton.generate(program, merged) + "\n\nrun.marks = {}\n" * timed
