"""A batch's record of its finished jobs."""

import json
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from hotloop.agents.llm.sources import AWAITING, reply_path
from hotloop.agents.search.options import BUDGETS, Options
from hotloop.agents.search.result import Result
from hotloop.evals.batch import snapshots
from hotloop.evals.batch.jobs import Agent, Job
from hotloop.memory.files import append, write_whole
from hotloop.tasks import TaskError


class _Finished(BaseModel):
    version: Literal[1] = 1
    key: str
    budgets: dict[str, float | None]
    result: Result


class Journal:
    """One line for each finished job, written by one process. The last line for a job stands, so none counts twice."""

    def __init__(self, folder: Path, options: Options, agent: Agent) -> None:
        self._path = folder / "journal.jsonl"
        self._budgets = {name: getattr(options, name) for name in BUDGETS}
        self._entries: dict[str, _Finished] = {}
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
        entry = _Finished(key=job.key, budgets=self._budgets, result=result)
        append(self._path, entry.model_dump_json().encode() + b"\n", sync=True)
        self._entries[job.key] = entry

    def _read(self, line: bytes, number: int) -> None:
        try:
            entry = _Finished.model_validate_json(line)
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
    wanted |= {"cuda_graphs": options.cuda_graphs or None}  # which the identity leaves out when it is off
    changed = [f"{name} {found.get(name)}, not {value}" for name, value in wanted.items() if found.get(name) != value]
    if changed:
        raise TaskError(f"{path.parent} holds a batch with {'; '.join(changed)}. Pass another --out")
    return found.get("starting_memory")
