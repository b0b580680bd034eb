"""The critic decides which candidates are worth the device's time, and in what order.

It has learned nothing: it trusts the order of the plans, and marks a kernel down for spilling registers.
"""

from collections.abc import Collection, Sequence

from hotloop.agents.state import Forecast
from hotloop.memory.records import Candidate

HEAVY_SPILLS = 512  # bytes


def review(candidates: Sequence[Candidate], measured: Collection[str]) -> list[Forecast]:
    """One forecast for each of this round's candidates, the most promising first."""
    compiled = [candidate for candidate in candidates if candidate.error is None]
    # A strategy's lightest spiller is kept however much it spills: it may still beat the baseline.
    lightest: dict[str, str] = {}
    for candidate in sorted(compiled, key=_spills):
        lightest.setdefault(candidate.strategy, candidate.id)
    seen = set(measured)
    forecasts = []
    for place, candidate in enumerate(candidates):
        spills = _spills(candidate)
        objection = None
        if candidate.error is not None:
            objection = f"did not compile: {candidate.error}"
        elif candidate.id in seen:
            objection = "same code as another candidate"
        elif spills > HEAVY_SPILLS and candidate.origin != "memory" and lightest[candidate.strategy] != candidate.id:
            objection = f"spills heavily ({spills:.0f})"
        seen.add(candidate.id)
        promise = 1 / (1 + place) / (1 + 8 * spills / HEAVY_SPILLS)
        forecasts.append(Forecast(candidate=candidate.id, promise=promise, objection=objection))
    return sorted(forecasts, key=lambda forecast: -forecast.promise)


def _spills(candidate: Candidate) -> float:
    return candidate.stats.get("spills", 0.0)
