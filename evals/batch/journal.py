"""A batch's list of jobs, and its record of the finished ones."""

import hashlib
import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from hotloop.agents.llm.sources import AWAITING, reply_path
from hotloop.agents.search.folders import folder_name
from hotloop.agents.search.options import BUDGETS, Options
from hotloop.agents.search.result import Result
from hotloop.evals.leaderboard import snapshots
from hotloop.memory.files import append, write_whole
from hotloop.tasks import TaskError, expand, suite_names
from hotloop.tasks.formats import definitions
from hotloop.tasks.formats.bundle import read_program
from hotloop.tasks.suite import suite_source

Agent = Literal["hotloop", "plain", "kernels"]  # our search; the generate-and-retry control; another tool's kernels


@dataclass(frozen=True)
class Job:
    spec: str
    name: str
    key: str  # names the job's folder, and changes when the task's file does
    kernel: str | None = None  # another tool's, as text


def list_jobs(sources: Sequence[str], only: Sequence[str], skip: Sequence[str], shard: str | None) -> list[Job]:
    """The tasks that match some `only` pattern and no `skip` pattern; of those, every Nth from the Ith for "I/N"."""
    jobs = list({job.key: job for source in sources for job in map(_job, expand(source))}.values())
    chosen = [job for job in jobs if (not only or _matches(job, only)) and not _matches(job, skip)]
    if not chosen:
        raise TaskError(f"--only and --skip leave none of the {len(jobs)} tasks in {', '.join(sources)}")
    if shard is None:
        return chosen
    parts = re.fullmatch(r"(\d+)/(\d+)", shard)
    if not parts or not 1 <= int(parts[1]) <= int(parts[2]):
        raise TaskError(f"--shard is {shard!r}: write I/N with I from 1 to N, such as 2/4")
    return chosen[int(parts[1]) - 1 :: int(parts[2])]


def _job(spec: str) -> Job:
    """A spec is the name of an op of ours, or a file that `:name` or `#workload` may follow."""
    name, identity = spec, spec
    if spec in suite_names():
        identity += suite_source(spec, "cpu") + suite_source(spec, "cuda")
    elif text := next(filter(os.path.isfile, (spec, spec.rpartition(":")[0], spec.rpartition("#")[0])), None):
        file, part = Path(text).absolute(), spec.removeprefix(text)
        name = f"{file.parent.resolve().name}/{file.stem}{part}"
        identity = f"{file.resolve()}{part}{_contents(spec, file)}"
    name = os.fsencode(name).decode(errors="replace")
    return Job(spec, name, f"{folder_name(name)}-{hashlib.sha256(os.fsencode(identity)).hexdigest()[:8]}")


def _contents(spec: str, file: Path) -> str:
    """With the neighbours that it imports, or its workload. Nothing is run: a task's code may kill its process."""
    try:
        return definitions.read_task(spec).hash if definitions.is_definition(spec) else read_program(file)
    except TaskError:
        return ""  # its lane will report the cause


def _matches(job: Job, patterns: Sequence[str]) -> bool:
    """A pattern is a glob over `folder/name` or `name`, or the number that the name starts with."""
    short = job.name.rpartition("/")[2]
    globs = [part.strip().lower().removesuffix(".py") for pattern in patterns for part in pattern.split(",")]
    globs += [f"{glob}_*" for glob in globs if re.search(r"(^|/)\d+$", glob)]
    return any(fnmatchcase(text.lower(), glob) for text in (job.name, short) for glob in globs)


class _Entry(BaseModel):
    version: Literal[1] = 1
    key: str
    budgets: dict[str, float | None]
    result: Result


class Journal:
    """One line for each finished job, written by one process. The last line for a job stands, so none counts twice."""

    def __init__(self, folder: Path, options: Options, agent: Agent) -> None:
        self._path = folder / "journal.jsonl"
        self._budgets = {name: getattr(options, name) for name in BUDGETS}
        self._entries: dict[str, _Entry] = {}
        self.starting_memory = _claim(folder / "batch.json", options, agent)
        with self._path.open("a+b") as file:
            file.seek(0)
            whole = 0
            for number, line in enumerate(file, 1):
                if line.endswith(b"\n"):
                    self._read(line, number)
                    whole += len(line)
            file.truncate(whole)  # a kill may have cut the last line short

    def result(self, job: Job) -> Result | None:
        entry = self._entries.get(job.key)
        return entry.result if entry else None

    def is_done(self, job: Job) -> bool:
        """A job that was cut short goes on if it now can: with a working key, a reply, or another budget."""
        entry = self._entries.get(job.key)
        if entry is None or entry.result.stop_reason in ("interrupted", "model_refused"):
            return False
        if entry.result.stop_reason == AWAITING:
            return all(
                prompt.exists() and not reply_path(prompt).exists() for prompt in map(Path, entry.result.prompts)
            )
        return entry.result.stop_reason not in BUDGETS or entry.budgets == self._budgets

    def record(self, job: Job, result: Result) -> None:
        entry = _Entry(key=job.key, budgets=self._budgets, result=result)
        append(self._path, entry.model_dump_json().encode() + b"\n", sync=True)
        self._entries[job.key] = entry

    def _read(self, line: bytes, number: int) -> None:
        try:
            entry = _Entry.model_validate_json(line)
        except ValidationError as error:
            problem = error.errors()[0]["msg"]
            raise TaskError(f"{self._path}, line {number}: {problem}. Delete the line to run its task again") from None
        self._entries[entry.key] = entry


def _claim(path: Path, options: Options, agent: Agent) -> str | None:
    """Results under different settings never share a folder, or a mean. Returns what memory held at the first start."""
    wanted = json.loads(json.dumps({"version": 1, "agent": agent, **options.identity()}))
    if not path.exists():
        write_whole(path, json.dumps(wanted | {"starting_memory": snapshots.describe(options.memory)}, indent=2))
    try:
        found = json.loads(path.read_bytes())
    except ValueError as error:
        raise TaskError(f"cannot read {path}: {error}") from None
    changed = [f"{name} {found.get(name)}, not {value}" for name, value in wanted.items() if found.get(name) != value]
    if changed:
        raise TaskError(f"{path.parent} holds a batch with {'; '.join(changed)}. Pass another --out")
    return found.get("starting_memory")
