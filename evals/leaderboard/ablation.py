"""What the critic and the starting memory were worth in a contest, from each two runs that differ in nothing else.

python -m hotloop.evals.leaderboard.ablation RUN_DIR...
"""

import argparse
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import permutations
from pathlib import Path

import numpy as np

from hotloop.agents.critic.scores import score_log
from hotloop.agents.search.budget import spent
from hotloop.evals.benchmarks.critic.ablate import table
from hotloop.evals.leaderboard.runs import Attempt, EntrantRun, read_runs
from hotloop.evals.leaderboard.standings import geometric_mean
from hotloop.memory.events import CandidateForecast, CandidateJudged, Event, PhaseTimed
from hotloop.tasks import TaskError

NEAR = 1.03

Pairs = dict[str, list[tuple[Attempt, Attempt]]]  # by task: without the part, and with it


def first_timings(events: Sequence[Event]) -> list[float]:
    """In the order measured. A rejected kernel costs a measurement too."""
    judged = [each for each in events if isinstance(each, CandidateJudged)]
    rejected = {each.candidate for each in judged if each.outcome != "accepted"}
    first = (each for each in judged if each.stage == "measured")
    return [math.inf if each.candidate in rejected else each.time_us or math.inf for each in first]


def arrival(times_us: Sequence[float], best_us: float) -> int:
    """A run that never arrives counts as one more than it measured."""
    return next((count for count, time_us in enumerate(times_us, 1) if time_us <= NEAR * best_us), len(times_us) + 1)


def differs_in_critic(without: EntrantRun, with_: EntrantRun) -> bool:
    same = without.settings_but("critic") == with_.settings_but("critic")
    alike = same and without.starting_memory == with_.starting_memory
    return alike and without.settings["critic"] == "off" != with_.settings["critic"]


def differs_in_memory(without: EntrantRun, with_: EntrantRun) -> bool:
    return without.settings == with_.settings and without.starting_memory == "off" != with_.starting_memory


def pairs(runs: Sequence[EntrantRun], differ: Callable[[EntrantRun, EntrantRun], bool]) -> Pairs:
    """Only our own search has these parts. Only tasks for which both timed a right kernel."""
    found: Pairs = defaultdict(list)
    for without, with_ in permutations((run for run in runs if run.agent == "hotloop"), 2):
        if differ(without, with_) and without.budgets == with_.budgets:
            for task, first in without.attempts.items():
                if (second := with_.attempts.get(task)) and first.result.time_us and second.result.time_us:
                    found[task].append((first, second))
    return found


def costs(attempt: Attempt) -> list[float]:
    """Of the search alone, without baselines and certification."""
    events = attempt.events
    apart = [each for each in events if isinstance(each, PhaseTimed) and each.phase in ("baselines", "certify")]
    return [
        len({each.candidate for each in events if isinstance(each, CandidateForecast)}),
        len(first_timings(events)),
        spent(events).gpu_s - sum(each.gpu_s for each in apart),
        attempt.result.seconds - sum(each.seconds for each in apart),
    ]


def ratio(found: Pairs, of: Callable[[Attempt, Attempt], float]) -> str:
    mean = geometric_mean(np.array([np.mean([np.log(of(*pair)) for pair in each]) for each in found.values()]))
    return f"{mean.value:.3f}" + (" ({:.3f} to {:.3f})".format(*mean.interval) if mean.interval else "")


def arrivals(without: Attempt, with_: Attempt) -> list[int]:
    timings = [first_timings(each.events) for each in (without, with_)]
    return [arrival(each, min(map(min, timings))) for each in timings]


def report(part: str, found: Pairs) -> Iterator[str]:
    flat = [pair for each in found.values() for pair in each]
    means = np.mean([[[*costs(one), count] for one, count in zip(p, arrivals(*p), strict=True)] for p in flat], axis=0)
    head = [f"The mean of {len(flat)} searches", "Weighed", "Measured", "Device s", "Wall s", "Within 3% after"]
    rows = zip((f"without {part}", "with it"), means, strict=True)
    yield table(head, {name: [f"{each:.2f}" for each in row] for name, row in rows})
    yield f"\nWith {part} over without it, on {len(found)} tasks:"
    yield f"- the kernel's speed: {ratio(found, lambda a, b: (a.result.time_us or 0) / (b.result.time_us or 0))}"
    yield f"- candidates weighed: {ratio(found, lambda a, b: costs(b)[0] / costs(a)[0])}"
    yield f"- measurements to get within 3%: {ratio(found, lambda a, b: arrivals(a, b)[1] / arrivals(a, b)[0])}"
    if scored := score_log(event for _, with_ in flat for event in with_.events):
        errors = f"{scored.calibration_error:.3f}, and {scored.win_calibration_error:.3f} for a win"
        yield f"With it, {scored.count} forecasts had a calibration error of {errors}."
    yield ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", nargs="+", type=Path)
    try:
        runs = read_runs(parser.parse_args().folders)
    except TaskError as error:
        parser.error(str(error))
    for part, differ in (("the critic", differs_in_critic), ("memory", differs_in_memory)):
        found = pairs(runs, differ)
        print("\n".join(report(part, found)) if found else f"No two runs differ in {part} alone.")


if __name__ == "__main__":
    main()
