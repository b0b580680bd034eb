"""From forecasts to a decision: which candidate to measure next, and which to leave unmeasured."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from hotloop.agents.critic import bins
from hotloop.agents.critic.bins import Array
from hotloop.agents.critic.record import sure_loser

AUDITED = 0.1  # of those dropped. Without an audit, the record would hold only the candidates that the critic liked

Decision = Literal["queue", "measure", "defer", "audit", "drop"]


@dataclass(frozen=True)
class Opinion:
    candidate: str
    forecast: Array | None = None
    forecasters: dict[str, Array] = field(default_factory=dict)  # before calibration and weighting
    doubt: str = ""  # why the device must decide; never empty without a forecast


def decide(opinions: Sequence[Opinion], allowance: int | None, salt: str) -> list[tuple[Opinion, Decision]]:
    """One candidate to measure or, once none is worth it, the fate of all the rest.

    Nothing is dropped sooner, since each measurement changes the forecasts. `allowance` is how many more may be
    measured on merit, and `salt` seeds the audit.
    """
    if doubted := next((each for each in opinions if each.doubt), None):
        return [(doubted, "defer")]
    hopeful = [
        (each, each.forecast) for each in opinions if each.forecast is not None and not sure_loser(each.forecast)
    ]
    if hopeful and allowance != 0:
        return [(max(hopeful, key=lambda pair: bins.expected_gain(pair[1]))[0], "measure")]
    return [(each, "audit" if _drawn(f"{salt} {each.candidate}") else "drop") for each in opinions]


def score_weight(decision: Decision) -> float:
    """How many candidates one that is measured counts as, in a score."""
    return 1 / AUDITED if decision == "audit" else 1.0


def _drawn(name: str) -> bool:
    return random.Random(name).random() < AUDITED
