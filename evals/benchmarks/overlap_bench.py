"""What each lever of overlap is worth, against a stand-in collective on one device.

python -m hotloop.evals.benchmarks.overlap_bench [--device cpu] [--out overlap.json]
"""

import argparse
import json
import sys
import time
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

from hotloop.agents.overlap.levers import BASELINE, SMALL_TILE, Levers
from hotloop.agents.overlap.run import decide
from hotloop.agents.overlap.sweeps import Sweeps
from hotloop.agents.search.machine import choose_device
from hotloop.memory.records import Measurement
from hotloop.tasks import TaskError
from hotloop.tools.judge.results import Effort
from hotloop.tools.judge.timing.race import compare
from hotloop.tools.overlap.judge import OverlapJudge, name
from hotloop.tools.overlap.load import PATTERNS, check_setup
from hotloop.tools.overlap.messages import Setup
from hotloop.tools.overlap.runtime.strategy import SERIAL, OverlapStrategy
from hotloop.tools.overlap.team import Team

RATIOS = (0.5, 1.0, 2.0)  # communication over compute
BOTH, CONTROL = "priority and shaping", "the same, unpadded"
SEEDS = (BASELINE, "priority", "shaping", BOTH)  # each at its best number of chunks
COLUMNS = ("compute", "communication", "bound", "serial", *SEEDS, CONTROL, "winner")
PHASES = ("open", "search", "judge", "race")
TARGET = 1.2  # the winner's time over the bound


def measure(team: Team, setup: Setup, effort: Effort) -> dict[str, Any]:
    """The product's own search picks each column's strategy. All are then timed in one new race."""
    marks = [time.perf_counter()]
    judge = OverlapJudge(team, team.open(setup), effort)
    marks.append(time.perf_counter())

    def time_in_turns(strategies: Sequence[OverlapStrategy], what: str) -> list[Measurement]:
        return [Measurement.of(verdict, "", "measured") for verdict in judge.measure_all(strategies).values()]

    search = Sweeps(Levers.of(judge, quick=effort == "quick"), effort, time_in_turns)
    search.run()
    marks.append(time.perf_counter())
    columns = {"winner": decide(judge, search, judge.verify).winner, "serial": SERIAL}
    marks.append(time.perf_counter())
    columns |= {seed: search.seed_leaders[seed][0] for seed in SEEDS if seed in search.seed_leaders}
    if BOTH in columns:
        columns[CONTROL] = columns[BOTH]._replace(resident=0)
    rivals = len({columns[column] for column in ("winner", "serial", BASELINE)})
    times, parts = judge.race(list(dict.fromkeys(columns.values())), rivals), judge.parts()
    marks.append(time.perf_counter())
    if problem := next((each.reason for each in times.values() if not each.accepted), ""):
        raise TaskError(f"{setup.task}: {problem}")
    samples_us = {strategy: each.timing.candidate_us for strategy, each in times.items() if each.timing}

    def gain(over: OverlapStrategy) -> dict[str, Any]:
        timing = compare(samples_us[columns["winner"]], samples_us[over], team.device, "", name(over))
        return {"speedup": timing.speedup, "interval": timing.interval}

    halves_us = {"compute": parts.compute_us, "communication": parts.communication_us, "bound": parts.bound_us}
    return {
        "pattern": setup.task,
        "ratio": setup.emulate,
        "label": judge.label,
        "hardware": team.joined[0].hardware,
        "matmul": f"{judge.survey.dtype} {judge.survey.matmuls[0]}",
        "us": halves_us | {column: times[strategy].median_us for column, strategy in columns.items()},
        "over_bound": median(samples_us[columns["winner"]]) / parts.bound_us,
        "over": {baseline: gain(columns[baseline]) for baseline in ("serial", BASELINE)},
        "launch_us": {column: judge.launch_us[strategy] for column, strategy in columns.items()},
        "strategies": {column: name(strategy) for column, strategy in columns.items()},
        "occupancy": {
            column: held.model_dump() for column, strategy in columns.items() if (held := judge.occupancy[strategy])
        },
        "rejected": {name(strategy): problem for strategy, problem in search.problems.items()},
        "seconds": {phase: end - start for phase, (start, end) in zip(PHASES, pairwise(marks), strict=True)},
        "tried": {
            name(strategy): {"device_us": [round(us) for us in samples], "launch_us": round(judge.launch_us[strategy])}
            for strategy, samples in judge.device_us.items()
        },
    }


def report(rows: list[dict[str, Any]]) -> str:
    first = rows[0]
    lines = [f"{first['hardware']}; {first['matmul']}; times in ms; {first['label']}", ""]
    lines += [f"| pattern | ratio | {' | '.join(COLUMNS)} | winner / bound |", "|---" * (len(COLUMNS) + 3) + "|"]
    for row in rows:
        cells = [f"{row['us'][column] / 1e3:.3f}" if column in row["us"] else "-" for column in COLUMNS]
        lines.append(f"| {row['pattern']} | {row['ratio']:g} | {' | '.join(cells)} | {row['over_bound']:.2f} |")
    lines.append("")
    for row in rows:
        lines.append(f"{row['pattern']} at {row['ratio']:g}: {row['strategies']['winner']}")
        if by_host := [column for column, us in row["launch_us"].items() if us >= row["us"][column]]:
            lines.append(f"  bound by the host's time to launch them: {'; '.join(by_host)}")
        lines += [f"  by the driver, {column}: {held}" for column, held in row["occupancy"].items()]
        lines += [f"  wrong, {each}: {why}" for each, why in row["rejected"].items() if why.startswith("on rank")]
    for pattern in dict.fromkeys(row["pattern"] for row in rows):
        own = [row for row in rows if row["pattern"] == pattern]
        mean = geometric_mean(row["over_bound"] for row in own)
        least = min(gain["speedup"] for row in own for gain in row["over"].values())
        lines.append(
            f"{pattern}: {mean:.3f} times the bound ({'within' if mean <= TARGET else 'MISSES'} {TARGET}), "
            f"and at least {least:.3f}x either baseline [{first['label']}]"
        )
    return "\n".join(lines)


def _progress(row: dict[str, Any]) -> str:
    phases = ", ".join(f"{phase} {seconds:.1f}" for phase, seconds in row["seconds"].items())
    return (
        f"{row['pattern']} at {row['ratio']:g}: {row['over_bound']:.2f} of the bound, "
        f"by {row['strategies']['winner']}; {sum(row['seconds'].values()):.1f} s ({phases})"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=PATTERNS)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    parser.add_argument("--size", type=int, nargs=3, metavar=("M", "K", "N"), help="default: 8192 each on a GPU")
    parser.add_argument("--ranks", type=int, default=2, help="how many are emulated")
    parser.add_argument("--effort", choices=["quick", "normal", "deep"], default="normal")
    parser.add_argument("--out", type=Path, help="for every figure as JSON, written after each row")
    given = parser.parse_args()
    setups = [Setup(task=pattern, size=given.size, emulate=ratio) for pattern in given.patterns for ratio in RATIOS]
    rows, started = [], time.perf_counter()
    try:
        for setup in setups:
            check_setup(setup, given.ranks)
        with Team(choose_device(given.device), given.ranks, setups[0], timeout_s=120) as team:
            team.start()
            if team.device == "cuda":
                shaped = [OverlapStrategy(tile=SMALL_TILE, resident=resident) for resident in (1, 0)]
                team.ask("compiling", "compile_ahead", strategies=shaped)
            print(f"started and compiled in {time.perf_counter() - started:.1f} s", file=sys.stderr)
            with team.alone():
                for setup in setups:
                    rows.append(measure(team, setup, given.effort))
                    print(_progress(rows[-1]), file=sys.stderr)
                    if given.out:
                        given.out.write_text(json.dumps({"version": 1, "rows": rows}, indent=2), encoding="utf-8")
    except TaskError as error:
        parser.exit(2, f"{error}\n")
    print(report(rows))


if __name__ == "__main__":
    main()
