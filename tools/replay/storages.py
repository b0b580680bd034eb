"""Whole storages in safetensors files, named by their content, so that a weight is stored once."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from hotloop.tasks import TaskError
from hotloop.tools.replay.recording import View, storage_path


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

    def save(self, folder: Path) -> list[str]:
        """Their bytes as they are now."""
        digests = []
        for storage in self._found.values():
            data = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
            data = data.to("cpu", copy=True)  # NumPy would freeze the size of the program's own storage
            digests.append(_digest(data))
            path = storage_path(folder, digests[-1])
            if not path.exists():
                path.parent.mkdir(exist_ok=True)
                save_file({"bytes": data}, partial := path.with_suffix(".partial"))
                partial.replace(path)
        return digests


def load(folder: Path, digests: Sequence[str], device: str) -> list[Tensor]:
    """Each storage as bytes."""
    storages = []
    for digest in digests:
        path = storage_path(folder, digest)
        try:
            data = load_file(path)["bytes"]
        except (OSError, SafetensorError, KeyError) as error:
            raise TaskError(f"{path} is damaged: {error}") from None
        if data.dtype != torch.uint8 or _digest(data) != digest:
            raise TaskError(f"{path} is damaged: its content does not have the hash that names it")
        storages.append(data.to(device, copy=True))
    return storages


def over(view: View, storages: Sequence[Tensor]) -> Tensor:
    dtype = getattr(torch, view.dtype, None)
    last = view.offset + sum((size - 1) * step for size, step in zip(view.shape, view.stride, strict=False))
    known = isinstance(dtype, torch.dtype) and view.storage < len(storages) and len(view.shape) == len(view.stride)
    if not (known and dtype and (0 in view.shape or (last + 1) * dtype.itemsize <= storages[view.storage].numel())):
        raise TaskError(f"the recording is damaged: the tensor ({view}) does not fit its storage")
    data = storages[view.storage]
    blank = torch.empty(0, dtype=dtype, device=data.device)
    return blank.set_(data.untyped_storage(), view.offset, view.shape, view.stride)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def in_words(tensors: Sequence[Tensor]) -> str:
    return ", ".join(f"{dtype_name(tensor.dtype)}{list(tensor.shape)}" for tensor in tensors)


def _digest(data: Tensor) -> str:
    return hashlib.sha256(data.numpy().data).hexdigest()[:32]
