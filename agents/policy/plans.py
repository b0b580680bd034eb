"""The game as a source of plans. What was played is read back from the graph's state, so a resume loses nothing."""

import random
from contextlib import suppress
from itertools import islice
from weakref import WeakKeyDictionary

from hotloop.agents.policy.network import embedder, load_network, policy_path
from hotloop.agents.policy.players import Player, QPlayer, wander
from hotloop.agents.policy.rules import Position, steps_in_turn, threading_moves
from hotloop.agents.search import writer
from hotloop.agents.search.run import TaskRun
from hotloop.agents.search.state import Plan, State
from hotloop.memory.events import EventLog
from hotloop.tools import compiler
from hotloop.tools.compiler import Illegal, Recipe
from hotloop.tools.moves import Map, parse_move
from hotloop.tools.schedules.script import Script

PLAYED = ("policy", "random")  # the values of --search that mean the game
MOST_ROUNDS = {"cpu": 40, "cuda": 10}  # a GPU's kernels take seconds to compile, so several go side by side
MOST_OFFERS = 200  # in a round: the back end refuses some positions, and others give code that was already measured
MOST_SLOWDOWN = 16  # a move can leave a kernel with no grid, which would hold a GPU for minutes


class _Match:
    """One run's tree of positions, and its player."""

    def __init__(self, run: TaskRun) -> None:
        assert run.trace is not None
        self.target = run.bench.target
        self.name = run.options.search
        # On a CPU the game starts from the program as lowered. A GPU cannot run that, so it starts from a schedule.
        self.opening = Recipe((), library=True) if self.target.device == "cpu" else _first_schedule(run)
        script = Script(run.trace.start(self.opening.library).program).then(*map(parse_move, self.opening.moves))
        self.start = Position(script.program, self.target.device)
        self._most_steps = MOST_SLOWDOWN * steps_in_turn(self.start.program, self.target.cores)
        self.player: Player = wander
        if self.name == "policy":
            network, facts = load_network(policy_path())
            self.player = QPlayer(network, embedder(facts["state"], run.options.api_base))

    def plan(self, position: Position, round: int) -> Plan:
        threads = threading_moves(position.program, self.target.cores) if self.target.device == "cpu" else ()
        moves = [*self.opening.moves, *map(str, (*position.played, *threads))]
        return Plan(kind="moves", round=round, strategy=self.name, moves=moves, library=self.opening.library)

    def affordable(self, position: Position) -> bool:
        return self.target.device == "cpu" or steps_in_turn(position.program, self.target.cores) <= self._most_steps

    def position(self, plan: Plan) -> Position:
        moves = [parse_move(text) for text in plan.moves[len(self.opening.moves) :]]
        if self.target.device == "cpu":
            moves = [move for move in moves if not (isinstance(move, Map) and move.kind == "grid")]
        return self.start.reach(moves)


_matches: WeakKeyDictionary[EventLog, _Match] = WeakKeyDictionary()  # only a cache, which ends with its run


def game_plans(state: State, run: TaskRun) -> list[Plan]:
    """As many kernels in all as the effort allows the schedules and their tuner."""
    effort, name = run.effort, run.options.search
    budget = effort.seeds + effort.tuning_rounds * effort.tuning_width
    drafts = [draft for draft in state.drafts if (draft.plan.strategy, draft.plan.origin) == (name, "compiler")]
    drafts = [draft for draft in drafts if not draft.postponed]
    if run.trace is None or len(drafts) >= budget:
        return []
    match = _matches[run.log] = _matches.get(run.log) or _Match(run)
    if not drafts:
        return [match.plan(match.start, state.round + 1)]

    times_us = {each.candidate: each.time_us for each in state.standings()}
    results = {
        match.position(each.plan): times_us.get(each.candidate.id) if each.candidate else None for each in drafts
    }
    if not any(results.values()):
        results[match.start] = 1.0  # it was too slow to time, or not accurate enough, and moves may mend either
    offers = match.player(results, random.Random(f"{run.options.seed} {len(drafts)}"))
    width = min(-(-budget // MOST_ROUNDS[match.target.device]), budget - len(drafts))
    plans: dict[str, Plan] = {}
    for position in filter(match.affordable, islice((each for each in offers if each not in results), MOST_OFFERS)):
        plan = match.plan(position, state.round + 1)
        candidate = writer.candidate_id(run, plan)
        if candidate and candidate not in state.candidates and candidate not in plans:
            plans[candidate] = plan
            run.say("planner", f"kernel {len(drafts) + len(plans)} of {budget}: {position.played[-1]}")
            if len(plans) == width:
                break
    return list(plans.values())


def _first_schedule(run: TaskRun) -> Recipe:
    assert run.trace is not None
    for knobs in (knobs for strategy in run.strategies for knobs in strategy.seeds):
        with suppress(Illegal):
            return compiler.build(run.trace, run.bench.target, knobs).recipe
    return Recipe(())
