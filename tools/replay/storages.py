"""Whole storages in safetensors files, named by their content, so that a weight is stored once."""

import hashlib
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from hotloop.tasks import TaskError
from hotloop.tools.partition import dtype_name
from hotloop.tools.replay.recording import Instance, View, storage_path

THREADS = 8  # that hash, read and write


class Storages:
    """Numbers the storages of one call."""

    def __init__(self) -> None:
        self._found: dict[int, torch.UntypedStorage] = {}

    def view(self, tensor: Tensor) -> View:
        storage = tensor.untyped_storage()
        self._found.setdefault(storage.data_ptr(), storage)
        return View(
            storage=list(self._found).index(storage.data_ptr()),
            dtype=dtype_name(tensor.dtype),
            shape=tensor.shape,
            stride=tensor.stride(),
            offset=int(tensor.storage_offset()),
        )

    @property
    def nbytes(self) -> int:
        return sum(storage.nbytes() for storage in self._found.values())

    def save(self, folder: Path, known: Sequence[str] = ()) -> list[str]:
        """Their bytes as they are now. `known` are the digests of the first ones, if those cannot have changed."""
        with ThreadPoolExecutor(THREADS) as pool:
            written = []
            for storage in list(self._found.values())[len(known) :]:
                data = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
                # Copied on this thread, which has the program's stream. NumPy would freeze the storage's own size.
                written.append(pool.submit(_write, folder, data.to("cpu", copy=True)))
        return [*known, *(each.result() for each in written)]


def load(folder: Path, digests: Sequence[str], device: str) -> list[Tensor]:
    """Each storage as bytes."""
    with ThreadPoolExecutor(THREADS) as pool:
        return [data.to(device, copy=True) for data in pool.map(partial(_read, folder), digests)]


def inputs_of(folder: Path, instance: Instance, device: str) -> list[Tensor]:
    """A call's tensors as they were before it."""
    before = load(folder, instance.before, device)
    return [over(view, before) for view in instance.arguments.values() if isinstance(view, View)]


def homes_of(folder: Path, instance: Instance) -> list[Path]:
    """The file of each of those."""
    views = (view for view in instance.arguments.values() if isinstance(view, View))
    return [storage_path(folder, instance.before[view.storage]) for view in views]


def _write(folder: Path, data: Tensor) -> str:
    digest = _digest(data)
    path = storage_path(folder, digest)
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        save_file({"bytes": data}, unfinished := path.with_suffix(f".{threading.get_ident()}.partial"))
        unfinished.replace(path)
    return digest


def _read(folder: Path, digest: str) -> Tensor:
    path = storage_path(folder, digest)
    try:
        data = load_file(path)["bytes"]
    except (OSError, SafetensorError, KeyError) as error:
        raise TaskError(f"{path} is damaged: {error}") from None
    if data.dtype != torch.uint8 or _digest(data) != digest:
        raise TaskError(f"{path} is damaged: its content does not have the hash that names it")
    return data


def over(view: View, storages: Sequence[Tensor]) -> Tensor:
    dtype = getattr(torch, view.dtype, None)
    last = view.offset + sum((size - 1) * step for size, step in zip(view.shape, view.stride, strict=False))
    known = isinstance(dtype, torch.dtype) and view.storage < len(storages) and len(view.shape) == len(view.stride)
    if not (known and dtype and (0 in view.shape or (last + 1) * dtype.itemsize <= storages[view.storage].numel())):
        raise TaskError(f"the recording is damaged: the tensor ({view}) does not fit its storage")
    data = storages[view.storage]
    blank = torch.empty(0, dtype=dtype, device=data.device)
    return blank.set_(data.untyped_storage(), view.offset, view.shape, view.stride)


def in_words(tensors: Sequence[Tensor]) -> str:
    return ", ".join(f"{dtype_name(tensor.dtype)}{list(tensor.shape)}" for tensor in tensors)


def _digest(data: Tensor) -> str:
    return hashlib.sha256(data.numpy().data).hexdigest()[:32]
