"""The variants of a recorded launch, at three levels: its launch settings, its compiler settings and its source."""

import ast
import math
import re
from collections.abc import Mapping
from typing import Literal

from hotloop.tools.partition import Unfit
from hotloop.tools.replay.recording import Constant, Knobs, Spot, Winner

Level = Literal["launch", "compiler", "source"]
LEVELS: tuple[Level, ...] = ("launch", "compiler", "source")
Space = dict[str, list[int | str]]  # each knob's choices; the first is what the program does

_LOAD_HINTS = {"evict_first": "eviction_policy", "evict_last": "eviction_policy", ".cg": "cache_modifier"}
_STORE_HINTS = {".cs": "cache_modifier", ".cg": "cache_modifier"}
_SWITCH = {"on": True, "off": False}


def space(spot: Spot, source: str) -> dict[Level, Space]:
    """Triton's interpreter has no warps, no compiler and no caches, so those knobs are left out there."""
    assert spot.launch
    launch, loops = spot.launch, bool(re.search(r"\bfor \w+ in (tl\.)?range\(", source))
    found: dict[Level, Space] = {
        "launch": {name: _choices(_integers(spot)[name], sizes) for name, sizes in launch.blocks.items()},
        "compiler": {},
        "source": {},
    }
    if _can_coarsen(source, launch.entry) and launch.grid[0] > 1:
        found["source"]["coarsen"] = [factor for factor in (1, 2, 4, 8) if factor <= launch.grid[0]]
    if launch.interpreted:
        return found
    options = launch.options
    found["launch"]["num_warps"] = _choices(options.get("num_warps") or 4, [1, 2, 4, 8, 16, 32])
    found["compiler"]["maxnreg"] = _choices(options.get("maxnreg") or "any", ["any", 32, 64, 96, 128, 168])
    found["compiler"]["enable_fp_fusion"] = ["as is", *_SWITCH]
    found["source"] |= {"loads": ["as is", *_LOAD_HINTS], "stores": ["as is", *_STORE_HINTS]}
    if loops:
        found["compiler"]["num_stages"] = _choices(options.get("num_stages") or 3, [1, 2, 3, 4, 5])
        found["source"] |= {"unroll": [1, 2, 4], "pipeline": [0, 2, 3, 4]}
    if _run_time_integers(spot, _entry(ast.parse(source), launch.entry)):
        found["source"]["specialise"] = ["off", "on"]
    return found


def variant(spot: Spot, source: str, changes: Knobs) -> Winner:
    """`changes` are the knobs that differ from the program's own. Raises Unfit."""
    assert spot.launch
    launch = spot.launch
    sizes = [changes.get(name, _integers(spot)[name]) for name in launch.blocks]
    grid = launch.grids.get(",".join(map(str, sizes))) if launch.blocks.keys() & changes else launch.grid
    if not grid:
        raise Unfit(f"the program's grid function does not take the sizes {sizes}")
    passed = (*launch.blocks, "num_warps", "num_stages", "maxnreg", "enable_fp_fusion")
    meaning: Mapping[int | str, bool | None] = {"any": None, **_SWITCH}  # type: ignore[dict-item]
    overrides = {name: meaning.get(changes[name], changes[name]) for name in passed if name in changes}

    tree = ast.parse(source)
    entry = _entry(tree, launch.entry)
    _hint(tree, "tl.load", _LOAD_HINTS, changes.get("loads"))
    _hint(tree, "tl.store", _STORE_HINTS, changes.get("stores"))
    _mark_loops(tree, {"loop_unroll_factor": changes.get("unroll"), "num_stages": changes.get("pipeline")})
    if changes.get("specialise"):
        for argument in _run_time_integers(spot, entry):
            argument.annotation = _expression("tl.constexpr")
    if factor := int(changes.get("coarsen", 0)):
        _coarsen(tree, entry, factor, grid[0])
        grid = (math.ceil(grid[0] / factor), *grid[1:])
    text = source if ast.dump(tree) == ast.dump(ast.parse(source)) else ast.unparse(tree) + "\n"
    origin: Literal["tuner", "model"] = "tuner" if source == spot.source else "model"
    return Winner(origin=origin, kernel=text, settings=changes, grid=grid, overrides=overrides)


def _choices(own: int | str, others: list) -> list[int | str]:
    return list(dict.fromkeys([own, *others]))


def _integers(spot: Spot) -> dict[str, int]:
    constants = {name: each.text for name, each in spot.instances[0].arguments.items() if isinstance(each, Constant)}
    return {name: int(text) for name, text in constants.items() if re.fullmatch(r"-?\d+", text)}


def _entry(tree: ast.Module, name: str) -> ast.FunctionDef:
    found = [node for node in tree.body if isinstance(node, ast.FunctionDef) and node.name == name]
    if not found:
        raise Unfit(f"the code defines no `{name}` at its top level")
    return found[-1]


def _expression(text: str) -> ast.expr:
    return ast.parse(text, mode="eval").body


def _calls(tree: ast.AST, *names: str) -> list[ast.Call]:
    return [node for node in ast.walk(tree) if isinstance(node, ast.Call) and ast.unparse(node.func) in names]


def _hint(tree: ast.Module, function: str, hints: Mapping[str, str], choice: int | str | None) -> None:
    """tl.load(p)  ->  tl.load(p, eviction_policy="evict_first"), unless the author has given a hint."""
    for call in _calls(tree, function) if choice else []:
        hinted = any(each.arg in ("eviction_policy", "cache_modifier", "volatile") for each in call.keywords)
        if len(call.args) <= 3 and not hinted:
            call.keywords.append(ast.keyword(hints[str(choice)], ast.Constant(choice)))


def _mark_loops(tree: ast.Module, marks: Mapping[str, int | str | None]) -> None:
    """for k in range(n)  ->  for k in tl.range(n, loop_unroll_factor=2), for the innermost loops."""
    marks = {name: value for name, value in marks.items() if value}
    for loop in [node for node in ast.walk(tree) if isinstance(node, ast.For) and marks]:
        innermost = sum(isinstance(node, ast.For) for node in ast.walk(loop)) == 1
        if innermost and isinstance(loop.iter, ast.Call) and ast.unparse(loop.iter.func) in ("range", "tl.range"):
            loop.iter.func = _expression("tl.range")
            loop.iter.keywords = [each for each in loop.iter.keywords if each.arg not in marks]
            loop.iter.keywords += [ast.keyword(name, ast.Constant(value)) for name, value in marks.items()]


def _run_time_integers(spot: Spot, entry: ast.FunctionDef) -> list[ast.arg]:
    """Those that can become constants, since a winner only runs for the integers that were recorded."""
    names = [node for node in ast.walk(entry) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]
    names += [
        node.value for node in ast.walk(entry) if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name)
    ]
    free = _integers(spot).keys() - {node.id for node in names}
    return [argument for argument in entry.args.args if argument.arg in free and argument.annotation is None]


def _can_coarsen(source: str, name: str) -> bool:
    tree = ast.parse(source)
    entry = _entry(tree, name)
    plain = _calls(entry, "tl.program_id", "tl.num_programs")
    mentions = len(re.findall(r"\b(?:program_id|num_programs)\(", source))
    return mentions == len(plain) > 0 and all(_axis(call) is not None for call in plain)


def _axis(call: ast.Call) -> object:
    given = [*call.args, *(each.value for each in call.keywords)]
    return given[0].value if len(given) == 1 and isinstance(given[0], ast.Constant) else None


def _coarsen(tree: ast.Module, entry: ast.FunctionDef, factor: int, programs: int) -> None:
    """Each program does the work of `factor` neighbours along the grid's first axis, one after the other."""

    class Renumber(ast.NodeTransformer):
        def visit_Call(self, node: ast.Call) -> ast.AST:
            replacement = {"tl.program_id": "hotloop_program", "tl.num_programs": "hotloop_programs"}
            name = replacement.get(ast.unparse(node.func))
            return _expression(name) if name and _axis(node) == 0 else self.generic_visit(node)

    names = ", ".join(argument.arg for argument in entry.args.args)
    (outer,) = ast.parse(
        f"def {entry.name}({ast.unparse(entry.args)}):\n"
        f"    for hotloop_step in range({factor}):\n"
        f"        hotloop_program = tl.program_id(0) * {factor} + hotloop_step\n"
        f"        if hotloop_program < {programs}:\n"
        f"            {entry.name}_once(hotloop_program, tl.full((), {programs}, tl.int32), {names})\n"
    ).body
    assert isinstance(outer, ast.FunctionDef)
    outer.decorator_list, entry.decorator_list = entry.decorator_list, [_expression("triton.jit")]
    entry.name += "_once"
    entry.args.args[:0] = [ast.arg("hotloop_program"), ast.arg("hotloop_programs")]
    Renumber().visit(entry)
    tree.body.append(outer)
