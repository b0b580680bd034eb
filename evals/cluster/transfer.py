"""What travels between a batch's driver and a lane on another machine. They share no file system."""

import io
import zipfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hotloop.agents.search.options import Options
from hotloop.agents.search.result import Result
from hotloop.evals.batch.journal import Job
from hotloop.tasks import suite_names
from hotloop.tasks.formats import definitions
from hotloop.tasks.formats.bundle import read_program


@dataclass(frozen=True)
class Order:
    job: Job
    options: Options
    timeout_s: float
    contents: dict[str, Any]  # what stands in for the task's files
    folder: str  # the driver's paths, which the result will name
    log: str
    earlier: bytes  # the run's folder so far, to resume from


@dataclass(frozen=True)
class Delivery:
    result: Result | None  # None: Ctrl-C came before the task began
    folder: bytes
    memory: bytes = b""  # a store that holds only this task
    forecasts: bytes = b""  # what the task added to the critic's record
    log: bytes = b""


def order_for(job: Job, options: Options, timeout_s: float, folder: Path, log: Path) -> Order:
    """Reads the task, and runs none of it. Raises TaskError if it cannot be read."""
    contents: dict[str, Any] = {}
    if definitions.is_definition(job.spec):
        contents["task"] = definitions.read_task(job.spec).model_dump()
    elif job.spec not in suite_names():
        file = job.spec if Path(job.spec).is_file() else job.spec.rpartition(":")[0] or job.spec
        contents["program"] = read_program(Path(file).expanduser())
        job = replace(job, spec=str(Path(job.spec).expanduser().absolute()))
    return Order(job, options, timeout_s, contents, str(folder), str(log), pack(folder))


def pack(folder: Path) -> bytes:
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED, compresslevel=1, strict_timestamps=False) as archive:
        for path in sorted(folder.rglob("*")):
            if path.is_file() and not path.is_symlink() and not path.name.startswith("."):
                archive.write(path, path.relative_to(folder))
    return data.getvalue()


def unpack(data: bytes, folder: Path) -> None:
    for stale in folder.glob("*.sqlite-*"):  # an older database's write-ahead log would corrupt the new one
        stale.unlink()
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        archive.extractall(folder)  # it drops `..` and roots from names
