"""A batch's list of jobs: its tasks, and the kernels that another tool wrote for them."""

import hashlib
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Literal

from hotloop.agents.search.folders import folder_name
from hotloop.tasks import TaskError, expand, is_ours
from hotloop.tasks.formats import definitions
from hotloop.tasks.formats.bundle import read_program
from hotloop.tasks.formats.files import read_bytes
from hotloop.tasks.suites import suite_source

# Our search; the generate-and-retry control; another tool's kernels; our search, then a race beside libraries.
Agent = Literal["hotloop", "plain", "kernels", "raced"]

_PROBLEM = re.compile(r"level(\d+)/(\d+)_")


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
    """A spec is the name of a task of ours, or a file that `:name` or `#workload` may follow."""
    name, identity = spec, spec
    if is_ours(spec):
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


def with_kernels(jobs: Sequence[Job], folder: Path) -> list[Job]:
    """Only the code is read. A job's key then changes with its kernel too, and a task that has none will fail."""
    if not folder.is_dir():
        raise TaskError(f"{folder}: no such folder of kernels")
    files = defaultdict(list)
    for path in sorted(folder.rglob("*.py")):
        files[path.name].append(path)
    paired = [_pair(job, files[_kernel_name(job)]) for job in jobs]
    if jobs and all(job.kernel is None for job in paired):
        raise TaskError(f"{folder} has no kernel for any task: for {jobs[0].name}, expected {_kernel_name(jobs[0])}")
    return paired


def _kernel_name(job: Job) -> str:
    """KernelBench scores only sample 0. A task from elsewhere has a kernel of its own name."""
    if problem := _PROBLEM.match(job.name):
        return f"level_{int(problem[1])}_problem_{int(problem[2])}_sample_0_kernel.py"
    return f"{job.name.rpartition('/')[2]}.py"


def _pair(job: Job, paths: Sequence[Path]) -> Job:
    if not paths:
        return job
    if len(paths) > 1:
        raise TaskError(f"{job.name} has two kernels, {paths[0]} and {paths[1]}: name the folder of one run")
    # A byte that is not UTF-8 costs its own kernel at most, and nothing if it is in a comment.
    kernel = re.sub(r"\r\n?", "\n", read_bytes(paths[0]).decode("utf-8-sig", errors="replace"))
    return replace(job, key=f"{job.key}-{hashlib.sha256(kernel.encode()).hexdigest()[:6]}", kernel=kernel)
