"""The `run` function of a generated module: it allocates tensors, calls PyTorch, and launches kernels in order."""

import importlib.util
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hotloop.tasks.formats.syntax import tuple_of
from hotloop.tools.codegen.module import INDENT, HostFunction, KernelLaunch
from hotloop.tools.ir.call import ASSUMPTION, SPLIT_AXES, Call
from hotloop.tools.ir.canonical import Canonical, canonical, tensors_of
from hotloop.tools.ir.donation import donates
from hotloop.tools.ir.expr import Expr, Size, Var, lift, rewrite
from hotloop.tools.ir.program import ANY, TORCH_DTYPES, Buffer, Nest, Program, Step, fresh
from hotloop.tools.ir.text import show_expr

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
    lines: tuple[str | KernelLaunch, ...]  # of `run`


class _Kernels:
    """Writes one kernel for all nests that are equal but for names. It is called after the first one's last tensor."""

    def __init__(self, program: Program, write: Callable[[Nest, str], KernelLaunch]) -> None:
        self._program, self._write = program, write
        self._taken = set(program.buffers)
        self._first: dict[Hashable, tuple[Canonical, KernelLaunch]] = {}

    def launch(self, nest: Nest) -> KernelLaunch:
        form = canonical(self._program, nest)
        key = form, *map(self._program.written_once, nest.writers)
        if key not in self._first:
            self._taken.add(name := fresh(f"{nest.stmts[-1].targets[-1]}_kernel", self._taken))
            self._first[key] = form, self._write(nest, name)
        first, launch = self._first[key]
        names = dict(zip(first.tensors, form.tensors, strict=True))
        return replace(launch, tensors=tuple(names[tensor] for tensor in launch.tensors))


def parameters(program: Program, nest: Nest) -> tuple[str, ...]:
    """The stored tensors that a nest's kernel takes: those that it only reads, then those that it writes."""
    read = (name for name in tensors_of(nest) if name not in nest.writers)
    return tuple(dict.fromkeys([*read, *(name for name in nest.writers if name in program.stored)]))


def functions(
    program: Program, write: Callable[[Nest, str], KernelLaunch], device: str, merged: Sequence[Merged] = ()
) -> tuple[HostFunction, ...]:
    """`write` gives a nest's launch, with a kernel of the given name. Where an assumption fails, `run` returns None,
    having changed no argument. Such a function cannot be an op in a traced graph, so it has no `results_like`."""
    steps: list[Step | Merged] = list(program.steps)
    for each in reversed(merged):
        steps[each.places.start : each.places.stop] = [each]
    last_use = {name: step for step in steps for name in step.reads | step.writes}
    kernels, inputs = _Kernels(program, write), set(program.inputs)
    ready, kept = set(inputs), inputs.union(program.outputs)
    lines: list[str | KernelLaunch] = []
    for step in steps:
        if isinstance(step, Call):
            lines += _call(program, replace(step, op="aten.addmm_.default") if donates(program, step) else step, inputs)
        else:
            written = sorted(step.writes) if isinstance(step, Merged) else parameters(program, step)
            lines += [f"{name} = {_allocation(program.buffers[name])}" for name in written if name not in ready]
            lines += step.lines if isinstance(step, Merged) else [kernels.launch(step)]
        ready |= step.writes
        last = (name for name in step.reads | step.writes if last_use[name] is step and name not in kept)
        if (done := sorted(name for name in last if name in program.stored)) and step is not steps[-1]:
            lines.append(f"del {', '.join(done)}")
    run = _function("run", program, device, [*lines, f"return {tuple_of(program.outputs)}"])
    return (run,) if program.assumes else (results_like(program, device), run)


def results_like(program: Program, device: str) -> HostFunction:
    """A function that takes what `run` does and only allocates the results, which is all that tracing needs."""
    blanks = [_allocation(program.buffers[name]) for name in program.outputs]
    return _function("results_like", program, device, [f"return {tuple_of(blanks)}"])


def _function(title: str, program: Program, device: str, body: Sequence[str | KernelLaunch]) -> HostFunction:
    head = [f"device = {program.inputs[0]}.device" if program.inputs else f'device = torch.device("{device}")']
    head += [f"{size.name} = {name}.shape[{axis}]" for size, (name, axis) in program.sizes.items()]
    return HostFunction(title, program.inputs, (*head, *body))


def in_python(size: int | Expr) -> str:
    return show_expr(rewrite(lift(size), lambda node: Var(node.name) if isinstance(node, Size) else None))


def _allocation(buffer: Buffer) -> str:
    kind = f"dtype=torch.{TORCH_DTYPES[buffer.dtype]}, device=device"
    shape, strides = (tuple_of(map(in_python, part)) for part in (buffer.actual_shape, buffer.actual_strides))
    if not buffer.contiguous:
        return f"torch.empty_strided({shape}, {strides}, {kind})"
    return f"torch.empty({shape[1:-1].rstrip(',') or '()'}, {kind})"  # a tuple takes torch longer to read


def _call(program: Program, call: Call, inputs: set[str]) -> list[str]:
    arguments = call.show_arguments(size="{}")
    if call.op == ASSUMPTION:
        return [f"if not {arguments}:", f"{INDENT}return None"]
    invocation = f"{_FUNCTIONS.get(call.op, f'torch.ops.{call.op}')}({arguments})"
    if call.writes <= inputs:
        return [invocation]
    if len(call.targets) == 1:
        return [f"{call.targets[0]} = {_laid_out(call, invocation, program.buffers[call.targets[0]])}"]
    kept = {name: _laid_out(call, name, program.buffers[name]) for name in call.targets if name != "_"}
    return [f"{', '.join(call.targets)} = {invocation}", *(f"{k} = {code}" for k, code in kept.items() if code != k)]


def _laid_out(call: Call, code: str, buffer: Buffer) -> str:
    """A kernel takes a bare pointer, and a trace is not sure of a call's strides, nor for every op of its dtype."""
    if buffer.dtype == ANY:
        return code
    sure = call.allocates or call.op in (*_FUNCTIONS, SPLIT_AXES)
    if sure and not buffer.contiguous:  # this copies only if the library chose another layout
        order = sorted(range(len(buffer.shape)), key=lambda dim: -buffer.strides[dim])
        return f"{code}.permute({order}).contiguous().permute({[*map(order.index, range(len(order)))]})"
    if not buffer.contiguous:
        return f"{_allocation(buffer)}.copy_({code})"
    return code + f".to(torch.{TORCH_DTYPES[buffer.dtype]})" * (not sure) + ".contiguous()"


def load(source: str, folder: Path) -> Any:
    """Imports generated code. Triton reads a kernel's source back, so it must be in a real file."""
    path = folder / "kernels.py"
    path.write_text(source, encoding="utf-8")
    spec = importlib.util.spec_from_file_location(path.stem, path)
    assert spec and spec.loader
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module
