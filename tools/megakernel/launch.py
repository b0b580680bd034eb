"""Writes nests that need nothing of each other as one Triton kernel, with a program for each of their tiles."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from hotloop.tools.codegen.host import Merged, parameters
from hotloop.tools.codegen.module import Kernel, KernelLaunch
from hotloop.tools.codegen.triton.kernel import ASSERTING, JIT
from hotloop.tools.ir.expr import ZERO
from hotloop.tools.ir.index import inside, value_at
from hotloop.tools.ir.levels import levels, only_element
from hotloop.tools.ir.nest import MOST_TENSORS, Illegal, Nest
from hotloop.tools.ir.program import Program
from hotloop.tools.megakernel import device
from hotloop.tools.megakernel.kernel import call, indented, pointer_by_turn
from hotloop.tools.megakernel.plan import TaskStage

Places = list[tuple[str, int]]  # for each of a function's tensors, a pointer and an offset


def shared_launch(program: Program, places: range, function_of: Callable[[TaskStage], Kernel], name: str) -> Merged:
    """Equal nests share a function, and their programs pick its tensors."""
    nests = [step for step in program.steps[places.start : places.stop] if isinstance(step, Nest)]
    tensors = tuple(dict.fromkeys(tensor for nest in nests for tensor in parameters(program, nest)))
    if len(levels(nests)) > 1 or len(tensors) > MOST_TENSORS or sum(nest.tiles for nest in nests) >= 2**31:
        raise Illegal(f"nests that share a launch must be independent, with at most {MOST_TENSORS} tensors")
    kinds: dict[tuple[str, int], list[Places]] = {}
    functions: dict[str, Kernel] = {}
    for place, nest in zip(places, nests, strict=True):
        moved, offsets = _at_first_elements(program, nest)
        function = function_of(TaskStage(place, moved, nest.tiles, (), (), {}))
        functions[function.name] = function
        pointers = [(f"{tensor}_ptr", offsets.get(tensor, 0)) for tensor in parameters(program, nest)]
        kinds.setdefault((function.name, nest.tiles), []).append(pointers)

    body = [f'"""{len(nests)} kernels that need nothing of each other."""', "tile = tl.program_id(0)"]
    body += _dispatch([(*kind, turns) for kind, turns in kinds.items()], 0)
    tail = "\n".join(["\n".join(call("", [f"{tensor}_ptr" for tensor in tensors])) + ":", *indented(body)]) + "\n"
    helpers = frozenset({"pick"}).union(*(function.helpers for function in functions.values()))
    texts = {helper: text for helper, text in device.HELPERS.items() if helper in helpers}
    texts |= {title: function.text for title, function in functions.items()}
    checks = any(stmt.checks for nest in nests for stmt in nest.stmts)
    options = (("num_warps", max(nest.warps for nest in nests)), ("enable_fp_fusion", True), *ASSERTING * checks)
    dtypes = tuple(program.buffers[tensor].dtype for tensor in tensors)
    kernel = Kernel(name, JIT, tail, helpers, dtypes, options, functions=tuple(texts.items()))
    launch = KernelLaunch(kernel, tensors, programs=str(sum(nest.tiles for nest in nests)))
    reads, writes = (frozenset().union(*(getattr(nest, use) for nest in nests)) for use in ("reads", "writes"))
    return Merged(places, reads.intersection(tensors), writes.intersection(tensors), (launch,))


def _at_first_elements(program: Program, nest: Nest) -> tuple[Nest, dict[str, int]]:
    """Nests that differ only in the one element that they write become equal, with an offset for that tensor."""
    offsets: dict[str, int] = {}
    for stmt in nest.stmts:
        buffer, index = program.buffers[stmt.name], only_element(nest, stmt.name)
        if index and len(stmt.targets) == 1 and not inside(index, buffer.shape, {}):
            offsets[stmt.name] = sum(
                value_at(at, {}) * stride for at, stride in zip(index, buffer.strides, strict=True)
            )
            nest = nest.swap(stmt, replace(stmt, index=(ZERO,) * len(index)))
    return nest, offsets


def _dispatch(kinds: Sequence[tuple[str, int, list[Places]]], first: int) -> list[str]:
    """A search for the program's kind of nest. Each has its function, its tiles, and the tensors of each such nest."""
    if len(kinds) > 1:
        half = len(kinds) // 2
        middle = first + sum(tiles * len(turns) for _, tiles, turns in kinds[:half])
        low, high = _dispatch(kinds[:half], first), _dispatch(kinds[half:], middle)
        return [f"if tile < {middle}:", *indented(low), "else:", *indented(high)]
    ((function, tiles, turns),) = kinds
    own = f"(tile - {first})" if first else "tile"
    pointers = [pointer_by_turn(each) for each in zip(*turns, strict=True)]
    return [f"turn = {own} // {tiles}", *call(function, [f"{own} % {tiles}", *pointers])]
