"""Races our own bfloat16 product against cuBLAS: the fastest seed that calls no library and passes every case.

python -m hotloop.evals.benchmarks.products [MxNxK...] --out DIR

Each size adds a line to DIR/rows.jsonl, in the format of the workloads' benchmark.
"""

import argparse
import re
from pathlib import Path

from hotloop.agents.search.optimize import search
from hotloop.agents.search.options import Options
from hotloop.agents.search.state import State
from hotloop.agents.search.workbench import Workbench
from hotloop.evals.benchmarks.workloads.rows import Row, keep, row_of
from hotloop.evals.benchmarks.workloads.space import RacedSpace
from hotloop.memory.events import CandidateDropped
from hotloop.memory.records import Candidate
from hotloop.tasks import load_task

SIZES = ("8192x8192x8192", "16384x2048x8192", "32768x3072x768")
FORMS = {"linear": ("x @ w.T", "N, K"), "matmul": ("x @ w", "K, N")}

_TASK = """import torch

M, N, K = {sizes}


class Model(torch.nn.Module):
    def forward(self, x, w):
        return {product}


def get_inputs():
    return [torch.randn(M, K, dtype=torch.bfloat16), torch.randn({shape}, dtype=torch.bfloat16)]
"""


class OwnKernels(RacedSpace):
    def screen(self, state: State) -> list[str]:
        calling = [name for name in state.queue if state.candidates[name].features["calls"]]
        for name in calling:
            self.run.log.append(CandidateDropped(candidate=name, reason="it calls PyTorch"))
        return [name for name in super().screen(state) if name not in calling]

    def next_to_verify(self, state: State) -> Candidate | None:
        """The leader, which is not certified if it is well behind cuBLAS."""
        return state.first_unverified(each.candidate for each in state.standings()[:1])


def race_product(size: str, form: str, options: Options, bench: Workbench, out: Path) -> Row:
    name, (product, shape) = f"{form}_{size}", FORMS[form]
    source = _TASK.format(sizes=size.replace("x", ", "), product=product, shape=shape)
    task = load_task(f"{name}.py", device=bench.target.device, program=source)
    return row_of(search(task, options, bench, out / name, space=OwnKernels))


def verdict(row: Row) -> str:
    ours, library = row.raced.get("ours"), row.raced.get("eager")
    if not (row.ours and ours and ours.us and library and library.us):
        return f"{row.task}: no right kernel of our own. {ours.reason if ours else row.reason}"
    times = f"{ours.us:.1f} us against {library.us:.1f} us"
    return f"{row.task}: {library.us / ours.us:.3f}x the library, {times}, with {row.ours.knobs}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sizes", nargs="*", default=SIZES, metavar="MxNxK")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    parser.add_argument("--forms", nargs="+", choices=FORMS, default=["linear"], help="x @ w.T, or x @ w")
    parser.add_argument("--device", choices=("cpu", "cuda"))
    given = parser.parse_args()
    if not all(re.fullmatch(r"[1-9]\d*(x[1-9]\d*){2}", size) for size in given.sizes):
        parser.error(f"write each size like {SIZES[0]}")
    options = Options(device=given.device, effort="quick", memory="off", compile_baseline=False)
    with Workbench(options) as bench:
        for form in given.forms:
            for size in given.sizes:
                keep(given.out / "rows.jsonl", row := race_product(size, form, options, bench, given.out))
                print(verdict(row), flush=True)


if __name__ == "__main__":
    main()
