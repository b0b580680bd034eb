"""Megakernels: a run of nests as one persistent Triton kernel, with counters in place of kernel boundaries."""

from collections.abc import Hashable

from hotloop.tools.codegen import triton
from hotloop.tools.codegen.module import Kernel, Module
from hotloop.tools.ir.canonical import canonical
from hotloop.tools.ir.nest import APART, fresh
from hotloop.tools.ir.program import Program
from hotloop.tools.megakernel.body import Body, title
from hotloop.tools.megakernel.kernel import Megakernel
from hotloop.tools.megakernel.launch import shared_launch
from hotloop.tools.megakernel.plan import TaskStage, marked, plans
from hotloop.tools.megakernel.simulator import simulate


def generate(program: Program, timed: bool = False) -> Module:
    """Each plan is simulated before it is written. With `timed`, a call leaves its timelines in `run.marks`."""
    bodies: dict[Hashable, Kernel] = {}

    def function_of(stage: TaskStage) -> Kernel:
        """Equal nests share one if their tensors need the same waits."""
        form = canonical(program, stage.nest)
        apart = stage.nest.persist is not None and stage.nest.persist.schedule == APART
        key = form, apart, len(stage.waits), *map(stage.waits_before, form.tensors)
        if key not in bodies:
            name = fresh(f"{title(program, stage)}_tile", {body.name for body in bodies.values()})
            bodies[key] = Body(program, stage, timed and not apart).function(name)
        return bodies[key]

    merged, taken = [], set(program.buffers)
    for plan in plans(program):
        simulate(plan, seed=0)
        taken.add(name := fresh("megakernel", taken))
        merged.append(Megakernel(plan, function_of, timed).merged(name))
    for places in (places for settings, places in marked(program) if settings.schedule == APART):
        taken.add(name := fresh("together_kernel", taken))
        merged.append(shared_launch(program, places, function_of, name))
    return triton.generate(program, sorted(merged, key=lambda each: each.places.start))
