"""The `run` function of a generated module: it allocates tensors, calls PyTorch, and launches kernels in order."""

import ast
import hashlib
import importlib.util
import re
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hotloop.tasks.formats.syntax import tuple_of
from hotloop.tools.codegen import scratch
from hotloop.tools.codegen.module import INDENT, HostFunction, KernelLaunch, Line
from hotloop.tools.ir import frozen, passes
from hotloop.tools.ir.call import ASSUMPTION, SPLIT_AXES, Call, Code, Operand, as_strided
from hotloop.tools.ir.canonical import Canonical, canonical, tensors_of
from hotloop.tools.ir.donation import AS_MATRIX, donates, inherited
from hotloop.tools.ir.expr import Expr, Size, Var, lift, rewrite
from hotloop.tools.ir.nest import ANY, TORCH_DTYPES, Buffer, Nest, fresh
from hotloop.tools.ir.program import Program, Step
from hotloop.tools.ir.text import show, show_expr

# These take the host a few microseconds less than the same ops through torch.ops.
_FUNCTIONS = {
    "aten.linear.default": "torch.nn.functional.linear",
    **{f"aten.{name}.default": f"torch.{name}" for name in ("mm", "bmm", "addmm", "convolution")},
    "aten.addmm_.default": "torch.Tensor.addmm_",
}
_CONTIGUOUS = ("aten.mm.default", "aten.bmm.default", "aten.addmm.default", "aten.addmm_.default")  # are their results
_STRIDED = re.compile(r"\w+\.as_strided(\([][\d, ]+\))")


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
    kernels, inputs, prepared = _Kernels(program, write), set(program.inputs), frozen.results(program)

    def body(part: Sequence[Step | Merged], given: Sequence[str], results: Sequence[str]) -> list[str | KernelLaunch]:
        last_use = {name: step for step in part for name in step.reads | step.writes}
        ready, kept = set(given), inputs.union(results, prepared)
        taken = scratch.handed_on(program, part, kept.union(given)) if device == "cuda" else {}
        waiting = set(taken.values())
        lines: list[str | KernelLaunch] = []
        for step in part:
            spent = [taken[name] for name in step.writes - ready if name in taken]
            if isinstance(step, Call) and device == "cuda" and _only_renames(program, step, kept):
                lines.append(f"{step.targets[0]} = {step.tensors[0]}")
            elif isinstance(step, Call):
                donated = donates(program, step) and step.tensors[0] not in prepared
                lines += _call(program, replace(step, op="aten.addmm_.default") if donated else step, inputs)
            else:
                written = sorted(step.writes) if isinstance(step, Merged) else parameters(program, step)
                in_place = device == "cuda" and program.cotangents
                olds = inherited(program, step) if in_place and isinstance(step, Nest) else taken
                new = (name for name in written if name not in ready)
                lines += [f"{name} = {olds.get(name) or _allocation(program.buffers[name])}" for name in new]
                lines += step.lines if isinstance(step, Merged) else [kernels.launch(step)]
            ready |= step.writes
            last = (name for name in step.reads | step.writes if last_use[name] is step and name not in kept)
            done = sorted([*spent, *(name for name in last if name in program.stored and name not in waiting)])
            if done and step is not part[-1]:
                lines.append(f"del {', '.join(done)}")
        return lines

    outputs, training = program.outputs, list[HostFunction]()
    if middle := passes.boundary(program):
        outputs, gradients = middle.tensors, passes.gradients(program)
        kept, cut = passes.saved(program), next(place for place, step in enumerate(steps) if step is middle)
        forward = body(steps[:cut], program.inputs, (*outputs, *kept))
        backward = body(steps[cut + 1 :], (*kept, *program.cotangents), gradients)
        training = [*_forward(program, device, forward, outputs, kept), *_backward(program, backward, kept, gradients)]
        steps = _needed_for(steps[:cut], inputs.union(outputs))
    start: list[Line] = []
    if prepared:
        made = frozen.prepared(program)
        first = [step for step in program.steps if step.writes & made]
        start = _preparation(program, first, body(first, program.frozen, prepared), prepared)
        steps = [step for step in steps if not step.writes & made]
    lines = [*start, *body(steps, (*program.inputs, *prepared), outputs), f"return {tuple_of(outputs)}"]
    run = _function("run", program, device, lines)
    return (run,) if program.assumes else (results_like(program, device), run, *training)


def _only_renames(program: Program, call: Call, kept: set[str]) -> bool:
    """Whether it is a view that only kernels read, and they find each element where its source has it."""
    if call.op != SPLIT_AXES or call.targets[0] in kept or program.sizes:
        return False
    source, view = program.buffers[call.tensors[0]], program.buffers[call.targets[0]]
    if not (source.contiguous and view.contiguous and scratch.only_kernels_use(program, call.targets[0])):
        return False
    last = program.readers(call.targets)[-1:] if program.cotangents else []  # a result that takes it needs its shape
    return not any(isinstance(each, Nest) and call.targets[0] in inherited(program, each).values() for each in last)


def _preparation(program: Program, steps: Sequence[Step], body: Sequence[Line], results: Sequence[str]) -> list[Line]:
    """Buckets of sizes that prepare the same have one key, and so share the results."""
    used = {name: program.buffers[name] for step in steps for name in sorted(step.reads | step.writes)}
    key = hashlib.sha256(show(Program(used, (), tuple(results), steps)).encode()).hexdigest()[:12]
    weights = [name for name in program.frozen if name in used] or program.frozen[:1]
    function = HostFunction("_prepare", (), (*body, f"return {tuple_of(results)}"))
    return [function, f'{tuple_of(results)} = _once("{key}", _prepare, {", ".join(weights)})']


def _needed_for(steps: Sequence[Step | Merged], tensors: set[str]) -> list[Step | Merged]:
    found: list[Step | Merged] = []
    for step in reversed(steps):
        if not step.writes or not step.writes.isdisjoint(tensors):
            found.append(step)
            tensors = tensors | step.reads
    return found[::-1]


def results_like(program: Program, device: str) -> HostFunction:
    """A function that takes what `run` does and only allocates the results, which is all that tracing needs."""
    outputs = middle.tensors if (middle := passes.boundary(program)) else program.outputs
    blanks = [_allocation(program.buffers[name]) for name in outputs]
    return _function("results_like", program, device, [f"return {tuple_of(blanks)}"])


def _forward(
    program: Program, device: str, body: Sequence[str | KernelLaunch], outputs: Sequence[str], kept: Sequence[str]
) -> list[HostFunction]:
    """Run-time sizes reach the backward as the shape of an empty tensor, since any other might have to be kept."""
    sizes = ", ".join(size.name for size in program.sizes)
    carrier = [f"torch.empty({sizes}, 0, device=device)"] * bool(sizes)
    end = f"return {tuple_of(outputs)}, {tuple_of([*carrier, *kept])}"
    made = dict.fromkeys(name for name in (*outputs, *kept) if name not in program.inputs)
    blanks = [f"{name} = {_allocation(program.buffers[name])}" for name in made]
    bodies = {"forward_like": blanks, "run_forward": body}
    return [_function(title, program, device, [*lines, end]) for title, lines in bodies.items()]


def _backward(
    program: Program, body: Sequence[str | KernelLaunch], kept: Sequence[str], gradients: Sequence[str]
) -> list[HostFunction]:
    head = [f"{tuple_of(program.cotangents)} = _cotangents", f"device = {program.cotangents[0]}.device"]
    head += [f"{size.name} = _saved[0].shape[{axis}]" for axis, size in enumerate(program.sizes)]
    names = ["_", *kept] if program.sizes else kept
    unpacked = [f"{tuple_of(names)} = _saved", "del _saved"]  # so that each can be freed after its last use
    blanks = [_allocation(program.buffers[name]) for name in gradients]
    bodies: dict[str, Sequence[str | KernelLaunch]] = {
        "backward_like": [f"return {tuple_of(blanks)}"],
        "run_backward": [*unpacked, *body, f"return {tuple_of(gradients)}"],
    }
    return [HostFunction(title, ("_saved", "_cotangents"), (*head, *lines)) for title, lines in bodies.items()]


def _function(title: str, program: Program, device: str, body: Sequence[Line]) -> HostFunction:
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
    call = call.as_mm()
    if _changes_nothing(program, call):
        return [f"{call.targets[0]} = {call.arguments[0]}"]
    if call.op in _CONTIGUOUS:
        call = replace(call, arguments=tuple(_with_fewer_views(program, each) for each in call.arguments))
    arguments = call.show_arguments(size="{}")
    if call.op == ASSUMPTION:
        return [f"if not {arguments}:", f"{INDENT}return None"]
    invocation = f"{_FUNCTIONS.get(call.op, call.function)}({arguments})"
    if call.writes <= inputs:
        return [invocation]
    if _is_contiguous(program, call):
        return [f"{call.targets[0]} = {invocation}"]
    if len(call.targets) == 1:
        return [f"{call.targets[0]} = {_laid_out(call, invocation, program.buffers[call.targets[0]])}"]
    kept = {name: _laid_out(call, name, program.buffers[name]) for name in call.targets if name != "_"}
    return [f"{', '.join(call.targets)} = {invocation}", *(f"{k} = {code}" for k, code in kept.items() if code != k)]


def _changes_nothing(program: Program, call: Call) -> bool:
    """Whether it views a plain product, or such a view of one, as just what that is."""
    source = call.arguments[0] if call.op == SPLIT_AXES else None
    if not isinstance(source, str) or program.buffers[source] != program.buffers[call.targets[0]]:
        return False
    plain = (SPLIT_AXES, "aten.mm.default", "aten.addmm.default")
    return [isinstance(each, Call) and each.as_mm().op in plain for each in program.writers([source])] == [True]


def _with_fewer_views(program: Program, operand: Operand) -> Operand:
    """For a product, which only reads it."""
    match operand:
        case Code("{}.t()", (Code(_, (str(name), *_)) as inner,)) if (view := _view_of(inner)) and len(view[0]) == 2:
            return _with_fewer_views(program, as_strided(name, view[0][::-1], view[1][::-1], 0))
        case Code(template, (str(name), *_)) if (own := program.buffers[name]).dtype != ANY and not own.varying:
            is_own = _view_of(operand) == (own.shape, own.strides) and 1 not in own.shape
            return name if is_own or (template == AS_MATRIX and len(own.shape) == 2) else operand
    return operand


def _view_of(code: Code) -> tuple[tuple[int, ...], ...]:
    """The shape and the strides, if it is no more than `as_strided` with those."""
    found = _STRIDED.fullmatch(Call((), "", (code,)).show_arguments())
    return tuple(map(tuple, ast.literal_eval(found[1]))) if found else ()


def _is_contiguous(program: Program, call: Call) -> bool:
    """Whether its result is, as it should be."""
    if len(call.targets) != 1 or not program.buffers[call.targets[0]].contiguous:
        return False
    source = call.arguments[0] if call.op == SPLIT_AXES else None
    viewed = program.buffers[source] if isinstance(source, str) else None
    return call.op in _CONTIGUOUS or bool(viewed and viewed.contiguous and viewed.dtype != ANY)


def _laid_out(call: Call, code: str, buffer: Buffer) -> str:
    """A kernel takes a bare pointer, and a trace is not sure of a call's strides, nor for every op of its dtype."""
    if buffer.dtype == ANY or (call.op == SPLIT_AXES and isinstance(call.arguments[0], Code)):  # it has its strides
        return code
    sure = call.allocates or call.op in (*_FUNCTIONS, SPLIT_AXES)
    if sure and not buffer.contiguous:  # this copies only if the library chose another layout
        order = sorted(range(len(buffer.shape)), key=lambda dim: -buffer.strides[dim])
        if order == [0, 2, 3, 1] and 1 not in buffer.shape:
            return f"{code}.contiguous(memory_format=torch.channels_last)"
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


def run_all(loaded: Any, inputs: Sequence[Any], cotangents: Sequence[Any] = ()) -> tuple[Any, ...]:
    """The outputs of the program that `load` imported. Given cotangents, those of its backward pass too."""
    if not cotangents:
        return loaded.run(*inputs)
    outputs, kept = loaded.run_forward(*inputs)
    return *outputs, *cotangents, *loaded.run_backward(kept, cotangents)
