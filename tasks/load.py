"""From what a user types to tasks: our own suites, files and folders."""

import difflib
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hotloop.tasks.capture.registrations import registering_copies
from hotloop.tasks.dims import parse_dims
from hotloop.tasks.errors import TaskError
from hotloop.tasks.formats import definitions
from hotloop.tasks.formats.bundle import read_program
from hotloop.tasks.formats.files import read_bytes
from hotloop.tasks.formats.inputs import autocast_dtype, float_dtype, parse_inputs
from hotloop.tasks.suites import SUITE, WORKLOADS, is_ours, suite_names, suite_source
from hotloop.tasks.task import Task


def load_task(
    spec: str | os.PathLike[str],
    *,
    device: str,
    inputs: Sequence[str] = (),
    dtype: str | None = None,
    mode: str | None = None,
    size: str | None = None,
    dims: Sequence[str] = (),
    program: str | None = None,
    backward: bool = False,
    autocast: str | None = None,
) -> Task:
    """Read a task, and run it once on shapes alone. `size` (tiny, cpu or cuda) is for our own tasks.

    `spec` is one of our tasks, a KernelBench file, `file.py:name`, or a JSON definition with an optional `#workload`.
    `program` is a Python file as `read_program` gave it, for a machine that lacks the file.
    """
    spec, device = os.fspath(spec), device.partition(":")[0]
    varying = parse_dims(dims)
    expressions = parse_inputs(inputs, [dim.name for dim in varying])
    options = checked_options(device, dtype, mode, autocast)
    file, name = _split(spec)
    if expressions and name is None and file.suffix != ".py":
        if not is_ours(spec) and not definitions.is_definition(spec):
            raise TaskError(f"{spec}: no such Python file; --input goes with file.py:name")
        raise TaskError(f"{spec} has its own inputs; --input goes with file.py:name")

    if is_ours(spec):
        task = Task(name=spec, source=suite_source(spec, size or device))
    elif definitions.is_definition(spec):
        task = definitions.read_task(spec)
    else:
        task = _python_task(file, name, expressions, program)

    from hotloop.tasks.rehearse import rehearse

    task = task.model_copy(update=options)
    if varying:
        from hotloop.tasks.axes import observed

        task = observed(task.sized(varying))
        rehearse(
            task.sized(tuple(dim.at(dim.low) for dim in task.dims)), backward
        )  # it must take the smallest sizes too
    return rehearse(task, backward)


def checked_options(device: str, dtype: str | None, mode: str | None, autocast: str | None = None) -> dict[str, Any]:
    if device not in ("cpu", "cuda"):
        raise TaskError(f"there is no device {device!r}; choose cpu or cuda")
    if mode not in (None, "train", "eval"):
        raise TaskError(f"there is no mode {mode!r}; choose train or eval")
    cast = autocast_dtype(autocast) if autocast else None
    return {"device": device, "dtype": float_dtype(dtype) if dtype else None, "mode": mode, "autocast": cast}


def expand(folder_or_suite: str | os.PathLike[str]) -> list[str]:
    """The specs of our suites, of a folder and those below it, or of a definition's workloads, in natural order."""
    spec = os.fspath(folder_or_suite)
    folder = Path(os.path.expanduser(spec))
    if not os.path.isdir(folder):
        if names := suite_names(spec):
            return names
        if definitions.is_definition(spec):
            return definitions.workload_specs(spec)
        if is_ours(spec) or os.path.isfile(_split(spec)[0]):
            return [spec]
        raise TaskError(f"{spec}: no such folder; our own ops are called {SUITE!r}, and our workloads {WORKLOADS!r}")
    files = sorted((path for path in folder.rglob("*") if _is_visible(path.relative_to(folder))), key=natural_order)
    described = [path for path in files if path.suffix == ".json" and definitions.is_definition_file(path)]
    specs = [spec for path in described for spec in definitions.workload_specs(str(path))]
    homes = {path.parent for path in described}  # a reference.py or kernel.py lies beside a definition
    specs += _without_helpers([path for path in files if path.suffix == ".py" and path.parent not in homes])
    if not specs:
        raise TaskError(f"{spec} holds no task: no Python file and no definition")
    return specs


def _split(spec: str) -> tuple[Path, str | None]:
    file, colon, name = spec.rpartition(":")
    if colon and not os.path.exists(spec) and (file.endswith(".py") or os.path.isfile(file)):
        return Path(os.path.expanduser(file)), name
    return Path(os.path.expanduser(spec)), None


def _python_task(file: Path, name: str | None, inputs: dict[str, str], program: str | None) -> Task:
    if os.path.isdir(file):
        raise TaskError(f"{file} is a folder; name one task in it, or use `hotloop batch`")
    if program is None and not file.suffix and not os.path.exists(file):
        _refuse_near_ours(file)
    label = file.stem if name is None else f"{file.stem}.{name}"
    source = registering_copies(read_program(file) if program is None else program)
    task = Task(name=label, source=source, path=str(file.absolute()))
    if name is not None or inputs:
        from hotloop.tasks.formats.named import adapt

        return adapt(task, "Model" if name is None else name, inputs)
    namespace = vars(task.namespace())
    if not callable(namespace.get("Model")):
        raise TaskError(f"{file} defines no Model; to optimise something else in it, name it as {file}:name")
    if not callable(namespace.get("get_inputs")):
        raise TaskError(f"{file} defines no get_inputs(); add it, or describe each like --input 'x=f32[64,128]'")
    return task if "get_init_inputs" in namespace else task.model_copy(update={"get_init_inputs": None})


def _refuse_near_ours(spec: Path) -> None:
    if group := suite_names(str(spec)):
        raise TaskError(f"{spec} holds {len(group)} tasks; name one, such as {group[0]}, or use `hotloop batch`")
    if names := suite_names(spec.parts[0] if len(spec.parts) > 1 else SUITE):
        close = difflib.get_close_matches(str(spec), names) or names
        raise TaskError(f"{spec}: no such file, and no op of ours; did you mean {', '.join(close)}?")


def _is_visible(path: Path) -> bool:
    return not any(part.startswith((".", "__")) for part in path.parts)


def natural_order(path: Path | str) -> list[str | int]:
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", str(path)))]


def _without_helpers(files: list[Path]) -> list[str]:
    """Leave out a file only if it has no inputs and another imports it, so that a broken task is still reported."""
    imported, has_inputs = set(), set()
    for path in files:
        try:
            text = read_bytes(path).decode(errors="replace")
        except TaskError:
            continue
        for line in re.findall(r"^\W*(?:from|import)\s(.*)", text, re.MULTILINE):
            imported |= set(re.findall(r"\w+", line))
        if "get_inputs" in text:
            has_inputs.add(path)
    return [str(path) for path in files if path in has_inputs or path.stem not in imported]
