"""Tunes a strategy's knobs, by small changes to its fastest settings and by Bayesian optimisation.

The study is rebuilt from the state each round, so a resume loses nothing.
"""

import math
import random
from collections.abc import Callable, Sequence

from hotloop.agents.search.knobs import family
from hotloop.agents.search.options import Effort
from hotloop.agents.search.positions import distributions_of, nudged, ordered
from hotloop.agents.search.state import Plan, State
from hotloop.memory.records import Candidate
from hotloop.tools.compiler import Strategy

CLOSE_SECOND = 1.25  # a strategy this near the leader's time gets part of the round
DRAWS_PER_PLAN = 6  # how often to draw before concluding that a space has no new legal point
# One draw in so many is Optuna's. On a GPU, a kernel that differs from the best in every knob is seldom near its speed.
BAYESIAN_EVERY = 4
PARENTS = (4, 1, 1)  # how often each of the fastest settings is the one that is changed

WORTH_TUNING = 2.0  # a model's kernel that is further than this behind the leader keeps its own settings

Build = Callable[[Plan], str | None]  # gives the candidate's id, or None if the knobs are illegal


def tuning_plans(state: State, strategies: Sequence[Strategy], width: int, seed: int, build: Build) -> list[Plan]:
    tunable = {strategy.name: strategy for strategy in strategies if strategy.space}
    best_us: dict[str, float] = {}
    for each in state.standings():
        name = state.candidates[each.candidate].strategy
        if name in tunable and each.time_us:
            best_us.setdefault(name, each.time_us)
    leaders = [name for name in best_us if best_us[name] <= CLOSE_SECOND * min(best_us.values())][:2]
    shares = [width] if len(leaders) == 1 else [width - width // 3, width // 3]
    return [
        plan
        for name, share in zip(leaders, shares, strict=False)
        for plan in _propose(tunable[name], None, state, share, seed, build)
    ]


def family_plans(state: State, effort: Effort, seed: int, build: Build) -> list[Plan]:
    """Other settings for the right kernels of a model or the user, so that each is ranked at its best."""
    standings = state.standings()
    siblings: dict[str, Candidate] = {}
    for each in standings:
        candidate = state.candidates[each.candidate]
        near = (each.time_us or 0.0) <= WORTH_TUNING * (standings[0].time_us or 0.0)
        if candidate.origin == "user" or (candidate.origin == "model" and near):
            siblings.setdefault(candidate.strategy, candidate)
    return [
        plan
        for name, sibling in siblings.items()
        if sibling.knobs and state.family_rounds.get(name, 0) < effort.family_rounds
        for plan in _propose(family(name, sibling.text), sibling, state, effort.family_width, seed, build)
    ]


def _propose(
    strategy: Strategy, sibling: Candidate | None, state: State, count: int, seed: int, build: Build
) -> list[Plan]:
    """Up to `count` settings that each give new code: a knob may do nothing for this program."""
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    space = {knob: ordered(values) for knob, values in strategy.space.items()}
    distributions = distributions_of(space)
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed + state.round, n_startup_trials=3))
    settled = {name: candidate for name, candidate in state.candidates.items() if name not in state.outranked}
    times_us = dict.fromkeys(settled, math.inf) | {each.candidate: each.time_us for each in state.standings()}
    known: list[tuple[float, dict[str, int]]] = []
    for candidate in settled.values():
        knobs = candidate.knobs
        if candidate.strategy == strategy.name and all(knobs.get(knob) in values for knob, values in space.items()):
            params = {knob: values.index(knobs[knob]) for knob, values in space.items()}
            time_us = times_us[candidate.id]
            study.add_trial(optuna.trial.create_trial(params=params, distributions=distributions, value=time_us))
            known += [(time_us, params)] if time_us and time_us < math.inf else []
    parents = [params for _, params in sorted(known, key=lambda each: each[0])[: len(PARENTS)]]
    draw = random.Random(f"{seed} {state.round}")

    fixed = dict(strategy.seeds[0]) if strategy.seeds else {}
    proposals: dict[str, Plan] = {}
    for turn in range(1, count * DRAWS_PER_PLAN + 1):
        trial = None if parents and turn % BAYESIAN_EVERY else study.ask(distributions)
        params = trial.params if trial else nudged(draw.choices(parents, PARENTS[: len(parents)])[0], space, draw)
        knobs = fixed | {knob: space[knob][position] for knob, position in params.items()}
        plan = Plan(
            kind="variant" if sibling else "schedule",
            round=state.round + 1,
            strategy=strategy.name,
            knobs=knobs,
            sibling=sibling,
        )
        name = build(plan)
        if trial and name is None:
            study.tell(trial, math.inf)
        if name and name not in times_us:
            proposals.setdefault(name, plan)
        if len(proposals.keys() - state.outranked) == count:  # those are compiled already, and come back for free
            break
    return list(proposals.values())
