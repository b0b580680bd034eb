"""The record of one judgement, with all that it takes to repeat it."""

import hashlib
import json
import os
import platform
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any, Literal, Self

import torch
from pydantic import Field, ValidationError

from hotloop.tasks import Task
from hotloop.tasks.errors import first_problem
from hotloop.tools.judge.buffers.shared import Slot
from hotloop.tools.judge.results import Baselines, Effort, JudgeError, Precision, Report, Strength, Verdict
from hotloop.tools.target import Device

MAX_FILE_BYTES = 16 << 20


class Certificate(Report):
    version: Literal[1] = 1
    issued: datetime = Field(default_factory=lambda: datetime.now(UTC))
    task: Task
    task_hash: str
    kernel: str  # in a saved certificate, relative to its folder
    kernel_hash: str  # SHA-256 of the text, without a byte-order mark and with plain newlines
    device: Device
    hardware: str
    versions: dict[str, str]
    sandbox: str
    precision: Precision
    effort: Effort
    seed: int  # of the weights, and of the inputs that baselines were chosen on
    case_seed: int  # drawn after the search ended
    frozen_weights: bool = False
    cuda_graphs: bool = False  # every time is that of a graph's replay
    mode: Literal["train", "eval", "mixed"] | None = None
    inputs: tuple[Slot, ...] = ()
    verdict: Verdict
    baselines: Baselines
    strength: Strength | None = None
    sanitized: tuple[str, ...] = ()  # the tools of compute-sanitizer that found nothing
    not_checked: tuple[str, ...]
    command: str = ""  # that judges it again, where `hotloop verify` cannot

    @classmethod
    def issue(
        cls, task: Task, path: Path | str, source: str, verdict: Verdict, not_checked: Sequence[str], **terms: Any
    ) -> Self:
        """For the kernel at `path`, whose text was `source` when it was judged."""
        return cls(
            task=task,
            task_hash=task.hash,
            kernel=str(Path(path).absolute()),
            kernel_hash=text_hash(source),
            versions=versions(terms["device"]),
            verdict=verdict,
            not_checked=(*_limits(task, verdict, terms.get("frozen_weights", False)), *not_checked),
            **terms,
        )

    def save(self, path: Path | str) -> None:
        """Names a copy of the kernel in the same folder, if there is one, so that the two can move together."""
        path = Path(path).absolute()
        beside = path.with_name(Path(self.kernel).name)
        copied = beside.is_file() and text_hash(read_text(beside)) == self.kernel_hash
        kernel = os.path.relpath(beside if copied else self.kernel, path.parent)
        draft = path.with_name(f".{path.name}.{os.getpid()}")
        draft.write_text(self.model_copy(update={"kernel": kernel}).model_dump_json(indent=2) + "\n", encoding="utf-8")
        draft.replace(path)

    @classmethod
    def load(cls, path: Path | str) -> Self:
        try:
            fields = json.loads(read_text(path))
            if isinstance(fields, dict) and fields.get("version", 1) != 1:
                raise JudgeError(f"{path} has version {fields['version']}; this hotloop reads version 1")
            certificate = cls.model_validate(fields)
        except ValidationError as error:
            raise JudgeError(f"{path} is not a certificate: {first_problem(error)}") from None
        except (ValueError, RecursionError) as error:
            raise JudgeError(f"{path} is not a certificate: {error}") from None
        kernel = os.path.normpath(Path(path).absolute().parent / certificate.kernel)
        return certificate.model_copy(update={"kernel": kernel})

    def check_hashes(self) -> None:
        if self.task.hash != self.task_hash:
            raise JudgeError("the task in the certificate was edited after it was issued")
        if text_hash(read_text(self.kernel)) != self.kernel_hash:
            raise JudgeError(f"{self.kernel} is not the kernel that was certified; judge it anew against its task")


def read_text(path: Path | str) -> str:
    try:
        if Path(path).stat().st_size > MAX_FILE_BYTES:
            raise JudgeError(f"{path} is larger than {MAX_FILE_BYTES >> 20} MiB")
        return Path(path).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise JudgeError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise JudgeError(f"{path} is not UTF-8 text") from None


def text_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def versions(device: str) -> dict[str, str]:
    found = {"python": platform.python_version(), "torch": str(torch.__version__)}
    for package in ("hotloop", "triton"):
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    if device == "cuda":
        found |= {"cuda": str(torch.version.cuda), "cudnn": str(torch.backends.cudnn.version())}
    return found


def _limits(task: Task, verdict: Verdict, frozen_weights: bool) -> list[str]:
    """What no verdict covers, and what this one does not."""
    notes = [
        "second derivatives" if task.gradients else "gradients",
        "other shapes, strides, dtypes, devices and modes",
        "NaN or infinity among redrawn inputs",
    ]
    if task.dims:
        notes.append("the sizes of its range that have no certificate of their own")
    if task.dropout:
        notes.append(f"{'alpha or recurrent dropout' if task.gradients else 'dropout'}, which was switched off")
    if task.seeded:
        notes.append("torch's own dropout masks and samples: the reference took the kernel's, which differ")
        notes.append("the accuracy of torch.compile as a baseline, since it draws random numbers of its own")
    if frozen_weights:
        notes.append("weights that change after the first call")
    if verdict.provisional:
        notes.append("anything on a GPU: Triton's interpreter hides races and TF32, and has no speed")
    return notes + [f"case '{case.name}': {case.note}" for case in verdict.cases if case.status == "skipped"]
