"""The writer turns one plan into one candidate: through the compiler, from memory, or by asking a model."""

import traceback

from hotloop.agents import model_writer
from hotloop.agents.run import Run
from hotloop.agents.state import Draft, Plan
from hotloop.memory.records import Candidate, Origin
from hotloop.tools import compiler
from hotloop.tools.compiler import Built, Illegal, Knobs, Recipe
from hotloop.tools.export import kernel_source


def write(plan: Plan, run: Run) -> Draft:
    if plan.kind == "model":
        return model_writer.write(plan, run)
    try:
        with run.writing:
            candidate = _recall(run) if plan.kind == "recall" else _schedule(plan, run)
            if candidate.trusted:
                run.bench.compilers.submit(run.kernel(candidate.id))
        return Draft(plan=plan, candidate=candidate)
    except Illegal as refusal:
        return Draft(plan=plan, refusal=str(refusal))
    except Exception:
        # A bug of ours in one schedule surfaces in the log, and does not cost the user the other schedules.
        return Draft(plan=plan, refusal=f"a bug in hotloop's compiler:\n{traceback.format_exc(limit=-4)}")


def candidate_id(run: Run, strategy: str, knobs: Knobs) -> str | None:
    candidate = write(Plan(kind="schedule", round=0, strategy=strategy, knobs=dict(knobs)), run).candidate
    return candidate.id if candidate else None


def _schedule(plan: Plan, run: Run) -> Candidate:
    assert run.trace is not None
    key = f"{plan.strategy} {sorted(plan.knobs.items())}"
    if key not in run.scheduled:
        built = compiler.build(run.trace, run.bench.target, plan.knobs)
        run.scheduled[key] = _candidate(run, built, "compiler", plan.strategy, plan.knobs)
    return run.scheduled[key]


def _recall(run: Run) -> Candidate:
    """Stored moves are replayed, so trusted code is always what this compiler made. Stored text stays untrusted."""
    found = run.bench.memory.best(run.problem) if run.bench.memory else None
    if found is None:
        raise Illegal("memory no longer holds a kernel for this task")
    stored, source = found
    if stored.moves is None:
        return stored.model_copy(update={"id": run.keep(source), "origin": "memory"})
    if run.trace is None:
        raise Illegal(run.untraceable)
    built = compiler.rebuild(run.trace, run.bench.target, Recipe(tuple(stored.moves), stored.library))
    return _candidate(run, built, "memory", stored.strategy, stored.knobs)


def _candidate(run: Run, built: Built, origin: Origin, strategy: str, knobs: Knobs) -> Candidate:
    return Candidate(
        id=run.keep(kernel_source(run.task, built)),
        origin=origin,
        strategy=strategy,
        knobs=dict(knobs),
        moves=list(built.recipe.moves),
        library=built.recipe.library,
        algebraic=built.algebraic,
        fallback_ops=list(built.fallback_ops),
        library_ops=list(built.library_ops),
        features=dict(built.features),
    )
