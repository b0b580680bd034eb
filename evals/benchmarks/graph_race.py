"""Races certified kernels against torch.compile as CUDA graphs, so that the host's speed counts for neither.

python -m hotloop.evals.benchmarks.graph_race CERTIFICATE...

It runs the task and the kernel in this process, with no sandbox: give it only your own.
"""

import argparse
import json
import os
import tempfile
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from statistics import median
from typing import Any

import torch

from hotloop.sandbox import cache_environment
from hotloop.tools.codegen.host import load
from hotloop.tools.judge import Certificate
from hotloop.tools.judge.timing import clock, speed
from hotloop.tools.judge.timing.lock import lock_for

_ROUNDS = 21


def _captured(model: Callable[..., Any], inputs: Sequence[Any]) -> torch.cuda.CUDAGraph:
    model(*inputs)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        model(*inputs)
    return graph


@torch.no_grad()
def race(certificate: Certificate, scratch: Path) -> dict[str, object]:
    certificate.check_hashes()
    task = certificate.task
    original, inputs = task.build("cuda", 0), task.draw("cuda", 0)
    ours: Any = task.build("cuda", 0, load(Path(certificate.kernel).read_text(encoding="utf-8"), scratch).ModelNew)
    ours.load_state_dict(original.state_dict())
    ours.strict = True
    torch.compiler.reset()
    graphs = [_captured(model, inputs) for model in (ours, torch.compile(original, dynamic=False))]
    with closing(lock_for("cuda")) as lock, lock.hold():
        rounds = [[clock.time_call(graph.replay, "cuda", drain=False).us for graph in graphs] for _ in range(_ROUNDS)]
    kernel_us, compile_us = (round(median(times), 1) for times in zip(*rounds, strict=True))
    ratios = [theirs / mine for mine, theirs in rounds]
    return {
        "task": task.name,
        **{dim.name: dim.size for dim in task.dims},
        "kernel_us": kernel_us,
        "compile_us": compile_us,
        "speedup": round(median(ratios), 3),
        "interval": [round(end, 3) for end in speed.interval(ratios, "cuda")],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("certificates", nargs="+", type=Path)
    paths = parser.parse_args().certificates
    if not torch.cuda.is_available():
        parser.error("CUDA graphs need a GPU, and torch finds none")
    os.environ.update(cache_environment())
    for path in paths:
        with tempfile.TemporaryDirectory() as scratch:
            print(json.dumps(race(Certificate.load(path), Path(scratch))), flush=True)


if __name__ == "__main__":
    main()
