"""Records to rows and back. What was found here always replaces what someone's file said, and never the reverse."""

import json
import sqlite3

from hotloop.memory.records import Candidate, Lesson, Measurement, Outline, Overlap, Problem

_VERDICT = ("candidate", "stage", "outcome", "reason", "time_us", "baseline_us")

FIND_PROBLEM = """
SELECT id FROM problems WHERE task_hash = :task_hash AND hardware = :hardware AND precision = :precision
    AND frozen_weights = :frozen_weights
"""

_PUT_PROBLEM = """
INSERT INTO problems
VALUES (NULL, :task, :task_hash, :structure, :hardware, :precision, :frozen_weights, :outline, :skeleton, :scale)
ON CONFLICT (task_hash, hardware, precision, frozen_weights) DO UPDATE SET task = excluded.task,
    structure = excluded.structure, outline = excluded.outline, skeleton = excluded.skeleton, scale = excluded.scale
WHERE NOT :imported AND excluded.skeleton != '' AND (task, structure, outline) != (:task, :structure, :outline)
"""

_PUT_CANDIDATE = """
INSERT INTO candidates VALUES (?, ?, ?, ?, ?)
ON CONFLICT (problem, id) DO UPDATE SET record = excluded.record, source = excluded.source, imported = 0
WHERE imported > excluded.imported
"""

_PUT_MEASUREMENT = """
INSERT OR IGNORE INTO measurements
VALUES (:problem, :candidate, :run, :stage, :outcome, :reason, :time_us, :baseline_us, :at, :imported)
"""

_PUT_OVERLAP = """
INSERT INTO overlaps VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)
ON CONFLICT (pattern, hardware, world_size, dtype, sizes, setting) DO UPDATE SET
    record = excluded.record, imported = excluded.imported, at = excluded.at
WHERE imported > excluded.imported OR (NOT excluded.imported AND at < excluded.at)
"""


def parameters(problem: Problem) -> dict[str, object]:
    outline = problem.outline
    return problem.model_dump() | {
        "outline": outline.model_dump_json(),
        "skeleton": outline.skeleton,
        "scale": outline.scale,
    }


def put_problem(db: sqlite3.Connection, problem: Problem, imported: bool = False) -> int:
    values = parameters(problem) | {"imported": imported}
    db.execute(_PUT_PROBLEM, values)
    return int(db.execute(FIND_PROBLEM, values).fetchone()[0])


def put_candidate(db: sqlite3.Connection, problem: int, candidate: Candidate, source: str) -> int:
    """Like the next two, this returns how many rows it wrote."""
    values = (problem, candidate.id, candidate.model_dump_json(), source, candidate.imported)
    return db.execute(_PUT_CANDIDATE, values).rowcount


def put_measurement(
    db: sqlite3.Connection, problem: int, measurement: Measurement, run: str, at: float, imported: bool = False
) -> int:
    values = measurement.model_dump() | {"problem": problem, "run": run, "at": at, "imported": imported}
    return db.execute(_PUT_MEASUREMENT, values).rowcount


def put_overlap(db: sqlite3.Connection, overlap: Overlap, at: float) -> int:
    sizes, setting = (json.dumps(part, sort_keys=True) for part in (overlap.sizes, [overlap.strategy, overlap.knobs]))
    key = (overlap.pattern, overlap.hardware, overlap.world_size, overlap.dtype, sizes, setting)
    return db.execute(_PUT_OVERLAP, (*key, overlap.model_dump_json(), overlap.imported, at)).rowcount


def problem_of(row: sqlite3.Row) -> Problem:
    fields = {name: row[name] for name in Problem.model_fields}
    return Problem.model_validate(fields | {"outline": Outline.model_validate_json(row["outline"])})


def candidate_of(row: sqlite3.Row) -> Candidate:
    return Candidate.model_validate_json(row["record"])


def measurement_of(row: sqlite3.Row) -> Measurement:
    return Measurement(**{name: row[name] for name in _VERDICT})


def lesson_of(task: str, row: sqlite3.Row) -> Lesson:
    return Lesson(task=task, candidate=candidate_of(row), evidence=measurement_of(row))
