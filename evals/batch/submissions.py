"""Pairs another tool's kernels with tasks. Only the code is read: that tool's verdicts and times count for nothing."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from hotloop.evals.batch.journal import Job
from hotloop.tasks import TaskError
from hotloop.tasks.formats.files import read_bytes

_PROBLEM = re.compile(r"level(\d+)/(\d+)_")


def with_kernels(jobs: Sequence[Job], folder: Path) -> list[Job]:
    """A job's key then changes with its kernel too. A task that has none will count as failed."""
    if not folder.is_dir():
        raise TaskError(f"{folder}: no such folder of kernels")
    files = defaultdict(list)
    for path in sorted(folder.rglob("*.py")):
        files[path.name].append(path)
    paired = [_pair(job, files[file_name(job)]) for job in jobs]
    if jobs and all(job.kernel is None for job in paired):
        raise TaskError(f"{folder} has no kernel for any task: for {jobs[0].name}, expected {file_name(jobs[0])}")
    return paired


def file_name(job: Job) -> str:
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
