"""Tensors that the judge owns and a worker maps, with no copy and no pickle."""

import fcntl
import mmap
import os
import tempfile
from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor

from hotloop.tools.judge.nvidia import driver
from hotloop.tools.judge.results import Report

PAGE = 4096  # the size of a guard, and of one entry of a fingerprint
POISON = 0xFF  # NaN in every float format, -1 in the signed integers


class Slot(Report):
    """The layout of one tensor."""

    name: str
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: str
    misalignment: int = 0  # in elements: a view that starts off a 16-byte boundary does so for the kernel too

    @classmethod
    def like(cls, name: str, tensor: Tensor) -> Self:
        misalignment = int(tensor.storage_offset()) % max(1, 16 // tensor.element_size())
        dtype = str(tensor.dtype).removeprefix("torch.")
        return cls(name=name, shape=tensor.shape, stride=tensor.stride(), dtype=dtype, misalignment=misalignment)

    @property
    def torch_dtype(self) -> torch.dtype:
        return getattr(torch, self.dtype)

    @property
    def nbytes(self) -> int:
        last = sum((size - 1) * step for size, step in zip(self.shape, self.stride, strict=True))
        return 0 if 0 in self.shape else (self.misalignment + last + 1) * self.torch_dtype.itemsize

    def over(self, storage: torch.UntypedStorage) -> Tensor:
        blank = torch.empty(0, dtype=self.torch_dtype, device=storage.device)
        return blank.set_(storage, self.misalignment, self.shape, self.stride)


class Arena:
    """One allocation that holds a tensor for each slot, each between two guard pages.

    Without `fd` it is new, and poisoned. With one, it is a worker's view of the judge's arena.
    """

    def __init__(self, device: str, slots: Sequence[Slot], fd: int | None = None) -> None:
        self.slots = tuple(slots)
        self.pages: list[range] = []
        end = 0
        for slot in slots:
            self.pages.append(range(end + 1, end + 1 + -(-slot.nbytes // PAGE)))
            end = self.pages[-1].stop + 1
        self.size = max(end, 1) * PAGE
        self.fd = _allocate(device, self.size) if fd is None else fd
        self._address = driver.map_memory(self.fd, self.size) if device == "cuda" else None
        self._mapping = mmap.mmap(self.fd, self.size) if device == "cpu" else None
        self.bytes = self._view(0, self.size)
        # A storage each, or torch.compile would take the tensors for aliases of one another.
        self.tensors = [
            slot.over(self._view(pages.start * PAGE, max(slot.nbytes, 16)).untyped_storage())
            for slot, pages in zip(slots, self.pages, strict=True)
        ]
        if fd is None:
            self.poison()

    def _view(self, offset: int, size: int) -> Tensor:
        if self._address is None:
            return torch.frombuffer(self._mapping, dtype=torch.uint8, offset=offset, count=size)
        device = torch.device("cuda", torch.cuda.current_device())
        storage = torch._C._construct_storage_from_data_pointer(self._address + offset, device, size)
        return torch.empty(0, dtype=torch.uint8, device=device).set_(storage, 0, (size,), (1,))

    def poison(self) -> None:
        self.bytes.view(torch.int64).fill_(-1)

    def fingerprint(self) -> Tensor:
        """A checksum of each page, which spares a second copy of the inputs."""
        return self.bytes.view(torch.int64).view(-1, PAGE // 8).sum(1)

    def changed(self, fingerprint: Tensor) -> tuple[list[int], list[int]]:
        """Indices of the slots whose values differ from the fingerprint, and of those whose guards do."""
        differs = self.fingerprint() != fingerprint
        if not differs.any():
            return [], []
        differs = differs.cpu()
        values = [i for i, pages in enumerate(self.pages) if differs[pages.start : pages.stop].any()]
        guards = [i for i, pages in enumerate(self.pages) if differs[pages.start - 1] or differs[pages.stop]]
        return values, guards

    def close(self) -> None:
        """On a GPU, no tensor of the arena may be read after this."""
        self.tensors = []
        del self.bytes
        self._mapping = None
        if self._address is not None:
            driver.unmap_memory(self._address, self.size)
        os.close(self.fd)


def writable(tensor: Tensor) -> Tensor:
    """The tensor without its broadcast repeats, which torch refuses to write to."""
    return tensor[tuple(slice(0, 1) if step == 0 else slice(None) for step in tensor.stride())]


def write(target: Tensor, source: Tensor) -> None:
    target = writable(target)
    target.copy_(source[tuple(slice(0, size) for size in target.shape)])


def checksum(storage: torch.UntypedStorage) -> int:
    raw = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    whole = 0 if raw.data_ptr() % 8 else len(raw) // 8 * 8
    return int(raw[:whole].view(torch.int64).sum() + raw[whole:].sum())


def _allocate(device: str, size: int) -> int:
    if device == "cuda":
        return driver.allocate(size)
    if not hasattr(os, "memfd_create"):
        with tempfile.TemporaryFile() as file:
            file.truncate(size)
            return os.dup(file.fileno())
    fd = os.memfd_create("hotloop", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    os.ftruncate(fd, size)
    # A worker that shrank the file would kill the judge with a bus error.
    fcntl.fcntl(fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL)
    return fd
