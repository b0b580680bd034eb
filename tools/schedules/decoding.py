"""Chains with few rows and many keys, as in decoding. Reading the keys and values is all their cost, so heads that
share them share a tile, and programs share out the keys."""

from collections.abc import Iterable, Iterator, Set
from dataclasses import dataclass, replace

from hotloop.tools.codegen.triton.kernel import power_of_two
from hotloop.tools.ir.contraction import Contraction, contraction, dtype_of, is_product
from hotloop.tools.ir.elements import spread
from hotloop.tools.ir.expr import Load, Op, Var, substitute, variables, walk
from hotloop.tools.ir.nest import FLOAT8S, Illegal, Nest
from hotloop.tools.ir.program import Program
from hotloop.tools.moves import Chain, Guard, Inline, Peel, PredicateFills, Regroup, ScaleSums, ShareMaximum, Splice
from hotloop.tools.moves.fusion import producer_of
from hotloop.tools.schedules import chain_tiling, chains, fusing
from hotloop.tools.schedules.bands import Band, Tiling, classes
from hotloop.tools.schedules.chain_tiling import Chaining, Shape, shape
from hotloop.tools.schedules.script import Knobs, Script, Space, Strategy
from hotloop.tools.target import Target

_MOST_ROWS = 128
_WIDEST = 1024  # of a head, as of a latent cache
_TOTALS = 1 << 15  # running sums of one program
_MERGED = 1 << 13  # elements of a tile of parts
_MOST_SPLITS = 64
_PART_COST = 128  # bytes of keys for each running sum of a part, which takes 8 to store and to read back


@dataclass(frozen=True)
class Decoding:
    decode: str = ""  # the format of the products, if the program has such chains
    decode_n: int = 64  # keys of a tile
    decode_stages: int = 3  # tiles of keys in flight, and the one in use
    decode_warps: int = 4
    decode_programs: int = 16  # for each multiprocessor, which gives the number of parts that the keys are split in


_SPACE: Space = {
    "decode_n": (16, 32, 64, 128),
    "decode_stages": (2, 3, 4),
    "decode_warps": (1, 2, 4, 8),
    "decode_programs": (0, 1, 2, 4, 8, 16, 32),
}
_SEEDS = [(64, 3, 4, 16), (32, 3, 2, 32), (64, 2, 4, 8), (128, 3, 4, 4), (64, 3, 4, 0)]  # in that order


def _product_of(nest: Nest) -> Contraction | None:
    """A product of two tensors, even with one row."""
    parts = contraction(nest, nest.stmts[0]) if is_product(nest.stmts[0]) else None
    plain = parts and parts.depth == parts.summed and all(operand.loads for operand in parts.operands)
    return parts if parts and plain and (parts.rows or parts.columns) else None


def pairs(program: Program) -> Iterator[chains.Pair]:
    """Those with a softmax between them. Any other may as well be an MLP, or the experts of a mixture."""
    for first, second in () if program.cotangents else chains.pairs(program, _product_of, 1, _WIDEST):
        keys = second.nest.volume(second.depth)
        rows = first.nest.volume((*first.rows, *first.columns)) // keys
        readers = (step for step in program.readers(spread(program, [first.stmt.name])) if isinstance(step, Nest))
        if _is_thin(rows, keys) and any(nest.stmts[0].reducer == "max" for nest in readers):
            yield first, second


def results(program: Program) -> set[str]:
    """Those of the products in such chains."""
    return {parts.stmt.name for pair in pairs(program) for parts in pair}


def _is_thin(rows: int, keys: int) -> bool:
    return 0 < rows <= _MOST_ROWS and keys >= (8 * rows if rows >= 16 else max(16, 2 * rows))


def chained(script: Script, found: Iterable[chains.Pair]) -> tuple[Script, set[str]]:
    """With each such chain one nest, and the names of their scores."""
    names: set[str] = set()

    def chain(script: Script, scores: list[str], second: str) -> Script:
        script, parts = _first_products(script, scores)
        at = parts[0]
        script = chains.joined(script, parts)
        script = _regrouped(_with_operands(script, at, _shape(script.nest(at)).keys), at)
        script = chains.finished(script, at, Chaining())
        script = script.attempt(PredicateFills(at)) or script
        for name in parts:
            script = script.attempt(Guard(name)) or script
        names.update(scores, parts)
        return script

    return chains.chained(script, found, chain), names


def _first_products(script: Script, scores: list[str]) -> tuple[Script, list[str]]:
    """A wide head that is no power of two, such as a latent cache's 512 + 64, takes two products."""
    parts = []
    for given in scores:
        script, name = _unscaled(script, given)
        nest, stmt = script.program.find(name)
        (depth,) = nest.carried(stmt)
        half = power_of_two(nest.extents[depth]) // 2
        if half >= 128 and 1 < nest.extents[depth] - half <= half // 2:
            script = script.then(Peel(name, depth, half))
        parts += [name] if script.program.find(name)[1].reduces else [x.name for x in script.nest(name).stmts[0].loads]
    return script, parts


def _shape(nest: Nest) -> Shape:
    if not (found := shape(nest)):
        raise Illegal(f"the nest of {nest.stmts[0].name} is no chain")
    return found


def _unscaled(script: Script, name: str) -> tuple[Script, str]:
    """With a first product that computes its operands, and leaves their scales to the scores. A cast is kept."""
    script = _with_operands(script, name, script.nest(name).extents)
    nest, stmt = script.program.find(name)
    move = ScaleSums(name, nest.volume(nest.carried(stmt)))
    casts = any(isinstance(node, Op) and node.name in ("half", "bfloat") for node in walk(*stmt.values))
    return (scaled, move.name(script.program)) if not casts and (scaled := script.attempt(move)) else (script, name)


def _with_operands(script: Script, at: str, axes: Iterable[str]) -> Script:
    """Few programs read each key, so what varies along these axes is computed where it is used."""
    while True:
        program, nest = script.program, script.nest(at)
        loads = (load for stmt in nest.stmts for load in stmt.loads if not load.variables.isdisjoint(axes))
        names = dict.fromkeys(load.name for load in loads if load.name not in (*nest.writes, *program.inputs))
        moves = ([*[Splice(name)] * (not program.written_once(name)), Inline(name)] for name in names)
        if not (inlined := next(filter(None, (script.attempt(*each) for each in moves)), None)):
            return script
        script = inlined


def _regrouped(script: Script, at: str) -> Script:
    """With as many rows as the indices of the keys and values allow."""
    while True:
        nest = script.nest(at)
        found = _shape(nest)
        moves = (move for move in Regroup.proposals(script.program, nest) if move.loop in found.batch)
        for moved in filter(None, map(script.attempt, moves)):
            if (other := shape(moved.nest(at))) and moved.nest(at).volume(other.rows) > nest.volume(found.rows):
                script = moved
                break
        else:
            return script


def plan(program: Program, nest: Nest, found: Shape, target: Target, knobs: Decoding) -> Tiling:
    chain_tiling.require_one_pass(nest, found)
    columns = dict.fromkeys(tuple(axis for axis in found.values if axis in each.stmt.loops) for each in found.seconds)
    across = sum(power_of_two(nest.volume(axes)) for axes in columns)
    height = min(power_of_two(nest.volume(found.rows)), max(_TOTALS // across, 16), 64)
    row_bytes = _key_bytes(program, nest, found)
    room = target.shared_bytes * 7 // 8 - 2 * height * sum(nest.volume(parts.summed) for parts in found.firsts)
    width = min(knobs.decode_n, power_of_two(nest.volume(found.keys)))
    while width > 16 and 2 * width * row_bytes > room:
        width //= 2
    dot = knobs.decode if found.rows else None  # one row takes plain arithmetic
    heads = [Band((axis,)) for axis in found.batch] + [Band(found.rows, lanes=height)] * bool(found.rows)

    tiles, programs = -(-nest.volume(found.keys) // width), Tiling(tuple(heads), 4).programs(nest)
    worth = nest.volume(found.keys) * row_bytes // (_PART_COST * height * across)
    wanted = min(knobs.decode_programs * target.cores // programs, max(worth, 2 * target.cores // programs))
    splits = min(wanted, tiles // 2, _MOST_SPLITS)
    keys = Band(found.keys, "pipeline", width, dot=dot)
    if splits > 1:
        if any(stmt.loops.isdisjoint(found.keys) for stmt in nest.stmts):
            raise Illegal("what follows a chain with split keys must wait for all the parts")
        keys = Band(found.keys, "grid", width, -(-tiles // splits), dot, dealt=True)
    bands = [
        *heads[:1],
        keys,
        *heads[1:],
        *(Band(parts.summed, "serial", nest.volume(parts.summed), dot=dot) for parts in found.firsts),
        *(Band(axes, "serial", nest.volume(axes)) for axes in columns),
    ]
    ahead = max(min(knobs.decode_stages - 1, room // (width * row_bytes)), 1)
    # Triton shares the stages out between a table's loads and a dot's operands that wait for them.
    indices = (at for stmt in nest.stmts for load in stmt.loads for at in load.index if at.loads)
    tables = not variables(indices).isdisjoint(found.keys)
    warps = max(knobs.decode_warps, height * across // 2048 if found.rows else 1)
    return Tiling(tuple(bands), min(warps, 8), 1 + ahead * (1 + (tables and bool(dot))), found.rows[:1])


def _key_bytes(program: Program, nest: Nest, found: Shape) -> int:
    """What a tile holds of one key and its value."""
    features, tiles = {*found.depths, *found.values}, set()
    for load in (load for stmt in nest.stmts for load in stmt.loads if load.name not in nest.writes):
        if not load.variables.isdisjoint(found.keys):
            along = dict.fromkeys(features, Var("feature"))  # Triton makes equal loads once
            tiles.add((load.name, substitute(load, along), power_of_two(nest.volume(load.variables & features))))
    return max(sum(width * program.buffers[name].itemsize for name, _, width in tiles), 1)


def with_one_maximum(script: Script, at: str) -> tuple[Script, set[str]]:
    """Each part of a split chain stores its rows' maxima once. Also gives the results of the nests that merge them."""
    nest = script.nest(at)
    for stmt in nest.stmts:
        script = script.attempt(ShareMaximum(stmt.name)) or script
    return script, {name for step in script.program.readers(nest.writes) if step is not nest for name in step.writes}


def merged(script: Script, merges: Set[str], accept: fusing.Accept) -> Script:
    """One kernel merges all the parts and does what follows."""
    made, seen = set(merges), set(merges)
    while later := [x for x in script.program.readers(made) if isinstance(x, Nest) and not x.writes <= seen]:
        name, seen = script.program.label(later[0]), seen | later[0].writes
        joined = script
        while (producer := producer_of(joined.program, joined.nest(name))) and producer.writes & made:
            if not (more := joined.attempt(Chain(name, min(producer.writes & joined.nest(name).reads)))):
                break
            joined = more
        if joined is not script and accept(script, joined, name):
            script = joined
            made |= script.nest(name).writes
    return script


def merge_plan(nest: Nest, merges: Set[str]) -> Tiling:
    """A program takes all the parts of a row at once, since its time is that of waiting for them."""
    sums = [stmt for stmt in nest.stmts if stmt.name in merges]
    parts = {axis for stmt in sums for axis in nest.carried(stmt)}
    rows = nest.parallel if len({stmt.loops for stmt in nest.stmts}) > 1 else nest.parallel[:-1]
    groups = classes(nest, (axis for axis in nest.extents if axis not in rows), nest.stmts)
    columns = [group for group in groups if group[0] not in parts]
    across = max((power_of_two(nest.volume(group)) for group in columns), default=1)
    bands = [Band(group, "serial", max(_MERGED // across, 1)) for group in groups if group[0] in parts]
    bands += [Band(group, "serial", _WIDEST) for group in columns]
    size = min(across * power_of_two(nest.volume(nest.carried(sums[0]))), _MERGED)
    plain = all(stmt in sums or not stmt.reducer for stmt in nest.stmts)
    efficient = plain and across <= _WIDEST and nest.points == max(nest.volume(stmt.loops) for stmt in sums)
    return Tiling((*[Band(rows)] * bool(rows), *bands), max(size // 1024, 1), efficient=efficient)


def strategies(program: Program, others: list[Strategy]) -> list[Strategy]:
    """Chains with few rows lead with a strategy of their own. Beside other products they add knobs to the others."""
    found = list(pairs(program))
    last = max(found, key=lambda pair: pair[0].nest.points, default=None)
    if not (last and chained(Script(program), [pair for pair in found if pair[1] == last[1]])[1]):
        return others
    products = [parts for pair in found for parts in pair]
    formats = _formats(program, products)
    tiles: list[Knobs] = [{"decode": formats[0], **dict(zip(_SPACE, seed, strict=True))} for seed in _SEEDS]
    tiles[1:1] = [{**tiles[0], "decode": format} for format in formats[1:]]
    space: Space = {**_SPACE, "decode": formats}
    if sum(map(bool, map(_product_of, program.nests))) > len({parts.stmt.name for parts in products}):
        first, *rest = (each if "library" in each.space else _with_tile(each, tiles[0], space) for each in others)
        more = [{**first.seeds[0], **tile} for tile in tiles[1:] if "decode" in first.space]
        return [replace(first, seeds=(*first.seeds, *more)), *rest]
    why = "chain attention's products for a few rows, read only the keys in use, and split them among programs"
    own = Strategy("decode", why, space, tuple(tiles))
    return [own, *(replace(each, seeds=each.seeds[:1]) for each in others)]


def _with_tile(strategy: Strategy, tile: Knobs, space: Space) -> Strategy:
    return replace(
        strategy, space={**strategy.space, **space}, seeds=tuple({**each, **tile} for each in strategy.seeds)
    )


def _formats(program: Program, products: list[Contraction]) -> tuple[str, ...]:
    """Operands that the code does not round keep more bits than a 16-bit result has."""
    operands = (operand for parts in products for operand in parts.operands)
    rounded = (x for x in operands if not (isinstance(x, Load) and program.buffers[x.name].dtype in FLOAT8S))
    dtypes = {dtype_of(program, operand) for operand in rounded}
    if dtypes in ({"f16"}, {"bf16"}):
        return (*dtypes,)
    wide = {program.buffers[name].dtype == "f32" for name in program.outputs if program.buffers[name].floating}
    return ("f16x3",) if "f16" in dtypes or wide == {True} else ("bf16x3", "f16x3")[: 1 + (True in wide)]
