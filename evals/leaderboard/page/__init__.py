"""One HTML file that needs no network. Templates escape all text, and the script only ever sets `textContent`."""

import base64
import gzip
import json
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hotloop.evals import pages
from hotloop.evals.leaderboard.columns import COLUMNS, interval_of
from hotloop.evals.leaderboard.divisions import Division
from hotloop.evals.leaderboard.runs import Attempt, is_cheat
from hotloop.evals.leaderboard.standings import Curves, Leaderboard, Table
from hotloop.tasks import TaskError
from hotloop.tasks.formats.files import read_bytes

SHADES = 5

COST_LABELS = {
    "gpu_s": "Device seconds",
    "measurements": "Candidates",
    "seconds": "Wall seconds",
    "tokens": "Tokens",
    "usd": "Dollars",
}

MOST_REJECTIONS = 20
MOST_REASON_CHARACTERS = 1500

_FOLDERS = re.compile(r"(?<![\w.:/)\]])(?:/[^\s/\"'`,;:()]+)+/(?=[\w.])")


def render(board: Leaderboard, divisions: Sequence[Division]) -> str:
    return pages.render(
        Path(__file__).parent,
        board=board,
        sections=list(zip(board.tables, divisions, strict=True)),
        columns=COLUMNS,
        interval_of=interval_of,
        shade=_shade,
        plot_of=_plot,
        ruler_of=_ruler,
        cost_labels=COST_LABELS,
        details=_details,
    )


def _shade(speedup: float) -> int:
    """A darker cell for each factor of 1.5."""
    return min(SHADES, math.ceil(math.log(speedup, 1.5) - 1e-9)) if speedup > 1 else 0


@dataclass(frozen=True)
class _Plot:
    """Places are in percent of the chart's box, so that text keeps its size on any screen."""

    across: list[tuple[float, str]]  # ticks
    down: list[tuple[float, str]]
    paths: dict[str, str]  # by entrant, in a box of 100 by 100


def _plot(curves: Curves) -> _Plot:
    most = curves.budgets[-1]
    speedups = _ticks(1.0, max(1.1, *(max(line) for line in curves.geomeans.values())), cover=True)

    def x(budget: float) -> float:
        return round(100 * budget / most, 1)

    def y(speedup: float) -> float:
        return round(100 * (speedups[-1] - speedup) / (speedups[-1] - 1), 1)

    paths = {}
    for name, line in curves.geomeans.items():
        changes = zip(curves.budgets[1:], line[1:], line, strict=False)
        steps = "".join(f"H{x(budget)}V{y(speedup)}" for budget, speedup, before in changes if speedup != before)
        paths[name] = f"M0 {y(line[0])}{steps}H100"
    return _Plot(
        across=[(x(budget), _short(budget)) for budget in _ticks(0.0, most, cover=False)],
        down=[(y(speedup), f"{speedup:g}x") for speedup in speedups],
        paths=paths,
    )


def _ruler(table: Table) -> Callable[[float], float]:
    """One logarithmic scale, from 1, for every row's interval."""
    top = max(max(row.geomean.interval or (row.geomean.value,)) for row in table.rows)
    return lambda speedup: round(4 + 92 * math.log(speedup) / math.log(max(top, 1.1)), 1)


def _ticks(low: float, high: float, cover: bool) -> list[float]:
    """At most six round numbers from `low`. With `cover`, the last is at or past `high`."""
    power = 10 ** math.floor(math.log10((high - low) / 5))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor * 5 >= high - low)
    count = math.ceil((high - low) / step - 1e-9) if cover else math.floor((high - low) / step + 1e-9)
    return [round(low + number * step, 10) for number in range(count + 1)]


def _short(number: float) -> str:
    return f"{number / 1e6:g}M" if number >= 1e6 else f"{number / 1e3:g}k" if number >= 1e3 else f"{number:g}"


def _details(division: Division, task: str) -> str:
    """JSON, gzip and base64. Entrants' kernels for one task are much alike, so this is a tenth of the size."""
    attempts = [{"entrant": run.name, "seed": run.seed, **describe(run.attempts[task])} for run in division.runs]
    return base64.b64encode(gzip.compress(json.dumps(attempts).encode(), mtime=0)).decode()


def describe(attempt: Attempt) -> dict[str, Any]:
    """What the page shows of an attempt when its task is opened: the code, the moves and the certificate."""
    result = attempt.result
    improved = result.status == "improved"
    shown = {"status", "speedup", "speedup_interval", "speedup_eager", "speedup_compile", "baseline", "baselines_us"}
    shown |= {"time_us", "origin", "strategy", "moves", "algebraic", "fallback_ops", "library_ops", "measurements"}
    rejections = sorted(attempt.rejections, key=lambda verdict: not is_cheat(verdict))
    return {
        **json.loads(result.model_dump_json(include=shown | {"roofline_share", "stop_reason", "gpu_s"})),
        "reason": _reason(result.reason),
        "code": _read(attempt.folder, "kernel.py" if improved else _runner_up(attempt)),
        "certificate": _certificate(attempt.folder) if improved else None,
        "rejections": [
            {"outcome": verdict.outcome, "cheat": is_cheat(verdict), "reason": _reason(verdict.reason)}
            for verdict in rejections[:MOST_REJECTIONS]
        ],
    }


def _runner_up(attempt: Attempt) -> str | None:
    """The fastest right kernel, or else the last that was tried."""
    verdicts = sorted(attempt.verdicts, key=lambda verdict: (verdict.outcome == "accepted", verdict.speedup or 0.0))
    return f"candidates/{verdicts[-1].candidate}.py" if verdicts else None


def _read(folder: Path | None, name: str | None) -> str | None:
    """A run may be someone else's, and the page gets published: nothing from outside the run's folder enters it."""
    if folder is None or name is None or not (folder / name).resolve().is_relative_to(folder.resolve()):
        return None
    try:
        return read_bytes(folder / name).decode("utf-8-sig", errors="replace")
    except TaskError:
        return None


def _certificate(folder: Path | None) -> str | None:
    """As text, so that a download has the very numbers. The paths that it loses are no part of any hash."""
    try:
        certificate = json.loads(_read(folder, "certificate.json") or "")
        task = certificate["task"]
        task |= {key: Path(task[key]).name for key in ("path", "tensors") if task.get(key)}
        for entry in certificate["baselines"]["entries"]:
            entry["dropped"] = entry["dropped"] and _reason(entry["dropped"])
        for case in certificate["verdict"]["cases"]:
            case["note"] = _reason(case["note"])
        certificate["baselines"]["warnings"] = list(map(_reason, certificate["baselines"]["warnings"]))
        certificate["not_checked"] = list(map(_reason, certificate["not_checked"]))
        return json.dumps(certificate | {"kernel": "kernel.py"}, allow_nan=False)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None


def _reason(text: str) -> str:
    """Tracebacks keep their files' names, and lose the folders."""
    text, half = _FOLDERS.sub("", text), MOST_REASON_CHARACTERS // 2
    return text if len(text) <= 2 * half else f"{text[:half]}\n...\n{text[-half:]}"
