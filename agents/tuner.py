"""Bayesian tuning of a strategy's knobs. The study is rebuilt from the state each round, so a resume loses nothing."""

import math
from collections.abc import Callable, Sequence

from hotloop.agents.state import Plan, State
from hotloop.tools.compiler import Knobs, Strategy

CLOSE_SECOND = 1.25  # a strategy this near the leader's time gets part of the round
DRAWS_PER_PLAN = 8  # how often to ask Optuna before concluding that a space has no new legal point

Trial = tuple[Knobs, float]  # knobs and their time, which is infinite if they gave no working kernel


def tuning_plans(
    state: State, strategies: Sequence[Strategy], width: int, seed: int, legal: Callable[[str, Knobs], bool]
) -> list[Plan]:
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
        for knobs in propose(tunable[name], _history(state, name), share, seed + state.round, legal)
    ]


def propose(
    strategy: Strategy, history: Sequence[Trial], count: int, seed: int, legal: Callable[[str, Knobs], bool]
) -> list[dict[str, int | str]]:
    """Up to `count` settings that are legal and not yet tried."""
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
    tried: list[dict[str, int | str]] = []
    for knobs, time_us in history:
        if all(knobs.get(knob) in values for knob, values in space.items()):
            tried.append({knob: knobs[knob] for knob in space})
            params = {knob: values.index(knobs[knob]) for knob, values in space.items()}
            study.add_trial(optuna.trial.create_trial(params=params, distributions=distributions, value=time_us))

    fixed = dict(strategy.seeds[0]) if strategy.seeds else {}
    proposals: list[dict[str, int | str]] = []
    for _ in range(count * DRAWS_PER_PLAN):
        trial = study.ask(distributions)
        point = {knob: space[knob][position] for knob, position in trial.params.items()}
        if point in tried:
            continue
        tried.append(point)
        if not legal(strategy.name, fixed | point):
            study.tell(trial, math.inf)
            continue
        proposals.append(fixed | point)
        if len(proposals) == count:
            break
    return proposals


def _history(state: State, strategy: str) -> list[Trial]:
    times_us = {each.candidate: each.time_us for each in state.standings() if each.time_us}
    return [
        (draft.candidate.knobs, times_us.get(draft.candidate.id, math.inf))
        for draft in state.drafts
        if draft.candidate and draft.candidate.strategy == strategy
    ]


def _numeric(values: Sequence[int | str]) -> bool:
    return all(isinstance(value, int) for value in values)


def _ordered(values: Sequence[int | str]) -> list[int | str]:
    return sorted(values) if _numeric(values) else list(values)
