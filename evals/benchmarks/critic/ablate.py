"""The critic's ablations, offline on a pool. Each kind of op is forecast by a model that never saw it.

python -m hotloop.evals.benchmarks.critic.ablate memory/data/cpu-pool.jsonl [--plot SVG] [--reports JSON...]

Intervals are 95%, by a bootstrap over tasks, with each task's seeds kept together.
"""

import argparse
import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from html import escape
from pathlib import Path
from typing import Any

import numpy as np

from hotloop.agents.critic import bins, scores, storage, training
from hotloop.agents.critic.learned import Learned
from hotloop.agents.critic.panel import Panel
from hotloop.agents.critic.record import LEARNED, ScoredForecast, Tally
from hotloop.agents.critic.samples import op_kind
from hotloop.agents.critic.scores import ReliabilityPoint, Scored, Scores
from hotloop.evals.benchmarks.critic import replay
from hotloop.memory.files import write_whole
from hotloop.tasks import TaskError

RESAMPLES = 200
ORDERS: dict[str, replay.Order] = {
    "fewest bytes first": replay.by_bytes,
    "cost model, untrained": replay.by_untrained_cost,
    "cost model": replay.by_cost,
    "critic alone": replay.by_critic,
    "planner's seeds, then other knobs": replay.by_planner,
    "planner's seeds, then critic": replay.by_seeds_then_critic,
}
CRITIC, RAW, BASE = "critic", "critic, before its record calibrates it", "base rates"

SIDE, MARGIN = 260, 55


@dataclass
class Findings:
    """Of one task, over all seeds."""

    needed: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    scored: dict[str, list[Scored]] = field(default_factory=lambda: defaultdict(list))
    searches: dict[str, list[tuple[int, float]]] = field(default_factory=lambda: defaultdict(list))
    entries: list[ScoredForecast] = field(default_factory=list)


def study(tasks: training.Tasks, seeds: int) -> list[Findings]:
    found = []
    for rest, held_out in training.folds(tasks):
        learned, record = training.train(rest)
        base_rates = bins.base_rates([each.outcome for each in record])
        found += [_examine(task, learned, base_rates, seeds) for task in held_out]
    return found


def _examine(task: replay.Task, learned: Learned, base_rates: bins.Array, seeds: int) -> Findings:
    found, hardware = Findings(), learned.hardware
    new = Panel(hardware, learned)
    # The same forecaster, but told that the kind of op is familiar, so that it acts from the first draft on.
    familiar = Panel(hardware, learned.model_copy(update={"families": {op_kind(task[0]): len(task)}}))
    few = max(1, sum(each.drawn != "seed" for each in task) // 4)
    searches = {
        "seeds only": (None, 0, None),
        "measure everything": (None, None, None),
        "drop sure losers; defer at first, as on a new kind of op": (new, None, None),
        "drop sure losers": (familiar, None, None),
        "draft a quarter, and measure them": (None, few, None),
        "draft everything, and let the critic pick a quarter": (familiar, 4 * few, few),
    }
    for seed in range(seeds):
        entries = training.shadow(new, task, seed)
        found.entries += entries
        found.scored[BASE] += [Scored(base_rates, each.outcome) for each in entries]
        found.scored[RAW] += [Scored(each.forecasters[LEARNED], each.outcome) for each in entries]
        found.scored[CRITIC] += [Scored(each.probabilities, each.outcome) for each in entries]
        if len(task) < training.DENSE:
            continue
        found.needed["random"].append(replay.needed_at_random(task))
        for name, order in ORDERS.items():
            found.needed[name].append(replay.measurements_needed(order(task, learned, seed)))
        for name, (panel, drafts, allowance) in searches.items():
            done = replay.search(task, panel, drafts, allowance, seed)
            found.searches[name].append((len(done.measured), done.regret(task)))
    return found


def interval(units: Sequence[Any], statistic: Callable[[Sequence[Any]], Any], digits: int) -> list[str]:
    """For each number that the statistic gives: its value, and its interval."""
    draws = np.random.default_rng(0).integers(len(units), size=(RESAMPLES, len(units)))
    lows, highs = np.quantile([statistic([units[row] for row in rows]) for rows in draws], [0.025, 0.975], axis=0)
    cells = zip(statistic(units), lows, highs, strict=True)
    return [f"{value:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})" for value, low, high in cells]


def table(head: Sequence[str], rows: Mapping[str, Sequence[str]]) -> str:
    lines = [head, ["---"] * len(head), *([name, *cells] for name, cells in rows.items())]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def order_table(found: Sequence[Findings]) -> str:
    def row(name: str) -> list[str]:
        means = [(np.mean(each.needed[name]), np.mean(each.needed["random"])) for each in found]
        return interval(means, lambda some: (np.mean(some, 0)[0], np.divide(*np.mean(some, 0))), 2)

    return table(
        ["Order", "Measurements to get within 3%", "Share of random's"], {name: row(name) for name in found[0].needed}
    )


def search_table(found: Sequence[Findings]) -> str:
    def row(name: str) -> list[str]:
        runs = [np.array(each.searches[name]) for each in found]
        counts, regrets = [each[:, 0].mean() for each in runs], [np.log(each[:, 1]).mean() for each in runs]
        return interval(counts, lambda some: [np.mean(some)], 1) + interval(regrets, geometric_mean, 3)

    def gain(each: Findings) -> float:
        plain, picked = (np.log(np.array(runs)[:, 1]).mean() for runs in list(each.searches.values())[-2:])
        return plain - picked

    rows = {name: row(name) for name in found[0].searches}
    (gained,) = interval(list(map(gain, found)), geometric_mean, 3)
    head = ["Search", "Measurements", "Its kernel's time over the pool's best"]
    return f"{table(head, rows)}\n\nThe last row's kernels are {gained} times as fast as those of the row before."


def score_table(scored: Mapping[str, Sequence[Sequence[Scored]]]) -> str:
    """`scored` has each forecaster's forecasts, task by task."""

    def figures(tasks: Sequence[Sequence[Scored]]) -> list[float]:
        got = scores.score([each for task in tasks for each in task])
        return [got.brier, got.crps, got.calibration_error, got.win_calibration_error]

    head = ["Forecaster", "Brier", "CRPS", "Calibration error", "The same, of a win"]
    return table(head, {name: interval(tasks, figures, 3) for name, tasks in scored.items()})


def coverage_table(found: Sequence[Findings]) -> str:
    def errors(some: Sequence[Findings]) -> list[float]:
        return list(scores.score([each for task in some for each in task.scored[CRITIC]]).error_by_coverage.values())

    head = ["Deferred, the least sure first", *(f"{1 - coverage:.0%}" for coverage in scores.COVERAGES)]
    return table(head, {"Likeliest bin is wrong": interval(found, errors, 2)})


def language_table(paths: Sequence[Path]) -> str:
    scored: dict[str, dict[str, list[Scored]]] = defaultdict(lambda: defaultdict(list))
    for report in (json.loads(path.read_bytes()) for path in paths):
        for name, forecasts in report["forecasts"].items():
            for task, forecast, outcome in zip(report["tasks"], forecasts, report["outcomes"], strict=True):
                scored[name][task].append(Scored(forecast, outcome))
    return score_table({name: list(tasks.values()) for name, tasks in scored.items()})


def tables(found: Sequence[Findings], seeds: int) -> Iterator[str]:
    if dense := [each for each in found if each.needed]:
        yield order_table(dense)
        yield search_table(dense)
    yield score_table({name: [each.scored[name] for each in found] for name in (BASE, RAW, CRITIC)})
    yield coverage_table(found)
    tally = Tally.of(entry for each in found for entry in each.entries)
    yield (
        f"In {seeds} passes over {len(found)} tasks, {tally.called:.0f} of {sum(len(each.entries) for each in found)} "
        f"candidates were called sure losers. {tally.missed:.0f} of them won, out of {tally.wins:.0f} winners in all."
    )


def ablate(pool: Path, seeds: int, plot: Path | None) -> str:
    tasks = [task for task in storage.read_tasks([pool], None, "") if training.best_us(task[:1])]
    if not (found := [each for each in study(tasks, seeds) if each.entries]):
        raise TaskError(f"{pool} has one kind of op, so none can be held out")
    if plot:
        overall = scores.score([each for task in found for each in task.scored[CRITIC]])
        write_whole(plot, reliability_plot(overall, tasks[0][0].hardware))
    return "\n\n".join(tables(found, seeds))


def reliability_plot(scores: Scores, hardware: str) -> str:
    width, height = 2 * (SIDE + MARGIN) + 30, SIDE + 2 * MARGIN + 15
    caption = (
        f"{escape(hardware)}: {scores.count} forecasts on held-out kinds of op. A dot's area is its share of them."
    )
    shapes = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" font-family="sans-serif" '
        'font-size="12"><rect width="100%" height="100%" fill="white"/>',
        *_panel(MARGIN, f"The likeliest bin (error {scores.calibration_error:.3f})", scores.reliability),
        *_panel(2 * MARGIN + SIDE, f"A win (error {scores.win_calibration_error:.3f})", scores.win_reliability),
        f'<text x="{width / 2}" y="{height - 10}" text-anchor="middle" font-size="11">{caption}</text></svg>',
    ]
    return "\n".join(shapes) + "\n"


def _panel(left: int, title: str, buckets: Sequence[ReliabilityPoint]) -> Iterator[str]:
    top = MARGIN - 15
    bottom, middle = top + SIDE, left + SIDE / 2
    yield f'<text x="{middle}" y="{top - 18}" text-anchor="middle" font-weight="bold">{title}</text>'
    for tick in (0, 0.25, 0.5, 0.75, 1):
        x, y = left + tick * SIDE, bottom - tick * SIDE
        yield f'<path d="M{x} {top}v{SIDE}M{left} {y}h{SIDE}" stroke="#e4e4e4"/>'
        yield f'<text x="{x}" y="{bottom + 16}" text-anchor="middle">{tick:g}</text>'
        yield f'<text x="{left - 6}" y="{y + 4}" text-anchor="end">{tick:g}</text>'
    yield f'<path d="M{left} {bottom}l{SIDE} {-SIDE}" stroke="#888" stroke-dasharray="4"/>'
    yield f'<text x="{middle}" y="{bottom + 34}" text-anchor="middle">chance stated</text>'
    place = f"translate({left - 38} {top + SIDE / 2}) rotate(-90)"
    yield f'<text transform="{place}" text-anchor="middle">how often it came true</text>'
    for bucket in buckets:
        x, y = left + bucket.stated * SIDE, bottom - bucket.observed * SIDE
        radius = max(1.5, 16 * math.sqrt(bucket.share))
        yield f'<circle cx="{x:.1f}" cy="{y:.1f}" r="{radius:.1f}" fill="#2f6fb3" fill-opacity="0.75"/>'


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pool", type=Path, nargs="?")
    parser.add_argument("--seeds", type=int, choices=range(1, 101), default=3, metavar="N")
    parser.add_argument("--plot", type=Path)
    parser.add_argument("--reports", type=Path, nargs="+", help="of `hotloop train critic --language-model`")
    given = parser.parse_args()
    if not (given.pool or given.reports):
        parser.error("give a pool, or --reports")
    try:
        if given.pool:
            print(ablate(given.pool, given.seeds, given.plot))
        if given.reports:
            print(language_table(given.reports))
    except (TaskError, OSError) as error:
        parser.error(str(error))


def geometric_mean(logarithms: Sequence[float]) -> list[float]:
    return [np.exp(np.mean(logarithms))]


if __name__ == "__main__":
    main()
