"""Builds a function for one back end, and holds it against eager."""

import copy
import random
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from hotloop.evals.differential.compare import Function, Run, difference
from hotloop.tasks import results
from hotloop.tools import compiler
from hotloop.tools.codegen.host import load
from hotloop.tools.target import H100, detect

Status = Literal["lowered", "left", "untraceable", "wrong"]


@dataclass(frozen=True)
class Finding:
    status: Status  # left: right, with at least one op that stays a call to PyTorch
    note: str = ""
    lowered: frozenset[str] = frozenset()  # ATen ops
    left: frozenset[str] = frozenset()


def run_here(source: str, tensors: list[Tensor]) -> Sequence[Tensor]:
    with tempfile.TemporaryDirectory() as folder:
        return load(source, Path(folder)).run(*tensors)


def check(function: Callable[..., Any], inputs: list[Tensor], backend: str, seed: int, run: Run = run_here) -> Finding:
    """`backend` is c or triton. The seed chooses among the schedules that a search starts from."""
    module, chance = Function(function), random.Random(seed)
    try:
        trace = compiler.trace(module, inputs)
    except compiler.Untraceable as refusal:
        return Finding("untraceable", str(refusal))
    eager = results.leaves(module(*copy.deepcopy(inputs)))
    trace = trace.with_strides([torch.as_tensor(leaf).stride() for leaf in eager])
    # With one multiprocessor to fill, a small program gets the fusions that a large one would.
    target = detect("cpu") if backend == "c" else replace(H100, cores=chance.choice([1, H100.cores]))
    strategies = compiler.strategies(trace, target, tolerance=0.0)
    seeds = [knobs for each in strategies for knobs in each.seeds if knobs.get("arithmetic") != "f16"]
    built = compiler.build(trace, target, chance.choice(seeds or strategies[0].seeds))
    left = frozenset(built.fallback_ops)
    names = (str(node.target) for node in trace.exported.program.graph.nodes if node.meta.get("val") is not None)
    lowered = frozenset(name for name in names if name.startswith("aten.")) - left - {*built.library_ops}
    note = difference(built, module, inputs, run)
    return Finding("wrong" if note else "left" if left else "lowered", note or "", lowered, left)
