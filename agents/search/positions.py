"""Knobs as Optuna searches them: by position among their choices, so that 64 is nearer to 128 than 16 is."""

import random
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


def nudged(
    positions: Mapping[str, int], choices: Mapping[str, Sequence[int | str]], draw: random.Random
) -> dict[str, int]:
    """With one to three knobs at a neighbouring choice. Tiles, warps and stages often help only together."""
    free = [knob for knob, values in choices.items() if len(values) > 1]
    changed = dict(positions)
    for knob in draw.sample(free, min(len(free), draw.randint(1, 3))):
        reach = 1 if _numeric(choices[knob]) else len(choices[knob])
        changed[knob] = draw.choice([at for at in range(len(choices[knob])) if 0 < abs(at - positions[knob]) <= reach])
    return changed


def _numeric(values: Sequence[int | str]) -> bool:
    return all(isinstance(value, int) for value in values)
