"""What a person asks of the store: what is in it, what one kernel is, and to forget some of it."""

import json
import sqlite3
import time
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any

from hotloop.memory import rows
from hotloop.memory.files import StorageError
from hotloop.memory.store import Memory
from hotloop.tasks import TaskError

Row = dict[str, Any]

_MATCHES = "instr(lower({name}), lower(:task)) AND instr(lower(hardware), lower(:hardware))"
_RANK = "coalesce(outcome = 'accepted' AND time_us > 0, 0) DESC, standings.imported, proven DESC, time_us"
_KERNELS = """
FROM candidates JOIN problems ON problems.id = candidates.problem
LEFT JOIN standings ON standings.problem = candidates.problem AND candidate = candidates.id
"""

_PROBLEMS = f"""
SELECT *, (SELECT count(*) FROM candidates WHERE problem = problems.id) AS kernels,
    (SELECT count(*) FROM standings WHERE problem = problems.id AND outcome != 'accepted') AS failures
FROM problems WHERE {_MATCHES.format(name="task")} ORDER BY id DESC LIMIT :most
"""
_COLUMNS = "problems.*, record, source, stage, outcome, reason, time_us, baseline_us, standings.imported AS claimed"
_BEST = f"SELECT {_COLUMNS} {_KERNELS} WHERE problems.id = ? ORDER BY {_RANK} LIMIT 1"
_BY_ID = f"SELECT {_COLUMNS} {_KERNELS} WHERE candidates.id BETWEEN :name AND :name || '~' ORDER BY {_RANK} LIMIT 50"
_HISTORY = """
SELECT stage, outcome, reason, time_us, baseline_us, at, imported FROM measurements
WHERE problem = ? AND candidate = ? ORDER BY rowid
"""
_OVERLAPS = f"SELECT record FROM overlaps WHERE {_MATCHES.format(name='pattern')} ORDER BY at DESC LIMIT :most"

_CHOSEN = "place > :keep AND (NOT :imported OR imported) AND (NOT :failures OR failed) AND at <= :before"
_DOOMED_KERNELS = f"""
CREATE TEMP TABLE doomed AS SELECT problem, id FROM (
    SELECT candidates.problem, candidates.id, candidates.imported, coalesce(at, 0) AS at,
        outcome != 'accepted' OR json_extract(record, '$.error') IS NOT NULL AS failed,
        row_number() OVER (PARTITION BY candidates.problem ORDER BY {_RANK}) AS place
    {_KERNELS} WHERE {_MATCHES.format(name="task")}
) WHERE {_CHOSEN}
"""
_FORGET_OVERLAPS = f"""
DELETE FROM overlaps WHERE rowid IN (SELECT rowid FROM (
    SELECT rowid, imported, at, json_extract(record, '$.time_us') IS NULL AS failed, row_number() OVER (
        PARTITION BY pattern, hardware, world_size, dtype, sizes
        ORDER BY json_extract(record, '$.time_us') IS NULL, imported, json_extract(record, '$.time_us')
    ) AS place FROM overlaps WHERE {_MATCHES.format(name="pattern")}
) WHERE {_CHOSEN})
"""
_FORGET_REGIONS = f"""
DELETE FROM regions WHERE rowid IN (SELECT rowid FROM (
    SELECT rowid, 0 AS imported, at, json_extract(record, '$.winner') IS NULL AS failed, 1 AS place
    FROM regions WHERE {_MATCHES.format(name="task")}
) WHERE {_CHOSEN})
"""


@dataclass(frozen=True)
class KernelFilter:
    """What meets all of these is forgotten."""

    task: str = ""
    hardware: str = ""
    older_than_days: float = 0.0
    keep: int = 0  # all but so many of each problem's best
    imported: bool = False
    failures: bool = False


def listing(memory: Memory, task: str, hardware: str, most: int) -> dict[str, list[Row]]:
    """The newest problems, each with its best kernel, and the newest overlap strategies."""
    values = {"task": task, "hardware": hardware, "most": most}
    problems = []
    with memory.connect() as db:
        for row in db.execute(_PROBLEMS, values):
            best = db.execute(_BEST, (row["id"],)).fetchone()
            summary = _summary(best) if best and best["outcome"] == "accepted" else None
            problems.append(_problem(row) | {"kernels": row["kernels"], "failures": row["failures"], "best": summary})
        return {"problems": problems, "overlaps": [json.loads(record) for (record,) in db.execute(_OVERLAPS, values)]}


def kernel(memory: Memory, name: str) -> Row:
    """By the name of a task, whose newest problem's best is meant, or by the start of an id."""
    with memory.connect() as db:
        named = "SELECT max(id) FROM problems WHERE task = :name OR instr(task, :name || ', ') = 1"  # or a bucket of it
        task = db.execute(named, {"name": name}).fetchone()[0]
        found = (db.execute(_BEST, (task,)) if task else db.execute(_BY_ID, {"name": name.lower()})).fetchall()
        if not (name and found):
            raise TaskError(f"{memory.path} holds no task or kernel {name!r}. See `hotloop memory list`")
        if len(ids := sorted({rows.candidate_of(row).id for row in found})) > 1:
            raise TaskError(f"{name!r} starts several ids: {', '.join(ids[:5])}")
        row, candidate = found[0], rows.candidate_of(found[0])
        history = [
            dict(each) | {"imported": bool(each["imported"])} for each in db.execute(_HISTORY, (row["id"], *ids))
        ]
    details = candidate.model_dump(include={"knobs", "moves", "library", "idea", "error"})
    return _problem(row) | _summary(row) | details | {"measurements": history, "source": row["source"]}


def prune(memory: Memory, selection: KernelFilter, dry_run: bool = False) -> dict[str, int]:
    values = asdict(selection) | {"before": time.time() - 86400 * selection.older_than_days}
    if not selection.older_than_days:
        values["before"] = float("inf")  # a worker's clock may be ahead of ours
    with memory.connect() as db:
        db.execute("BEGIN IMMEDIATE")
        db.execute(_DOOMED_KERNELS, values)
        counts = {
            "measurements": db.execute("DELETE FROM measurements WHERE (problem, candidate) IN doomed").rowcount,
            "kernels": db.execute("DELETE FROM candidates WHERE (problem, id) IN doomed").rowcount,
            "overlaps": db.execute(_FORGET_OVERLAPS, values).rowcount,
            "regions": db.execute(_FORGET_REGIONS, values).rowcount,
        }
        db.execute("DELETE FROM problems WHERE id NOT IN (SELECT problem FROM candidates)")
        if dry_run:
            db.rollback()
    if any(counts.values()) and not dry_run:
        with suppress(StorageError), memory.connect() as db:  # busy or full: the space is reused anyway
            db.execute("VACUUM")
    return counts


def _problem(row: sqlite3.Row) -> Row:
    problem = rows.problem_of(row)
    return problem.model_dump(exclude={"outline"}) | {"sizes": list(problem.outline.sizes)}


def _summary(row: sqlite3.Row) -> Row:
    return rows.candidate_of(row).model_dump(include={"id", "origin", "strategy", "imported"}) | {
        "outcome": row["outcome"],
        "stage": "claimed" if row["claimed"] else row["stage"],
        "time_us": row["time_us"],
        "baseline_us": row["baseline_us"],
    }
