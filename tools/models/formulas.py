"""Finds how a model's regions change with its sizes, from its partitions at a few of them.

Each integer in a region's text and in its inputs' shapes must be a constant times some sizes, each with an offset. One
partition for each size gives that formula, and a last one with all of them changed tests it.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hotloop.tasks.dims import Dim
from hotloop.tools.models.ranges import SizeBucket, product_of
from hotloop.tools.models.sizes import Sizes, factors_at, variable
from hotloop.tools.partition import Unfit
from hotloop.tools.partition.graphs import Piece
from hotloop.tools.replay.recording import Axes, Probe, Region, Varying

_INTEGER = re.compile(r"(?<![\w.])(\d+)(?![\w.])")


class Formula(NamedTuple):
    constant: int
    factors: tuple[tuple[str, int], ...]  # a size, and what is added to it

    def at(self, sizes: Sizes) -> int:
        return self.constant * math.prod(sizes[name] + offset for name, offset in self.factors)

    def __str__(self) -> str:
        factors = [f"({variable(name)} + {by})" if by else variable(name) for name, by in self.factors]
        return f"({' * '.join([*factors, *[str(self.constant)] * (self.constant != 1)])})"


def nearby_sizes(bucket: SizeBucket) -> list[dict[str, int]]:
    """The bucket's generic sizes, then each of them changed, then all. None is 1, or a long one above its range."""
    base = bucket.generic()
    steps = {dim.name: -1 if base[dim.name] + 2 > dim.high and base[dim.name] > 3 else 1 for dim in bucket.dims}
    each = [base | {name: base[name] + step} for name, step in steps.items()]
    return [base, *each, {name: base[name] + 2 * step for name, step in steps.items()}]


def generalised(
    bucket: SizeBucket, points: Sequence[Sizes], partitions: Sequence[Sequence[Piece]]
) -> Iterator[tuple[Piece, Varying | Unfit]]:
    """Each piece at the generic sizes, with how it varies or why that is not known."""
    first, *others = map(_by_form, partitions)
    for form, pieces in first.items():
        twins = [each[form] for each in others if len(each.get(form, ())) == len(pieces)]
        for alike in {tuple(each.key for each in row): row for row in zip(pieces, *twins, strict=True)}.values():
            try:
                if len(alike) < len(points):
                    raise Unfit("the model makes other calls at other sizes")
                yield alike[0], _varying(alike, points, bucket)
            except Unfit as unfit:
                yield alike[0], unfit


def _by_form(pieces: Sequence[Piece]) -> dict[object, list[Piece]]:
    found: dict[object, list[Piece]] = defaultdict(list)
    for piece in pieces:
        kinds = tuple((x.dtype, x.dim()) for x in piece.examples)
        found[_INTEGER.sub("", piece.source), kinds, piece.gradients, piece.autocast].append(piece)
    return found


def _fitted(values: Sequence[int], points: Sequence[Sizes]) -> Formula:
    base, first, factors = points[0], values[0], []
    for name, sizes, value in zip(base, points[1:], values[1:], strict=False):
        if value != first:
            squared = first * sizes[name] ** 2 == value * base[name] ** 2
            offset = (first * sizes[name] - value * base[name]) // (value - first)
            factors += [(name, 0)] * 2 if squared else [(name, offset)]
    formula = Formula(first // (Formula(1, tuple(factors)).at(base) or 1), tuple(factors))
    if [*map(formula.at, points)] != [*values]:
        raise Unfit("one of its numbers is not a product of the sizes")
    return formula


def _varying(pieces: Sequence[Piece], points: Sequence[Sizes], bucket: SizeBucket) -> Varying:
    inputs: dict[int, Axes] = {}
    offsets: dict[str, int] = {}
    for place, tensors in enumerate(zip(*(piece.examples for piece in pieces), strict=True)):
        if len({(x.shape, x.stride()) for x in tensors}) == 1:
            continue
        shape = [_fitted(lengths, points) for lengths in zip(*(x.shape for x in tensors), strict=True)]
        order = sorted(range(len(shape)), key=lambda axis: (-tensors[0].stride(axis), tensors[0].shape[axis] == 1))
        if not all(x.permute(order).is_contiguous() for x in tensors):
            raise Unfit("an input with a varying size has gaps or repeats in memory")
        for name, offset in (factor for formula in shape for factor in formula.factors):
            if offsets.setdefault(name, offset) != offset:
                raise Unfit(f"its inputs have two different lengths that follow {name}")
        factors: list[list[str | int]] = [
            [*(name for name, _ in each.factors), *[each.constant] * (each.constant != 1 or not each.factors)]
            for each in shape
        ]
        inputs[place] = Axes(factors=factors, order=order)
    parts, *others = (_INTEGER.split(piece.source) for piece in pieces)
    for at in range(1, len(parts), 2):
        formula = _fitted([int(each[at]) for each in (parts, *others)], points)
        if unknown := [name for name, _ in formula.factors if name not in offsets]:
            raise Unfit(f"it uses {unknown[0]}, and none of its inputs has that size")
        parts[at] = str(formula) if formula.factors else parts[at]
    terms = {"least": bucket.least, "most": bucket.most, "sizes": points[0], "results": len(pieces[0].outputs)}
    return Varying.model_validate({"source": "".join(parts), "inputs": inputs, "offsets": offsets, **terms})


def task_dims(varying: Varying, bucket: SizeBucket) -> tuple[Dim, ...]:
    """The lengths of its inputs' axes, once products are split."""
    flat = {place: [each for axis in axes.factors for each in axis] for place, axes in varying.inputs.items()}
    dims = []
    for name, offset in varying.offsets.items():
        axes = tuple((place, at) for place, factors in flat.items() for at, each in enumerate(factors) if each == name)
        low, high = (max(1, end + offset) for end in bucket.ranges[name])
        size = min(max(2, low, bucket.generic()[name] + offset), high)
        dims.append(Dim(name=name, low=low, high=high, size=size, axes=axes))
    return tuple(dims)


def task_probes(varying: Varying, bucket: SizeBucket) -> list[Probe]:
    dims = task_dims(varying, bucket)
    searched = Probe(product=product_of(bucket.sizes), sizes=[dim.size for dim in dims])
    probes = [
        Probe(
            product=product_of(sizes), sizes=[max(dim.low, sizes[dim.name] + varying.offsets[dim.name]) for dim in dims]
        )
        for sizes in bucket.probes()
    ]
    return sorted([searched, *probes], key=lambda probe: probe.product) if dims else []


def task_source(varying: Varying, dims: Sequence[Dim]) -> str:
    """The region as a kernel sees it: it reads the sizes from its inputs, and joins their products again."""
    lines = []
    for dim in dims:
        offset, (place, axis) = varying.offsets[dim.name], dim.axes[0]
        lines.append(f"{variable(dim.name)} = x{place}.shape[{axis}]" + f" - {offset}" * bool(offset))
    for place, axes in varying.inputs.items():
        joined = [(at, len(axis)) for at, axis in enumerate(axes.factors) if len(axis) > 1]
        lines += [f"x{place} = x{place}.flatten({at}, {at + count - 1})" for at, count in joined]
    head, colon, body = varying.source.partition("):\n")
    return head + colon + "".join(f"    {line}\n" for line in lines) + body


def task_inputs(varying: Varying, dims: Sequence[Dim], inputs: Sequence[Tensor]) -> list[Tensor]:
    """Those of a call at `varying.sizes`, for `task_source` at the sizes of `dims`."""
    sizes: Mapping[str, int] = {dim.name: dim.size - varying.offsets[dim.name] for dim in dims}
    found = [*inputs]
    for place, axes in varying.inputs.items():
        old, new = (sum(factors_at(axes, varying.offsets, each), []) for each in (varying.sizes, sizes))  # noqa: RUF017
        x = inputs[place].detach().view(old)
        for axis in (axis for axis in range(len(new)) if new[axis] != old[axis]):
            x = x.index_select(axis, torch.arange(new[axis], device=x.device) % old[axis])
        starts = [sum(map(len, axes.factors[:axis])) for axis in range(len(axes.factors) + 1)]
        order = [at for axis in axes.order for at in range(starts[axis], starts[axis + 1])]
        found[place] = torch.empty_permuted(new, order, dtype=x.dtype, device=x.device).copy_(x)
    return found


def in_words(region: Region) -> str:
    """Its inputs, with the names of the sizes."""
    assert region.varying
    shapes = [[*map(str, layout.shape)] for layout in region.inputs]
    names = {name: f"{name}{offset:+}" if offset else name for name, offset in region.varying.offsets.items()}
    for place, axes in region.varying.inputs.items():
        shapes[place] = ["*".join(names.get(str(each), str(each)) for each in axis) for axis in axes.factors]
    return ", ".join(f"{x.dtype}[{', '.join(shape)}]" for x, shape in zip(region.inputs, shapes, strict=True))
