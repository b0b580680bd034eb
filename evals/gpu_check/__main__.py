"""Checks hotloop on a GPU. Run it from the root of a checkout. It exits with 1 if any stage fails.

programs    random programs, against eager
tests       the tests marked `gpu` that do not depend on times; these two stages run side by side
corpus      the wrong and right kernels of the judge's corpus that only a GPU can run
speed       a dozen tasks, whose speedups may be at most 3% below those published for an H100
exclusive   only if named: all other tests marked `gpu`, which are slow and need the device to themselves
"""

import argparse
import csv
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from hotloop.agents.search.machine import choose_device, usable_cores

HERE = Path(__file__).parent
PUBLISHED = HERE / "published.csv"
LEAST_SHARE = 0.97
PROGRAMS = 150
TASKS = (
    *("cross_entropy", "cumsum", "depthwise_conv", "groupnorm_silu", "max_pool"),  # streaming
    *("attention", "linear_gelu_residual", "linear_relu"),  # tensor cores, as f16x3
    *("conv_relu", "conv_relu_pool"),  # tensor cores, as f16
    *(str(HERE / name) for name in ("bf16_conv.py", "bf16_head.py")),
)
# These assert on measured times, or start ranks.
EXCLUSIVE = ("judge", "overlap", "replay", "leaderboard", "test_graph_race.py", "test_model_for_real.py")

Report = tuple[bool, str]  # whether it passed, and what to print


def _python(*arguments: object) -> Report:
    command = [sys.executable, "-P", *map(str, arguments)]
    ended = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace")
    return ended.returncode == 0, ended.stdout


def _files(exclusive: bool) -> list[Path]:
    """Only files with a GPU test, since others import what a GPU machine may lack."""

    def wanted(path: Path) -> bool:
        marked = any(each.exists() and "mark.gpu" in each.read_text() for each in (path, path.with_name("conftest.py")))
        return marked and exclusive == any(part in EXCLUSIVE for part in path.parts)

    return sorted(filter(wanted, Path("tests").rglob("test_*.py")))


def _pytest(*arguments: object) -> Report:
    return _python("-m", "pytest", "-q", "-m", "gpu", "-rfEs", "--tb=short", "--durations=5", *arguments)


def programs() -> Report:
    flags = ("--backend", "cuda", "--count", PROGRAMS, "--jobs", max(1, usable_cores() // 3))
    return _python("-m", "hotloop.evals.differential", "programs", *flags)


def tests() -> Report:
    return _pytest("-n", min(8, usable_cores()), *_files(exclusive=False))


def corpus() -> Report:
    """Some cheats show only in their times, so these workers take turns on the device, and nothing else uses it."""
    return _pytest("-n", min(4, usable_cores()), "-k", "cuda_only", "tests/judge/test_corpus.py")


def exclusive() -> Report:
    return _pytest(*_files(exclusive=True))


def speed() -> Report:
    with tempfile.TemporaryDirectory() as folder:
        flags = ("--device", "cuda", "--effort", "quick", "--memory", "off", "--out", folder)
        ran, output = _python("-c", "from hotloop.cli import main; main()", "batch", *TASKS, *flags)
        if not ran:
            return False, output
        return compare(measured(Path(folder, "results.json")), list(csv.DictReader(PUBLISHED.read_text().splitlines())))


def measured(results: Path) -> list[dict[str, Any]]:
    """A task that kept its baseline counts at its best kernel's speed, which its `speedup` of 1.0 would hide."""

    def speedup(task: dict[str, Any]) -> float:
        if task["status"] == "improved":
            return task["speedup"]
        return task["baselines_us"][task["baseline"]] / task["time_us"] if task["time_us"] else 0.0

    return [
        {"task": task["task"].rpartition("/")[2], "speedup": round(speedup(task), 3), "strategy": task["strategy"]}
        for task in json.loads(results.read_bytes())["tasks"]
    ]


def compare(ours: Sequence[dict[str, Any]], published: Sequence[dict[str, Any]]) -> Report:
    """A task fails if either side lacks it."""
    now, before = ({row["task"]: row for row in rows} for rows in (ours, published))
    lines, passed = [f"{'task':22}{'speedup':>8}{'published':>11}  strategy"], True
    for task in sorted(now | before):
        new, old = (float(side.get(task, {}).get("speedup", "nan")) for side in (now, before))
        holds = new >= LEAST_SHARE * old
        strategies = " was ".join(dict.fromkeys(str(side[task]["strategy"]) for side in (now, before) if task in side))
        lines.append(f"{task:22}{new:8.3f}{old:11.3f}  {strategies}{'' if holds else '  FAILED'}")
        passed &= holds
    return passed, "\n".join(lines)


def publish(results: Path) -> None:
    with PUBLISHED.open("w", newline="") as file:
        writer = csv.DictWriter(file, ["task", "speedup", "strategy"], lineterminator="\n")
        writer.writeheader()
        writer.writerows(sorted(measured(results), key=lambda row: row["task"]))


def _timed(stage: Callable[[], Report]) -> bool:
    started = time.monotonic()
    passed, output = stage()
    ending = f"{'passed' if passed else 'FAILED'} in {time.monotonic() - started:.0f} s"
    print(f"== {stage.__name__}: {ending}\n{output.rstrip()}\n", flush=True)
    return passed


def main() -> None:
    stages = {stage.__name__: stage for stage in (programs, tests, corpus, speed, exclusive)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("stage", nargs="?", choices=stages, help="run only this one")
    parser.add_argument("--publish", type=Path, metavar="RESULTS.JSON", help="take a batch's speedups as published")
    options, started = parser.parse_args(), time.monotonic()
    if options.publish:
        return publish(options.publish)
    if choose_device(None) != "cuda":
        parser.exit(2, "gpu-check needs a GPU, and torch sees none. See `hotloop doctor`\n")
    if not _files(exclusive=False):
        parser.exit(2, "there are no tests here: run this from the root of a checkout\n")
    with ThreadPoolExecutor() as pool:
        groups = [[stages[options.stage]]] if options.stage else [[programs, tests], [corpus], [speed]]
        passes = [passed for group in groups for passed in pool.map(_timed, group)]
    print(f"gpu-check {'passed' if all(passes) else 'FAILED'} in {time.monotonic() - started:.0f} s")
    sys.exit(not all(passes))


if __name__ == "__main__":
    main()
