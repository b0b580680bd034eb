"""How traced tensors lie in memory, and which results share it with an argument, a weight or one another.

No question here makes the trace depend on a size that varies.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import is_non_overlapping_and_dense_or_false
from torch.fx.experimental.symbolic_shapes import statically_known_true as is_known
from torch.multiprocessing.reductions import StorageWeakRef

Number = Callable[[Any], str]  # Python for a size, which may be symbolic


def hint(size: Any) -> Any:
    """A size at the example's bounds, or None if it depends on data."""
    return size.node.hint if isinstance(size, torch.SymInt | torch.SymBool) else size


def is_fixed(tensor: Tensor, hints: bool = False) -> bool:
    sizes = (*tensor.shape, *tensor.stride(), tensor.storage_offset())
    return all(isinstance(hint(size) if hints else size, int) for size in sizes)


def is_dense(tensor: Tensor) -> bool:
    """No gaps, and no element seen twice."""
    shape, strides = ([*map(hint, part)] for part in (tensor.shape, tensor.stride()))
    return is_non_overlapping_and_dense_or_false(torch.empty_strided(shape, strides, device="meta"))


def overlaps(tensor: Tensor) -> bool:
    """Whether two indices may name one element."""
    span = 0
    for step, size in sorted(zip(map(hint, tensor.stride()), map(hint, tensor.shape), strict=True)):
        if size > 1 and step <= span:
            return True
        span += step * (size - 1)
    return False


def is_other_layout(example: Tensor, strides: tuple[int, ...]) -> bool:
    """Whether these strides differ from the example's, and a new tensor can have them."""
    shape = [*map(hint, example.shape)]
    if len(shape) != len(strides) or None in shape:
        return False
    like = torch.empty_strided(shape, strides, device="meta")
    differs = any(
        size > 1 and hint(own) != step for size, own, step in zip(shape, example.stride(), strides, strict=True)
    )
    return differs and (is_dense(like) or (is_fixed(example) and not overlaps(like)))


def in_same_order(example: Tensor, strides: tuple[int, ...]) -> tuple[int, ...]:
    """Dense strides for the example, from those that such a tensor has at other sizes."""
    shape = [*map(hint, example.shape)]
    if is_fixed(example) or len(shape) != len(strides) or None in shape or 0 in strides:
        return strides
    order = sorted(range(len(shape)), key=lambda axis: -strides[axis])
    return torch.empty_permuted(shape, order, device="meta").stride()


def layout_of(tensor: Tensor) -> list[Any]:
    return [*map(hint, (*tensor.shape, *tensor.stride(), tensor.storage_offset()))]


def storage_of(tensor: Tensor) -> StorageWeakRef | int:
    return StorageWeakRef(tensor.untyped_storage()) if tensor.layout == torch.strided else id(tensor)


class Aliases:
    """A program's outputs are new tensors, apart from each other. Any other result is a view, taken after the run.
    `given` holds Python for each argument and weight. `outputs` collects what the program must compute."""

    def __init__(self, given: Mapping[str, Tensor], results: Sequence[Tensor], number: Number) -> None:
        self.outputs: list[Tensor] = []
        self._number = number
        self._sources = {storage_of(tensor): (code, tensor) for code, tensor in given.items()}
        self._results = list({id(tensor): tensor for tensor in results}.values())
        self._sharing = Counter(map(storage_of, self._results))
        self._uses = Counter(map(id, results))
        self._views: dict[int, str] = {}  # names for those that are returned twice

    def output(self, tensor: Tensor) -> str:
        self.outputs.append(tensor)
        return f"out[{len(self.outputs) - 1}]"

    def place(self, result: Any) -> int | None:
        """Among the outputs, unless other results are views of it."""
        alone = isinstance(result, Tensor) and self._sharing[storage_of(result)] == 1
        return next((at for at, output in enumerate(self.outputs) if alone and output is result), None)

    def spell(self, result: Tensor) -> str:
        if id(result) in self._views:
            return self._views[id(result)]
        storage = storage_of(result)
        if storage not in self._sources:
            source = result if self._sharing[storage] == 1 and _stands_alone(result) else self._whole(result)
            self._sources[storage] = self.output(source), source
        code, source = self._sources[storage]
        if result is source:
            return code
        code = self._view(code + ".detach()" * (source.requires_grad and not result.requires_grad), source, result)
        if self._uses[id(result)] == 1:
            return code
        self._views[id(result)] = f"view_{len(self._views)}"
        return f"({self._views[id(result)]} := {code})"

    def _whole(self, view: Tensor) -> Tensor:
        """A tensor that has all the elements of a view's storage."""
        size = view.untyped_storage().nbytes()
        sharing = [other for other in self._results if storage_of(other) == storage_of(view)]
        if any(other.requires_grad for other in sharing):  # the rest are detached from these
            sharing = [other for other in sharing if other.requires_grad]
            view = sharing[0]
        for each in (*sharing, *(other._base for other in sharing if other._base is not None)):
            if is_dense(each) and is_known(each.numel() * each.element_size() == size) and _is_plain(each):
                return each
        plain = view.conj() if view.is_conj() else view
        return (torch._neg_view(plain) if plain.is_neg() else plain).as_strided((size // view.element_size(),), (1,), 0)

    def _view(self, code: str, source: Tensor, view: Tensor) -> str:
        number = self._number
        start = view.storage_offset() - source.storage_offset() * source.element_size() // view.element_size()
        if view.dtype != source.dtype or not is_known(start == 0):
            length = start + 1 + sum((size - 1) * step for size, step in zip(view.shape, view.stride(), strict=True))
            count = (length * view.element_size() + source.element_size() - 1) // source.element_size()
            retyped = f".view({view.dtype})" * (view.dtype != source.dtype)
            code += f".as_strided([{number(count if view.numel() else 0)}], [1]){retyped}[{number(start)}:]"
        shape, strides = (", ".join(map(number, part)) for part in (view.shape, view.stride()))
        code += f".as_strided([{shape}], [{strides}])" + ".conj()" * view.is_conj()
        return f"torch._neg_view({code})" if view.is_neg() else code


def _is_plain(tensor: Tensor) -> bool:
    return not (tensor.is_conj() or tensor.is_neg())


def _stands_alone(tensor: Tensor) -> bool:
    """Whether it can be allocated with its own strides, so that the rest of what it is a view of is not computed."""
    if tensor.layout != torch.strided or not is_fixed(tensor, hints=True):
        return True  # the lowering says why it cannot be a result
    return is_dense(tensor) or (is_fixed(tensor) and not overlaps(tensor))
