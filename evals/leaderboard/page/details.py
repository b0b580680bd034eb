"""What the page shows of one task when it is opened: each attempt's code, moves and certificate."""

import base64
import gzip
import json
import re
from pathlib import Path
from typing import Any

from hotloop.evals.leaderboard.attempts import Attempt, is_cheat
from hotloop.evals.leaderboard.divisions import Division
from hotloop.tasks import TaskError
from hotloop.tasks.formats.files import read_bytes

MOST_REJECTIONS = 20
MOST_REASON_CHARACTERS = 1500

_FOLDERS = re.compile(r"(?<![\w.:/)\]])(?:/[^\s/\"'`,;:()]+)+/(?=[\w.])")


def packed(division: Division, task: str) -> str:
    """JSON, gzip and base64. Entrants' kernels for one task are much alike, so this is a tenth of the size."""
    attempts = [{"entrant": run.name, "seed": run.seed, **describe(run.attempts[task])} for run in division.runs]
    return base64.b64encode(gzip.compress(json.dumps(attempts).encode(), mtime=0)).decode()


def describe(attempt: Attempt) -> dict[str, Any]:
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
