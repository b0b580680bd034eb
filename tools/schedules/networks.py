"""Schedules for a network of many float32 layers, where no one setting suits all and launches cost as much as work."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

from hotloop.tools.ir.contraction import Contraction, contraction, dtype_of, is_product
from hotloop.tools.ir.nest import Nest
from hotloop.tools.ir.program import Program, Step
from hotloop.tools.moves import Embed, Together
from hotloop.tools.moves.library import is_convolution
from hotloop.tools.schedules import images
from hotloop.tools.schedules.script import Knobs, Script, Space, Strategy
from hotloop.tools.schedules.streaming import ON_CHIP
from hotloop.tools.schedules.tensor_core import TILE_KNOBS, product_of, shape_of, splits_depth
from hotloop.tools.target import Target

_MANY_PRODUCTS, _MANY_CONVOLUTIONS = 12, 2
_MANY_LAYERS = 8  # convolutions. Each has five kernels when it is packed
_DEEP, _VERY_DEEP = 100, 600  # nests. A candidate takes about 7 ms to build for each, and 0.2 s to compile
_SHORT = 1 << 12  # points
_FEW_CHANNELS = 8  # with fewer, cuDNN keeps to float32
_FEW_TERMS = 32  # of a window that is gathered as fast as it is packed
_THIN = 64  # rows, with which a product reads its weights once at the speed of memory
# Each bound is the logarithm of a product's terms. The seeds' are from one H100.
_SPACE: Space = {
    "direct": (0, 26, 28, 30),  # below this, a product converts its operands in registers and takes one launch
    "packed": (0, 30, 31, 33),  # from this, a convolution repays the launches that pack it. Between is cuDNN
    "convolutions": ("f16", "f16x3"),
    "channels_last": (0, 1),
}
_Seeds = Sequence[tuple[int | str, ...]]
_CONVOLUTION_SEEDS: _Seeds = [(28, 31, "f16", 0), (28, 0, "f16", 1)]
_MATRIX_SEEDS: _Seeds = [(30, 0, "f16", 0), (26, 0, "f16", 0)]
_WHY = "give each product its own tile and precision, and spend no launches on packing the small ones"


def with_strategy(program: Program, found: list[Strategy]) -> list[Strategy]:
    """A deep network keeps only the likeliest seeds of the other strategies."""
    products = [parts for nest in program.nests if (parts := product_of(nest))]
    sums = (contraction(nest, nest.stmts[0]) for nest in program.nests if is_product(nest.stmts[0]))
    convolutions = [parts for parts in sums if is_convolution(program, parts)]
    convolves = len(convolutions) >= _MANY_CONVOLUTIONS and 2 * len(convolutions) >= len(products)
    wide = all(dtype_of(program, operand) == "f32" for parts in products for operand in parts.operands)
    names = ("tensor-f16x3", "tensor-f16") if convolves else ("chain", "tensor-f16", "tensor-f16x3")
    usual = next((each for each in found if each.name in names), None)
    if program.cotangents or program.sizes or not (usual and (convolves or len(products) >= _MANY_PRODUCTS)):
        return found
    library = [_in_both_layouts(each) if convolves else each for each in found if each.name == "library"]
    if not wide:
        return [images.strategy(usual), *library] if convolves and images.applies(program, convolutions) else found
    fixed: Knobs = {**usual.seeds[0], "fit": 1, "recompute": 0, **({"arithmetic": "f16x3"} if convolves else {})}
    streaming = {knob: usual.space[knob] for knob in ("tile", "per_thread")}
    space = {**{knob: (value,) for knob, value in fixed.items()}, **streaming, **_SPACE}
    seeds = (dict(zip(_SPACE, seed, strict=True)) for seed in (_CONVOLUTION_SEEDS if convolves else _MATRIX_SEEDS))
    ours = Strategy("network", _WHY, space, tuple({**fixed, **seed} for seed in seeds))
    others = [each for each in found if each.name != "library"]
    depth, library = sum(1 for _ in program.nests), _first_seeds(library)  # channels-last only ties torch.compile
    if depth >= _VERY_DEEP:
        return _first_seeds([ours, *library])
    if convolves and (depth >= _DEEP or len(convolutions) >= _MANY_LAYERS):
        return [ours, *library]
    if depth < _DEEP:
        return [ours, *others[:1], *library, *others[1:]]
    varied = len(set(map(shape_of, products))) >= _MANY_PRODUCTS  # a megakernel of so many takes minutes to compile
    return [ours, *library, *_first_seeds([each for each in others if not (varied and each.name == "persist")])]


def _first_seeds(strategies: Sequence[Strategy]) -> list[Strategy]:
    return [replace(each, seeds=each.seeds[:1]) for each in strategies]


def _in_both_layouts(library: Strategy) -> Strategy:
    seeds = tuple({**library.seeds[0], "channels_last": layout} for layout in (0, 1))
    return replace(library, space={**library.space, "channels_last": (0, 1)}, seeds=seeds)


def fitted(program: Program, parts: Contraction, target: Target, knobs: Knobs) -> Knobs | None:
    """The knobs of one product, or None if a library should have it."""
    if "windows" in knobs:
        return images.fitted(parts, knobs)
    nest, convolves = parts.nest, is_convolution(program, parts)
    rows, columns, batch = map(nest.volume, (parts.rows, parts.columns, parts.batch))
    direct = _is_direct(parts, convolves, int(knobs["direct"]))
    suits_cudnn = convolves and batch == 1 and (parts.taps or rows <= ON_CHIP)
    if suits_cudnn and not direct and nest.points < 1 << int(knobs["packed"]):
        return None
    # As accurate as eager, whose matrix products do not round to TF32. Nor may a convolution of few channels, and a
    # norm's running statistics would show that.
    few = convolves and (nest.extents[parts.depth[-1]] < _FEW_CHANNELS or set(parts.depth) <= parts.taps)
    keeps_statistics = bool(program.writers(program.inputs))
    exact = direct or (few and keeps_statistics)
    arithmetic = "f16x3" if exact else knobs["convolutions" if convolves else "arithmetic"]
    shapes = [(64, 64), (64, 32)] if direct else [(128, 128), (128, 64), (64, 64)]
    shapes = [(64, 128)] if rows <= _THIN <= columns // target.cores else shapes
    pieces = batch * splits_depth(parts, target)
    filling = (each for each in shapes if pieces * -(-rows // each[0]) * -(-columns // each[1]) >= 0.7 * target.cores)
    height, width = next(filling, shapes[-1])
    crowded = height * min(width, columns) > 1 << 13 and (arithmetic == "f16x3" or keeps_statistics)
    gathers = few and bool(parts.taps)  # one stage uses the L1 cache
    tile = (height, width, 32 if gathers else 64, 1 if gathers else 3, 8 if crowded else 4, 0, 1)
    chosen: Knobs = {"arithmetic": arithmetic, "packs": int(not direct), "moments": int(not direct or rows > ON_CHIP)}
    return {**dict(zip(TILE_KNOBS, tile, strict=True)), **chosen}


def _is_direct(parts: Contraction, convolves: bool, bound: int) -> bool:
    """On an H100, 2 ** 29 terms then take about 30 us, against 18 us in cuDNN. Over images of an odd size they take
    100 us, and with a window 130 us."""
    nest = parts.nest
    rows, depth = nest.volume(parts.rows), nest.volume(parts.depth)
    if parts.taps or len(parts.depth) > 1:
        return depth <= _FEW_TERMS and nest.points < 8 << bound
    if not convolves:
        return rows <= _THIN or nest.points < 1 << bound
    if rows > ON_CHIP or parts.batch:  # it then saves a norm's passes, or cuDNN's launch for each group
        return nest.points < 4 << bound
    return nest.points * (4 if nest.volume(parts.rows[-2:]) % 4 else 1) < 1 << bound


def embedded(script: Script) -> Script:
    """Each concatenation that a later one extends is kept inside that one."""
    program, hosts = script.program, list[str]()
    joined = (name for nest in reversed([*program.nests]) for name in nest.writers if not program.written_once(name))
    for name in dict.fromkeys(name for name in joined if name not in program.inputs):
        moved = next(filter(None, (script.attempt(Embed(name, host)) for host in hosts[-2:])), None)
        script, hosts = moved or script, hosts if moved else [*hosts, name]
    return script


def with_counters_together(script: Script) -> Script:
    """Each batch norm counts its calls, which would take a launch apiece. Its other updates may lie between those."""
    program, given = script.program, set(script.program.inputs)

    def updates(step: Step) -> bool:
        return isinstance(step, Nest) and step.writes <= given and not step.persist and step.points <= _SHORT

    for wanted, steps in itertools.groupby(program.steps, updates):
        run = [step for step in steps if wanted and isinstance(step, Nest)]
        if sum(not nest.loops for nest in run) > 1:
            script = script.attempt(Together(program.label(run[0]), program.label(run[-1]))) or script
    return script
