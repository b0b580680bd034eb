"""Races certified kernels against torch.compile as CUDA graphs, so that the host's speed counts for neither.

python -m hotloop.evals.benchmarks.graph_race CERTIFICATE...

It runs the task and the kernel with no sandbox: give it only your own.
"""

import argparse
import json
from pathlib import Path

import torch

from hotloop.tools.judge import Certificate, Judge
from hotloop.tools.judge.certificate import read_text


def race(certificate: Certificate, judge: Judge) -> dict[str, object]:
    """If eager's graph is the faster, the race is against it, and is scaled by the two baselines' own times."""
    certificate.check_hashes()
    task = certificate.task
    with judge.open(task, certificate.precision, frozen_weights=certificate.frozen_weights, cuda_graphs=True) as trial:
        verdict = trial.verify(read_text(certificate.kernel), trusted=True)
    row = {"task": task.name, **{dim.name: dim.size for dim in task.dims}}
    if not (verdict.timing and verdict.median_us and (speedup := verdict.speedup_compile)):
        return row | {"outcome": verdict.outcome, "reason": verdict.reason}
    return row | {
        "kernel_us": round(verdict.median_us, 1),
        "compile_us": round(verdict.median_us * speedup, 1),
        "speedup": round(speedup, 3),
        "interval": [round(end * speedup / verdict.timing.speedup, 3) for end in verdict.timing.interval or ()],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("certificates", nargs="+", type=Path)
    paths = parser.parse_args().certificates
    if not torch.cuda.is_available():
        parser.error("CUDA graphs need a GPU, and torch finds none")
    with Judge("cuda") as judge:
        for path in paths:
            print(json.dumps(race(Certificate.load(path), judge)), flush=True)


if __name__ == "__main__":
    main()
