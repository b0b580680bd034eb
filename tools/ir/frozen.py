"""The steps that depend on frozen weights alone. They run at the first call, and later calls use their results."""

from hotloop.tools.ir.call import Call
from hotloop.tools.ir.nest import ANY
from hotloop.tools.ir.program import Program, Step


def prepared(program: Program) -> frozenset[str]:
    """The tensors that those steps make."""
    if not program.frozen:
        return frozenset()
    found = {name for step in program.steps for name in step.writes if _can_be_kept(program, name)}
    while True:
        known = found.union(program.frozen)
        live = [step for step in program.steps if not (step.reads | step.writes <= known and _is_fixed(step))]
        if not (lost := found.intersection(name for step in live for name in step.writes)):
            return frozenset(found)
        found -= lost


def results(program: Program) -> tuple[str, ...]:
    """Those of them that other steps read."""
    made = prepared(program)
    live = (step for step in program.steps if made.isdisjoint(step.writes))
    return tuple(sorted({name for step in live for name in step.reads & made}))


def weights_of(program: Program, tensor: str) -> frozenset[str]:
    """The inputs that a tensor is made from."""
    found, waiting = {tensor}, [tensor]
    while waiting:
        sources = {name for step in program.writers([waiting.pop()]) for name in step.reads} - found
        found |= sources
        waiting += sources
    return frozenset(found).intersection(program.inputs)


def _can_be_kept(program: Program, tensor: str) -> bool:
    buffer, writers = program.buffers[tensor], program.writers([tensor])
    early = program.readers([tensor], stop=program.position(writers[-1]))
    whole = all(tensor in step.writes for step in early)  # only its last state is kept
    return whole and buffer.dtype != ANY and not buffer.varying and not _is_handed_on(program, tensor)


def _is_handed_on(program: Program, tensor: str) -> bool:
    """Whether the caller gets its memory, or a later step writes there through a view."""
    if tensor in program.inputs or tensor in program.outputs:
        return True
    calls = (step for step in program.readers([tensor]) if isinstance(step, Call) and not step.allocates)
    views = (name for call in calls for name in call.writes - {tensor})
    return any(not program.written_once(name) or _is_handed_on(program, name) for name in views)


def _is_fixed(step: Step) -> bool:
    """Whether it gives the same for the same tensors, and is a launch of its own."""
    if isinstance(step, Call):
        return step.op.startswith("aten.") and step.show_arguments(size="") == step.show_arguments()
    exprs = (expr for stmt in step.stmts for expr in (*stmt.index, *stmt.values, *stmt.when))
    return step.persist is None and not any(expr.sizes for expr in exprs)
