"""Bayesian tuning of a strategy's knobs. The study is rebuilt from the state each round, so a resume loses nothing."""

import math
from collections.abc import Callable, Sequence

from hotloop.agents.state import Plan, State
from hotloop.tools.compiler import Knobs, Strategy

CLOSE_SECOND = 1.25  # a strategy this near the leader's time gets part of the round
DRAWS_PER_PLAN = 8  # how often to ask Optuna before concluding that a space has no new legal point

Build = Callable[[str, Knobs], str | None]  # from a strategy and knobs to a candidate's id, or None if they are illegal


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
        Plan(kind="schedule", round=state.round + 1, strategy=name, knobs=knobs)
        for name, share in zip(leaders, shares, strict=False)
        for knobs in _propose(tunable[name], state, share, seed + state.round, build)
    ]


def _propose(strategy: Strategy, state: State, count: int, seed: int, build: Build) -> list[dict[str, int | str]]:
    """Up to `count` settings that each give new code: a knob may do nothing for this program."""
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    space = {knob: _ordered(values) for knob, values in strategy.space.items()}
    # Sizes are searched by their position among the choices, so that 64 is nearer to 128 than 16 is.
    distributions: dict[str, optuna.distributions.BaseDistribution] = {
        knob: optuna.distributions.IntDistribution(0, len(values) - 1)
        if _numeric(values)
        else optuna.distributions.CategoricalDistribution(list(range(len(values))))
        for knob, values in space.items()
    }
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed, n_startup_trials=3))
    times_us = dict.fromkeys(state.candidates, math.inf) | {each.candidate: each.time_us for each in state.standings()}
    for candidate in state.candidates.values():
        knobs = candidate.knobs
        if candidate.strategy == strategy.name and all(knobs.get(knob) in values for knob, values in space.items()):
            params = {knob: values.index(knobs[knob]) for knob, values in space.items()}
            time_us = times_us[candidate.id]
            study.add_trial(optuna.trial.create_trial(params=params, distributions=distributions, value=time_us))

    fixed = dict(strategy.seeds[0]) if strategy.seeds else {}
    proposals: dict[str, dict[str, int | str]] = {}
    for _ in range(count * DRAWS_PER_PLAN):
        trial = study.ask(distributions)
        knobs = fixed | {knob: space[knob][position] for knob, position in trial.params.items()}
        name = build(strategy.name, knobs)
        if name is None:
            study.tell(trial, math.inf)
        elif name not in times_us:
            proposals.setdefault(name, knobs)
        if len(proposals) == count:
            break
    return list(proposals.values())


def _numeric(values: Sequence[int | str]) -> bool:
    return all(isinstance(value, int) for value in values)


def _ordered(values: Sequence[int | str]) -> list[int | str]:
    return sorted(values) if _numeric(values) else list(values)
