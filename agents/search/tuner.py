"""Tunes a strategy's knobs, by small changes to its fastest settings and by Bayesian optimisation.

The study is rebuilt from the state each round, so a resume loses nothing.
"""

import math
import random
from collections.abc import Callable, Iterable, Mapping, Sequence

from hotloop.agents.search.external_code import knobs_of
from hotloop.agents.search.options import Effort
from hotloop.agents.search.state import Plan, State
from hotloop.memory.records import Candidate
from hotloop.tools.compiler import Knobs, Strategy

CLOSE_SECOND = 1.25  # a strategy this near the leader's time gets part of the round
DRAWS_PER_PLAN = 6  # how often to draw before concluding that a space has no new legal point
# One draw in so many is Optuna's. On a GPU, a kernel that differs from the best in every knob is seldom near its speed.
BAYESIAN_EVERY = 4
PARENTS = (4, 1, 1)  # how often each of the fastest settings is the one that is changed

WORTH_TUNING = 2.0  # a model's kernel that is further than this behind the leader keeps its own settings

Build = Callable[[Plan], str | None]  # gives the candidate's id, or None if the knobs are illegal


class Sampler:
    """Draws settings of some knobs, given the times of those that were tried. An infinite time is a failure.

    It works on positions among each knob's choices, so that 64 is nearer to 128 than 16 is.
    """

    def __init__(
        self, space: Mapping[str, Sequence[int | str]], tried: Iterable[tuple[Knobs, float]], seed: int, round: int
    ) -> None:
        import optuna
        from optuna.distributions import CategoricalDistribution, IntDistribution

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._space = {knob: sorted(values) if _numeric(values) else list(values) for knob, values in space.items()}
        self._distributions: dict[str, optuna.distributions.BaseDistribution] = {
            knob: IntDistribution(0, len(values) - 1)
            if _numeric(values)
            else CategoricalDistribution(range(len(values)))
            for knob, values in space.items()
        }
        self._study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed + round, n_startup_trials=3))
        self._random = random.Random(f"{seed} {round}")
        self._timed: list[tuple[float, dict[str, int]]] = []
        for knobs, time_us in tried:
            self.tell(knobs, time_us)

    def tell(self, knobs: Knobs, time_us: float) -> None:
        """Settings outside the space are ignored."""
        from optuna.trial import create_trial

        if all(knobs.get(knob) in values for knob, values in self._space.items()):
            params = {knob: values.index(knobs[knob]) for knob, values in self._space.items()}
            self._study.add_trial(create_trial(params=params, distributions=self._distributions, value=time_us))
            self._timed += [(time_us, params)] * (time_us < math.inf)

    def bayesian(self) -> dict[str, int | str]:
        return self._knobs(self._study.ask(self._distributions).params)

    def uniform(self) -> dict[str, int | str]:
        return {knob: self._random.choice(values) for knob, values in self._space.items()}

    def near_fastest(self) -> dict[str, int | str] | None:
        """With one to three knobs at a neighbouring choice. Tiles, warps and stages often help only together."""
        parents = [params for _, params in sorted(self._timed, key=lambda each: each[0])[: len(PARENTS)]]
        if not parents:
            return None
        draw, free = self._random, [knob for knob, values in self._space.items() if len(values) > 1]
        params = dict(draw.choices(parents, PARENTS[: len(parents)])[0])
        for knob in draw.sample(free, min(len(free), draw.randint(1, 3))):
            values = self._space[knob]
            reach = 1 if _numeric(values) else len(values)
            params[knob] = draw.choice([at for at in range(len(values)) if 0 < abs(at - params[knob]) <= reach])
        return self._knobs(params)

    def _knobs(self, params: Mapping[str, int]) -> dict[str, int | str]:
        return {knob: self._space[knob][position] for knob, position in params.items()}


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


def variant_plans(state: State, effort: Effort, seed: int, build: Build) -> list[Plan]:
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
        if sibling.knobs and state.family_rounds.get(name, 0) < effort.variant_rounds
        for plan in _propose(knobs_of(name, sibling.text), sibling, state, effort.variant_width, seed, build)
    ]


def _propose(
    strategy: Strategy, sibling: Candidate | None, state: State, count: int, seed: int, build: Build
) -> list[Plan]:
    """Up to `count` settings that each give new code: a knob may do nothing for this program."""
    settled = {name: candidate for name, candidate in state.candidates.items() if name not in state.outranked}
    times_us = {each.candidate: each.time_us for each in state.standings()}
    own = (each for each in settled.values() if each.strategy == strategy.name)
    sampler = Sampler(
        strategy.space, ((each.knobs, times_us.get(each.id) or math.inf) for each in own), seed, state.round
    )
    fixed = dict(strategy.seeds[0]) if strategy.seeds else {}
    proposals: dict[str, Plan] = {}
    for turn in range(1, count * DRAWS_PER_PLAN + 1):
        near = sampler.near_fastest() if turn % BAYESIAN_EVERY else None
        knobs = fixed | (near or sampler.bayesian())
        plan = Plan(
            kind="variant" if sibling else "schedule",
            round=state.round + 1,
            strategy=strategy.name,
            knobs=knobs,
            sibling=sibling,
        )
        name = build(plan)
        if name is None and not near:
            sampler.tell(knobs, math.inf)
        if name and name not in settled and name not in times_us:
            proposals.setdefault(name, plan)
        if len(proposals.keys() - state.outranked) == count:  # those are compiled already, and come back for free
            break
    return list(proposals.values())


def _numeric(values: Sequence[int | str]) -> bool:
    return all(isinstance(value, int) for value in values)
