"""How many measurements a search took to come near the best kernel."""

import math
from collections.abc import Sequence

from hotloop.memory.events import CandidateJudged, Event

NEAR = 1.03


def first_timings(events: Sequence[Event]) -> list[float]:
    """In the order measured. A rejected kernel costs a measurement too."""
    judged = [each for each in events if isinstance(each, CandidateJudged)]
    rejected = {each.candidate for each in judged if each.outcome != "accepted"}
    first = (each for each in judged if each.stage == "measured")
    return [math.inf if each.candidate in rejected else each.time_us or math.inf for each in first]


def arrival(times_us: Sequence[float], best_us: float) -> int:
    """A run that never arrives counts as one more than it measured."""
    return next((count for count, time_us in enumerate(times_us, 1) if time_us <= NEAR * best_us), len(times_us) + 1)
