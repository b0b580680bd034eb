"""Which GPU schedules are worth trying for a program, and the settings to start from."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

from hotloop.tools.ir.contraction import Contraction, contraction, is_product
from hotloop.tools.ir.program import Nest, Program
from hotloop.tools.schedules import gpu, persistent
from hotloop.tools.schedules.script import Knobs, Script, Space, Strategy
from hotloop.tools.schedules.tensor_core import TILE_KNOBS, product_of, products_by_knob
from hotloop.tools.target import Target

# Baselines that err by more than this have probably rounded their operands to TF32 or shorter, which one float16
# product matches. It only orders the search: the judge decides what is accurate enough.
_ROUNDED = {"convolution": 3e-6, "matmul": 1e-4}

_STREAMING = {"tile": (512, 1024, 2048, 4096, 8192), "per_thread": (4, 8, 16, 32), "reread": (0, 1 << 17)}
_STREAMING_SEEDS: tuple[Knobs, ...] = (
    {"tile": 2048, "per_thread": 16, "reread": 0},
    {"tile": 4096, "per_thread": 32, "reread": 0},
    {"tile": 1024, "per_thread": 8, "reread": 1 << 17},
    {"tile": 512, "per_thread": 4, "reread": 0},  # few elements a thread suit windows and gathers
)
_TILE = {
    "block_m": (64, 128, 256),
    "block_n": (32, 64, 128, 256),
    "block_k": (32, 64, 128, 256),
    "stages": (1, 2, 3, 4, 5),
    "warps": (4, 8),
    "transposed": (0, 1),
    "steps": (1, 2, 4, 8),
}
# The best few on an H100, in the order of TILE_KNOBS.
_SEED_TILES = {
    # Pipelined loads skip the L1 cache, where overlapping windows of few channels would hit. One stage uses it.
    "few channels": [
        (128, 128, 32, 1, 4, 0, 1),
        (64, 128, 256, 1, 4, 0, 4),
        (256, 64, 32, 1, 4, 1, 1),
        (128, 64, 32, 1, 4, 0, 1),
    ],
    "short sum": [(64, 128, 256, 3, 4, 0, 8), (128, 128, 64, 3, 8, 0, 1), (128, 64, 32, 3, 4, 0, 1)],
    # The other operand is read once, at the speed of memory, which takes many bytes in flight.
    "thin": [
        (64, 128, 64, 4, 4, 0, 1),
        (128, 64, 128, 4, 4, 1, 1),
        (128, 128, 64, 4, 8, 0, 1),
        (128, 128, 128, 3, 8, 0, 1),
    ],
    "f16": [
        (128, 128, 64, 3, 4, 0, 1),
        (128, 128, 64, 3, 4, 1, 1),
        (128, 256, 64, 3, 8, 0, 1),
        (128, 64, 64, 3, 4, 0, 1),
    ],
    "f16x3": [(128, 128, 64, 3, 8, 0, 1), (128, 64, 32, 3, 4, 0, 1)],
}
_OWN_KNOBS = 4  # products of further shapes share the common tile
_WHY = {
    "f16": "contractions on tensor cores with 16-bit operands, as accurate as TF32",
    "f16x3": "contractions on tensor cores as three float16 products, at float32 accuracy",
}
_LIBRARY = Strategy(
    "library",
    "leave contractions to cuBLAS and cuDNN, and fuse what lies between them",
    {**_STREAMING, "library": (1,)},
    ({**_STREAMING_SEEDS[0], "library": 1},),
)


def schedule(program: Program, target: Target, knobs: Knobs) -> Script:
    if knobs.get("persist"):
        return persistent.schedule(program, target, knobs)
    return gpu.schedule(Script(program), target, knobs)


def strategies(program: Program, target: Target, tolerance: float) -> list[Strategy]:
    return [*_for_each_kernel(program, tolerance), *persistent.strategies(program, target)]


def _for_each_kernel(program: Program, tolerance: float) -> list[Strategy]:
    products = [parts for nest in program.nests if (parts := product_of(nest))]
    if not products:
        why = "bound by memory: fuse the passes, and keep rows on chip"
        streaming = Strategy("streaming", why, _STREAMING, _STREAMING_SEEDS)
        return [streaming, _LIBRARY] if any(map(_is_matrix_vector, program.nests)) else [streaming]

    largest = max(products, key=lambda parts: parts.nest.volume(parts.stmt.loops))
    windowed = len(largest.depth) > 1
    narrow = all(program.buffers[name].dtype != "f32" for parts in products for name in parts.stmt.reads)
    rounded = narrow or tolerance > _ROUNDED["convolution" if windowed else "matmul"]
    likely, other = (_tensor_cores(program, largest, each) for each in ("f16", "f16x3")[:: 1 if rounded else -1])
    found = [likely]
    if not narrow and (rounded or windowed):
        found.append(replace(other, seeds=other.seeds[:1]))
    if gpu.algebra_applies(program):
        why = "push sums and means through the contraction, so that most of it cancels"
        seeds = tuple({**each.seeds[0], "algebra": 1} for each in found)
        found.insert(0, Strategy("algebra", why, {**likely.space, "algebra": (1,)}, seeds))
    if (rounded and not windowed) or narrow or len(products) > 2:
        found.append(_LIBRARY)
    return found


def _is_matrix_vector(nest: Nest) -> bool:
    if not is_product(nest.stmts[0]):
        return False
    parts = contraction(nest, nest.stmts[0])
    few, many = sorted(map(nest.volume, (parts.rows, parts.columns)))
    return few < 4 and many >= 8 and bool(parts.depth) and not parts.taps


def _is_thin(parts: Contraction) -> bool:
    rows, columns, batch, depth = map(parts.nest.volume, (parts.rows, parts.columns, parts.batch, parts.depth))
    return len(parts.depth) == batch == 1 and not parts.taps and min(rows, columns) <= 128 and depth >= 1024


def _seed_tiles(parts: Contraction, arithmetic: str) -> Sequence[tuple[int, ...]]:
    nest = parts.nest
    length, channels = nest.volume(parts.depth), nest.extents[parts.depth[-1]]
    kind = "few channels" if parts.taps and channels <= 16 else "short sum" if length <= 128 else arithmetic
    return _SEED_TILES["thin" if kind == "f16" and _is_thin(parts) else kind]


def _tensor_cores(program: Program, parts: Contraction, arithmetic: str) -> Strategy:
    tiles = _seed_tiles(parts, arithmetic)
    products = dict(islice(products_by_knob(program).items(), _OWN_KNOBS))
    suited = {knob: _seed_tiles(each, arithmetic) for knob, each in products.items() if len(products) > 1}
    own = {knob: ("shared", *("x".join(map(str, tile)) for tile in found), "library") for knob, found in suited.items()}
    fixed: Knobs = {"arithmetic": arithmetic, "fuse_reductions": 1, "recompute": 0, **_STREAMING_SEEDS[0]}
    fixed = {**fixed, **dict.fromkeys(own, "shared")}
    seeds: list[Knobs] = [{**dict(zip(TILE_KNOBS, tile, strict=True)), **fixed} for tile in tiles]
    reductions = sum(bool(each.stmts[0].reducer) for each in program.nests)
    if parts.nest.volume(parts.depth) <= 256 and reductions > 2:  # perhaps a norm follows
        seeds = [{**seed, "recompute": 1} for seed in seeds] + seeds[:2]
    if unlike := {knob: own[knob][1] for knob, found in suited.items() if found is not tiles}:
        seeds.append({**seeds[0], **unlike})
    space: Space = {**_TILE, **_STREAMING, "arithmetic": (arithmetic,), "fuse_reductions": (0, 1), "recompute": (0, 1)}
    return Strategy(f"tensor-{arithmetic}", _WHY[arithmetic], {**space, **own}, tuple(seeds))
