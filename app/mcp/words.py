"""Tasks, verdicts and results, in words that a model can act on."""

import dataclasses
import inspect
from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any

from hotloop.agents.search.result import Result
from hotloop.agents.search.run import TaskRun
from hotloop.display.run import duration, gist
from hotloop.memory.records import Candidate, Problem
from hotloop.tools.ir.program import Program
from hotloop.tools.judge import Baselines, Verdict
from hotloop.tools.moves import Move

MOST_EXAMPLES = 4  # of each kind of move
MOST_MEMORIES = 8


def task(run: TaskRun) -> str:
    baselines, target = run.trial.baselines, run.bench.target
    times = ", ".join(f"{name} {duration(time_us)}" for name, time_us in run.baselines_us.items())
    lines = [
        f"Loaded {run.task.name} for {run.problem.hardware} ({target.device}, {target.arch}). Inputs: {run.inputs}.",
        f"Baselines: {times}. The one to beat is {baselines.fastest}. The roofline is {duration(baselines.floor_us)}.",
        f"Precision {run.options.precision}: the baselines' relative error is {baselines.tolerance:.1e}.",
        "Weights never change." if run.options.frozen_weights else "Weights may change between calls.",
        *baselines.warnings,
    ]
    if baselines.degenerate:
        lines.append("The output is the same for all inputs and weights, so no speedup will be claimed.")
    if run.untraceable:
        lines.append(f"Only submit_kernel can help, since {run.untraceable}")
    return "\n".join([*lines, "", f"ModelNew replaces {run.task.constructor} in this reference:", run.task.source])


def verdict(candidate: Candidate, verdict: Verdict) -> str:
    name = f"kernel {candidate.id} ({candidate.strategy})"
    if not verdict.accepted:
        return f"{name} is rejected ({verdict.outcome}): {verdict.reason}"
    if not (verdict.timing and verdict.median_us):
        return f"{name} is {verdict.reason}; not timed"
    speed = f"{duration(verdict.median_us)}, {verdict.speedup:.2f}x {verdict.timing.baseline}"
    if verdict.timing.interval:
        speed += " ({:.2f} to {:.2f})".format(*verdict.timing.interval)
        speed += ", a clear gain" if verdict.improved else ", no clear gain"
    return f"{name} is {verdict.reason}; {speed}"


def ranking(candidates: Mapping[str, Candidate], verdicts: Mapping[str, Verdict]) -> str:
    order = sorted(verdicts, key=lambda name: -(verdicts[name].speedup or 0.0))
    return "\n".join(gist(verdict(candidates[name], verdicts[name])) for name in order)


def profile(candidate: Candidate, judged: Verdict, baselines: Baselines) -> str:
    lines = [verdict(candidate, judged)]
    if judged.roofline_share:
        work = f"{baselines.bytes} bytes, and {baselines.flops} flops in contractions"
        lines.append(f"{judged.roofline_share:.0%} of the roofline of {duration(baselines.floor_us)} ({work})")
    tables: dict[str, Mapping[str, Any]] = {
        "microseconds by launch": judged.kernel_us,
        "from the compiler": candidate.stats,
        "from the program": candidate.features,
        "knobs": candidate.knobs,
        "relative error against float64": {case.name: case.rms_error for case in judged.cases if case.rms_error},
    }
    lines += [f"{title}: {_pairs(table)}" for title, table in tables.items() if table]
    if judged.peak_bytes:
        lines.append(f"peak memory: {judged.peak_bytes} bytes")
    if calls := candidate.fallback_ops + candidate.library_ops:
        lines.append(f"left to PyTorch: {', '.join(calls)}")
    return "\n".join(lines)


def moves(program: Program) -> str:
    parts = ["`at` names a tensor: a move acts on the statement that writes it, or on that statement's nest."]
    for name, kind in Move.kinds.items():
        arguments = ", ".join(field.name for field in dataclasses.fields(kind))
        examples = "; ".join(map(str, islice(kind.sites(program), MOST_EXAMPLES)))
        parts.append(f"{name}({arguments})\n{inspect.getdoc(kind)}" + f"\nApplies here: {examples}" * bool(examples))
    return "\n\n".join(parts)


def memories(rows: Iterable[Mapping[str, Any]], problem: Problem, query: str) -> str:
    """The fastest kernel of each matching task, among those whose latest verdict accepts them."""

    def matches(row: Mapping[str, Any]) -> bool:
        if query:
            return query.lower() in f"{row['task']} {row['strategy']}".lower()
        return row["task_hash"] == problem.task_hash or bool(row["structure"] and row["structure"] == problem.structure)

    latest = {(row["task_hash"], row["precision"], row["candidate"]): row for row in rows if matches(row)}
    timed = [row for row in latest.values() if row["outcome"] == "accepted" and row["time_us"]]
    best: dict[tuple[str, str], Mapping[str, Any]] = {}
    for row in sorted(timed, key=lambda row: row["time_us"] / row["baseline_us"]):
        best.setdefault((row["task_hash"], row["precision"]), row)
    found = [_memory(row) for row in islice(best.values(), MOST_MEMORIES)]
    return "\n\n".join(found) or "Memory holds no kernel for such a task on this hardware."


def result(result: Result) -> str:
    fields = result.model_dump_json(indent=2, exclude={"version", "phases"}, exclude_defaults=True)
    if result.kernel:
        return f"Certified at {result.speedup:.2f}x {result.baseline}. {result.kernel} defines ModelNew.\n{fields}"
    return f"Nothing was exported: {result.reason}. Keep the baseline, or submit a better kernel.\n{fields}"


def _memory(row: Mapping[str, Any]) -> str:
    speed = f"{duration(row['time_us'])}, {row['baseline_us'] / row['time_us']:.2f}x its baseline"
    how = "written as code" if row["moves"] is None else f"moves (library={row['library']}): {'; '.join(row['moves'])}"
    return f"{row['task']} (precision {row['precision']}): {row['strategy']}, {speed}, {row['stage']}\n{how}"


def _pairs(table: Mapping[str, Any]) -> str:
    return ", ".join(
        f"{key}={value:.4g}" if isinstance(value, float) else f"{key}={value}" for key, value in table.items()
    )
