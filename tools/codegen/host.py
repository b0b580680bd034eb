"""The `run` function of a generated module: it allocates tensors, calls PyTorch, and launches kernels in order."""

import importlib.util
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hotloop.tools.ir.call import ASSUMPTION, Call
from hotloop.tools.ir.donation import spends
from hotloop.tools.ir.expr import Expr, Size, Var, lift, rewrite
from hotloop.tools.ir.program import ANY, TORCH_DTYPES, Buffer, Nest, Program, Step, fresh
from hotloop.tools.ir.text import show_expr

INDENT = "    "
ENTRIES = ("run", "results_like")
# These take the host a few microseconds less than the same ops through torch.ops.
_FUNCTIONS = {
    "aten.linear.default": "torch.nn.functional.linear",
    **{f"aten.{name}.default": f"torch.{name}" for name in ("mm", "bmm", "addmm")},
    "aten.addmm_.default": "torch.Tensor.addmm_",
}


@dataclass(frozen=True)
class Merged:
    """Neighbouring nests that are already written as one kernel."""

    places: range  # among the program's steps
    reads: frozenset[str]  # these two leave out the tensors that nothing else uses
    writes: frozenset[str]
    source: str
    launch: tuple[str, ...]  # lines of `run`


def _steps(program: Program, merged: Sequence[Merged]) -> list[Step | Merged]:
    steps: list[Step | Merged] = list(program.steps)
    for each in reversed(merged):
        steps[each.places.start : each.places.stop] = [each]
    return steps


def kernel_names(program: Program, merged: Sequence[Merged] = ()) -> Iterator[tuple[str, Nest]]:
    """Each nest with a name for its kernel, taken from the last tensor that it writes."""
    taken = set(program.buffers)
    for nest in (step for step in _steps(program, merged) if isinstance(step, Nest)):
        name = fresh(f"{nest.stmts[-1].targets[-1]}_kernel", taken)
        taken.add(name)
        yield name, nest


def parameters(program: Program, nest: Nest) -> tuple[str, ...]:
    """The stored tensors that a nest's kernel takes: those that it only reads, then those that it writes."""
    read = (load.name for stmt in nest.stmts for load in stmt.loads if load.name not in nest.writers)
    return tuple(dict.fromkeys([*read, *(name for name in nest.writers if name in program.stored)]))


def run_function(
    program: Program, launch: Callable[[str, Nest], str], device: str, merged: Sequence[Merged] = ()
) -> str:
    """`launch` gives the line that starts a named kernel. Where an assumption fails, `run` returns None, having changed
    no argument. Such a function cannot be an op in a traced graph, so it has no `results_like`."""
    names, steps = (name for name, _ in kernel_names(program, merged)), _steps(program, merged)
    last_use = {name: step for step in steps for name in step.reads | step.writes}
    lines, ready = list[str](), set(program.inputs)
    for step in steps:
        if isinstance(step, Call):
            lines += _call(program, replace(step, op="aten.addmm_.default") if spends(program, step) else step)
        elif isinstance(step, Merged):
            lines += [f"{name} = {_allocation(program.buffers[name])}" for name in sorted(step.writes - ready)]
            lines += step.launch
        else:
            new = [name for name in parameters(program, step) if name not in ready]
            lines += [f"{name} = {_allocation(program.buffers[name])}" for name in new]
            lines.append(launch(next(names), step))
        ready |= step.writes
        touched = (step.reads | step.writes) & program.stored - {*program.inputs, *program.outputs}
        if (done := sorted(name for name in touched if last_use[name] is step)) and step is not steps[-1]:
            lines.append(f"del {', '.join(done)}")
    run = _function("run", program, device, [*lines, f"return {_tuple(program.outputs)}"])
    return run if program.assumes else f"{results_like(program, device)}\n\n{run}"


def results_like(program: Program, device: str) -> str:
    """A function that takes what `run` does and only allocates the results, which is all that tracing needs."""
    blanks = [_allocation(program.buffers[name]) for name in program.outputs]
    return _function("results_like", program, device, [f"return {_tuple(blanks)}"])


def _function(title: str, program: Program, device: str, body: Sequence[str]) -> str:
    head = [f"device = {program.inputs[0]}.device" if program.inputs else f'device = torch.device("{device}")']
    head += [f"{size.name} = {name}.shape[{axis}]" for size, (name, axis) in program.sizes.items()]
    return f"\n{INDENT}".join([f"def {title}({', '.join(program.inputs)}):", *head, *body]) + "\n"


def _tuple(items: Sequence[str]) -> str:
    return f"({', '.join(items)}{',' * (len(items) == 1)})"


def in_python(size: int | Expr) -> str:
    return show_expr(rewrite(lift(size), lambda node: Var(node.name) if isinstance(node, Size) else None))


def _allocation(buffer: Buffer) -> str:
    kind = f"dtype=torch.{TORCH_DTYPES[buffer.dtype]}, device=device"
    shape, strides = (_tuple([*map(in_python, part)]) for part in (buffer.actual_shape, buffer.actual_strides))
    if not buffer.contiguous:
        return f"torch.empty_strided({shape}, {strides}, {kind})"
    return f"torch.empty({shape[1:-1].rstrip(',') or '()'}, {kind})"  # a tuple takes torch longer to read


def _call(program: Program, call: Call) -> list[str]:
    arguments = call.show_arguments(size="{}")
    if call.op == ASSUMPTION:
        return [f"if not {arguments}:", f"{INDENT}return None"]
    invocation = f"{_FUNCTIONS.get(call.op, f'torch.ops.{call.op}')}({arguments})"
    if not call.writes.difference(program.inputs):
        return [invocation]
    if len(call.targets) == 1:
        return [f"{call.targets[0]} = {_laid_out(call, invocation, program.buffers[call.targets[0]])}"]
    kept = {name: _laid_out(call, name, program.buffers[name]) for name in call.targets if name != "_"}
    return [f"{', '.join(call.targets)} = {invocation}", *(f"{k} = {code}" for k, code in kept.items() if code != k)]


def _laid_out(call: Call, code: str, buffer: Buffer) -> str:
    """A kernel takes a bare pointer, and a trace is not sure of a call's strides, nor for every op of its dtype."""
    if buffer.dtype == ANY:
        return code
    if not buffer.contiguous:
        return f"{_allocation(buffer)}.copy_({code})"
    sure = call.allocates or call.op in (*_FUNCTIONS, "aten._unsafe_view.default")
    return code + f".to(torch.{TORCH_DTYPES[buffer.dtype]})" * (not sure) + ".contiguous()"


def load(source: str, folder: Path) -> Any:
    """Imports generated code. Triton reads a kernel's source back, so it must be in a real file."""
    path = folder / "kernels.py"
    path.write_text(source, encoding="utf-8")
    spec = importlib.util.spec_from_file_location(path.stem, path)
    assert spec and spec.loader
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module
