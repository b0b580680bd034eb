"""A batch's results as JSON and CSV, and in the layouts of other tools. All of it can be rebuilt from the journal."""

import csv
import io
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from hotloop.agents.search.options import Options
from hotloop.agents.search.result import Result
from hotloop.evals.batch import kernelbench
from hotloop.evals.batch.journal import Job
from hotloop.evals.batch.scores import score
from hotloop.memory.files import write_whole

COLUMNS = (
    *("task", "status", "speedup", "speedup_eager", "speedup_compile", "baseline", "time_us", "floor_us"),
    *("roofline_share", "strategy", "origin", "algebraic", "fallback_ops", "library_ops", "measurements"),
    *("seconds", "gpu_s", "usd", "stop_reason", "kernel", "reason"),
)


def write(
    folder: Path,
    results: Mapping[Job, Result | None],
    options: Options,
    seconds: float,
    interrupted: bool,
    **about: Any,
) -> dict[str, Any]:
    finished = {job: result for job, result in results.items() if result}
    summary = {
        "version": 1,
        **score(list(finished.values())),
        "settings": options.identity(),
        **about,
        "seconds": round(seconds, 3),
        "interrupted": interrupted,
        "pending": [job.name for job in results if job not in finished],
        "tasks": [result.model_dump(mode="json") for result in finished.values()],
    }
    write_whole(folder / "results.json", json.dumps(summary, indent=2))
    write_whole(folder / "results.csv", as_csv(COLUMNS, summary["tasks"]))
    kernelbench.write_runs(folder / "kernelbench", finished, options)
    return summary


def as_csv(columns: Sequence[str], rows: Sequence[Mapping[str, Any]]) -> str:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(columns)
    writer.writerows([_cell(row[column]) for column in columns] for row in rows)
    return text.getvalue()


def _cell(value: Any) -> Any:
    """A spreadsheet runs text that starts like a formula, unless an apostrophe comes first."""
    if isinstance(value, list):
        value = " ".join(value)
    if isinstance(value, str) and (value.startswith(("\t", "\r")) or value.lstrip().startswith(("=", "+", "-", "@"))):
        return f"'{value}"
    return value
