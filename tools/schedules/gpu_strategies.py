"""Which GPU schedules are worth trying for a program, and the settings to start from."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle, islice

from hotloop.tools.ir.contraction import Contraction, dtype_of
from hotloop.tools.ir.expr import Op, walk
from hotloop.tools.ir.nest import FLOAT8S, Nest
from hotloop.tools.ir.passes import in_backward, start_of_backward
from hotloop.tools.ir.program import Program
from hotloop.tools.ir.recurrence import recurs
from hotloop.tools.schedules import (
    chain_gradients,
    chains,
    decoding,
    experts,
    gpu,
    gradient_tiling,
    networks,
    one_pass,
    ordering,
    packing,
    persistent,
    quantised_strategy,
    recurrences,
    scatters,
    short_chains,
    streaming,
    tap_sums,
    training,
    updates,
    vectors,
)
from hotloop.tools.schedules.chain_tiling import Chaining, shape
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
_WINDOWS = {"interleave": (0, 1), "jam": (1, 4, 8)}
_WINDOW_SEEDS: tuple[Knobs, ...] = (
    {"tile": 2048, "per_thread": 16, "interleave": 1},
    {"tile": 4096, "per_thread": 32, "interleave": 1},
    {"tile": 512, "per_thread": 4, "interleave": 1, "jam": 8},
    {"tile": 1024, "per_thread": 8, "jam": 4},
)
_COLUMNS = {"rows": (16, 32, 64, 128)}
_COLUMN_SEEDS: tuple[Knobs, ...] = ({"tile": 8192, "per_thread": 32, "rows": 64},)
_WALKS = {
    "walk_warps": (2, 4, 8),
    "walk_resident": (8, 12, 16, 32),
    "walk_per_thread": (8, 16),
    "walk_ahead": (0, 64, 96),
}
_WALK_SEEDS = [(4, 12, 16, 64), (8, 8, 16, 96), (4, 16, 8, 96), (4, 16, 16, 0)]  # in that order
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
# For 16-bit products on a GPU with TMA. The first is within 3% of cuBLAS on an H100.
_WIDE: Knobs = dict(zip(TILE_KNOBS, (128, 256, 64, 4, 8, 0, 1), strict=True))
_TMA_SEEDS: tuple[Knobs, ...] = (
    {**_WIDE, "tma": 3, "resident": 1, "parts": 2, "pair": 3},
    {**_WIDE, "tma": 2, "resident": 0, "parts": 2, "pair": 0},
    {**_WIDE, "tma": 2, "resident": 1, "parts": 4, "pair": 0},
)
_PLAIN: Knobs = {"tma": 0, "resident": 0, "parts": 1, "pair": 1}
_HARDWARE = {"tma": (0, 1, 2, 3), "resident": (0, 1, 2), "parts": (1, 2, 4), "pair": (0, 1, 3)}
_CHAIN = {
    "chain_m": (64, 128),
    "chain_n": (32, 64, 128),
    "chain_stages": (2, 3, 4),
    "chain_warps": (4, 8),
    "chain_tma": (0, 1, 2, 3),
    "chain_steps": (1, 4, 8, 16),
    "chain_across": (0, 1),
}
# In the order of _CHAIN, by the bytes of a key and its value. The best few on an H100.
_CHAIN_TILES = {
    128: [(64, 64, 3, 4, 2, 8, 0), (128, 64, 3, 4, 2, 8, 0), (64, 64, 3, 4, 2, 8, 1), (64, 64, 3, 4, 0, 1, 0)],
    512: [(64, 64, 3, 4, 2, 8, 0), (64, 64, 3, 4, 2, 8, 1), (128, 64, 2, 8, 3, 8, 0), (64, 64, 3, 4, 0, 1, 1)],
    4096: [(128, 64, 2, 8, 2, 8, 0), (64, 64, 2, 4, 2, 8, 0), (64, 32, 2, 4, 2, 8, 0), (64, 32, 2, 4, 0, 1, 0)],
}
_BYTES = (*FLOAT8S, "i8", "u8")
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
_ONE_PASS = Strategy(
    "one-pass",
    "sum what a softmax weighs in the same pass as the softmax's own sums",
    {**_STREAMING, "one_pass": (1,)},
    tuple({**_STREAMING_SEEDS[0], "tile": tile, "per_thread": 32, "one_pass": 1} for tile in (1024, 4096)),
)


def schedule(program: Program, target: Target, knobs: Knobs) -> Script:
    if knobs.get("persist"):
        return persistent.schedule(program, target, knobs)
    if knobs.get("update"):
        return updates.in_few_launches(gpu.schedule(updates.in_place(Script(program)), target, knobs))
    script = gpu.schedule(experts.grouped_on_gpu(Script(program), knobs), target, knobs)
    return networks.with_counters_together(scatters.in_few_launches(script))


def strategies(program: Program, target: Target, tolerance: float) -> list[Strategy]:
    if updates.has_many(program):
        return updates.strategies(program)
    if any(experts.selections(program)):
        return experts.strategies(program, target, lambda start: _usual(start, target, tolerance))
    apart = program.cotangents or any(map(recurs, program.nests))
    megakernels = [] if apart else persistent.strategies(program, target)
    usual = _usual(program, target, tolerance)
    usual = usual if apart else vectors.with_strategy(program, target, usual)
    return networks.with_strategy(program, [*updates.strategies(program), *usual, *megakernels])


def _usual(program: Program, target: Target, tolerance: float) -> list[Strategy]:
    found = ordering.with_knobs(program, _for_each_kernel(program, target, tolerance), _LIBRARY)
    found = scatters.with_knobs(program, found, _LIBRARY)
    found = quantised_strategy.with_strategy(program, target, decoding.strategies(program, found))
    return recurrences.with_knobs(program, found)


def _for_each_kernel(program: Program, target: Target, tolerance: float) -> list[Strategy]:
    products = [parts for nest in program.nests if (parts := product_of(nest))]
    if not products:
        forward = [step for step in program.steps[: start_of_backward(program)] if isinstance(step, Nest)]
        plain = _walking(program, _approximating(program, _streaming(program, forward)))
        found = [packing.with_knob(program, tap_sums.with_knob(program, plain))]
        found += [_LIBRARY] * any(map(vectors.is_matrix_vector, forward))
        if not one_pass.applies(program):
            return found
        return [_ONE_PASS, *(replace(each, seeds=each.seeds[: 1 if program.cotangents else None]) for each in found)]

    largest = max(products, key=lambda parts: parts.nest.volume(parts.stmt.loops))
    windowed = len(largest.depth) > 1
    made = {parts.stmt.name for parts in products}  # such a total is float32 until it is narrowed
    made |= {nest.stmts[0].name for nest in program.nests if training.sums_heads(program, nest)}
    given = (each for parts in products for each in parts.operands if made.isdisjoint(x.name for x in each.loads))
    narrow = all(dtype_of(program, operand) != "f32" for operand in given)
    rounded = narrow or tolerance > _ROUNDED["convolution" if windowed else "matmul"]
    likely, other = (_tensor_cores(program, largest, each) for each in ("f16", "f16x3")[:: 1 if rounded else -1])
    found = [training.with_seeds(program, (_in_16_bits if narrow else _in_32_bits)(largest, target, likely))]
    if not narrow and (rounded or windowed):
        found.append(replace(other, seeds=other.seeds[:1]))
    if gpu.algebra_applies(program):
        why = "push sums and means through the contraction, so that most of it cancels"
        seeds = tuple({**each.seeds[0], "algebra": 1} for each in found)
        found.insert(0, Strategy("algebra", why, {**found[0].space, "algebra": (1,)}, seeds))
    may_win = (rounded and not windowed) or narrow or len(products) > 2 or (windowed and program.cotangents)
    if may_win and not any("chunks" in each.space for each in found):  # a library's products would keep whole logits
        found.append(packing.with_knob(program, _approximating(program, _library(program, windowed))))
    usual = next(each for each in found if each.name == likely.name)
    if not (chain := _chain(program, products, usual, target)):
        return found
    heads = chain_gradients.members(program, (pair for pair in chains.pairs(program) if pair[0].batch))
    if "dq_m" in chain.space and 10 * _work(heads) > _work(products):
        return [chain]  # to save the scores of all heads for a backward only costs time and memory
    # Storing the scores seldom wins, so each other strategy gets one try.
    alone = len(chain.space["products"]) == 1
    others = (each for each in found if each.name in (usual.name, "library") or not alone)
    tries = 3 if "dq_m" in chain.space else 1  # a narrow MLP's backward computes two products again, which may lose
    return [chain, *(replace(each, seeds=each.seeds[:tries]) for each in others)]


def _work(products: Sequence[Contraction]) -> int:
    return sum({parts.stmt.name: parts.nest.points for parts in products}.values())


def _streaming(program: Program, forward: Sequence[Nest]) -> Strategy:
    """Sliding windows and reductions down columns have knobs of their own, and their seeds come first."""
    why = "bound by memory: fuse the passes, and keep rows on chip"
    strategy = Strategy("streaming", why, _STREAMING, _STREAMING_SEEDS)
    kinds = ((streaming.sums_columns, _COLUMNS, _COLUMN_SEEDS), (streaming.slides_along_lanes, _WINDOWS, _WINDOW_SEEDS))
    for applies, space, seeds in kinds:
        if any(applies(program, nest) for nest in forward):
            plain = {knob: values[0] for knob, values in space.items()}
            first = [{**strategy.seeds[-1], **plain, **seed} for seed in seeds]
            strategy = _with_seeds(strategy, [*first, *({**seed, **plain} for seed in strategy.seeds)], space)
    return strategy


def _library(program: Program, windowed: bool) -> Strategy:
    """A step's dense convolutions are fastest in cuDNN, so the kernels between them get several tries."""
    if not (windowed and program.cotangents):
        return _LIBRARY
    return _walking(program, replace(_LIBRARY, seeds=tuple({**seed, "library": 1} for seed in _STREAMING_SEEDS[:3])))


def _walking(program: Program, strategy: Strategy) -> Strategy:
    """Each seed also tries a way for a backward pass to sum down columns."""
    if not any(in_backward(program, nest) and streaming.sums_columns(program, nest) for nest in program.nests):
        return strategy
    ways = (dict(zip(_WALKS, way, strict=True)) for way in cycle(_WALK_SEEDS))
    seeds = (*strategy.seeds[:-1], strategy.seeds[0])  # the last is for gathers
    return _with_seeds(strategy, [{**seed, **next(ways)} for seed in seeds], _WALKS)


def _approximating(program: Program, strategy: Strategy) -> Strategy:
    """With cheap exp and sigmoid for 16-bit values. Cheap tanh and erf lose accuracy, which only a product repays."""
    names = {node.name for nest in program.nests for node in walk(*nest.stmts[0].values) if isinstance(node, Op)}
    narrow = any(program.buffers[name].dtype in ("f16", "bf16", *_BYTES) for name in program.outputs)
    if not narrow or names.isdisjoint(("exp", "sigmoid")) or not names.isdisjoint(("tanh", "erf")):
        return strategy
    seeds = [{**seed, "approximate": 1} for seed in strategy.seeds]
    if any(program.buffers[name].dtype in _BYTES for name in program.outputs):  # an ulp may move a level
        seeds.insert(2, {**seeds[0], "approximate": 0})
    return _with_seeds(strategy, seeds, {"approximate": (0, 1)})


def _with_seeds(strategy: Strategy, seeds: Sequence[Knobs], more: Space) -> Strategy:
    return replace(strategy, space={**strategy.space, **more}, seeds=tuple(seeds))


def _in_32_bits(parts: Contraction, target: Target, strategy: Strategy) -> Strategy:
    """TMA gains up to a tenth on a matrix product with a short sum, or with an operand that is split in registers."""
    if not target.gpu.tma or _seed_tiles(parts, "f16x3") is not _SEED_TILES["f16x3"] or len(parts.depth) > 1:
        return strategy
    first, *others = ({**seed, **_PLAIN} for seed in strategy.seeds)
    return _with_seeds(strategy, [first, {**first, "tma": 1, "resident": 1, "parts": 4}, *others], _HARDWARE)


def _in_16_bits(parts: Contraction, target: Target, strategy: Strategy) -> Strategy:
    """The first seed for pointers keeps the accurate functions, in case the judge refuses the cheap ones."""
    seeds: list[Knobs] = [{**seed, **_PLAIN, "narrow": 1, "approximate": 1} for seed in strategy.seeds]
    quick = [{**seeds[0], **seed} for seed in _TMA_SEEDS] if _seed_tiles(parts, "f16") is _SEED_TILES["f16"] else []
    quick = quick or [{**seeds[0], "tma": 1}]
    seeds.insert(1, {**seeds[0], "narrow": 0, "approximate": 0})
    if target.gpu.tma and len(parts.depth) == 1:
        seeds = [*quick[:2], *seeds[1::-1], *quick[2:], *seeds[2:]]
    return _with_seeds(strategy, seeds, {**_HARDWARE, "narrow": (0, 1), "approximate": (0, 1)})


def _chain(program: Program, products: Sequence[Contraction], usual: Strategy, target: Target) -> Strategy | None:
    """Its seeds differ in the chain's tile, or in that of the other products if nearly all the work is theirs."""
    if not (pairs := list(chains.pairs(program))):
        return None
    first, second = max(pairs, key=lambda pair: pair[0].nest.points)
    fixed: Knobs = {**usual.seeds[0], "chain": 1, "skip": "list", "products": "ours", "attention": "ours"}
    start, largest = Script(program), [pair for pair in pairs if pair[1].stmt is second.stmt]
    start = gpu.narrowed(start) if program.cotangents and fixed.get("narrow") else start
    if (joined := chain_gradients.chained(start, largest, Chaining(), target)) is start:
        return None
    depth = first.nest.volume(first.depth)
    width = (depth + second.nest.points * depth // first.nest.points) * (4 if fixed["arithmetic"] == "f16x3" else 2)
    tiles = next(tiles for most, tiles in _CHAIN_TILES.items() if width <= most)
    seeds: list[Knobs] = [{**fixed, **dict(zip(_CHAIN, tile, strict=True))} for tile in tiles]
    seeds[-1] = {**seeds[-1], "skip": "bounds", **({"approximate": 0} if "approximate" in fixed else {})}
    backward: Space = {}
    if any(in_backward(joined.program, nest) and shape(nest) for nest in joined.program.nests):
        seeds, backward = gradient_tiling.seeds(seeds, width, "narrow" in fixed), gradient_tiling.SPACE
        if "narrow" in fixed and short_chains.fits(program, first, second):
            seeds, backward = short_chains.seeds(seeds), {**backward, "one_tile": (0, 1)}
    else:
        seeds.insert(2, {**seeds[0], "skip": "biases"})
    chained = {parts.stmt.name: parts.nest.points for parts in chain_gradients.members(program, pairs)}
    rest = sum(parts.nest.points for parts in products if parts.stmt.name not in chained)
    if rest > 10 * sum(chained.values()):
        seeds = [{**seeds[0], **seed} for seed in usual.seeds]
    calls = {"products": rest > 0, "attention": chain_gradients.called(start, second.stmt.name, target) is not None}
    seeds[1:1] = [{**seeds[0], knob: "library"} for knob, possible in calls.items() if possible]
    space: Space = {
        **(usual.space if rest else {knob: (fixed[knob],) for knob in usual.space}),
        **{knob: ("ours", "library")[: 1 + possible] for knob, possible in calls.items()},
        **{**_CHAIN, **backward, "chain": (1,), "skip": ("bounds", "list", "biases")},
        **({"approximate": (0, 1)} if "approximate" in fixed else {}),
    }
    why = "chain two products in one kernel, so that the scores between them are never stored"
    return Strategy("chain", why, space, tuple(seeds))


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
        seeds = [{**seed, "recompute": 1} for seed in seeds[:5]] + seeds[:2]
    if unlike := {knob: own[knob][1] for knob, found in suited.items() if found is not tiles}:
        seeds.append({**seeds[0], **unlike})
    space: Space = {**_TILE, **_STREAMING, "arithmetic": (arithmetic,), "fuse_reductions": (0, 1), "recompute": (0, 1)}
    return Strategy(f"tensor-{arithmetic}", _WHY[arithmetic], {**space, **own}, tuple(seeds))
