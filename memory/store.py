"""The SQLite store of candidates and measurements, shared by any number of processes.

Every look-up reads a bounded number of rows through an index, so its time does not grow with the store.
"""

import os
import sqlite3
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from json import JSONDecodeError
from pathlib import Path
from typing import Any

from filelock import FileLock
from pydantic import ValidationError

from hotloop.memory import rows, schema
from hotloop.memory.files import StorageError, sqlite_cause
from hotloop.memory.records import Candidate, Lesson, Measurement, Overlap, Precedent, Problem, RegionVerdict
from hotloop.memory.similarity import distance, size_distance
from hotloop.sandbox import home
from hotloop.tasks import TaskError

ROW_VERSION = 1  # of the rows that `measurements` gives
NEIGHBOURS = 24  # problems read on each side of ours, in each index
KERNELS_EACH = 16  # winners, and failures, read for each similar problem
STRIKES = 2  # a crash or a timeout can be the machine's fault, so it takes this many in a row to rule a kernel out

_JOIN_CANDIDATES = "JOIN candidates ON candidates.problem = standings.problem AND id = candidate"

# Those that passed every case come before those that were only timed.
_WINNERS = f"""
SELECT standings.*, record FROM standings INDEXED BY winners {_JOIN_CANDIDATES}
WHERE standings.problem = :problem AND standings.imported = :imported AND outcome = 'accepted' AND time_us > 0
ORDER BY proven DESC, time_us LIMIT :most
"""

_SOURCE = "SELECT record, source FROM candidates WHERE problem = ? AND id = ?"

_FAILURES = f"""
SELECT standings.*, record FROM standings INDEXED BY failures {_JOIN_CANDIDATES}
WHERE standings.problem = :problem AND standings.imported = 0 AND outcome != 'accepted' ORDER BY at DESC LIMIT :most
"""

_RULED_OUT = f"""
SELECT * FROM standings WHERE problem = ({rows.FIND_PROBLEM}) AND candidate = :candidate AND NOT imported
    AND (outcome = 'wrong' OR strikes >= {STRIKES})
"""

_KINSHIPS = (
    "structure = :structure AND hardware = :hardware AND :structure != ''",
    "skeleton = :skeleton AND hardware = :hardware AND :skeleton != ''",
    "structure = :structure AND skeleton = :skeleton AND :skeleton != ''",
)
_NEIGHBOURS = [
    f"SELECT * FROM problems WHERE {kinship} AND {side} LIMIT {NEIGHBOURS}"
    for kinship in _KINSHIPS
    for side in ("scale >= :scale ORDER BY scale", "scale < :scale ORDER BY scale DESC")
] + [f"SELECT * FROM problems WHERE id = ({rows.FIND_PROBLEM})"]

_ALL_MEASUREMENTS = """
SELECT task, task_hash, structure, hardware, precision, frozen_weights, stage, outcome, time_us, baseline_us, record
FROM measurements
JOIN candidates ON candidates.problem = measurements.problem AND candidates.id = candidate
JOIN problems ON problems.id = measurements.problem
WHERE measurements.rowid IN (
    SELECT measurements.rowid FROM measurements CROSS JOIN problems ON problems.id = problem
    WHERE instr(lower(hardware), lower(:hardware)) AND (NOT :exact OR hardware = :hardware) AND NOT imported
    ORDER BY measurements.rowid DESC LIMIT :latest
) ORDER BY measurements.rowid
"""


def memory_path(choice: str | None) -> Path | None:
    """Where `--memory` points: nowhere for "off", and under HOTLOOP_HOME by default."""
    if choice == "off":
        return None
    return Path(choice).expanduser().absolute() if choice else home() / "memory.sqlite"


class Memory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.unsaved = ""  # the last warning of `warning_only`
        self._warn: Callable[[str], None] | None = None
        lock = Path(f"{path}.lock")
        had_lock = os.path.lexists(lock)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            # SQLite does not wait for a busy database when it changes journal mode, so first openers take turns.
            with FileLock(lock), self.connect() as db:
                schema.upgrade(db)
        except (OSError, StorageError) as error:
            if not had_lock:
                with suppress(OSError):
                    lock.unlink()
            if isinstance(error, OSError):
                raise self._unusable(str(error)) from error
            raise

    @contextmanager
    def warning_only(self, warn: Callable[[str], None]) -> Iterator[None]:
        """Meanwhile what cannot be saved goes to `warn`: a search's result is worth more than the record of it."""
        self._warn = warn
        try:
            yield
        finally:
            self._warn = None

    @contextmanager
    def saving(self) -> Iterator[None]:
        """Wraps a write to the store, or to a file beside it."""
        try:
            yield
        except StorageError as error:
            if self._warn is None:
                raise
            self.unsaved = f"kernels were not remembered: {error}"
            self._warn(self.unsaved)

    def remember(
        self, problem: Problem, run: str, kernels: Iterable[tuple[Candidate, str]], measurements: Iterable[Measurement]
    ) -> None:
        """Stores candidates with their source, and one run's measurements of them. Repeating a call changes nothing."""
        with self.saving(), self.connect() as db:
            key = rows.put_problem(db, problem)
            for candidate, source in kernels:
                rows.put_candidate(db, key, candidate, source)
            for measurement in measurements:
                rows.put_measurement(db, key, measurement, run, time.time())

    def best(self, problem: Problem, claimed: bool = False) -> tuple[Candidate, str] | None:
        """The fastest kernel that our judge accepted for this very problem, with its source.

        With `claimed`, it is the fastest by an imported file's word, among those that our judge has not seen.
        """
        with self.connect() as db:
            found = db.execute(rows.FIND_PROBLEM, rows.parameters(problem)).fetchone()
            row = found and db.execute(_WINNERS, {"problem": found["id"], "imported": claimed, "most": 1}).fetchone()
            stored = row and db.execute(_SOURCE, (row["problem"], row["candidate"])).fetchone()
            return (rows.candidate_of(stored), stored["source"]) if stored else None

    def failure(self, problem: Problem, candidate: str) -> Measurement | None:
        """The verdict that makes this kernel not worth another try on this problem, if there is one."""
        with self.connect() as db:
            row = db.execute(_RULED_OUT, rows.parameters(problem) | {"candidate": candidate}).fetchone()
            return rows.measurement_of(row) if row else None

    def similar(self, problem: Problem, most: int = 4, without_run: str | None = None) -> list[Precedent]:
        """The nearest problems on which anything was judged, nearest first. This very problem may be one of them."""
        with self.connect() as db:
            values = rows.parameters(problem)
            near = {row["id"]: row for query in _NEIGHBOURS for row in db.execute(query, values)}
            others = {key: rows.problem_of(row) for key, row in near.items()}
            distances = {key: distance(problem, other) for key, other in others.items()}
            found: list[Precedent] = []
            for key in sorted(others, key=lambda key: (distances[key], others[key].task_hash != problem.task_hash)):
                which = {"problem": key, "most": KERNELS_EACH}
                winners = db.execute(_WINNERS, which | {"imported": False}).fetchall()
                winners = winners or db.execute(_WINNERS, which | {"imported": True}).fetchall()
                good, bad = (
                    [rows.lesson_of(others[key].task, row) for row in judged if row["first_run"] != without_run]
                    for judged in (sorted(winners, key=lambda row: row["time_us"]), db.execute(_FAILURES, which))
                )
                if good or bad:
                    found.append(Precedent(problem=others[key], distance=distances[key], winners=good, failures=bad))
                if len(found) == most:
                    break
        return found

    def lessons(self, problem: Problem, run: str, most: int) -> list[Lesson]:
        """For a model: each approach at its best on similar tasks here, then a few of a model's own that failed.

        Nothing imported is among them, since untrusted text does not belong in a prompt.
        """
        here = [each for each in self.similar(problem, most, run) if each.problem.hardware == problem.hardware]
        lessons = [lesson for each in here for lesson in each.winners + each.failures if not lesson.candidate.imported]
        best: dict[tuple[str, str], Lesson] = {}
        for lesson in sorted(lessons, key=lambda lesson: -(lesson.evidence.speedup or 0.0)):
            best.setdefault((lesson.task, lesson.candidate.idea or lesson.candidate.strategy), lesson)
        failures = [each for each in best.values() if each.candidate.idea and not each.evidence.accepted][: most // 4]
        return [each for each in best.values() if each.evidence.accepted][: most - len(failures)] + failures

    def measurements(
        self, hardware: str = "", latest: int | None = None, exact: bool = False
    ) -> Iterator[dict[str, Any]]:
        """Rows to train on: features, moves and times. Sources and error messages, which can quote them, stay out.

        So do imported times, which nobody here has measured. `latest` keeps only so many of the newest. `hardware` is
        any part of a name, or with `exact` the whole of one.
        """
        which = {"hardware": hardware, "exact": exact, "latest": -1 if latest is None else latest}
        with self.connect() as db:
            for row in db.execute(_ALL_MEASUREMENTS, which):
                fields = dict(row)
                candidate = Candidate.model_validate_json(fields.pop("record"))
                fields["frozen_weights"] = bool(fields["frozen_weights"])
                described = candidate.model_dump(exclude={"id", "error", "text", "idea", "imported"})
                yield {"version": ROW_VERSION, **fields, "candidate": candidate.id, **described}

    def remember_region(self, verdict: RegionVerdict) -> None:
        values = (verdict.task, verdict.hardware, verdict.terms, verdict.model_dump_json(), time.time())
        with self.saving(), self.connect() as db:
            db.execute("INSERT OR REPLACE INTO regions VALUES (?, ?, ?, ?, ?)", values)

    def region(self, task: str, hardware: str, terms: str) -> RegionVerdict | None:
        query = "SELECT record FROM regions WHERE task = ? AND hardware = ? AND terms = ?"
        with self.connect() as db:
            row = db.execute(query, (task, hardware, terms)).fetchone()
            return RegionVerdict.model_validate_json(row["record"]) if row else None

    def remember_overlaps(self, overlaps: Iterable[Overlap]) -> None:
        """The latest result of a strategy with the same knobs and sizes replaces the one before."""
        with self.saving(), self.connect() as db:
            for overlap in overlaps:
                rows.put_overlap(db, overlap, time.time())

    def overlaps(
        self, pattern: str, hardware: str, world_size: int, sizes: Mapping[str, int], dtype: str = "float32"
    ) -> list[Overlap]:
        """The nearest sizes first. Within one size, the fastest first and the failures last."""
        query = "SELECT record FROM overlaps WHERE pattern = ? AND hardware = ? AND world_size = ? AND dtype = ?"
        with self.connect() as db:
            records = db.execute(query, (pattern, hardware, world_size, dtype))
            found = [Overlap.model_validate_json(record) for (record,) in records]

        def rank(overlap: Overlap) -> tuple[float, bool, bool, float]:
            apart = size_distance([overlap.sizes.get(name, 1) for name in sizes], list(sizes.values()))
            return apart, overlap.time_us is None, overlap.imported, overlap.time_us or 0.0

        return sorted(found, key=rank)

    def copy_to(self, path: Path) -> None:
        """A consistent copy in one new file, taken while others write: what a worker on another machine starts from."""
        with self.connect() as db:
            db.execute("VACUUM INTO ?", (str(path),))

    def merge(self, path: Path, task_hash: str | None = None) -> int:
        """Adds what a store of our own workers holds, or only one task's rows, and counts the new measurements.

        Its verdicts count as ours, and repeating a call adds none. Other people's kernels come in through `exchange`.
        """
        if not path.is_file():
            raise TaskError(f"there is no memory at {path}")
        which = ("WHERE task_hash = ?", (task_hash,)) if task_hash else ("", ())
        added = 0
        with Memory(path).connect() as theirs, self.connect() as db:
            theirs.execute("BEGIN")  # one snapshot for all four tables
            for problem in theirs.execute(f"SELECT * FROM problems {which[0]}", which[1]):
                key, old = rows.put_problem(db, rows.problem_of(problem)), (problem["id"],)
                for row in theirs.execute("SELECT * FROM candidates WHERE problem = ?", old):
                    rows.put_candidate(db, key, rows.candidate_of(row), row["source"])
                for row in theirs.execute("SELECT * FROM measurements WHERE problem = ? ORDER BY rowid", old):
                    measurement = rows.measurement_of(row)
                    added += rows.put_measurement(db, key, measurement, row["run"], row["at"], row["imported"])
            for row in () if task_hash else theirs.execute("SELECT record, at FROM overlaps"):
                rows.put_overlap(db, Overlap.model_validate_json(row["record"]), row["at"])
        return added

    @contextmanager
    def connect(self) -> Iterator[sqlite3.Connection]:
        """One transaction on a connection of its own, which any thread may open. Rows are to be parsed inside it."""
        try:
            with closing(sqlite3.connect(self.path, timeout=60, isolation_level="IMMEDIATE")) as db, db:
                db.row_factory = sqlite3.Row
                db.execute("PRAGMA foreign_keys = ON")
                yield db
        except sqlite3.Error as error:
            raise self._unusable(sqlite_cause(error, self.path)) from error
        except (ValidationError, JSONDecodeError, UnicodeDecodeError) as error:
            raise self._unusable("a row is damaged") from error

    def _unusable(self, cause: str) -> StorageError:
        return StorageError(f"cannot use {self.path} as memory: {cause}. Pass another --memory, or --memory off")
