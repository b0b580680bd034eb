"""Watches one call of a module, to learn what can be overlapped and to time its two halves apart."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from hotloop.tools.overlap.messages import Site
from hotloop.tools.overlap.runtime.operations import Collective, Product, as_collective, as_product, library_matmul
from hotloop.tools.overlap.runtime.scheduler import Scheduler
from hotloop.tools.overlap.runtime.strategy import OverlapStrategy


class OperatorLog(TorchDispatchMode):
    """Keeps every operator with its real arguments. One that writes gets copies, so that replays do not add up."""

    def __init__(self, device: str) -> None:
        super().__init__()
        self._device = device
        self._compute: list[Callable[[], object]] = []
        self.collectives: list[Collective] = []
        self.products: list[Product] = []
        self.other_collectives: set[str] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.name(), kwargs or {}
        if any(kind is not Tensor for kind in types):
            return NotImplemented
        if "c10d" in func.namespace:
            self._note_collective(name, args)
        elif not func.is_view:
            kept = tree_map_only(Tensor, Tensor.clone, (args, kwargs)) if func._schema.is_mutable else (args, kwargs)
            self._compute.append(partial(func, *kept[0], **kept[1]))
            if (product := as_product(name, args, kwargs)) and product.x.device.type == self._device:
                self.products.append(product)
        return func(*args, **kwargs)

    def compute_alone(self) -> None:
        for operator in self._compute:
            operator()

    def communication_alone(self) -> None:
        for collective in self.collectives:
            collective.run()

    def _note_collective(self, name: str, args: Any) -> None:
        collective = as_collective(name, args)
        if collective and collective.source.device.type == self._device:
            target = collective.target.clone()
            source = target if collective.kind == "all_reduce" else collective.source.clone()
            self.collectives.append(collective._replace(source=source, target=target))
        elif "wait_tensor" not in name and "_wrap_" not in name:
            self.other_collectives.add(name.partition("::")[2].strip("_"))


class SiteFinder(Scheduler):
    """Notes each pipeline and runs it as one chunk, which is safe even if the ranks do not agree on them."""

    def __init__(self, device: str) -> None:
        super().__init__(OverlapStrategy(chunks=2), library_matmul, device)
        self.sites: list[Site] = []
        self._seen = 0

    def _take_collective(self, collective: Collective) -> None:
        self._seen += 1
        super()._take_collective(collective)

    def row_blocks(self, collective: Collective, rows: int) -> Sequence[slice]:
        self.sites.append(Site(position=self._seen, kind=collective.kind, rows=rows))
        return [slice(0, rows)]
