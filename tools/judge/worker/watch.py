"""One call under observation: poisoned and guarded allocations, and who wrote the result."""

from collections.abc import Iterable
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch._C._profiler import ProfilerConfig, ProfilerState, _ExperimentalConfig
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from hotloop.tools.judge.buffers.shared import PAGE, POISON, checksum

_BLANK = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
_OVERWRITES = {"copy_", "fill_", "zero_"}


def _tensors(tree: Any) -> list[Tensor]:
    plain = (Tensor, torch.nn.Parameter)
    leaves = (leaf for leaf in tree_leaves(tree) if type(leaf) in plain)
    return [leaf for leaf in leaves if leaf.layout == torch.strided and not leaf.is_meta and leaf.numel()]


class HostMemory:
    """The most that torch's allocator holds at once on a CPU, of what it allocates inside the block."""

    peak_bytes = 0

    def __enter__(self) -> None:
        config = ProfilerConfig(ProfilerState.CPU, False, True, False, False, False, _ExperimentalConfig())
        torch.autograd._enable_profiler_legacy(config)  # the newer one takes longer to start, and writes to stderr

    def __exit__(self, *error: object) -> None:
        threads: Any = torch.autograd._disable_profiler_legacy()
        changes = (event.cpu_memory_usage() for events in threads for event in events if event.kind() == "memory_alloc")
        self.peak_bytes = max(accumulate(changes, initial=0))


class Watch(TorchDispatchMode):
    """Memory from `torch.empty` and its kin comes full of NaN, between guards.

    With `trace`, it also follows the data: a storage that changes between two PyTorch calls was written by a custom
    kernel, and so is whatever PyTorch computes from it. A kernel that is never launched, or whose result is thrown
    away, therefore gets no credit.
    """

    supports_higher_order_operators = True

    def __init__(self, arguments: Iterable[Tensor], trace: bool) -> None:
        super().__init__()
        self._trace = trace
        self._checksums: dict[StorageWeakRef, int | None] = {}  # as PyTorch left each storage; None if it is custom
        self._guarded: list[tuple[StorageWeakRef, Tensor, list[int]]] = []
        self._overruns: list[str] = []
        if trace:
            for tensor in _tensors(list(arguments)):
                self._note(tensor, custom=False)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if isinstance(func, torch._ops.HigherOrderOperator):  # such as cond; it is not watched inside
            read = _tensors([args, kwargs]) if self._trace else []
            custom = any(self._is_custom(tensor, unknown=False) for tensor in read)
            result = func(*args, **kwargs)
            for tensor in _tensors(result) if self._trace else []:
                self._note(tensor, custom)
            return result
        name = func.overloadpacket.__name__
        if func.is_view or name == "set_":
            return func(*args, **kwargs)
        custom = self._trace and self._reads_custom(func, name, args, kwargs)
        result = func(*args, **kwargs)
        if name in _BLANK and result.numel() and not result.is_meta and not kwargs.get("pin_memory"):
            layout = (result.untyped_storage().nbytes(), result.dtype, result.device, result.shape, result.stride())
            del result
            result = self._guard(*layout)
        if self._trace:
            written = [args[0]] if func._schema.is_mutable and args else []
            for tensor in _tensors([result, written]):
                self._note(tensor, custom)
        return result

    def _reads_custom(self, func: Any, name: str, args: Any, kwargs: Any) -> bool:
        if func.namespace not in ("aten", "prims"):
            return True
        if name.endswith("_like") or name.startswith("new_"):
            return False
        replaced = name in _OVERWRITES and args[0].nbytes == args[0].untyped_storage().nbytes()
        read = [args[1:] if replaced else args, {key: value for key, value in kwargs.items() if key != "out"}]
        return any(self._is_custom(tensor, unknown=False) for tensor in _tensors(read))

    def _note(self, tensor: Tensor, custom: bool) -> None:
        storage = tensor.untyped_storage()
        self._checksums[StorageWeakRef(storage)] = None if custom else checksum(storage)

    def _is_custom(self, tensor: Tensor, unknown: bool) -> bool:
        storage = tensor.untyped_storage()
        if (key := StorageWeakRef(storage)) not in self._checksums:
            self._note(tensor, unknown)
        elif self._checksums[key] is not None and self._checksums[key] != checksum(storage):
            self._note(tensor, custom=True)
        return self._checksums[key] is None

    def _guard(self, size: int, dtype: torch.dtype, device: torch.device, shape: Any, stride: Any) -> Tensor:
        self._inspect(everything=False)
        block = torch.empty(size + 2 * PAGE, dtype=torch.uint8, device=device).fill_(POISON)
        storage = block.untyped_storage()[PAGE : PAGE + size]
        self._guarded.append((StorageWeakRef(storage), block, list(shape)))
        return torch.empty(0, dtype=dtype, device=device).set_(storage, 0, shape, stride)

    def _inspect(self, everything: bool) -> None:
        """Blocks are checked and let go as their tensors die, so that watching does not pile up memory."""
        alive = []
        for owner, block, shape in self._guarded:
            if not everything and not owner.expired():
                alive.append((owner, block, shape))
                continue
            before, after = (torch.stack([block[:PAGE], block[-PAGE:]]) != POISON).any(1).tolist()
            if before or after:
                self._overruns.append(f"{'past the end' if after else 'before the start'} of a tensor of shape {shape}")
        self._guarded = alive

    def overruns(self) -> list[str]:
        self._inspect(everything=True)
        return self._overruns

    def custom(self, results: Iterable[Tensor]) -> bool | None:
        return any(self._is_custom(tensor, unknown=True) for tensor in _tensors(list(results))) if self._trace else None
