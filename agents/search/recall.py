"""Plans from memory: the best kernel for this very task, then what won on the tasks most like it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from hotloop.agents.search.run import TaskRun
from hotloop.agents.search.state import Plan
from hotloop.memory.records import Candidate, Precedent
from hotloop.sandbox import SandboxError, choose_runner
from hotloop.tools.compiler import Knobs, Strategy
from hotloop.tools.ir.nest import Illegal
from hotloop.tools.ir.program import Program
from hotloop.tools.moves import Interchange, Map, Merge, Move, Split, SplitReduction, parse_move
from hotloop.tools.schedules.script import Script

CLAIMED = "imported"  # the strategy of a plan to judge the best kernel of someone's file
PRECEDENTS = 4
PLACE_DISTANCE = 1.0  # a precedent's runner-up counts as much as the winner at twice a size

MOST_UNROLLED = 4096  # copies of a statement. A file could otherwise keep the code generator busy for hours


def opening(run: TaskRun, strategies: Sequence[Strategy]) -> tuple[list[Plan], set[str]]:
    """The plans, and the strategies that only gave wrong answers on the nearest task of this structure."""
    memory = run.bench.memory
    if memory is None:
        return [], set()
    ours, theirs = memory.best(run.problem), memory.best(run.problem, claimed=True)
    plans = [Plan(kind="recall", round=1, strategy=name) for name, best in (("", ours), (CLAIMED, theirs)) if best]
    precedents = memory.similar(run.problem, PRECEDENTS)
    suspects = next((_suspects(each) for each in precedents if run.problem.same_program(each.problem)), set())
    if not (ours and ours[0].trusted):
        plans += transfers(run, strategies, precedents, suspects, max(2, run.effort.seeds // 4))
    return plans, suspects


def transfers(
    run: TaskRun, strategies: Sequence[Strategy], precedents: Sequence[Precedent], suspects: set[str], most: int
) -> list[Plan]:
    """A schedule is built anew from its settings. Other moves are replayed, as far as they fit the new sizes."""
    ranked = [
        (precedent.distance + PLACE_DISTANCE * place, precedent, lesson.candidate)
        for precedent in precedents
        for place, lesson in enumerate(precedent.winners)
    ]
    by_name = {strategy.name: strategy for strategy in strategies}
    plans: list[Plan] = []
    for _, precedent, winner in sorted(ranked, key=lambda each: each[0]):
        if len(plans) == most:
            break
        plan = Plan(kind="schedule", round=1, strategy=winner.strategy, origin="memory")
        if winner.strategy in suspects or winner.moves is None:
            continue
        if winner.strategy in by_name:
            plan = plan.model_copy(update={"knobs": _fitted(winner.knobs, by_name[winner.strategy])})
        elif run.trace and precedent.problem.structure == run.problem.structure:
            moves = adapted(run.trace.start(winner.library).program, winner.moves)
            if not moves:
                continue
            plan = plan.model_copy(update={"kind": "moves", "moves": moves, "library": winner.library})
        else:
            continue
        plans += [plan] * (plan not in plans)
    return plans


def objection_to_code(candidate: Candidate, run: TaskRun) -> str | None:
    """Why a stored kernel that our compiler cannot rebuild must not be tried in this run."""
    if run.task.dims:
        return "memory's best kernel is code for fixed sizes"
    if not candidate.imported:
        return None
    if run.task.tensors:
        return "imported code is not used for a live module, whose process would load it"
    if run.options.sandbox == "none":
        return "imported code runs only in a sandbox, and --sandbox is none"
    try:
        choose_runner(run.options.sandbox, run.bench.target.device)
    except SandboxError:
        return "imported code runs only in a sandbox, and none works here: see `hotloop doctor`"
    return None


def _suspects(precedent: Precedent) -> set[str]:
    proven = {each.candidate.strategy for each in precedent.winners if each.evidence.stage != "measured"}
    return {each.candidate.strategy for each in precedent.failures if each.evidence.outcome == "wrong"} - proven


def _fitted(knobs: Knobs, strategy: Strategy) -> dict[str, int | str]:
    """Only values that the strategy itself offers for this task. Any other gives way to the first seed's."""
    offered = {(knob, value) for seed in strategy.seeds for knob, value in seed.items()}
    offered |= {(knob, value) for knob, values in strategy.space.items() for value in values}
    return dict(strategy.seeds[0] if strategy.seeds else {}) | dict(pair for pair in knobs.items() if pair in offered)


def adapted(program: Program, moves: Sequence[str]) -> list[str]:
    """The moves of a program of other sizes that still apply, or none if most do not.

    A loop that is now no longer than its tile is not split: it is its own inner part, and has no outer one.
    """
    script = Script(program)
    renamed: dict[int, dict[str, str]] = {}  # by a nest's place among the steps
    skipped = 0
    for text in moves:
        try:
            move = parse_move(text)
            nest = script.nest(move.at)
            names = renamed.setdefault(script.program.position(nest), {})
            fitted = _with_names(move, names)
            if isinstance(fitted, Split) and isinstance(move, Split) and fitted.factor >= nest.loop(fitted.loop).extent:
                names |= {f"{move.loop}.i": fitted.loop, f"{move.loop}.o": ""}
            elif fitted:
                script = script.then(fitted)
        except Illegal:
            skipped += 1
    return [] if 2 * skipped > len(moves) or over_unrolled(script.program) else [str(move) for move in script.moves]


def over_unrolled(program: Program) -> bool:
    return any(
        nest.volume(loop.name for loop in nest.loops if loop.kind == "unroll" and loop.name in stmt.loops)
        > MOST_UNROLLED
        for nest in program.nests
        for stmt in nest.stmts
    )


def _with_names(move: Move, names: Mapping[str, str]) -> Move | None:
    """None if the move was about loops that are gone."""

    def now(*loops: str) -> tuple[str, ...]:
        found = []
        for loop in loops:
            old = max((old for old in names if f"{loop}.".startswith(f"{old}.")), key=len, default=None)
            if old is None or names[old]:
                found.append(loop if old is None else names[old] + loop.removeprefix(old))
        return tuple(found)

    match move:
        case Split() | Map():
            return replace(move, loop=left[0]) if (left := now(move.loop)) else None
        case Interchange():
            return replace(move, order=left) if len(left := now(*move.order)) > 1 else None
        case Merge():
            return replace(move, loops=left) if len(left := now(*move.loops)) > 1 else None
        case SplitReduction():
            return replace(move, keep=left) if (left := now(*move.keep)) else None
    return move
