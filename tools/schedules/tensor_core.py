"""GPU tilings for a nest that starts with a contraction: an implicit GEMM, with all that follows as its epilogue."""

import math
from dataclasses import dataclass, replace

from hotloop.tools.codegen.triton.kernel import power_of_two
from hotloop.tools.ir.contraction import Contraction, contraction, dotted, dtype_of, is_pair, is_product
from hotloop.tools.ir.expr import Expr, Load
from hotloop.tools.ir.index import is_index
from hotloop.tools.ir.nest import Illegal, Nest, Stmt
from hotloop.tools.ir.passes import in_backward
from hotloop.tools.ir.program import Program
from hotloop.tools.moves import Pack
from hotloop.tools.schedules.bands import Axes, Band, Tiling, accesses, classes, is_final, revisited, trailing
from hotloop.tools.target import Target

_WIDEST = 256  # columns of one tile
_HELD_ROW = 1 << 14  # elements that a norm's kernel keeps in registers
_LOOPED = 256  # points of an epilogue's window that one program walks
_TOTALS = 1 << 15  # running sums that fit the registers of one program
_SHORT = 64  # terms of a product that an epilogue takes in one dot, as it does a low-rank adapter's
_TILE_COST = 48  # a tile takes as long as if it had this many more columns, on an H100
_SWIZZLE = 8
_RUN = 32  # 16-bit channels
_REUSE = 256  # an operand whose elements are used no more often than this is not worth a pass to pack it


@dataclass(frozen=True)
class Gemm:
    arithmetic: str = "f16x3"  # for float32 operands: f16x3 (float32 accuracy) or f16 (TF32 accuracy)
    block_m: int = 128
    block_n: int = 128
    block_k: int = 64
    stages: int = 3
    warps: int = 8
    transposed: int = 0  # columns go on the dot's left
    steps: int = 1  # tiles of rows for each program, when one dot takes the whole sum and the other operand can stay
    resident: int = 0  # these two are as in `hardware.Choices`
    parts: int = 1
    pair: int = 1  # with 2, two products in one nest each take half of block_n. With 3 they are one dot too
    packs: int = 1  # with 0, both operands are converted in registers
    swizzle: int = _SWIZZLE  # tiles of rows that share their pass over the columns
    moments: int = 1  # whether the epilogue may take a norm's statistics


TILE_KNOBS = ("block_m", "block_n", "block_k", "stages", "warps", "transposed", "steps")


def product_of(nest: Nest) -> Contraction | None:
    """The nest's first statement, if it is a contraction that is large enough in every direction for tensor cores."""
    if not is_product(nest.stmts[0]):
        return None
    parts = contraction(nest, nest.stmts[0])
    sides = sorted((nest.volume(parts.rows), nest.volume(parts.columns)))
    plain = parts.depth == parts.summed and all(operand.loads for operand in parts.operands)
    return parts if plain and sides[0] >= 4 and sides[1] >= 8 and nest.volume(parts.depth) >= 4 else None


def shape_of(parts: Contraction) -> tuple[int, ...]:
    """Its sizes, which fusing and packing keep. Products of one shape share their choices."""
    nest = parts.nest
    depth = nest.volume(parts.depth[:-1]) * -(-nest.extents[parts.depth[-1]] // 8)
    return (*map(nest.volume, (parts.batch, parts.rows, parts.columns)), depth)


def products_by_knob(program: Program) -> dict[str, Contraction]:
    """One product of each shape, under the name of its own knob. `product1` has the most work in all."""
    alike: dict[tuple[int, ...], list[Contraction]] = {}
    for parts in filter(None, map(product_of, program.nests)):
        alike.setdefault(shape_of(parts), []).append(parts)
    ranked = sorted(alike, key=lambda shape: -math.prod(shape) * len(alike[shape]))
    return {f"product{rank}": alike[shape][0] for rank, shape in enumerate(ranked, 1)}


def twins(program: Program, parts: Contraction) -> list[Contraction]:
    """The products that open the nest, as a gated layer's do, if they share an operand and none needs packing."""
    nest, found = parts.nest, list(dotted(parts.nest, parts.depth[0]).values())
    under = [stmt for stmt in nest.stmts if parts.depth[0] in stmt.loops]
    apart = under == [each.stmt for each in found] == [*nest.stmts[: len(found)]] and not any(
        s.reads & nest.writes for s in under
    )
    if not apart or len({(frozenset((each.rows, each.columns)), each.stmt.loops) for each in found}) != 1:
        return [parts]
    operands = {operand for each in found for operand in each.operands}
    plain = len(parts.depth) == 1 and not parts.taps and all(dtype_of(program, each) != "f32" for each in operands)
    alike = len({dtype_of(program, each) for each in operands}) == 1 and len(operands) == len(found) + 1
    return found if plain and alike else [parts]


def is_short(program: Program, parts: Contraction) -> bool:
    narrow = {dtype_of(program, each) for each in parts.operands} in ({"f16"}, {"bf16"})
    return narrow and len(parts.summed) == 1 and not parts.taps and parts.nest.volume(parts.summed) <= _SHORT


def is_for_a_norm(program: Program, product: Nest, sums: Nest) -> bool:
    """Whether a later kernel of the same pass reads whole rows of the product anyway, and can hold them to sum them.

    Beside such sums an epilogue cannot go in parts, which costs a resident program half of its stages.
    """
    parts, stmt = product_of(product), next(stmt for stmt in sums.stmts if stmt.reducer)
    length, made = sums.volume(sums.carried(stmt)), sums.reads & product.writes
    along_rows = accesses(program, sums)[0].densest in sums.carried(stmt)
    if not (parts and along_rows and length <= min(product.volume(parts.columns), _HELD_ROW)):
        return False
    for later in program.readers(made, program.position(sums) + 1):
        if isinstance(later, Nest) and in_backward(program, later) == in_backward(program, product):
            places = {load.index for each in later.stmts for load in each.loads if load.name in made}
            apart = length > _WIDEST or len(places) > 1  # or it can join the epilogue too
            if apart and later.points >= sums.points and not any(each.reducer for each in later.stmts):
                return True
    return False


def packing(program: Program, parts: Contraction, knobs: Gemm) -> Pack | None:
    if not knobs.packs:
        return None
    nest, at = parts.nest, program.label(parts.nest)
    narrow = all(dtype_of(program, operand) != "f32" for operand in parts.operands)
    format = "same" if narrow else {"f16x3": "f16x2", "f16": "f16"}[knobs.arithmetic]
    wanted = [nest.volume(others) > _REUSE and not narrow for others in (parts.columns, parts.rows)]
    wanted[0] |= narrow and len(parts.rows) > 1 and nest.volume(parts.columns) > _REUSE and _is_strided(program, parts)
    if parts.taps or len(parts.depth) > 1:
        wanted = [not (narrow and _has_whole_pixels(program, parts)), True]
    if not any(wanted):
        return None
    channels = nest.extents[parts.depth[-1]]
    align = 1 if not all(wanted) or parts.depth[-1] in parts.taps else 4 if channels <= 4 else 8
    left, right = (format if packed else "none" for packed in wanted)
    return Pack(at, left, right, align)


def _is_strided(program: Program, parts: Contraction) -> bool:
    """Whether the left operand lies in no aligned runs, as an image does whose pixels are skipped or odd in number.
    Its loads would then not be pipelined."""
    nest, image = parts.nest, parts.operands[0]
    if not (isinstance(image, Load) and all(map(is_index, image.index))):
        return False
    *rows, depth = (nest.stride(image, program.buffers[image.name], axis) for axis in (*parts.rows, parts.depth[-1]))
    return depth != 1 and (1 not in rows or depth % 8 > 0)


def _has_whole_pixels(program: Program, parts: Contraction) -> bool:
    """Whether the left operand's innermost summed axis lies in memory in runs that fill a step of the sum."""
    image, channels = parts.operands[0], parts.depth[-1]
    if not isinstance(image, Load) or channels in parts.taps or parts.nest.extents[channels] % _RUN:
        return False
    return parts.nest.stride(image, program.buffers[image.name], channels) == 1


def splits_depth(parts: Contraction, target: Target) -> int:
    """Into how many parts the sum must be cut, when the result alone has too few tiles to fill the GPU."""
    nest = parts.nest
    tiles = nest.volume(parts.batch) * -(-nest.volume(parts.rows) // 128) * -(-nest.volume(parts.columns) // 128)
    return max(min(target.cores // tiles, nest.volume(parts.depth) // 1024), 1)


def plan(program: Program, parts: Contraction, target: Target, knobs: Gemm) -> Tiling:
    nest, products = parts.nest, twins(program, parts)
    epilogue = nest.stmts[len(products) :]
    kept = {*parts.rows, *parts.columns, *parts.batch}
    later = (contraction(nest, stmt) for stmt in epilogue if is_product(stmt) and stmt.reads.isdisjoint(nest.writes))
    sides = {parts.rows, parts.columns}
    adapters = [each for each in later if is_short(program, each) and {each.rows, each.columns} == sides]
    epilogue = tuple(
        stmt for stmt in epilogue if all(stmt is not each.stmt for each in adapters if each.summed != parts.summed)
    )
    if any(stmt.along or not stmt.loops <= kept for stmt in epilogue):
        raise Illegal("an epilogue may only map and reduce the contraction's own axes")
    spread = [stmt for stmt in epilogue if is_final(nest, stmt) and not _fits_one_program(parts, stmt)]
    inner = frozenset().union(*(nest.carried(stmt) for stmt in epilogue if stmt not in spread))
    if any(not kept - inner <= stmt.loops for stmt in epilogue):
        raise Illegal("an epilogue's reductions must nest")

    if knobs.pair >= 2 and len(products) > 1:
        knobs = replace(knobs, block_n=knobs.block_n // 2)
    if knobs.resident:
        knobs = _in_even_waves(parts, target, knobs)
    columns = _column_bands(program, parts, inner, knobs)
    width = math.prod(power_of_two(band.lanes) for band in columns)
    area = knobs.block_m * max(knobs.block_n, 64)
    rows = _row_bands(parts, inner, spread, max(min(knobs.block_m, area // width), 64))
    height = math.prod(power_of_two(band.lanes) for band in rows)
    batch = [Band((axis,), "serial" if axis in inner else "grid") for axis in parts.batch]

    formats = [format_of(program, operand, knobs.arithmetic) for operand in parts.operands]
    packed = [not (isinstance(each, Load) and dtype_of(program, each) == "f32") for each in parts.operands]
    length = nest.volume(parts.depth)
    # Small steps waste less on a ragged sum, large ones pipeline better.
    block_k = min(min(knobs.block_k, 128), 32, 16, key=lambda size: -(-length // size) * (size + 6))
    if length <= knobs.block_k and knobs.block_k > 64:
        block_k = power_of_two(length)
        windows = any(band.outer == "serial" and band.lanes == 1 for band in rows)
        rows = [_resident(nest, band, 1 if windows else knobs.steps) for band in rows]
    depth = Band(parts.depth, "pipeline", block_k, dot=max(formats, key=len))
    if (pieces := splits_depth(parts, target)) > 1 and not epilogue:
        depth = replace(depth, outer="grid", steps=-(-depth.count(nest) // pieces))
    loaded = {operand for each in products for operand in each.operands}
    lines = sum(width if nest.loops_of(operand).isdisjoint(parts.rows) else height for operand in loaded)
    stage_bytes = lines * block_k * (2 if depth.dot in ("f16", "bf16") and all(packed) else 4)
    room = (target.shared_bytes - 2048) // max(knobs.resident, 1)
    if knobs.resident:  # the epilogue's tiles lie beside the stages, which are already filling for the next tile
        whole = [use for use in accesses(program, nest) if all(nest.loops_of(use.load) & set(side) for side in sides)]
        room -= sum((height + width) * 2 * power_of_two(nest.volume(each.summed)) for each in adapters)
        beside = sum(height * width * use.buffer.itemsize for use in whole)
        ragged = math.prod(band.lanes for band in columns) > nest.volume(parts.columns)  # so it cannot go in parts
        if ragged or any(nest.carried(stmt).intersection(parts.columns) for stmt in epilogue):
            room -= beside
        else:
            # On an H100 a fourth stage saved 2 to 6% of BERT's products, but four parts cost a sum of rows 10%.
            maps = len(products) == 1 and len(whole) > 1 and not (adapters or any(stmt.reducer for stmt in epilogue))
            starved = knobs.parts == 2 and room - beside // 2 < min(knobs.stages, 3 + maps) * stage_bytes
            knobs = replace(knobs, parts=4) if starved else knobs
            room -= beside // knobs.parts
    stages = max(min(knobs.stages, room // stage_bytes), 1)

    down, across = (math.prod(band.count(nest) for band in side if band.lanes > 1) for side in (rows, columns))
    if down > 1 and across > 4:
        # A resident program cannot leave an empty tile early, so its groups should divide the rows.
        groups = (knobs.swizzle, 7, 9, 6, 10, 5, 11, 12) if knobs.resident else (knobs.swizzle,)
        group = min(groups, key=lambda size: -down % size if size < down else 0)
        rows = [replace(band, swizzle=group * (band.outer == "grid" and band.lanes > 1)) for band in rows]
    transposed = not packed[1] if packed[0] != packed[1] else knobs.transposed
    totals = height * width * len(products)
    warps = max(min(knobs.warps, totals // 1024), 4) if totals <= 1 << 14 else 8
    shorts = (
        Band(each.summed, "serial", nest.volume(each.summed), dot=dtype_of(program, each.operands[0]))
        for each in adapters
    )
    tiling = Tiling((*batch, *rows, *columns, depth, *shorts), warps, stages, parts.columns if transposed else ())
    fits = len(products) == 1 or (totals <= _TOTALS and stages >= min(knobs.stages, 3))
    if knobs.resident and not inner.isdisjoint(parts.columns):  # a norm's whole rows may leave no room for stages
        fits &= stages >= min(knobs.stages, 3, depth.count(nest))
    efficient = fits and _worthwhile(parts, tiling, spread, height * width, target)
    return replace(tiling, efficient=efficient, parts=knobs.parts)


def _in_even_waves(parts: Contraction, target: Target, knobs: Gemm) -> Gemm:
    """With a narrower tile, where the wide one would leave many multiprocessors idle in the last wave."""
    batch, rows, columns = map(parts.nest.volume, (parts.batch, parts.rows, parts.columns))

    def time(width: int) -> float:
        tiles = batch * -(-rows // knobs.block_m) * -(-columns // width)
        return -(-tiles // (target.cores * knobs.resident)) * (width + _TILE_COST)

    narrower = (width for width in (128, 64) if width < knobs.block_n)
    padded = 128 < columns < knobs.block_n  # its epilogue could not go in parts, and would leave no room for stages
    return replace(knobs, block_n=min([*[knobs.block_n] * (not padded), *narrower], key=time))


def _resident(nest: Nest, band: Band, steps: int) -> Band:
    """With no loop over the sum, the loops over rows take its place, and the weights are loaded once before them."""
    if band.outer == "serial":
        return replace(band, outer="pipeline")
    count = band.count(nest)
    steps -= steps > 4 and count < 8 * steps and count % steps > 0 and count % (steps - 1) == 0  # no ragged end
    return replace(band, steps=steps) if band.lanes > 1 else band


def format_of(program: Program, operand: Expr, arithmetic: str) -> str:
    if is_pair(operand):
        return "f16x3"
    return arithmetic if (dtype := dtype_of(program, operand)) == "f32" else dtype


def _fits_one_program(parts: Contraction, stmt: Stmt) -> bool:
    """Whether a final reduction is a short window over the rows, or a part of the columns that one tile can hold."""
    nest, reduced = parts.nest, parts.nest.carried(stmt)
    rows, columns = nest.volume(reduced.difference(parts.columns)), nest.volume(reduced.intersection(parts.columns))
    return rows <= 64 and columns <= _WIDEST and nest.volume(stmt.loops - reduced - {*parts.columns}) >= 16 * rows


def _column_bands(program: Program, parts: Contraction, inner: frozenset[str], knobs: Gemm) -> list[Band]:
    nest = parts.nest
    stores = [use for use in accesses(program, nest) if use.writes]
    # The last phase of a transposed convolution gets lanes of its own, so that a tile stores whole rows.
    densest = stores[0].densest if stores else None
    thin = [axis for axis in parts.columns if axis == densest and nest.extents[axis] <= 8]
    whole = [*classes(nest, (axis for axis in parts.columns if axis in inner), nest.stmts)]
    whole += [(axis,) for axis in thin if axis not in inner and len(parts.columns) > 1]
    whole.sort(key=lambda group: (group[-1] in thin, not revisited(nest, group), -nest.volume(group)))

    bands, width = [], 1
    for group in whole:
        while group and width * power_of_two(nest.volume(group)) > _WIDEST:
            bands.append(Band(group[:1], "serial" if group[0] in inner else "grid"))
            group = group[1:]
        if group:
            bands.append(Band(group, "serial" if group[0] in inner else "grid", nest.volume(group)))
            width *= power_of_two(nest.volume(group))
    free = tuple(axis for axis in parts.columns if not any(axis in group for group in whole))
    lanes = min(max(knobs.block_n // width, 1), power_of_two(nest.volume(free)))
    # Outer lanes of the columns lie within one thread's registers, where reducing them costs no exchange.
    windows = [band for band in bands if band.axes[0] in inner and band.lanes <= 8]
    others = [band for band in bands if band not in windows]
    return [*windows, *([Band(free, lanes=lanes)] if free else []), *others]


def _row_bands(parts: Contraction, inner: frozenset[str], spread: list[Stmt], height: int) -> list[Band]:
    nest = parts.nest
    bands, held = [], 1
    for group in classes(nest, (axis for axis in parts.rows if axis in inner), nest.stmts):
        bands.append(Band(group, "serial", nest.volume(group) if revisited(nest, group) else 1))
        held *= power_of_two(bands[-1].lanes)
    free: Axes = tuple(axis for axis in parts.rows if axis not in inner)
    if not free:
        return bands
    alike = classes(nest, free, spread)
    last = next(group for group in alike if free[-1] in group)
    lanes = min(max(height // held, 1), power_of_two(nest.volume(last)))
    _, back = trailing(nest, last, lanes)
    return [Band(tuple(axis for axis in free if axis not in back)), Band(back, lanes=lanes), *bands]


def _worthwhile(parts: Contraction, tiling: Tiling, spread: list[Stmt], area: int, target: Target) -> bool:
    """Whether the epilogue leaves the contraction its speed."""
    nest = parts.nest
    lanes = [band for band in tiling.bands if band.lanes > 1 and not band.dot]
    looped = math.prod(nest.volume(band.axes) for band in tiling.bands if band.outer != "grid" and band.lanes == 1)
    if not lanes:
        return False
    for stmt in spread:
        if math.prod(band.lanes for band in lanes if nest.carried(stmt).issuperset(band.axes)) < 8:
            return False
    alone = nest.volume((*parts.batch, *parts.rows, *parts.columns)) // area
    crowded = tiling.programs(nest) * max(band.steps for band in lanes) >= min(4 * target.cores, alone // 2)
    return crowded and looped <= _LOOPED and area <= _TOTALS and splits_depth(parts, target) == 1
