"""Runs unchanged PyTorch code with its collectives overlapped.

Two things happen to the operators as they pass. A collective moves to its own stream, and is waited for only when its
memory is next used. And a matmul or an all-gather is held back for one step, to see whether its partner follows: the
two then run as a pipeline.
"""

import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch._C._distributed_c10d import FakeWork
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from hotloop.tools.overlap.runtime.operations import Collective, Product, as_collective, as_product
from hotloop.tools.overlap.runtime.pipelines import (
    all_gather_matmul,
    matmul_all_reduce,
    matmul_reduce_scatter,
    restore_rank_order,
)
from hotloop.tools.overlap.runtime.strategy import OverlapStrategy
from hotloop.tools.overlap.runtime.streams import CudaStreams, Streams, Wait

Matmul = Callable[[Product, OverlapStrategy], None]

_PIPELINES = {"all_reduce": matmul_all_reduce, "reduce_scatter": matmul_reduce_scatter, "all_gather": all_gather_matmul}
_READS_NO_VALUES = {
    *("aten::_unsafe_view", "aten::empty_like", "aten::zeros_like", "aten::new_empty", "aten::new_zeros"),
    *("_c10d_functional::wait_tensor", "_c10d_functional::_wrap_tensor_autograd"),
}
_RAW_ACCESS = {
    *(Tensor.data_ptr, Tensor.untyped_storage, Tensor.storage, Tensor.numpy, Tensor.tolist, Tensor.__array__),
    *(Tensor.__dlpack__, Tensor.__repr__, Tensor.__deepcopy__, Tensor.__reduce_ex__),
    Tensor.__cuda_array_interface__.__get__,
}


class _Flight(NamedTuple):
    storages: set[UntypedStorage]  # what the collectives read or write, which this also keeps from being freed
    waits: list[Wait]


class _ChunkOrder(NamedTuple):
    """Where a pipeline left a matrix in its own order. It holds no reference, so an unread matrix is simply freed."""

    dtype: torch.dtype
    offset: int
    shape: torch.Size
    ranks: int
    blocks: Sequence[slice]

    def restore(self, storage: UntypedStorage) -> None:
        matrix = torch.empty(0, dtype=self.dtype, device=storage.device)
        matrix.set_(storage, self.offset, self.shape, (self.shape[1], 1))
        restore_rank_order(matrix, self.ranks, self.blocks)


class Scheduler(TorchDispatchMode):
    def __init__(self, strategy: OverlapStrategy, matmul: Matmul, device: str) -> None:
        super().__init__()
        self._strategy = strategy
        self._matmul = matmul
        self._device = torch.device("cuda", torch.cuda.current_device()) if device == "cuda" else torch.device(device)
        self.streams = CudaStreams(strategy) if device == "cuda" else Streams()
        self._held: Product | Collective | None = None
        self._flights: list[_Flight] = []
        self._chunk_order: weakref.WeakKeyDictionary[UntypedStorage, _ChunkOrder] = weakref.WeakKeyDictionary()

    @contextmanager
    def running(self) -> Iterator[None]:
        """At the end, all work is ordered before what the caller's stream does next."""
        try:
            with _RawAccess(), self:
                yield
        finally:
            self._settle_all()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.name(), kwargs or {}
        if any(kind is not Tensor for kind in types):
            return NotImplemented  # the subclass unwraps itself, and its operators come back here
        if _hides_operators(func):
            with self:
                return func.decompose(*args, **kwargs)
        if func.is_view or name in _READS_NO_VALUES:
            return func(*args, **kwargs)
        self.streams.require_main()
        if "c10d" in func.namespace:
            collective = as_collective(name, args)
            if collective and collective.source.device == self._device:
                self._take_collective(collective)
                return _as_returned(name, collective)
            self._settle_all()
        elif (product := as_product(name, args, kwargs)) and product.x.device == self._device:
            self._take_product(product)
            return product.out
        elif tensors := [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]:
            if all(tensor.layout == torch.strided for tensor in tensors):
                self._release()
                self._settle(tensors)
            else:
                self._settle_all()
        return func(*args, **kwargs)

    def row_blocks(self, collective: Collective, rows: int) -> Sequence[slice]:
        return self._strategy.row_blocks(rows, gathered=collective.kind == "all_gather")

    def _take_product(self, product: Product) -> None:
        held = self._held
        if isinstance(held, Collective) and _gathers_for(held, product):
            self._held = None
            self._settle(product.operands)
            self._pipeline(product, held)
            return
        self._release()
        self._settle(product.operands)
        self._held = product

    def _take_collective(self, collective: Collective) -> None:
        held = self._held
        if isinstance(held, Product) and _reduces(collective, held):
            self._held = None
            self._settle(collective.tensors)
            self._pipeline(held, collective)
            return
        # A collective that has nothing to do with the held matmul overtakes it, and so runs beside it.
        if not isinstance(held, Product) or _share(collective.tensors, [*held.operands, held.out]):
            self._release()
        self._settle(collective.tensors)
        if collective.kind == "all_gather" and self._strategy.chunks > 1 and self._held is None:
            self._held = collective
        else:
            self._send(collective)
            self._release()

    def _pipeline(self, product: Product, collective: Collective) -> None:
        ranks = 1 if collective.kind == "all_reduce" else collective.group.size()
        blocks = self.row_blocks(collective, len(product.x) // ranks)
        self.streams.fork()
        try:
            waits = _PIPELINES[collective.kind](product, collective, blocks, self._multiply, self.streams)
        finally:
            self.streams.join()
        if waits:
            self._flights.append(_Flight(_storages(collective.tensors), waits))
        if ranks > 1 and len(blocks) > 1:
            matrix = product.x if collective.kind == "all_gather" else product.out
            order = _ChunkOrder(matrix.dtype, int(matrix.storage_offset()), matrix.shape, ranks, blocks)
            self._chunk_order[matrix.untyped_storage()] = order

    def _multiply(self, product: Product, alone: bool = False) -> None:
        """SMs are reserved only while a collective may want them."""
        idle = alone and self._strategy.reserved_sms and not self._flights
        self._matmul(product, self._strategy._replace(reserved_sms=0) if idle else self._strategy)

    def _send(self, collective: Collective) -> None:
        self._flights.append(_Flight(_storages(collective.tensors), [self.streams.send(collective)]))

    def _release(self) -> None:
        """No partner came for what was held."""
        held, self._held = self._held, None
        if isinstance(held, Collective):
            self._send(held)
        elif held and self._flights:
            self._multiply(held)
        elif held:
            held.run()

    def _settle(self, tensors: Iterable[Tensor]) -> None:
        """Makes these tensors safe to read and to write."""
        if self._flights or self._chunk_order:
            storages = _storages(tensors)
            self._land(lambda flight: not flight.storages.isdisjoint(storages))
            self._restore(storages)

    def _settle_all(self) -> None:
        self._release()
        self._land(lambda flight: True)
        self._restore(list(self._chunk_order))

    def _land(self, needed: Callable[[_Flight], bool]) -> None:
        for flight in filter(needed, self._flights):
            for wait in flight.waits:
                wait()
        self._flights = [flight for flight in self._flights if not needed(flight)]

    def _restore(self, storages: Iterable[UntypedStorage]) -> None:
        for storage in storages:
            if order := self._chunk_order.pop(storage, None):
                order.restore(storage)


class _RawAccess(TorchFunctionMode):
    """Triton, NumPy and ctypes reach a tensor's memory with no operator. An empty copy first makes the memory ready."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _RAW_ACCESS and type(args[0]) in (Tensor, torch.nn.Parameter) and args[0].layout == torch.strided:
            args[0].as_strided((0,), (1,)).clone()
        return func(*args, **(kwargs or {}))


@functools.cache
def _hides_operators(func: Any) -> bool:
    """In inference mode these arrive whole: a matmul inside `linear`, or a copy inside `reshape`."""
    composite = torch._C._dispatch_has_kernel_for_dispatch_key
    wanted = func.is_view or func.name() in ("aten::linear", "aten::matmul")
    return wanted and composite(func.name(), torch._C.DispatchKey.CompositeImplicitAutograd)


def _as_returned(name: str, collective: Collective) -> Any:
    """The caller's own wait has nothing left to do."""
    if not name.startswith("c10d::"):
        return collective.target
    return [collective.target] if collective.kind == "all_reduce" else collective.target, FakeWork().boxed()


def _reduces(collective: Collective, product: Product) -> bool:
    """Whether it reduces the whole of the product, and into memory that later chunks do not need."""
    if collective.kind == "all_gather" or not _is_all_of(collective.source, product.out):
        return False
    if collective.kind == "reduce_scatter" and not _splits(product.out, collective.target, collective):
        return False
    return not _share([collective.target], product.operands)


def _gathers_for(gather: Collective, product: Product) -> bool:
    x, *others = product.operands
    return _is_all_of(gather.target, x) and _splits(x, gather.source, gather) and not _share([gather.target], others)


def _splits(matrix: Tensor, shard: Tensor, collective: Collective) -> bool:
    """Whether each rank's shard is whole rows of the matrix, in other memory."""
    ranks = collective.group.size()
    even = len(matrix) % ranks == 0 and shard.numel() * ranks == matrix.numel()
    return even and shard.dtype == matrix.dtype and not _share([shard], [matrix])


def _is_all_of(tensor: Tensor, matrix: Tensor) -> bool:
    same_span = tensor.storage_offset() == matrix.storage_offset() and tensor.numel() == matrix.numel()
    return same_span and tensor.dtype == matrix.dtype and matrix.is_contiguous() and _share([tensor], [matrix])


def _share(some: Iterable[Tensor], others: Iterable[Tensor]) -> bool:
    return not _storages(some).isdisjoint(_storages(others))


def _storages(tensors: Iterable[Tensor]) -> set[UntypedStorage]:
    return {tensor.untyped_storage() for tensor in tensors}
