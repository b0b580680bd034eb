"""Schedules for products whose weight each row selects by data: their rows are grouped, and then tiled as usual."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache

from hotloop.tools.ir.contraction import contraction, dtype_of
from hotloop.tools.ir.expr import Load
from hotloop.tools.ir.nest import Nest
from hotloop.tools.ir.program import Program
from hotloop.tools.ir.rows import Selection, by_row, selection
from hotloop.tools.moves import Group, Inline, Narrow, Separate
from hotloop.tools.moves.grouping import is_private
from hotloop.tools.schedules import decoding
from hotloop.tools.schedules.bands import Band, Tiling, tile
from hotloop.tools.schedules.script import Knobs, Script, Space, Strategy
from hotloop.tools.schedules.tensor_core import TILE_KNOBS, product_of
from hotloop.tools.target import Target

_MOST_GROUPS = 4096  # the sort compares each row with each group
_SHARED = 32  # rows that have one weight by their position alone, and so make tiles as they are
_LIBRARY_ROWS = 8
_SORT_LANES = 128
_SIZES = (16, 32, 64, 128)
# By the rows of a tile that suits the experts' mean load, in the order of _SEED_KNOBS. Small tiles wait for weights, so
# those leave shared memory for two programs, and put the weights on the dot's left, whose tiles have 64 rows or more.
_SEED_KNOBS = ("group", *TILE_KNOBS, "tma", "resident", "parts", "pair")
_SEEDS = {
    128: [
        (128, 128, 256, 64, 4, 8, 0, 1, 2, 1, 2, 2),
        (128, 128, 256, 64, 4, 8, 0, 1, 2, 0, 2, 2),
        (128, 128, 128, 64, 3, 4, 0, 1, 2, 0, 1, 2),
        (128, 128, 256, 64, 4, 8, 0, 1, 2, 1, 2, 0),
        (64, 64, 256, 64, 2, 4, 0, 1, 2, 0, 1, 2),
    ],
    64: [
        (64, 64, 128, 64, 4, 4, 0, 1, 2, 0, 1, 2),
        (64, 64, 256, 64, 4, 8, 1, 1, 1, 1, 1, 2),
        (128, 128, 256, 64, 4, 8, 0, 1, 2, 1, 2, 2),
    ],
    32: [
        (32, 64, 128, 64, 5, 4, 1, 1, 1, 0, 1, 2),
        (32, 64, 128, 128, 4, 4, 1, 1, 1, 1, 1, 2),
        (64, 64, 128, 64, 4, 4, 0, 1, 2, 0, 1, 2),
    ],
    16: [
        (16, 64, 128, 128, 3, 4, 1, 1, 1, 0, 1, 2),
        (16, 64, 32, 128, 4, 4, 0, 1, 0, 0, 1, 1),
        (16, 64, 64, 128, 4, 4, 1, 1, 1, 0, 1, 1),
    ],
}
_PLAIN: Knobs = {"block_n": 128, "block_k": 64, "stages": 3, "tma": 0, "resident": 0, "parts": 1, "approximate": 0}


def selections(program: Program) -> Iterator[Selection]:
    """Those that grouping can help. The pages of a cache are no experts, and a backward pass is left as it is."""
    decoded = cache(lambda: decoding.results(program))
    for nest in () if program.cotangents else program.nests:
        found = selection(program, nest)
        if found and found.groups <= _MOST_GROUPS and is_private(program, nest):
            parts = contraction(nest, nest.stmts[0])
            if nest.volume((parts.columns, parts.rows)[found.weight]) < _SHARED and parts.stmt.name not in decoded():
                yield found


def grouped(script: Script, knobs: Knobs) -> Script:
    """The knob `group` is the rows of a tile, `library`, or 0 to leave each row a product of its own."""
    if not (choice := knobs.get("group")):
        return script
    library = choice == "library"
    for found in list(selections(script.program)):
        script = (knobs.get("narrow") and script.attempt(Narrow(found.form.stmt.name))) or script
        script = _in_two(script, found) if knobs.get("pair") and not (library or knobs.get("unpack")) else script
    done: set[str] = set()
    while first := next((each for each in selections(script.program) if each.form.stmt.name not in done), None):
        at, *others = _members(script.program, first)
        script = script.attempt(Group(at, _LIBRARY_ROWS if library else int(choice), tuple(others), library)) or script
        done.add(at)
    return script


def grouped_on_gpu(script: Script, knobs: Knobs) -> Script:
    """The nests of a sort are small and wait for memory, so each program takes all that it can in one step."""
    before, script = script.program, grouped(script, knobs)
    for nest in list(script.program.nests) if script.program is not before else ():
        result = nest.stmts[-1].name
        if nest.stmts[1:] and result not in before.buffers:
            grid, lanes = nest.parallel[:1], _SORT_LANES
            rest = (Band((x.name,), "serial", min(x.extent, lanes)) for x in nest.loops if x.name not in grid)
            script = tile(
                script, result, Tiling((Band(grid), *rest), 8 if nest.points > 4096 * nest.volume(grid) else 4)
            )
    return script


def _in_two(script: Script, found: Selection) -> Script:
    """A product whose halves meet in an activation becomes two, unless its weight would then be read with gaps."""
    name, program = found.form.stmt.name, script.program
    if not _is_narrow(program, found):
        return script
    start, (reader, *_) = script, program.readers([name])
    if isinstance(reader, Nest) and sum(load.name == name for load in reader.stmts[0].loads) == 1:
        script = script.attempt(Inline(reader.stmts[0].name)) or script  # as a bias is added first
    if not (separated := script.attempt(Separate(name))):
        return start
    parts = [nest for nest in separated.program.nests if nest.stmts[0].name not in program.buffers]
    return separated if len(parts) == 2 and all(_is_dense(separated.program, nest) for nest in parts) else start


def _is_narrow(program: Program, found: Selection) -> bool:
    """Whether it multiplies stored 16-bit tensors."""
    return all(isinstance(x, Load) and dtype_of(program, x) != "f32" for x in found.form.stmt.values[0].children)


def _is_dense(program: Program, nest: Nest) -> bool:
    weight = max(nest.stmts[0].loads, key=lambda load: program.buffers[load.name].numel * bool(load.loads[1:]))
    return any(nest.stride(weight, program.buffers[weight.name], loop.name) == 1 for loop in nest.loops)


def _members(program: Program, first: Selection) -> list[str]:
    """The products with the same key, and what lies between them and works on each row apart."""
    start = program.find(first.form.stmt.name)[0]
    nests = (step for step in program.steps[program.position(start) :] if isinstance(step, Nest))
    alike = (each.form for each in selections(program) if (each.key, each.groups) == (first.key, first.groups))
    products = {form.stmt.name for form in alike if form.count == first.form.count}
    forms = {first.form.stmt.name: first.form}
    for nest in nests:
        name = nest.stmts[0].name
        if (name in products or nest.reads & forms.keys()) and (form := by_row(program, nest, first.form.count)):
            own = all(form.reads_own_row(x, forms[x.name].rows) for x in form.stmt.loads if x.name in forms)
            if name in products or (own and is_private(program, nest) and not product_of(nest)):
                forms[name] = form
    for name in reversed(list(forms)):
        if name not in products and not all(step.writes <= forms.keys() for step in program.readers([name])):
            del forms[name]
    return list(forms)


def strategies(program: Program, target: Target, usual: Callable[[Program], list[Strategy]]) -> list[Strategy]:
    """`usual` gives those of a program whose rows need no grouping."""
    largest = max(selections(program), key=lambda each: program.find(each.form.stmt.name)[0].points)
    load = largest.form.count / largest.groups
    size = next((size for size in _SIZES if load <= 0.75 * size), _SIZES[-1])
    narrow = _is_narrow(program, next(selections(program)))
    start = grouped(Script(program), {"group": size, "narrow": narrow}).program
    found = [each for each in usual(start) if each.name != "library"]
    if narrow and "unpack" not in found[0].space:
        found = [_in_16_bits(found[0], size, largest, target)]
    why = "sort the rows by the weight that they select, so that each tile is one product of matrices"
    for place, each in enumerate(found):
        seeds = tuple({"group": size, **seed} for seed in each.seeds)
        found[place] = Strategy(f"grouped-{each.name}", why, {"group": _SIZES, **each.space}, seeds)
    if load > 1:
        return found
    return [*found, *(replace(each, seeds=each.seeds[:2]) for each in usual(program)[:1])]  # few rows share a weight


def _in_16_bits(usual: Strategy, size: int, largest: Selection, target: Target) -> Strategy:
    tiles = (dict(zip(_SEED_KNOBS, seed, strict=True)) for seed in _SEEDS[size])
    seeds: list[Knobs] = [{**usual.seeds[0], "library": 0, "narrow": 1, **each} for each in tiles]
    if target.gpu.tma:  # a key that is not checked comes from the code's own call, which `library` keeps
        seeds.insert(2, {**seeds[0], "group": "library", "library": int(not largest.checked)})
    seeds.append({**seeds[0], **_PLAIN})  # with the accurate functions, in case the judge refuses the cheap ones
    known: Space = {**usual.space, "group": _SIZES}
    space = {knob: tuple(dict.fromkeys([*known.get(knob, ()), *(x[knob] for x in seeds)])) for knob in seeds[0]}
    return replace(usual, space=space, seeds=tuple(seeds))
