"""What a result is besides its values: its types, its strides, whose memory it lies in, and how long it lasts."""

import functools
import math
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from hotloop.tasks import results
from hotloop.tools.judge.buffers.shared import Slot, checksum, writable
from hotloop.tools.judge.results import Rejected
from hotloop.tools.judge.worker.messages import Form, Placement
from hotloop.tools.judge.worker.step import is_gradient

_HELD_BYTES = 32 << 20
_BRACKETS = str.maketrans("[]", "()")

_Layout = tuple[int, int, tuple[int, ...], tuple[int, ...]]  # bytes to the first element, of each, shape, stride


def describe(result: Any, outputs: Sequence[Tensor], arguments: Mapping[str, Tensor], names: Sequence[str]) -> Form:
    placements = []
    for place, output in enumerate(outputs):
        inside = [name for name, x in arguments.items() if output.numel() and _same_memory(output, x)]
        earlier = zip(names, outputs[:place], strict=False)
        placements.append(
            Placement(
                stride=output.stride(),
                itself=next((name for name in inside if output is arguments[name]), None),
                shares=(*inside, *(name for name, other in earlier if not inside and _overlap(output, other))),
            )
        )
    return Form(outline=results.outline(result), placements=tuple(placements))


def compare(got: Form, wanted: Form, slots: Sequence[Slot], exact: bool) -> list[str]:
    """Raises Rejected, or gives warnings of differences that few callers notice. With `exact` there are none."""
    warnings = []
    if got.outline != wanted.outline:
        warnings.append(f"forward returns {got.outline[:500]}, but the reference returns {wanted.outline[:500]}")
        if _as_tuples(got.outline) != _as_tuples(wanted.outline):
            raise Rejected("wrong", warnings[0])
    if len(got.placements) != len(slots):
        raise Rejected("invalid", "the worker's report is impossible: it describes other results than it gave")
    for slot, ours, theirs in zip(slots, got.placements, wanted.placements, strict=True):
        if is_gradient(slot):  # autograd takes any strides, and copies one that it shares
            continue
        if ours.shares != theirs.shares or (theirs.itself and not ours.itself):
            raise Rejected("wrong", f"{slot.name} {_place(ours)}, but the reference's {_place(theirs)}")
        steps = zip(slot.shape, ours.stride, theirs.stride, strict=False)
        if slot.nbytes and any(size > 1 and one != other for size, one, other in steps):
            warnings.append(f"{slot.name} has strides {ours.stride}, but the reference's has {theirs.stride}")
    if got.overwrote and not wanted.kept:
        advice = "a result belongs to the caller, so allocate a new tensor in each call"
        raise Rejected("wrong", f"a later call reused the memory of an earlier call's result: {advice}")
    if exact and warnings:
        raise Rejected("wrong", warnings[0])
    return warnings


class EarlierResults:
    """Results are followed only while something else holds them, so an honest kernel pays nothing in memory."""

    def __init__(self) -> None:
        self._known: list[tuple[weakref.ref[UntypedStorage], int]] = []  # with their checksums
        self._new: list[weakref.ref[UntypedStorage]] = []
        self._held: list[Tensor] = []

    def overwritten_by(self, outputs: Sequence[Tensor]) -> bool:
        alive = [(storage, known) for reference, known in self._known if (storage := reference()) is not None]
        self._known = [(weakref.ref(storage), known) for storage, known in alive[:2] + alive[2:][-6:]]
        return any(
            checksum(storage) != known or any(_meet(storage, each.untyped_storage()) for each in outputs)
            for storage, known in alive
        )

    def add(self, outputs: Sequence[Tensor], hold: bool) -> None:
        """Holding the first results shows a buffer that is kept outside torch."""
        self._new = [weakref.ref(output.untyped_storage()) for output in outputs if output.numel()]
        if hold and not self._held and sum(output.untyped_storage().nbytes() for output in outputs) <= _HELD_BYTES:
            self._held = [output.detach() for output in outputs]

    def any_kept(self) -> bool:
        """Call it once the worker has dropped the last results."""
        kept = [storage for reference in self._new if (storage := reference()) is not None]
        self._known += [(weakref.ref(storage), checksum(storage)) for storage in kept]
        return bool(kept)


def _as_tuples(outline: str) -> str:
    return outline.translate(_BRACKETS).replace(",)", ")")


def _place(placement: Placement) -> str:
    if placement.itself:
        return f"is {placement.itself} itself"
    return f"shares memory with {' and '.join(placement.shares)}" if placement.shares else "has memory of its own"


def _meet(a: UntypedStorage, b: UntypedStorage) -> bool:
    return max(a.data_ptr(), b.data_ptr()) < min(a.data_ptr() + a.nbytes(), b.data_ptr() + b.nbytes())


def _same_memory(a: Tensor, b: Tensor) -> bool:
    return _meet(a.untyped_storage(), b.untyped_storage())


def _overlap(a: Tensor, b: Tensor) -> bool:
    """Whether they have an element in common. The chunks of one tensor do not."""
    if not a.numel() or not b.numel() or not _same_memory(a, b):
        return False
    start = min(a.data_ptr(), b.data_ptr())
    first, second = ((x.data_ptr() - start, x.element_size(), tuple(x.shape), x.stride()) for x in (a, b))
    return first == second or _layouts_overlap(first, second, str(a.device))


@functools.lru_cache(1024)
def _layouts_overlap(first: _Layout, second: _Layout, device: str) -> bool:
    ends = [
        offset + size * (1 + sum((length - 1) * step for length, step in zip(shape, stride, strict=True)))
        for offset, size, shape, stride in (first, second)
    ]
    if min(ends) <= max(first[0], second[0]):
        return False
    unit = math.gcd(*first[:2], *second[:2])
    marks = torch.zeros(max(ends) // unit, dtype=torch.bool, device=device)
    one, other = (
        marks.as_strided((*shape, size // unit), (*(step * size // unit for step in stride), 1), offset // unit)
        for offset, size, shape, stride in (first, second)
    )
    writable(one).fill_(True)
    return bool(other.any())
