"""Numbers that describe a program, for the critic and for finding similar tasks."""

import hashlib

from hotloop.tools.ir.call import Call
from hotloop.tools.ir.costs import costs
from hotloop.tools.ir.expr import UNCOUNTED, Op, walk
from hotloop.tools.ir.index import is_index
from hotloop.tools.ir.program import Program


def features(program: Program) -> dict[str, float]:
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
    if nests:
        largest = max(nests, key=lambda nest: max(nest.volume(stmt.loops) for stmt in nest.stmts))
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
            parts.append(f"{program.buffers[stmt.name].dtype} {len(stmt.index)} {stmt.reducer} {stmt.reduces} {ops}")
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()[:16]
