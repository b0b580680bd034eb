"""Numbers that describe a program, for the critic and for finding similar tasks."""

import hashlib
import math
from collections import Counter
from collections.abc import Iterator, Sequence

from hotloop.tools.ir.call import ATTENTION_BACKWARD, Call
from hotloop.tools.ir.expr import UNCOUNTED, Op, walk
from hotloop.tools.ir.index import is_digit, is_index
from hotloop.tools.ir.nest import Loop, Nest, Stmt
from hotloop.tools.ir.program import Program
from hotloop.tools.ir.scatters import depends_on_order
from hotloop.tools.ir.tree import Block, tree

LINE = 16  # floats in a cache line, and in the widest SIMD register
SPECIAL_COST = 12  # of a transcendental function, in plain operations
_SPECIAL = frozenset(
    {"exp", "exp2", "expm1", "log", "log2", "log1p", "sin", "cos", "tanh", "erf", "sigmoid", "mish", "survives"}
    | {"uniform"}
)
_COUNTS = (
    "vector_ops",  # instructions over whole SIMD vectors
    "scalar_ops",  # the same, one element at a time
    "scalar_special",
    "tensor_ops",  # multiply-adds on tensor cores
    "lines",  # cache lines walked in order
    "strided",  # accesses that skip elements
    "far",  # accesses that each touch another line
    "chained",  # steps of a reduction or a scan that each wait for the one before
    "loop_entries",
    "folds",  # lanes combined at the ends of reductions
    "divides",  # quotients and remainders of indices
)


def features(program: Program, device: str = "cpu") -> dict[str, float]:
    nests = list(program.nests)
    touched = [name for step in program.steps for name in (step.reads | step.writes) & program.stored]
    found = {
        "kernels": sum(nest.persist is None for nest in nests) + len({nest.persist for nest in nests} - {None}),
        "calls": len(program.steps) - len(nests),
        "bytes": sum(program.buffers[name].nbytes for name in touched),
        "flops": sum(
            nest.volume(stmt.loops) * (sum(value.size for value in stmt.values) + bool(stmt.reducer))
            for nest in nests
            for stmt in nest.stmts
        ),
    }
    # cuDNN's backward adds the parts of the queries' gradient in whatever order they finish.
    unordered = sum(isinstance(step, Call) and step.op == ATTENTION_BACKWARD for step in program.steps)
    unordered += sum(depends_on_order(program, nest, stmt) for nest in nests for stmt in nest.stmts if stmt.scatter)
    if unordered and device == "cuda":
        found["atomic_sums"] = unordered
    if nests:
        largest = max(nests, key=lambda nest: nest.points)
        for kind in ("grid", "pipeline", "unroll", "serial", "lane", "dot"):
            found[kind] = largest.volume(loop.name for loop in largest.loops if loop.kind == kind)
        found |= {"warps": largest.warps, "statements": len(largest.stmts)}
    return {name: float(value) for name, value in (found | costs(program)).items()}


def structure(program: Program) -> str:
    """A hash of what a program does, whatever its sizes, names and constants."""
    parts = []
    for step in program.steps:
        if isinstance(step, Call):
            parts.append(step.op)
            continue
        for stmt in step.stmts:
            names = (node.name for node in walk(*stmt.values) if isinstance(node, Op) and not is_index(node))
            ops = [name.removesuffix("_rn") for name in names if name not in UNCOUNTED]
            how = stmt.scatter or stmt.reducer
            parts.append(f"{program.buffers[stmt.name].dtype} {len(stmt.index)} {how} {stmt.reduces} {ops}")
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()[:16]


def costs(program: Program) -> dict[str, float]:
    """Counts of a scheduled program's work, by the kind of resource that it takes."""
    counts = Counter(dict.fromkeys(_COUNTS, 0.0))
    for nest in program.nests:
        for stmt, blocks in _paths(tree(nest), ()):
            counts.update(_work(program, nest, stmt, blocks))
    stmts = [stmt for nest in program.nests for stmt in nest.stmts]
    calls = [step for step in program.steps if isinstance(step, Call)]
    return {
        **counts,
        "call_bytes": sum(program.buffers[name].nbytes for call in calls for name in call.reads | call.writes),
        "input_bytes": sum(program.buffers[name].nbytes for name in program.inputs),
        "output_bytes": sum(program.buffers[name].nbytes for name in program.outputs),
        "reductions": sum(stmt.reduces for stmt in stmts),
        "scans": sum(bool(stmt.along) for stmt in stmts),
        "windows": sum(_slides(stmt) for stmt in stmts) + sum("conv" in call.op for call in calls),
    }


def _paths(items: Sequence[Block | Stmt], around: tuple[Block, ...]) -> Iterator[tuple[Stmt, tuple[Block, ...]]]:
    for item in items:
        if isinstance(item, Block):
            yield from _paths(item.body, (*around, item))
        else:
            yield item, around


def _work(program: Program, nest: Nest, stmt: Stmt, blocks: Sequence[Block]) -> dict[str, float]:
    points = nest.volume(stmt.loops)
    if dot := next((block.loop for block in blocks if block.loop.kind == "dot"), None):
        return {"tensor_ops": points * (3 if dot.option == "f16x3" else 1)}
    rolled = [block for block in blocks if block.loop.kind != "unroll" and block.loop.extent > 1]
    inner = rolled[-1].loop if rolled else Loop("", 1)
    # A C compiler vectorises a serial loop by itself, unless its steps depend on each other.
    independent = bool(rolled) and all(inner.name not in nest.carried(each) for each in rolled[-1].stmts)
    vector = (inner.kind == "lane" or independent) and _flat(rolled[-1])
    steps = points / inner.extent * math.ceil(inner.extent / LINE) if vector else points
    names = [node.name for node in walk(*stmt.values, *stmt.when) if isinstance(node, Op) and not is_index(node)]
    plain, special = 1 + len(names) + len(stmt.loads), sum(name in _SPECIAL for name in names)
    stored = [load for load in (*stmt.loads, stmt.store) if load.name in program.stored]
    strides = [nest.stride(load, program.buffers[load.name], inner.name) for load in stored]
    carried, digits = nest.carried(stmt), filter(is_digit, nest.definitions.values())
    return {
        "vector_ops": steps * (plain + SPECIAL_COST * special) * vector,
        "scalar_ops": steps * plain * (not vector),
        "scalar_special": steps * special * (not vector),
        "lines": points * strides.count(1) / LINE,
        "strided": points * sum(1 < stride < LINE for stride in strides),
        "far": points * sum(stride >= LINE for stride in strides),
        "chained": (points / inner.extent if vector else points) * (inner.name in carried),
        "loop_entries": points / inner.extent,
        "folds": nest.volume(stmt.loops - carried) * inner.extent * (vector and inner.name in carried),
        "divides": steps * sum(inner.name in nest.loops_of(digit) for digit in digits),
    }


def _flat(block: Block) -> bool:
    return all(item.loop.kind == "unroll" and _flat(item) for item in block.body if isinstance(item, Block))


def _slides(stmt: Stmt) -> bool:
    """Whether a reduction reads a window that moves with its result, as a pool or a convolution does."""
    kept = stmt.store.variables
    positions = (position.variables for load in stmt.loads for position in load.index[2:])  # past batch and channel
    return stmt.reduces and any(names & kept and names - kept for names in positions)
