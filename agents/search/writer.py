"""The writer turns one plan into one candidate: through the compiler, from memory, or from someone else's text."""

import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

from hotloop.agents.llm import briefing
from hotloop.agents.llm.answers import answer_in, check_syntax
from hotloop.agents.llm.client import NoReply
from hotloop.agents.search import external_code, recall
from hotloop.agents.search.budget import OUT_OF_TIME, Stopped
from hotloop.agents.search.run import Run, TaskRun
from hotloop.agents.search.state import Draft, Plan
from hotloop.memory.records import Candidate, Origin
from hotloop.sandbox.time_limit import OutOfTime, within
from hotloop.tools import compiler
from hotloop.tools.compiler import Built, Compiled, Illegal, Knobs, Recipe
from hotloop.tools.export import kernel_source

BUILD_S = 120.0  # to schedule one candidate and generate its code
ROUND_S = 60.0  # after so much of that in one round, a strategy starts no other
MOST_FEEDBACK_CHARACTERS = 4000
MOST_QUOTED_CHARACTERS = 20_000


def write(plan: Plan, run: TaskRun, paced: bool = False) -> Draft:
    """`paced` is for a round's writers, which must leave time to measure what they have built."""

    def candidate(reply: str) -> Candidate:
        build = partial(_answered, reply, plan, run) if plan.kind == "model" else partial(_build, plan, run)
        made = _paced(build, plan, run) if paced else build()
        if made.trusted:
            start_compiling(made, run)
        return made

    return draft(plan, run, partial(_ask, plan, run), candidate)


def start_compiling(candidate: Candidate, run: TaskRun) -> Future[Compiled]:
    if candidate.id not in run.units:  # it was built before the run was resumed
        try:
            run.units[candidate.id] = external_code.rebuilt(candidate, run).unit(run.kernel(candidate.id))
        except Illegal as refusal:  # by a version that lowered the task otherwise
            (refused := Future[Compiled]()).set_result(Compiled({}, f"its moves no longer fit: {refusal}"))
            return refused
    return run.bench.compilers.submit(run.units[candidate.id])


def draft(plan: Plan, run: Run, ask: Callable[[], str], build: Callable[[str], Candidate]) -> Draft:
    """For every kind of search. A model's plan is asked first, and `build` gets the reply, or refuses with Illegal."""
    try:
        reply = ask() if plan.kind == "model" else ""
    except NoReply as silence:
        refusal = f"the model gave no answer: {silence}"
        return Draft(plan=plan, refusal=refusal, answered=False, postponed=run.models["writer"].stop_reason is not None)
    except Stopped as stop:
        return Draft(plan=plan, refusal=str(stop), answered=False, postponed=True)
    try:
        with run.writing:
            return Draft(plan=plan, candidate=build(reply))
    except Illegal as refusal:
        return Draft(plan=plan, refusal=str(refusal), reply=reply)
    except Stopped as stop:
        return Draft(plan=plan, refusal=str(stop), answered=False, postponed=True)


def candidate_id(run: TaskRun, plan: Plan) -> str | None:
    candidate = write(plan, run).candidate
    return candidate.id if candidate else None


def uncompiled(run: TaskRun, plan: Plan) -> Candidate | None:
    """For its features. The plan needs no model."""
    return draft(plan, run, str, lambda _: _build(plan, run)).candidate


def _paced(build: Callable[[], Candidate], plan: Plan, run: TaskRun) -> Candidate:
    if plan.kind != "model" and _key(plan) not in run.scheduled:
        run.budget.check()
        if run.budget.hurried(plan.round):
            raise Stopped(OUT_OF_TIME)
    return run.budget.bounded(build)


def _key(plan: Plan) -> str:
    return f"{plan.kind} {plan.origin} {plan.strategy} {sorted(plan.knobs.items())} {plan.library} {plan.moves}"


def _build(plan: Plan, run: TaskRun) -> Candidate:
    key = _key(plan)
    if key not in run.scheduled:
        candidate, memory = _in_limits(plan, run), run.bench.memory
        if plan.kind != "user" and memory and (failure := memory.failure(run.problem, candidate.id)):
            raise Illegal(f"this kernel failed before, so it is not tried again ({failure.outcome}: {failure.reason})")
        run.scheduled[key] = candidate
    return run.scheduled[key]


def _in_limits(plan: Plan, run: TaskRun) -> Candidate:
    """So that a huge program gets an answer with no budget too."""
    turn, started = (plan.round, plan.strategy), time.monotonic()
    if run.building_s[turn] > ROUND_S:
        raise Illegal(f"building this strategy's other kernels took over {ROUND_S:g} s in this round")
    try:
        return within(started + BUILD_S, partial(_keyless, plan, run))
    except OutOfTime:
        raise Illegal(f"building it took over {BUILD_S:g} s: optimise a part of the program instead") from None
    finally:
        run.building_s[turn] += time.monotonic() - started


def _keyless(plan: Plan, run: TaskRun) -> Candidate:
    match plan.kind:
        case "recall":
            return _recall(plan, run)
        case "variant":
            return _variant(plan, run)
        case "user":
            assert run.own_kernel is not None
            return external_code.from_code(run, **external_code.identify(run.own_kernel, "user"))
    assert run.trace is not None
    if plan.kind == "schedule":
        built = compiler.build(run.trace, run.bench.target, plan.knobs)
    else:
        built = compiler.rebuild(run.trace, run.bench.target, Recipe(tuple(plan.moves), plan.library))
    return candidate_from(run, built, plan.origin, plan.strategy, plan.knobs)


def _recall(plan: Plan, run: TaskRun) -> Candidate:
    """Stored moves are replayed, so trusted code is always what this compiler made. Stored text stays untrusted."""
    found = run.bench.memory.best(run.problem, plan.strategy == recall.CLAIMED) if run.bench.memory else None
    if found is None:
        raise Illegal("memory no longer holds a kernel for this task")
    stored, source = found
    if stored.moves is None:
        if objection := recall.objection_to_code(stored, run):
            raise Illegal(objection)
        return stored.model_copy(update={"id": run.keep(source), "origin": "memory"})
    if run.trace is None:
        raise Illegal(run.untraceable)
    moves = recall.adapted(run.trace.start(stored.library).program, stored.moves) if stored.imported else stored.moves
    if stored.moves and not moves:
        raise Illegal("the imported moves do not fit this program")
    built = compiler.rebuild(run.trace, run.bench.target, Recipe(tuple(moves), stored.library))
    return candidate_from(run, built, "memory", stored.strategy, stored.knobs)


def _ask(plan: Plan, run: TaskRun) -> str:
    """Raises NoReply."""
    parent, feedback = plan.parent, plan.feedback
    if feedback and len(feedback) > MOST_FEEDBACK_CHARACTERS:  # a compiler names the cause first, and Python last
        feedback = f"{feedback[: MOST_FEEDBACK_CHARACTERS // 2]}\n...\n{feedback[-MOST_FEEDBACK_CHARACTERS // 2 :]}"
    with run.writing:  # these parse code, and Python 3.11.5 to 3.11.7 raise SystemError if two threads do so at once
        kernels = {
            "parent": briefing.describe(parent, run) if parent and not plan.rejected else None,
            "inspiration": briefing.describe(plan.inspiration, run) if plan.inspiration and not feedback else None,
            "rejected": plan.rejected and (plan.rejected.text if plan.rejected.trusted else _code_to_edit(plan, run)),
        }
    return briefing.consult(
        run.models["writer"],
        plan.question,
        "write",
        run,
        library=briefing.uses_library(parent.candidate if parent else None, run),
        rejected_moves=plan.rejected and plan.rejected.trusted,
        unusable=plan.unusable[-MOST_QUOTED_CHARACTERS:],
        idea=plan.idea,
        feedback=feedback,
        **kernels,
    )


def _code_to_edit(plan: Plan, run: TaskRun) -> str | None:
    candidate = plan.rejected or (plan.parent.candidate if plan.parent else None)
    return external_code.code_of(candidate, run) if candidate else None


def _answered(reply: str, plan: Plan, run: TaskRun) -> Candidate:
    """A model answers with moves, an edit or a new kernel."""
    answer, parent = answer_in(reply, _code_to_edit(plan, run)), plan.parent
    if not answer.is_moves:
        check_syntax(answer.text)
    fields = external_code.identify(answer.text, "model")
    fields.update(idea=plan.idea, parent_us=parent.timing.time_us if parent else None)
    if answer.is_moves:
        return _from_moves(run, briefing.uses_library(parent.candidate if parent else None, run), **fields)
    return external_code.from_code(run, **fields)


def _variant(plan: Plan, run: TaskRun) -> Candidate:
    assert plan.sibling is not None
    fields = plan.sibling.model_dump(include={"origin", "strategy", "text", "idea", "parent_us"})
    if plan.sibling.trusted:
        return _from_moves(run, plan.sibling.library, knobs=plan.knobs, **fields)
    return external_code.from_code(run, knobs=plan.knobs, **fields)


def _from_moves(run: TaskRun, library: bool, origin: Origin, strategy: str, knobs: Knobs, **fields: Any) -> Candidate:
    """A model's moves are data that the compiler checks, so the code is the compiler's own."""
    if run.trace is None:
        raise Illegal(f"moves need an IR, and {run.untraceable}")
    lines = (line.partition("#")[0].strip() for line in external_code.with_knobs(fields["text"], knobs).splitlines())
    built = compiler.rebuild(run.trace, run.bench.target, Recipe(tuple(filter(None, lines)), library))
    return candidate_from(run, built, origin, strategy, knobs).model_copy(update=fields)


def candidate_from(run: TaskRun, built: Built, origin: Origin, strategy: str, knobs: Knobs) -> Candidate:
    if built.source not in run.exported:
        run.exported[built.source] = name = run.keep(kernel := kernel_source(run.task, built))
        run.units[name] = built.unit(kernel)
    return Candidate(
        id=run.exported[built.source],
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
