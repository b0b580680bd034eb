"""Memory as a file to share: JSON Lines, between a header that gives the version and a line that counts the rest.

A file is untrusted. Its times only choose what to measure, its moves are checked by our compiler, and its code
is marked for good as theirs.
"""

import json
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import ConfigDict, Field, ValidationError, model_validator

from hotloop.memory import rows
from hotloop.memory.files import write_whole
from hotloop.memory.records import Candidate, Measurement, Overlap, Problem, Record, Stage, kernel_id
from hotloop.memory.store import Memory
from hotloop.tasks import TaskError
from hotloop.tasks.errors import first_problem

FORMAT, VERSION = "hotloop memory", 1
MOST_BYTES = 512 << 20
MOST_LINE_CHARACTERS = 4 << 20

# These reach prompts and reports once a kernel has been rebuilt here, so they cannot hold sentences.
Name = Annotated[str, Field(pattern=r"^[\w.@+-]{1,64}$")]
Time = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Setting = Annotated[int, Field(ge=-(2**63), lt=2**63)] | Annotated[str, Field(pattern=r"^[\w.@+-]{0,128}$")]
Knobs = Annotated[dict[Name, Setting], Field(max_length=64)]
Moves = Annotated[list[Annotated[str, Field(max_length=2000)]], Field(max_length=20_000)]

_ACCEPTED = """
SELECT problems.*, record, source, stage, time_us, baseline_us FROM standings
JOIN candidates ON candidates.problem = standings.problem AND candidates.id = candidate
JOIN problems ON problems.id = standings.problem
WHERE outcome = 'accepted' AND time_us > 0 AND instr(lower(task), lower(?)) AND instr(lower(hardware), lower(?))
ORDER BY problems.id, time_us
"""
_OVERLAPS = "SELECT record FROM overlaps WHERE instr(lower(pattern), lower(?)) AND instr(lower(hardware), lower(?))"


class ExportedKernel(Record):
    id: Annotated[str, Field(pattern=r"^[0-9a-f]{12}$")]
    problem: Problem
    strategy: Name
    knobs: Knobs = Field(default_factory=dict)
    moves: Moves | None = None
    library: bool = False
    source: str | None = None
    stage: Stage
    time_us: Time
    baseline_us: Time | None = None

    @model_validator(mode="after")
    def _is_moves_or_code(self) -> Self:
        if (self.moves is None) == (self.source is None):
            raise ValueError("a kernel has either moves or source")
        if self.source is not None and kernel_id(self.source) != self.id:
            raise ValueError("its source is not the one that its id names")
        return self


class _Overlap(Overlap):
    world_size: Annotated[int, Field(ge=1, le=1 << 20)]
    knobs: Knobs = Field(default_factory=dict)
    time_us: Time | None = None
    baseline_us: Time | None = None


class _Header(Record):
    model_config = ConfigDict(extra="ignore")

    format: Literal["hotloop memory"]
    version: int


class _Line(Record):
    model_config = ConfigDict(strict=True)

    kernel: ExportedKernel | None = None
    overlap: _Overlap | None = None
    count: int | None = None


@dataclass(frozen=True)
class Counts:
    kernels: int = 0
    with_code: int = 0  # of those kernels
    overlaps: int = 0
    known: int = 0  # in the file, and already in the store


def export_memory(memory: Memory, path: Path, task: str = "", hardware: str = "", code: bool = True) -> Counts:
    """Every accepted kernel and every overlap strategy. A kernel's code holds its task's source; moves do not."""
    with memory.connect() as db:
        kernels = []
        for row in db.execute(_ACCEPTED, (task, hardware)):
            candidate = rows.candidate_of(row)
            fields = candidate.model_dump(include={"id", "strategy", "knobs", "moves", "library"})
            fields |= {name: row[name] for name in ("stage", "time_us", "baseline_us")}
            if candidate.trusted or code:
                source = None if candidate.trusted else row["source"]
                kernels.append({**fields, "problem": rows.problem_of(row).model_dump(), "source": source})
        overlaps = [json.loads(record) for (record,) in db.execute(_OVERLAPS, (task, hardware))]
    entries = [*({"kernel": each} for each in kernels), *({"overlap": each} for each in overlaps)]
    if not entries:
        raise TaskError(f"{memory.path} holds nothing" + " that matches" * bool(task or hardware or not code))
    lines = [{"format": FORMAT, "version": VERSION}, *entries, {"count": len(entries)}]
    write_whole(path, "".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines))
    return Counts(len(kernels), sum(each["source"] is not None for each in kernels), len(overlaps))


def read_export(path: Path) -> list[ExportedKernel | Overlap]:
    """All of a file, or a TaskError that names the line."""
    entries: list[ExportedKernel | Overlap] = []
    count = None
    lines = _lines(path)
    _check_header(path, next(lines, (0, ""))[1])
    for number, text in lines:
        try:
            line = _Line.model_validate_json(text)
        except ValidationError as error:
            raise TaskError(f"{path}, line {number}: {first_problem(error)}") from None
        if count is not None:
            raise TaskError(f"{path}, line {number}: there is more after the count. Import each export by itself")
        if sum(part is not None for part in (line.kernel, line.overlap, line.count)) != 1:
            raise TaskError(f"{path}, line {number}: expected one kernel, one overlap, or the count")
        count = line.count
        entries += filter(None, (line.kernel, line.overlap))
    if count != len(entries):
        said = "has no count at its end" if count is None else f"should hold {count} entries and holds {len(entries)}"
        raise TaskError(f"{path} is incomplete: it {said}")
    return entries


def import_entries(memory: Memory, entries: list[ExportedKernel | Overlap]) -> Counts:
    """In one transaction. Nothing that the store already holds is changed."""
    kernels = with_code = overlaps = 0
    now = time.time()
    with memory.connect() as db:
        for entry in entries:
            if isinstance(entry, Overlap):
                overlaps += rows.put_overlap(db, entry.model_copy(update={"imported": True}), now)
                continue
            key = rows.put_problem(db, entry.problem, imported=True)
            fields = entry.model_dump(include={"id", "strategy", "knobs", "moves", "library"})
            if rows.put_candidate(db, key, Candidate(origin="memory", imported=True, **fields), entry.source or ""):
                times = entry.model_dump(include={"stage", "time_us", "baseline_us"})
                claim = Measurement(candidate=entry.id, outcome="accepted", **times)
                rows.put_measurement(db, key, claim, "imported", now, imported=True)
                kernels, with_code = kernels + 1, with_code + (entry.source is not None)
    return Counts(kernels, with_code, overlaps, len(entries) - kernels - overlaps)


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    try:
        if path.exists() and not path.is_file():
            raise TaskError(f"{path} is not a file")
        if path.stat().st_size > MOST_BYTES:
            raise TaskError(f"{path} is over {MOST_BYTES >> 20} MiB. Export it in parts, with --task or --hardware")
        with path.open(encoding="utf-8-sig") as file:
            for number, line in enumerate(iter(lambda: file.readline(MOST_LINE_CHARACTERS + 1), ""), 1):
                if len(line) > MOST_LINE_CHARACTERS:
                    raise TaskError(f"{path}, line {number}: it has over {MOST_LINE_CHARACTERS} characters")
                if line.strip():
                    yield number, line
    except OSError as error:
        raise TaskError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise TaskError(f"{path} is not UTF-8 text. `hotloop memory export` writes the file to import") from None


def _check_header(path: Path, text: str) -> None:
    try:
        header = _Header.model_validate_json(text)
    except ValidationError:
        header_line = json.dumps({"format": FORMAT, "version": VERSION})
        raise TaskError(f"{path} does not start with {header_line}, as `hotloop memory export` writes") from None
    if header.version != VERSION:
        raise TaskError(f"{path} is of version {header.version}, and this hotloop reads version {VERSION}")
