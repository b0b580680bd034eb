"""Checks on the host what a GPU checks with an assertion, which would end the process's use of the device."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from hotloop.tasks.arguments import named_arguments
from hotloop.tools.judge.accuracy.decisions import op_name
from hotloop.tools.judge.worker.step import in_backward

_ALONG_DIM = {
    *("gather", "scatter", "scatter_add", "scatter_reduce"),
    *("index_select", "index_add", "index_copy", "index_reduce", "index_fill"),
}
_BY_AXIS = {"index", "_unsafe_index", "index_put", "_index_put_impl", "_unsafe_index_put"}
_BAGS = {"_embedding_bag", "_embedding_bag_forward_only"}
_LOSSES = {"nll_loss_forward", "nll_loss2d_forward", "multi_margin_loss"}
_DIVISIONS = {"floor_divide", "remainder", "fmod", "div"}
CHECKED = {
    *(*_ALONG_DIM, *_BY_AXIS, *_BAGS, *_LOSSES, "embedding", "embedding_renorm", "take", "put", "repeat_interleave"),
    *("masked_scatter", "binary_cross_entropy", "_assert_async", "_grouped_mm"),
}
# In the name of an argument, these mean that its values become addresses.
_ADDRESSES = ("index", "indices", "target", "offs", "length", "seq", "sizes", "sorter", "pivots")


class Bounds(TorchDispatchMode):
    """Raises before an op would read or write out of range.

    With `strict`, for integers that the task did not draw, it also refuses what has no defined result, and ops whose
    use of an integer it does not know.
    """

    def __init__(self, strict: bool) -> None:
        super().__init__()
        self._strict = strict

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, op_name(func)
        if name in CHECKED:
            for values, low, high in _ranges(name, named_arguments(func, args, kwargs)):
                if not bool(((values >= low) & (values <= high)).all()):
                    raise IndexError(f"{name} is given a value outside {low} to {high}")
        # Backward's integers are those that forward was given.
        if self._strict and not in_backward() and (objection := _objection(name, named_arguments(func, args, kwargs))):
            raise ValueError(f"{func.overloadpacket.__name__} {objection}")
        return func(*args, **kwargs)


def _is_index(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype in (torch.int32, torch.int64)


def _axes(given: dict[str, Any]) -> Iterator[tuple[Tensor, int]]:
    """Each index of `x[i, j]`, with the length of its axis."""
    axis = 0
    for index in given["indices"]:
        if _is_index(index):
            yield index, given["self"].shape[axis]
        axis += 1 if index is None or _is_index(index) else index.dim()


def _ranges(name: str, given: dict[str, Any]) -> Iterator[tuple[Tensor, int, int]]:
    """Values with the least and the most that they may be."""
    x: Any = given.get("self", given.get("weight"))
    if name in _BY_AXIS:
        yield from ((index, -size, size - 1) for index, size in _axes(given))
    elif name in _ALONG_DIM:
        size = x.shape[given["dim"]] if x.dim() else 1
        yield given["index"], -size * (name == "index_fill"), size - 1
    elif name in ("take", "put"):
        yield given["index"], -x.numel(), x.numel() - 1
    elif name in _LOSSES:
        target = given["target"]
        yield target[target != given.get("ignore_index", 0)], 0, x.shape[min(1, x.dim() - 1)] - 1
    elif name == "repeat_interleave":
        repeats, size = given["repeats"], given["output_size"]
        yield repeats, 0, torch.iinfo(torch.int32).max
        if size is not None:
            yield repeats.sum(), size, size
    elif name == "masked_scatter":
        yield torch.broadcast_tensors(given["mask"], x)[0].sum(), 0, given["source"].numel()
    elif name == "binary_cross_entropy":
        yield from ((values, 0, 1) for values in (x, given["target"]))
    elif name == "_grouped_mm":
        if (ends := given["offs"]) is not None:
            other = given["mat2"]
            size = other.shape[-1] if x.dim() == 3 else x.shape[0] if other.dim() == 3 else x.shape[1]
            yield from ((ends, 0, size), (ends.diff(), 0, size))
    elif name == "_assert_async":
        yield (x != 0).long(), 1, 1
    else:
        yield given["indices"], 0, len(x) - 1
        if name in _BAGS:
            offsets, count = given["offsets"], len(given["indices"])
            yield from ((offsets[:1], 0, 0), (offsets, 0, count), (offsets.diff(), 0, count))


def _objection(name: str, given: dict[str, Any]) -> str | None:
    if name in CHECKED:
        return "writes to one place twice, in no defined order" if _collides(name, given) else None
    if name in _DIVISIONS and isinstance(divisor := given["other"], Tensor) and not divisor.is_floating_point():
        whole = not torch.result_type(given["self"], divisor).is_floating_point
        return "divides by zero" if whole and not bool(divisor.all()) else None
    if name in ("searchsorted", "bucketize"):
        edges: Any = given.get("sorted_sequence", given.get("boundaries"))
        return None if given.get("sorter") is None and bool((edges.diff() >= 0).all()) else "needs sorted boundaries"
    for argument, value in given.items():
        if (not name or any(word in argument for word in _ADDRESSES)) and any(map(_is_index, tree_leaves(value))):
            return f"takes integers as `{argument}`, whose range the judge cannot check"
    return None


def _collides(name: str, given: dict[str, Any]) -> bool:
    source = given.get("values", given.get("src", given.get("source")))
    if source is None or source.numel() < 2 or given.get("accumulate") or given.get("reduce"):
        return False
    if name == "scatter":
        return bool((given["index"].sort(given["dim"]).values.diff(dim=given["dim"]) == 0).any())
    if name in ("index_copy", "put"):
        places = given["index"]
    elif name in _BY_AXIS and (axes := list(_axes(given))):
        places = torch.zeros((), dtype=torch.int64, device=axes[0][0].device)
        for index, size in axes:
            places = places * size + index.to(places.device) % size
    else:
        return False
    return len(places.unique()) < places.numel()
