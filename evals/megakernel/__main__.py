"""Takes the figures in docs/megakernel.md. It prints a JSON line for each, and draws timelines into --out.

python -m hotloop.evals.megakernel --out DIR                 on the GPU, at full size
python -m hotloop.evals.megakernel --out DIR --device cpu    tiny, in Triton's interpreter: the times mean nothing
python -m hotloop.evals.megakernel --out DIR --device none   full size, only compiled for an H100
"""

import argparse
import json
import multiprocessing
import os
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from hotloop.agents.search.machine import usable_cores
from hotloop.evals.megakernel import chain, llama, variants
from hotloop.evals.megakernel.bench import ModuleBench
from hotloop.evals.megakernel.variants import Variant
from hotloop.sandbox import cache_environment
from hotloop.tools import compiler
from hotloop.tools.codegen.triton import interpreter
from hotloop.tools.compiler import Knobs
from hotloop.tools.ir.text import parse
from hotloop.tools.judge.timing import clock, roofline
from hotloop.tools.judge.timing.lock import lock_for
from hotloop.tools.megakernel import timeline
from hotloop.tools.megakernel.plan import plans
from hotloop.tools.schedules import persistent
from hotloop.tools.target import H100, Target, detect

Row = dict[str, Any]

_FULL = {
    "chain": lambda: (chain.Model(), chain.get_inputs()),
    "llama": lambda: (llama.Model(), llama.get_inputs()),
}
_TINY = {
    "chain": lambda: (chain.Model(4, 96), chain.get_inputs(96)),
    "llama": lambda: (llama.Model(2, 64, 96, 16, 2, 24, 50), llama.get_inputs(24, 50)),
}
_ALLOWED_ERROR = 1.5  # times PyTorch's own, as the judge allows a 16-bit task
# The interpreter rounds to bfloat16 by cutting off bits.
_ALLOWED_ERROR_INTERPRETED = 4.0


def _first_seed(trace: compiler.Trace, target: Target) -> Knobs:
    (strategy,) = persistent.strategies(trace.lowered.program, target)
    return strategy.seeds[0]


def offline(name: str, out: Path) -> Iterator[Row]:
    with torch.device("meta"):
        trace = compiler.trace(*_FULL[name]())
    variant = variants.build(trace.ir, H100, True, _first_seed(trace, H100))
    (out / f"{name}.py").write_text(variant.source, encoding="utf-8")
    yield {"knobs": variant.knobs, **variant.facts, "error": variant.error}


def measured(name: str, options: argparse.Namespace, folder: Path) -> Iterator[Row]:
    on_gpu = options.device == "cuda"
    target = detect("cuda") if on_gpu else replace(H100, name="Triton's interpreter on a CPU", cores=2)
    make = (_FULL if on_gpu else _TINY)[name]
    with torch.device("meta"):
        trace = compiler.trace(*make())
    build = partial(variants.build, trace.ir, target, on_gpu)
    rounds, launches = (40, options.launches) if on_gpu else (1, 1)

    with (
        ProcessPoolExecutor(usable_cores(), multiprocessing.get_context("spawn")) as pool,
        closing(lock_for(options.device)) as lock,
    ):
        each = pool.map if on_gpu else map
        built = list(each(build, variants.tried(_first_seed(trace, target))[: None if on_gpu else 2]))
        with lock.hold():
            torch.manual_seed(0)
            with torch.device(options.device):
                bench = ModuleBench(*make(), trace, folder)
            allowed = bench.eager_error * (_ALLOWED_ERROR if on_gpu else _ALLOWED_ERROR_INTERPRETED)
            rows = [_variant_row(bench, variant, allowed, rounds // 2 or 1) for variant in built]
            torch.cuda.empty_cache()
        yield from rows
        ranked = [(row, variant) for row, variant in zip(rows, built, strict=True) if "megakernel_us" in row]
        if not ranked:
            raise SystemExit(f"{name}: no setting gave a right megakernel")
        best = min(ranked, key=lambda pair: pair[0]["megakernel_us"])[1]
        best_apart = min(ranked, key=lambda pair: pair[0]["same_tiles_us"])[1]
        changes: list[Knobs] = [{"sync": "barriers"}, {"weights": "late"}, {"timed": 1}]
        barriers, late, timed = each(build, [{**best.knobs, **change} for change in changes])
        sources = {"counters": best.source, "barriers": barriers.source, "weights_late": late.source}
        sources |= {"same_tiles": best.apart, "best_tiles": best_apart.apart}
        with lock.hold():
            yield {"hardware": target.name, "knobs": best.knobs, **_final(bench, sources, allowed, rounds)}
            wrong = bench.wrong_launches(bench.call(bench.load(best.source)), launches)
            yield {"poisoned_launches": launches, "wrong": wrong, "right": not wrong}
            yield _timeline(bench, timed, f"{name} on {target.name}", options.out / f"{name}.svg")
    (options.out / f"{name}.py").write_text(best.source, encoding="utf-8")


def _final(bench: ModuleBench, sources: Mapping[str, str], allowed: float, rounds: int) -> Row:
    baselines = {
        "reduce_overhead": bench.reduce_overhead(),
        "eager": bench.graphed(lambda: bench.module(*bench.inputs)),
    }
    calls = {key: bench.call(bench.load(source)) for key, source in sources.items()}
    errors = {key: bench.error(call) for key, call in calls.items()}
    us = bench.race({key: bench.graphed(call) for key, call in calls.items()} | baselines, rounds)
    return {
        "us": us,
        "speedup_over": {key: round(time_us / us["counters"], 3) for key, time_us in us.items() if key != "counters"},
        "bytes": bench.bytes,
        "bandwidth_share": bench.bytes / us["counters"] * 1e6 / roofline.measure(bench.device).peak_bytes_per_s,
        "errors": errors | {"eager": bench.eager_error},
        "right": all(error <= allowed for error in errors.values()),
    }


def _variant_row(bench: ModuleBench, variant: Variant, allowed: float, rounds: int) -> Row:
    from triton.runtime.errors import OutOfResources

    row = {"knobs": variant.knobs, **variant.facts}
    if variant.error:
        return row | {"refused": variant.error}
    ours, theirs = (bench.call(bench.load(source)) for source in (variant.source, variant.apart))
    try:
        error = bench.error(ours)
    except (OutOfResources, RuntimeError) as refusal:  # the driver refuses programs that cannot all be resident
        clock.settle(bench.device)  # raises again if a wait gave up
        return row | {"refused": str(refusal)}
    row |= {"error": error, "right": error <= allowed}
    calls = {"megakernel_us": ours, "same_tiles_us": theirs}
    return row | bench.race({key: bench.graphed(call) for key, call in calls.items()}, rounds) if row["right"] else row


def _timeline(bench: ModuleBench, variant: Variant, heading: str, path: Path) -> Row:
    run = bench.load(variant.source)
    bench.graphed(bench.call(run))()
    plan = max(plans(parse(variant.ir)), key=lambda plan: plan.tasks)
    tasks = timeline.spans(plan, run.marks[plan.settings.number])
    path.write_text(timeline.draw(tasks, heading), encoding="utf-8")
    length_us = max(task.end_us for task in tasks)
    return {"timeline": str(path), "timeline_us": length_us, "waiting_share": round(timeline.waiting_share(tasks), 3)}


@torch.no_grad()
def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True, help="gets figures.jsonl, the timelines and the kernels")
    parser.add_argument("--device", choices=["cuda", "cpu", "none"], default="cuda")
    parser.add_argument("--only", choices=list(_FULL))
    parser.add_argument("--launches", type=int, default=10_000, help="on poisoned memory, for each module")
    options = parser.parse_args(arguments)
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("there is no GPU; use --device cpu or --device none")
    if options.device == "cpu":
        interpreter.switch_on()
    os.environ.update(cache_environment())
    import triton  # only now, since it decides at import whether to interpret

    right = True
    try:
        options.out.mkdir(parents=True, exist_ok=True)
        log = (options.out / "figures.jsonl").open("a", encoding="utf-8")
    except OSError as error:
        parser.error(f"cannot write to --out: {error}")
    with log, tempfile.TemporaryDirectory() as folder:
        for name in [options.only] if options.only else _FULL:
            rows = offline(name, options.out) if options.device == "none" else measured(name, options, Path(folder))
            for row in rows:
                right &= row.get("right", True)
                line = json.dumps({"module": name, "device": options.device, "triton": triton.__version__, **row})
                for stream in (sys.stdout, log):
                    print(line, file=stream, flush=True)
    return int(not right)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
