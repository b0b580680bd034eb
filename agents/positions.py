"""Knobs as Optuna searches them: by position among their choices, so that 64 is nearer to 128 than 16 is."""

from collections.abc import Mapping, Sequence
from typing import Any


def ordered(values: Sequence[int | str]) -> list[int | str]:
    return sorted(values) if _numeric(values) else list(values)


def distributions_of(choices: Mapping[str, Sequence[int | str]]) -> dict[str, Any]:
    """Each knob's choices are `ordered`."""
    from optuna.distributions import CategoricalDistribution, IntDistribution

    return {
        knob: IntDistribution(0, len(values) - 1)
        if _numeric(values)
        else CategoricalDistribution(list(range(len(values))))
        for knob, values in choices.items()
    }


def _numeric(values: Sequence[int | str]) -> bool:
    return all(isinstance(value, int) for value in values)
