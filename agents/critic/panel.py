"""The forecasters together, and the decision that follows from their opinions: what to measure, and what to drop.

A live search and the offline replay of a pool both use it.
"""

import random
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from hotloop.agents.critic import bins
from hotloop.agents.critic.bins import Array
from hotloop.agents.critic.learned import Learned
from hotloop.agents.critic.record import LEARNED, WINDOW, Blend, ScoredForecast, Tally, fit_blend, sure_loser
from hotloop.agents.critic.samples import Sample, by_task, op_kind

FAMILIAR = 12  # measurements on this hardware, after which a kind of op is no longer new

AUDITED = 0.1  # of those dropped. Without an audit, the record would hold only the candidates that the critic liked

Decision = Literal["queue", "measure", "defer", "audit", "drop"]


@dataclass(frozen=True)
class Opinion:
    candidate: str
    forecast: Array | None = None
    forecasters: dict[str, Array] = field(default_factory=dict)  # before calibration and weighting
    doubt: str = ""  # why the device must decide; never empty without a forecast


class Panel:
    def __init__(
        self, hardware: str, learned: Learned, remembered: Sequence[Sample] = (), record: Sequence[ScoredForecast] = ()
    ) -> None:
        """`remembered` and `record` are from earlier runs on this hardware."""
        self.hardware = hardware
        self._learned = learned.updated(remembered) if remembered else learned
        self._record = list(record)
        at_home = learned.hardware == hardware
        self._credit = learned.credit if at_home else Tally()
        self._known = Counter(learned.families if at_home else {})
        for task in by_task(remembered):
            self._known[op_kind(task[0])] += len(task)

    def opinions(
        self,
        waiting: Sequence[Sample],
        measured: Sequence[Sample],
        against_us: float | None,
        record: Sequence[ScoredForecast] = (),
        readings: Mapping[str, Mapping[str, Array]] | None = None,
    ) -> list[Opinion]:
        """`measured` and `record` are this run's. `readings` are language models' forecasts, by candidate and name."""
        if against_us is None:
            return [Opinion(each.candidate, doubt="there is no kernel to compare with yet") for each in waiting]
        described = [each for each in waiting if each.described]
        learned = self._learned.forecasts(described, measured, against_us)
        said = {each.candidate: {LEARNED: forecast} for each, forecast in zip(described, learned, strict=False)}
        entries = [*self._record, *record][-WINDOW:]
        terms: dict[tuple[str, ...], tuple[Blend, str]] = {}
        opinions = []
        for each in waiting:
            forecasts = said.get(each.candidate, {}) | dict((readings or {}).get(each.candidate, {}))
            if not (names := tuple(forecasts)):
                opinions.append(Opinion(each.candidate, doubt="no forecaster can read it"))
                continue
            if names not in terms:
                terms[names] = fit_blend(names, entries), self.doubt(names, measured, record)
            blend, doubt = terms[names]
            opinions.append(Opinion(each.candidate, blend(forecasts), forecasts, doubt))
        return opinions

    def doubt(self, names: Sequence[str], measured: Sequence[Sample], record: Sequence[ScoredForecast]) -> str:
        """Why these forecasters together may not yet overrule the planner. Empty if they may."""
        tally = Tally.of(each for each in [*self._record, *record][-WINDOW:] if each.forecasters.keys() == set(names))
        if not (tally + self._credit if tuple(names) == (LEARNED,) else tally).trustworthy:
            return "the forecasts have not yet earned trust on this hardware"
        kind = next((op_kind(each) for each in measured if each.described), "")
        if self._known[kind] + len(measured) < FAMILIAR:
            return "this kind of op is new"
        return ""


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
    draws = [(each, random.Random(f"{salt} {each.candidate}").random()) for each in opinions]
    return [(each, "audit" if draw < AUDITED else "drop") for each, draw in draws]


def score_weight(decision: Decision) -> float:
    """How many candidates one that is measured counts as, in a score."""
    return 1 / AUDITED if decision == "audit" else 1.0
