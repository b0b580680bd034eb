"""python -m hotloop.evals.benchmarks.models llama-1b bert [--backward | --decode] --out DIR"""

import argparse
import time
from pathlib import Path
from typing import Any

import torch

import hotloop
from hotloop.agents.models.whole import optimize_model
from hotloop.agents.search.machine import choose_device
from hotloop.agents.search.options import Options
from hotloop.agents.search.result import Result, in_mib
from hotloop.evals.benchmarks.models.liger import rivals_of
from hotloop.evals.benchmarks.models.zoo import MODELS
from hotloop.tools.models.applied import release_memory
from hotloop.tools.models.example import Example
from hotloop.tools.models.graphed import WATCHED_CALLS

PROMPT_TOKENS = 128


def _example(name: str, options: Options) -> Example:
    model, kwargs = MODELS[name].build(choose_device(None), options.backward)
    if options.decode:
        kwargs = {"input_ids": kwargs["input_ids"][:1, :PROMPT_TOKENS], "do_sample": False, "pad_token_id": 0}
    return Example(name, model, (), kwargs, options.backward)


def measure(name: str, options: Options, folder: Path, jobs: int | None) -> None:
    call = _example(name, options)
    rivals = rivals_of(call.model) if options.backward and call.device == "cuda" else {}
    _show(optimize_model(call, options, folder, jobs=jobs, rivals=rivals))


def measure_applying(name: str, options: Options, folder: Path) -> None:
    """In a process that has loaded no kernel. It times enough calls for a graph to be captured and replayed."""
    call = _example(name, options)
    model: Any = call.model

    def result() -> Any:
        if options.decode:
            return model.generate(**call.kwargs, max_new_tokens=16)[0, PROMPT_TOKENS:].tolist()
        with call.fresh() as (args, kwargs):
            return next(iter(call.step(model, args, kwargs).values())).float().mean().item()

    eager, began = result(), time.monotonic()
    hotloop.apply(model, folder)
    ours = [result() for _ in range(WATCHED_CALLS + 1)]
    seconds = time.monotonic() - began
    print(f"{name}: apply and {len(ours)} calls take {seconds:.1f} s, and give {ours[-1]}. Eager gives {eager}")


def _show(result: Result) -> None:
    print(f"{result.task}: {result.status} {result.speedup:.2f}x {result.baseline} {result.reason} {result.unraced}")
    peaks = result.baselines_peak_bytes | {"ours": result.peak_bytes}
    for name, us in (result.baselines_us | {"ours": result.time_us}).items():
        pace = f", {result.new_tokens / us * 1e6:.0f} tokens a second" if result.new_tokens and us else ""
        print(f"  {name}: {(us or 0) / 1e3:.2f} ms, {in_mib(peaks.get(name))}{pace}")
    print(f"  as a CUDA graph: {result.cuda_graph} {result.uncaptured}")
    print(f"  {result.seconds:.0f} s: {result.phases}")
    for each in result.regions:
        outcome = f"{each.replaced_by} {each.speedup:.2f}x" if each.speedup else each.reason
        print(f"  {each.key} {each.share:6.1%} {each.calls:3} x {each.eager_us or 0:7.0f} us {each.name}: {outcome}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", choices=MODELS)
    parser.add_argument("--backward", action="store_true")
    parser.add_argument("--decode", action="store_true", help=f"generate at batch 1, after {PROMPT_TOKENS} tokens")
    parser.add_argument("--apply", action="store_true", help="time hotloop.apply of an earlier run's result")
    parser.add_argument("--critic", default="on")
    parser.add_argument("--memory", default=None)
    parser.add_argument("--max-time", default="4m", help="for the regions of one model")
    parser.add_argument("--eager-only", action="store_true", help="do not race torch.compile")
    parser.add_argument("--jobs", type=int)
    parser.add_argument("--out", type=Path, required=True)
    given = parser.parse_args()
    terms = {name: getattr(given, name) for name in ("backward", "decode", "critic", "memory", "max_time")}
    options = Options(effort="quick", compile_baseline=not given.eager_only, **terms)
    for name in given.models:
        kind = "step" if given.backward else "decode" if given.decode else "forward"
        folder = given.out / f"{name}-{kind}"
        measure_applying(name, options, folder) if given.apply else measure(name, options, folder, given.jobs)
        torch._dynamo.reset()
        release_memory(choose_device(None))


if __name__ == "__main__":
    main()
