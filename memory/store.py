"""The SQLite store of candidates and measurements, shared by any number of processes."""

import sqlite3
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock

from hotloop.memory.records import Candidate, Lesson, Measurement, Problem
from hotloop.sandbox import home
from hotloop.tasks import TaskError

VERSION = 1

_SCHEMA = f"""
BEGIN;
CREATE TABLE problems (
    id INTEGER PRIMARY KEY, task TEXT NOT NULL, task_hash TEXT NOT NULL, structure TEXT NOT NULL,
    hardware TEXT NOT NULL, precision TEXT NOT NULL, frozen_weights INTEGER NOT NULL,
    UNIQUE (task_hash, hardware, precision, frozen_weights)
);
CREATE INDEX problems_by_structure ON problems (structure, hardware);
CREATE TABLE candidates (
    problem INTEGER NOT NULL REFERENCES problems, id TEXT NOT NULL, record TEXT NOT NULL, source TEXT NOT NULL,
    PRIMARY KEY (problem, id)
);
CREATE TABLE measurements (
    problem INTEGER NOT NULL, candidate TEXT NOT NULL, run TEXT NOT NULL, stage TEXT NOT NULL,
    outcome TEXT NOT NULL, reason TEXT NOT NULL, time_us REAL, baseline_us REAL, at REAL NOT NULL,
    PRIMARY KEY (problem, candidate, run, stage),
    FOREIGN KEY (problem, candidate) REFERENCES candidates
);
PRAGMA user_version = {VERSION};
COMMIT;
"""

_FIND_PROBLEM = """
SELECT id FROM problems WHERE task_hash = :task_hash AND hardware = :hardware AND precision = :precision
    AND frozen_weights = :frozen_weights
"""

# A candidate's latest verdict stands. Those that passed every case come before those that were only timed.
_BEST = f"""
WITH latest AS (
    SELECT problem, candidate, outcome, time_us, max(rowid), sum(stage != 'measured') > 0 AS proven FROM measurements
    WHERE problem = ({_FIND_PROBLEM}) AND outcome != 'memory' GROUP BY candidate
)
SELECT record, source FROM latest JOIN candidates ON candidates.problem = latest.problem AND id = candidate
WHERE outcome = 'accepted' AND time_us > 0 ORDER BY proven DESC, time_us LIMIT 1
"""

# The latest verdict on each candidate of other runs, for this task or one that differs only in its sizes.
_SIMILAR = """
SELECT task, record, candidate, stage, outcome, reason, time_us, baseline_us, max(measurements.rowid) AS latest
FROM problems JOIN measurements ON measurements.problem = problems.id
JOIN candidates ON candidates.problem = problems.id AND candidates.id = candidate
WHERE structure = :structure AND hardware = :hardware AND precision = :precision AND run != :run
    AND (structure != '' OR task_hash = :task_hash) AND outcome != 'memory'
GROUP BY problems.id, candidate ORDER BY latest DESC LIMIT 500
"""

_ALL_MEASUREMENTS = """
SELECT task, task_hash, structure, hardware, precision, frozen_weights, stage, outcome, time_us, baseline_us, record
FROM measurements
JOIN candidates ON candidates.problem = measurements.problem AND candidates.id = candidate
JOIN problems ON problems.id = measurements.problem
WHERE instr(lower(hardware), lower(?)) ORDER BY measurements.rowid
"""


def memory_path(choice: str | None) -> Path | None:
    """Where `--memory` points: nowhere for "off", and under HOTLOOP_HOME by default."""
    if choice == "off":
        return None
    return Path(choice).expanduser().absolute() if choice else home() / "memory.sqlite"


class Memory:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            # SQLite does not wait for a busy database when it changes journal mode, so first openers take turns.
            with FileLock(f"{path}.lock"), self._connect() as db:
                self._prepare(db)
        except (OSError, sqlite3.DatabaseError) as error:
            raise TaskError(f"cannot use {path} as memory: {error}. Pass another --memory, or --memory off") from error

    def remember(
        self, problem: Problem, run: str, kernels: Iterable[tuple[Candidate, str]], measurements: Iterable[Measurement]
    ) -> None:
        """Stores candidates with their source, and one run's measurements of them. Repeating a call changes nothing."""
        with self._connect() as db:
            db.execute(
                "INSERT OR IGNORE INTO problems VALUES "
                "(NULL, :task, :task_hash, :structure, :hardware, :precision, :frozen_weights)",
                problem.model_dump(),
            )
            (key,) = db.execute(_FIND_PROBLEM, problem.model_dump()).fetchone()
            db.executemany(
                "INSERT OR IGNORE INTO candidates VALUES (?, ?, ?, ?)",
                [(key, candidate.id, candidate.model_dump_json(), source) for candidate, source in kernels],
            )
            db.executemany(
                "INSERT OR IGNORE INTO measurements VALUES "
                "(:problem, :candidate, :run, :stage, :outcome, :reason, :time_us, :baseline_us, :at)",
                [{"problem": key, "run": run, "at": time.time(), **each.model_dump()} for each in measurements],
            )

    def best(self, problem: Problem) -> tuple[Candidate, str] | None:
        """The fastest accepted kernel for this very problem, with its source."""
        with self._connect() as db:
            row = db.execute(_BEST, problem.model_dump()).fetchone()
        return (Candidate.model_validate_json(row["record"]), row["source"]) if row else None

    def lessons(self, problem: Problem, run: str, most: int) -> list[Lesson]:
        """Each approach at its best on similar tasks: the greatest gains, then a few of a model's that failed."""
        with self._connect() as db:
            rows = db.execute(_SIMILAR, problem.model_dump() | {"run": run}).fetchall()
        lessons = [
            Lesson(
                task=row["task"],
                candidate=Candidate.model_validate_json(row["record"]),
                evidence=Measurement(**{name: row[name] for name in Measurement.model_fields.keys() & row.keys()}),
            )
            for row in rows
        ]
        best: dict[tuple[str, str], Lesson] = {}
        for lesson in sorted(lessons, key=lambda lesson: -(lesson.evidence.speedup or 0.0)):
            best.setdefault((lesson.task, lesson.candidate.idea or lesson.candidate.strategy), lesson)
        failures = [each for each in best.values() if each.candidate.idea and not each.evidence.accepted][: most // 4]
        return [each for each in best.values() if each.evidence.accepted][: most - len(failures)] + failures

    def measurements(self, hardware: str = "") -> Iterator[dict[str, Any]]:
        """Rows to train on: features, moves and times. Sources and error messages, which can quote them, stay out."""
        with self._connect() as db:
            for row in db.execute(_ALL_MEASUREMENTS, (hardware,)):
                fields = dict(row)
                candidate = Candidate.model_validate_json(fields.pop("record"))
                fields["frozen_weights"] = bool(fields["frozen_weights"])
                described = candidate.model_dump(exclude={"id", "error", "text", "idea"})
                yield {"version": VERSION, **fields, "candidate": candidate.id, **described}

    def _prepare(self, db: sqlite3.Connection) -> None:
        (version,) = db.execute("PRAGMA user_version").fetchone()
        if version == VERSION:
            return
        if version:
            raise sqlite3.DatabaseError(f"its format is version {version}, and this hotloop reads version {VERSION}")
        if db.execute("SELECT 1 FROM sqlite_master").fetchone():
            raise sqlite3.DatabaseError("it is another program's database")
        db.execute("PRAGMA journal_mode = WAL")
        db.executescript(_SCHEMA)

    @contextmanager
    def _connect(self) -> Iterator[sqlite3.Connection]:
        """One transaction on a connection of its own, which any thread may open."""
        with closing(sqlite3.connect(self.path, timeout=60, isolation_level="IMMEDIATE")) as db, db:
            db.row_factory = sqlite3.Row
            db.execute("PRAGMA foreign_keys = ON")
            yield db
