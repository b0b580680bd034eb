"""The parts of the KernelBench study that `hotloop batch` does not do itself.

python -m hotloop.evals.benchmarks.study sample KERNELBENCH DIR    the fixed random tasks, also with odd sizes
python -m hotloop.evals.benchmarks.study autotune CERTIFICATE...   races certified kernels against max-autotune as well
python -m hotloop.evals.benchmarks.study rows BATCH_DIR            a CSV of the tasks so far, and each level's means
python -m hotloop.evals.benchmarks.study plot RESULTS_CSV          an SVG of every task's speedup
"""

import argparse
import csv
import json
import math
import random
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from html import escape
from itertools import groupby
from pathlib import Path

from hotloop.agents.search.result import Result
from hotloop.evals.batch.driver import read_journal
from hotloop.evals.batch.reports import as_csv, score
from hotloop.evals.benchmarks.resize import made_odd
from hotloop.tasks.load import natural_order

_SEED = 0
_COLUMNS = (
    *("task", "status", "speedup", "low", "high", "speedup_compile", "speedup_eager", "baseline", "baseline_us"),
    *("time_us", "strategy", "algebraic", "seconds", "wall_s"),
)
_WIDTH, _HEIGHT, _MARGIN = 440, 260, 40


def _tasks(root: Path, *levels: int) -> list[Path]:
    folders = (root / f"level{level}" for level in levels)
    return [path for each in folders for path in sorted(each.glob("*.py"), key=lambda p: int(p.name.split("_")[0]))]


def sample(root: Path, out: Path) -> None:
    chosen = {"sample": random.Random(_SEED).sample(_tasks(root, 1, 2), 10)}
    chosen |= {"odd": chosen["sample"], "models": random.Random(_SEED).sample(_tasks(root, 3), 5)}
    for folder, paths in chosen.items():
        (out / folder).mkdir(parents=True, exist_ok=True)
        for path in paths:
            source = path.read_text(encoding="utf-8")
            copy = out / folder / f"{path.parent.name}_{path.name}"
            copy.write_text(made_odd(source) if folder == "odd" else source, encoding="utf-8")


def autotune(paths: Sequence[Path]) -> Iterator[dict[str, object]]:
    from hotloop.tools.judge import Certificate, Judge

    with Judge("cuda") as judge:
        for certificate in map(Certificate.load, paths):
            certificate.check_hashes()
            with judge.open(certificate.task, certificate.precision, effort="normal") as trial:
                verdict = trial.measure(Path(certificate.kernel).read_text(encoding="utf-8"), trusted=True)
                times = {entry.name: entry.median_us or entry.dropped for entry in trial.baselines.entries}
            yield {"task": certificate.task.name, "outcome": verdict.outcome, "kernel": verdict.median_us, **times}


def finished(folder: Path) -> list[tuple[Result, float]]:
    """Each task that ran to its end, and its part of the batch's wall time, earlier tries included."""
    results, wall_s = {}, defaultdict[str, float](float)
    for entry in read_journal(folder):
        wall_s[entry.result.task] += entry.wall_s or 0.0
        if entry.result.stop_reason != "interrupted":
            results[entry.result.task] = entry.result
    return [(results[name], wall_s[name]) for name in sorted(results, key=natural_order)]


def rows(tasks: Sequence[tuple[Result, float]]) -> str:
    """`seconds` is from a task's start to its end, while others were in flight too."""
    table = []
    for result, wall_s in tasks:
        low, high = result.speedup_interval or (None, None)
        more = {"low": low, "high": high, "baseline_us": result.baselines_us.get(result.baseline or "")}
        row = result.model_dump() | more | {"wall_s": wall_s}
        table.append({name: float(f"{cell:.4g}") if isinstance(cell, float) else cell for name, cell in row.items()})
    return as_csv(_COLUMNS, table).replace("\r\n", "\n")


def means(tasks: Sequence[tuple[Result, float]]) -> Iterator[str]:
    for level, group in groupby(tasks, key=lambda task: task[0].task.rpartition("/")[0]):
        results, walls_s = zip(*group, strict=True)
        scores = score(results)
        figures = [f"{name} {value:.3f}" for name, value in scores.items() if name.startswith("geomean") and value]
        yield f"{level}: {scores['counts']}, {', '.join(figures)}, {sum(walls_s) / len(results):.2f} s a task"


def plot(path: Path) -> str:
    """One panel for each folder of tasks, sorted by speedup on a logarithmic scale."""
    with path.open(encoding="utf-8", newline="") as file:
        rows = sorted((row for row in csv.DictReader(file) if row["status"] != "degenerate"), key=lambda r: r["task"])
    levels = [(name, list(group)) for name, group in groupby(rows, key=lambda row: row["task"].partition("/")[0])]
    top = math.ceil(math.log2(max(float(row["speedup"] or 1) for row in rows)) + 0.01)
    floor, unit = _HEIGHT - _MARGIN, (_HEIGHT - 2 * _MARGIN) / top
    shapes = ['<rect width="100%" height="100%" fill="white"/>']
    for place, (name, tasks) in enumerate(levels):
        left, step = place * _WIDTH + _MARGIN, (_WIDTH - _MARGIN - 10) / len(tasks)
        shapes.append(f'<text x="{left}" y="22">{escape(name)}: speedup over the fastest baseline</text>')
        shapes.append(
            f'<text x="{left}" y="{floor + 22}">{len(tasks)} tasks, sorted. Orange: algebraic rewrite.</text>'
        )
        for power in range(top + 1):
            y = floor - power * unit
            shapes.append(f'<path d="M{left} {y:.1f}h{_WIDTH - _MARGIN - 10}" stroke="#ddd"/>')
            shapes.append(f'<text x="{left - 4}" y="{y + 4:.1f}" text-anchor="end">{2**power}x</text>')
        for rank, row in enumerate(sorted(tasks, key=lambda row: float(row["speedup"] or 1))):
            height = math.log2(float(row["speedup"] or 1)) * unit
            color = "#e8862e" if row["algebraic"] == "True" else "#2f6fb3"
            x = left + (rank + 0.5) * step
            shapes.append(
                f'<path d="M{x:.1f} {floor}v-{height:.1f}" stroke="{color}" stroke-width="{0.8 * step:.1f}"/>'
            )
    size = f'width="{len(levels) * _WIDTH}" height="{_HEIGHT}" font-family="sans-serif" font-size="12"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *shapes, "</svg>"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=("sample", "autotune", "rows", "plot"))
    parser.add_argument("paths", nargs="+", type=Path)
    options = parser.parse_args()
    if options.part == "autotune":
        for row in autotune(options.paths):
            print(json.dumps(row), flush=True)
    elif options.part == "rows":
        tasks = finished(options.paths[0])
        print(rows(tasks), end="")
        print(*means(tasks), sep="\n", file=sys.stderr)
    elif options.part == "plot":
        print(plot(options.paths[0]))
    elif len(options.paths) == 2:
        sample(*options.paths)
    else:
        parser.error("sample takes the folder that holds level1 to level3, and a folder to write")


if __name__ == "__main__":
    main()
