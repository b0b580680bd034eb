"""Checks that the compiler takes a folder of KernelBench tasks. It needs no GPU.

    python -m hotloop.evals.benchmarks.coverage FOLDER... [--check lower|compile|values] [--dtype bf16] [--device cpu]

`lower` and `compile` work at each task's real size, the latter for sm_90. `values` shrinks the task to odd sizes and
compares the generated code with float64: Triton in its interpreter, C as built.
"""

import argparse
import copy
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from hotloop.evals.benchmarks.resize import shrunken
from hotloop.tasks import Task, TaskError, expand, load_task
from hotloop.tasks.results import helpers
from hotloop.tools import compiler
from hotloop.tools.codegen.host import load
from hotloop.tools.codegen.triton.interpreter import Interpreter
from hotloop.tools.target import H100, Target, detect

# The least error that counts as wrong, relative to the largest output. Above it, 8 times PyTorch's own error does.
_FLOOR = {torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 4e-2}


def first_choice(trace: compiler.Trace, target: Target) -> compiler.Built:
    return compiler.build(trace, target, compiler.strategies(trace, target, tolerance=0.0)[0].seeds[0])


def arguments(built: compiler.Built, module: nn.Module, inputs: Sequence[Any]) -> list[Tensor]:
    leaves = pytree.tree_leaves(tuple(inputs))
    found = (leaves[int(a.key)] if a.kind == "input" else attrgetter(str(a.key))(module) for a in built.arguments)
    return [tensor.detach() for tensor in found]


def call(built: compiler.Built, module: nn.Module, inputs: Sequence[Any], run: Any) -> Any:
    """What a drop-in returns, given the `run` of the generated code."""
    if (out := run(*arguments(built, module, inputs))) is None:
        return module(*inputs)  # the data takes another path than the trace did
    names = {"torch": torch, "self": module, "values": pytree.tree_leaves(tuple(inputs)), "out": out}
    exec(helpers(built.returns), names)
    return eval(built.returns, names)


def _results(module: nn.Module, outputs: Any) -> list[Tensor]:
    return [*pytree.tree_leaves(outputs), *module.buffers()]


@torch.no_grad()
def mismatch(built: compiler.Built, module: nn.Module, inputs: Sequence[Any], run: Any) -> str | None:
    """Compares what `run` makes of the generated code's arguments, buffers included, with the module in float64."""
    exact, eager, ours = copy.deepcopy(module).double(), copy.deepcopy(module), copy.deepcopy(module)
    wide = pytree.tree_map_only(Tensor, lambda x: x.double() if x.is_floating_point() else x.clone(), inputs)
    truths, references = _results(exact, exact(*wide)), _results(eager, eager(*copy.deepcopy(inputs)))
    results = _results(ours, call(built, ours, copy.deepcopy(inputs), run))
    for place, (truth, reference, result) in enumerate(zip(truths, references, results, strict=True)):
        if (result.shape, result.dtype) != (reference.shape, reference.dtype):
            return f"result {place} is {result.dtype}{list(result.shape)}"
        error, noise = (_distance(each, truth) for each in (result, reference))
        largest = float(truth.double().nan_to_num(0, 0, 0).abs().max())
        if not error <= max(8 * noise, _FLOOR.get(result.dtype, 0.0) * largest):
            return f"result {place} errs by {error:.2g}, and PyTorch by {noise:.2g}"
    return None


def _distance(result: Tensor, truth: Tensor) -> float:
    same = (result == truth) | (result.isnan() & truth.isnan())
    return float(torch.where(same, 0.0, (result.double() - truth.double()).abs()).max())


def _small(spec: str, dtype: str | None, folder: Path) -> Task:
    for source in shrunken(Path(spec).read_text(encoding="utf-8-sig")):
        (path := folder / Path(spec).name).write_text(source, encoding="utf-8")
        try:
            task = load_task(str(path), device="cpu", dtype=dtype)
            module, inputs = task.sketch()
            if all(output.numel() for output in pytree.tree_leaves(module(*inputs))):
                return task
        except (TaskError, RuntimeError, ValueError):
            continue
    raise TaskError("no smaller size of it runs")


def check(spec: str, options: argparse.Namespace, interpreter: Interpreter, folder: Path) -> str | None:
    """What is wrong, if anything."""
    values = options.check == "values"
    task = _small(spec, options.dtype, folder) if values else load_task(spec, device="cpu", dtype=options.dtype)
    # Pretending to one multiprocessor gives a small task the fusions that a large one gets.
    target = detect("cpu") if options.device == "cpu" else replace(H100, cores=1) if values else H100
    built = first_choice(compiler.trace(*task.sketch()), target)
    if built.fallback_ops:
        return f"left to PyTorch: {', '.join(built.fallback_ops)}"
    if not values:
        return compiler.precompile(built.unit(), target).error if options.check == "compile" else None
    module, inputs = task.build("cpu", 0), task.draw("cpu", 0)
    if options.device == "cpu":
        return mismatch(built, module, inputs, load(built.source, folder).run)
    return mismatch(built, module, inputs, lambda *tensors: interpreter.run(built.source, tensors))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tasks", nargs="+", help="folders or task files")
    parser.add_argument("--check", choices=("lower", "compile", "values"), default="values")
    parser.add_argument("--dtype", choices=("bf16", "fp16"))
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    options = parser.parse_args()
    specs = [spec for each in options.tasks for spec in (expand(each) if Path(each).is_dir() else [each])]
    failed = 0
    with Interpreter() as interpreter, tempfile.TemporaryDirectory() as folder:
        for spec in specs:
            try:
                problem = check(spec, options, interpreter, Path(folder))
            except Exception as error:  # one task's failure must not hide the others
                problem = f"{type(error).__name__}: {error}"
            failed += bool(problem)
            print(f"{spec}: {problem or 'ok'}", flush=True)
    print(f"{len(specs) - failed} passed, {failed} failed")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
