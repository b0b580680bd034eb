"""Holds the compiler against eager PyTorch, and prints each program or op on which they differ.

    python -m hotloop.evals.differential programs [--count 3000] [--first SEED]
    python -m hotloop.evals.differential ops [NAME...]

`--backend` is c, interpreter (Triton, on the CPU) or cuda. A bug that raises counts as wrong.
`--backward` compares the gradients of all float inputs too.
"""

import argparse
import copy
import multiprocessing
import os
import sys
import traceback
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any, get_args

import torch
from torch import Tensor

from hotloop.evals.differential import gradients, programs, samples
from hotloop.evals.differential.compare import Finding, Status, check, run_here
from hotloop.tools.codegen.triton.interpreter import run_on_cpu, switch_on

Check = Callable[..., Finding | None]
_WORST_LAST: tuple[Status, ...] = get_args(Status)


def _start(backend: str) -> None:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = False
    if backend == "interpreter":
        switch_on()
        torch.use_deterministic_algorithms(True, warn_only=True)


def _check(how: Check, function: Callable[..., Any], inputs: list[Tensor], backend: str, seed: int) -> list[Finding]:
    run = run_on_cpu if backend == "interpreter" else run_here
    try:
        found = how(function, inputs, "c" if backend == "c" else "triton", seed, run)
    except Exception:
        found = Finding("wrong", traceback.format_exc(limit=-3)[-1500:])
    return [found] if found else []


def _program(how: Check, backend: str, seed: int) -> list[tuple[str, Finding]]:
    drawn = programs.draw(seed, "cuda" if backend == "cuda" else "cpu")
    try:
        drawn.function(*copy.deepcopy(drawn.inputs))
    except RuntimeError:  # it was drawn on the CPU, and some ops take fewer dtypes on a GPU
        return []
    return [(f"seed {seed}\n{drawn}", found) for found in _check(how, drawn.function, drawn.inputs, backend, seed)]


def _operator(how: Check, backend: str, most: int, name: str) -> list[tuple[str, Finding]]:
    found = []
    for dtype in samples.DTYPES:
        if calls := samples.calls(name, dtype, "cuda" if backend == "cuda" else "cpu", most):
            findings = _check(how, *samples.joined(calls), backend, 0)
            if findings and findings[0].status == "untraceable":  # one sample must not hide the others
                findings = [each for call in calls for each in _check(how, *call, backend, 0)]
            found += [(f"{name} {dtype}", finding) for finding in findings]
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=("programs", "ops"))
    parser.add_argument("names", nargs="*", help="of ops or seeds; default: all")
    parser.add_argument("--backend", choices=("c", "interpreter", "cuda"), default="c")
    parser.add_argument("--count", type=int, default=3000)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--samples", type=int, default=6, help="of each op, in each dtype")
    parser.add_argument("--jobs", type=int, default=multiprocessing.cpu_count())
    parser.add_argument("--backward", action="store_true")
    options = parser.parse_args()
    how = gradients.check if options.backward else check
    job: Callable[[Any], list[tuple[str, Finding]]] = partial(_program, how, options.backend)
    items: Sequence[Any] = [*map(int, options.names)] if options.what == "programs" else options.names
    if options.what == "ops":
        job, items = partial(_operator, how, options.backend, options.samples), items or [*samples.operators()]
    if options.backend == "interpreter":  # a worker imports Triton, through torch, before it is started
        os.environ["TRITON_INTERPRET"] = "1"
    counts: Counter[str] = Counter()
    lowered, left = set[str](), set[str]()
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn"), _start, (options.backend,)) as pool:
        for findings in pool.map(job, items or range(options.first, options.first + options.count)):
            counts[max((each.status for _, each in findings), key=_WORST_LAST.index, default="not run")] += 1
            for label, each in dict.fromkeys(findings):
                lowered, left = lowered | each.lowered, left | each.left
                if each.note:
                    print(f"{each.status}: {label}: {each.note}\n", flush=True)
    print(f"{options.what}: {', '.join(f'{counts[status]} {status}' for status in (*_WORST_LAST, 'not run'))}")
    always, some, never = map(len, (lowered - left, lowered & left, left - lowered))
    print(f"ATen ops: {always} always lowered, {some} for some dtypes or arguments, {never} never")
    sys.exit(bool(counts["wrong"]))


if __name__ == "__main__":
    from hotloop.evals.differential.__main__ import main as importable_main  # workers must find its functions

    importable_main()
