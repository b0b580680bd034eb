"""Where forecasters live: the shipped ones in the package, and those that a user trains beside their memory."""

import hashlib
from collections.abc import Sequence
from importlib import resources
from pathlib import Path

from pydantic import ValidationError

from hotloop.agents.critic.learned import Learned
from hotloop.agents.critic.panel import Panel
from hotloop.agents.critic.record import read_entries, record_path
from hotloop.agents.critic.samples import Sample, by_task, from_rows, read_samples
from hotloop.memory.files import write_whole
from hotloop.memory.store import Memory
from hotloop.tasks import TaskError
from hotloop.tools.target import Device

SHIPPED = {"cpu": "critic-cpu.json", "cuda": "critic-h100.json"}
REMEMBERED = 1000  # the latest measurements, which a run learns from as it starts
MOST_TRAINING_ROWS = 50_000  # of memory
FEWEST_TRAINING_ROWS = 20


def trained_path(memory: Path, hardware: str) -> Path:
    return memory.with_name(f"{memory.name}.critic-{hashlib.sha256(hardware.encode()).hexdigest()[:8]}.json")


def shipped(device: Device) -> Learned:
    return Learned.model_validate_json((resources.files("hotloop.memory") / "data" / SHIPPED[device]).read_bytes())


def open_panel(hardware: str, device: Device, memory: Memory | None, run: str) -> Panel:
    """Without memory, only what is shipped counts."""
    if memory is None:
        return Panel(hardware, shipped(device))
    remembered = from_rows(memory.measurements(hardware, REMEMBERED, exact=True))
    record = [entry for entry in read_entries(record_path(memory.path), hardware) if entry.run != run]
    path = trained_path(memory.path, hardware)
    return Panel(hardware, _read(path) if path.exists() else shipped(device), remembered, record)


def read_tasks(files: Sequence[Path], memory: Path | None, hardware: str) -> list[list[Sample]]:
    """What to train on: the files' measurements or, without files, memory's. All are from one kind of hardware."""
    samples = [each for file in files for each in read_samples(file)]
    if not files and memory and memory.exists():
        samples = from_rows(Memory(memory).measurements(hardware, MOST_TRAINING_ROWS))
    tasks = [task for task in by_task(samples) if hardware.lower() in task[0].hardware.lower() and len(task) > 1]
    # One name can be part of another, as a GPU's is of the name for its times as CUDA graphs.
    tasks = [task for task in tasks if task[0].hardware.lower() == hardware.lower()] or tasks
    if len(names := sorted({task[0].hardware for task in tasks})) > 1:
        raise TaskError(f"these measurements are from {' and '.join(map(repr, names))}: choose one with --hardware")
    if (count := sum(map(len, tasks))) < FEWEST_TRAINING_ROWS:
        raise TaskError(
            f"training needs {FEWEST_TRAINING_ROWS} measured kernels of the compiler's, two or more to a task. "
            f"Found {count} in {', '.join(map(str, files)) or 'memory'}" + f" for {hardware!r}" * bool(hardware)
        )
    return tasks


def save(learned: Learned, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_whole(path, learned.model_dump_json(indent=1) + "\n")


def _read(path: Path) -> Learned:
    try:
        return Learned.model_validate_json(path.read_text(encoding="utf-8-sig"))
    except (OSError, UnicodeError, ValidationError):
        raise TaskError(
            f"{path} is not a forecaster that this hotloop can read. Delete it, or run `hotloop train critic` again"
        ) from None
