"""One op for a range of sizes: a search for each bucket, then one file, judged at every edge and at odd sizes."""

import math
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from hotloop.agents.search.budget import OUT_OF_TIME
from hotloop.agents.search.folders import own_folder
from hotloop.agents.search.optimize import run_folder, search
from hotloop.agents.search.options import Options
from hotloop.agents.search.result import Bucket, JudgedSize, Result, read_result
from hotloop.agents.search.workbench import Workbench, open_trial
from hotloop.memory.events import AgentActed, EventLog, Listener, Notice, RunEnded, RunStarted
from hotloop.memory.files import write_whole
from hotloop.tasks import Task, TaskError
from hotloop.tasks.dims import Dims, buckets, probes, ranges_name, ranges_of
from hotloop.tools import compiler
from hotloop.tools.compiler import Built, Illegal, Recipe
from hotloop.tools.export import combine, kernel_source
from hotloop.tools.judge import Certificate
from hotloop.tools.judge.results import CLEAR_GAIN

Judged = dict[Dims, list[Certificate]]

_RATIOS = ("speedup", "speedup_eager", "speedup_compile")


def search_any(
    task: Task,
    options: Options,
    bench: Workbench,
    folder: Path | None,
    listener: Listener | None,
    started: float,
    own_kernel: str | None,
) -> Result:
    """For a task of one shape or of a range. A range's buckets share the budgets evenly; judging comes on top."""
    if not task.dims:
        return search(task, options, bench, folder, listener, started, own_kernel=own_kernel)
    if options.model or own_kernel is not None:
        raise TaskError("--dim joins kernels of hotloop's own compiler, so it takes neither --model nor --from")
    folder = (folder or run_folder(task, options, bench)).absolute()
    with own_folder(folder):
        found = _search_buckets(task, options, bench, folder, listener, started)
        log = EventLog(folder / "events.jsonl", task.hash[:12], listener)
        log.append(RunStarted(task=task.name, hardware=bench.target.name, resumed=False))
        reasons = {bucket: _objection(found.get(bucket)) for bucket in buckets(task.dims)}
        kernels: dict[Dims, Built] = {}
        for bucket in [each for each in reasons if not reasons[each]]:
            try:
                kernels[bucket] = _rebuild(task.sized(bucket), found[bucket], options, bench)
            except Illegal as refusal:  # a version that lowered the task otherwise finished this bucket
                reasons[bucket] = f"its moves no longer fit, so search in a new folder: {refusal}"

        # A certificate is for one file, so a bucket that drops out means judging the others again.
        draft, judged, joined = folder / "candidate.py", Judged(), None
        while kernels and judged.keys() != kernels.keys():
            joined = combine(kernels)
            write_whole(draft, kernel_source(task, joined, [each for each in reasons if reasons[each]]))
            judged = {bucket: _certify(task, bucket, draft, options, bench, log) for bucket in kernels}
            for bucket, certificates in judged.items():
                if reason := _flaw(certificates):
                    log.append(Notice(text=f"{ranges_name(ranges_of(bucket))} keeps the original code: {reason}"))
                    reasons[bucket] = reason
                    del kernels[bucket]
        judged = {bucket: judged[bucket] for bucket in kernels}
        if judged:  # the file costs time where the original code runs too
            gaps = (bucket for bucket in found if bucket not in kernels)
            raced = {bucket: _certify(task, bucket, draft, options, bench, log) for bucket in gaps}
            judged = {bucket: each for bucket, each in raced.items() if each[-1].verdict.accepted} | judged

        result = _summary(task, options, found, reasons, judged, joined, folder)
        if result.kernel:
            _export(draft, judged, folder)
        result = result.model_copy(update={"seconds": round(time.monotonic() - started, 3)})
        write_whole(folder / "result.json", result.model_dump_json(indent=2))
        log.append(RunEnded(status=result.status, speedup=result.speedup, stop_reason=result.stop_reason))
        return result


def _search_buckets(
    task: Task, options: Options, bench: Workbench, folder: Path, listener: Listener | None, started: float
) -> dict[Dims, Result]:
    """A run that was stopped or killed keeps the buckets that it had finished."""
    pieces, whole = buckets(task.dims), read_result(folder)
    resuming = whole is None or whole.stop_reason != "finished"
    ends = started + (options.max_time or math.inf)
    found: dict[Dims, Result] = {}
    for bucket in pieces:
        shares = {
            "max_time": options.max_time and max(ends - time.monotonic(), 1e-3) / (len(pieces) - len(found)),
            "max_gpu_time": options.max_gpu_time and options.max_gpu_time / len(pieces),
        }
        part = task.sized(bucket).model_copy(update={"name": f"{task.name}, {ranges_name(ranges_of(bucket))}"})
        place = folder / "buckets" / run_folder(part, options, bench).name
        earlier = read_result(place) if resuming else None
        done = earlier if earlier and earlier.stop_reason == "finished" else None
        found[bucket] = done or search(part, options.model_copy(update=shares), bench, place, listener)
        stop_reason = found[bucket].stop_reason
        if stop_reason == "interrupted" or (stop_reason == OUT_OF_TIME and time.monotonic() >= ends):
            break
    return found


def _objection(result: Result | None) -> str:
    if result is None:
        return "the run was stopped before it came to these sizes"
    return "" if result.moves is not None else result.reason


def _rebuild(task: Task, result: Result, options: Options, bench: Workbench) -> Built:
    trace = compiler.trace_task(task, frozen_weights=options.frozen_weights).with_strides(result.strides)
    return compiler.rebuild(trace, bench.target, Recipe(tuple(result.moves or ()), result.library))


def _certify(
    task: Task, bucket: Dims, kernel: Path, options: Options, bench: Workbench, log: EventLog
) -> list[Certificate]:
    certificates = []
    for point in probes(bucket):
        log.append(AgentActed(agent="verifier", doing=f"certifying the whole op at {_point_name(point)}"))
        with open_trial(bench.judge, task.sized(point), options) as trial:
            certificates.append(trial.certify(kernel, trusted=True))
        if not certificates[-1].verdict.accepted:
            break
    return certificates


def _flaw(certificates: Sequence[Certificate]) -> str:
    """What takes a kernel's place is eager code, so a kernel stays if it beats that, and the report has the rest."""
    last = certificates[-1]
    if not last.verdict.accepted:
        return f"its kernel was rejected at {_point_name(last.task.dims)}: {last.verdict.reason}"
    gain = _mean([each.verdict.speedup_eager for each in certificates])
    return "" if gain and gain > 1 else f"its kernel ran at {gain or 0:.2f}x eager"


def _export(draft: Path, judged: Judged, folder: Path) -> None:
    """The largest bucket with a kernel comes last, and its last certificate stands for the op."""
    kernel = draft.replace(folder / "kernel.py")
    certificates = [each.model_copy(update={"kernel": str(kernel)}) for found in judged.values() for each in found]
    (folder / "certificates").mkdir(exist_ok=True)
    for each in certificates:
        each.save(_certificate_path(folder, each))
    certificates[-1].save(folder / "certificate.json")


def _point_name(dims: Dims) -> str:
    return "-".join(f"{dim.name}-{dim.size}" for dim in dims)


def _mean(ratios: Sequence[float | None]) -> float | None:
    known = [ratio for ratio in ratios if ratio]
    return geometric_mean(known) if ratios and len(known) == len(ratios) else None


def _certificate_path(folder: Path, certificate: Certificate) -> Path:
    return folder / "certificates" / f"{_point_name(certificate.task.dims)}.json"


def _raced(
    bucket: Dims, strategy: str | None, reason: str, certificates: Sequence[Certificate], folder: Path | None
) -> Bucket:
    judged = [
        JudgedSize(
            sizes={dim.name: dim.size for dim in each.task.dims},
            time_us=each.verdict.median_us or 0.0,
            baseline=each.baselines.fastest,
            speedup_interval=timing.interval,
            certificate=str(_certificate_path(folder, each)) if folder else None,
            **each.verdict.model_dump(include=set(_RATIOS)),
        )
        for each in certificates
        if (timing := each.verdict.timing) and timing.interval
    ]
    return Bucket(
        ranges=ranges_of(bucket), strategy=None if reason else strategy, reason=reason, judged=judged, **_means(judged)
    )


def _unraced(bucket: Dims, reason: str, searched: Result | None) -> Bucket:
    """Eager code runs here, and counts as what it is against the other baselines."""
    times = searched.baselines_us if searched else {}
    ratios: dict[str, Any] = dict.fromkeys(_RATIOS, 1.0) | {"speedup_compile": None}
    if "eager" in times:
        ratios["speedup"] = min(times.values()) / times["eager"]
        ratios["speedup_compile"] = times["compile"] / times["eager"] if "compile" in times else None
    return Bucket(ranges=ranges_of(bucket), strategy=None, reason=reason, **ratios)


def _means(rows: Sequence[JudgedSize | Bucket]) -> dict[str, Any]:
    return {name: _mean([getattr(row, name) for row in rows]) for name in _RATIOS}


def _interval(rows: Sequence[Bucket]) -> tuple[float, float]:
    """The geometric means of the ends, which is wider than the mean's own interval would be."""

    def end(row: Bucket, side: int) -> float:
        return _mean([each.speedup_interval[side] for each in row.judged]) or row.speedup or 1.0

    return geometric_mean(end(row, 0) for row in rows), geometric_mean(end(row, 1) for row in rows)


def _summary(
    task: Task,
    options: Options,
    found: dict[Dims, Result],
    reasons: dict[Dims, str],
    judged: Judged,
    joined: Built | None,
    folder: Path,
) -> Result:
    """`joined` is the op that was judged, if there was one."""

    def rows(exported: bool) -> list[Bucket]:
        return [
            _raced(bucket, found[bucket].strategy, reason, judged[bucket], folder if exported else None)
            if bucket in judged
            else _unraced(bucket, reason, found.get(bucket))
            for bucket, reason in reasons.items()
        ]

    searches, figures = list(found.values()), rows(exported=False)
    means, (low, high) = _means(figures), _interval(figures)
    statuses, last = {each.status for each in searches}, searches[-1]
    fields: dict[str, Any]
    if judged and joined and low > CLEAR_GAIN:
        fields = {
            "status": "improved",
            "speedup_interval": (low, high),
            "kernel": str(folder / "kernel.py"),
            "certificate": str(folder / "certificate.json"),
            "origin": "memory"
            if all(found[each].origin == "memory" for each in judged if not reasons[each])
            else "compiler",
            **{name: getattr(joined, name) for name in ("algebraic", "fallback_ops", "library_ops")},
            **means,
        }
    elif statuses in ({"failed"}, {"degenerate"}):
        fields = {"status": last.status, "reason": last.reason}
    else:
        reason = f"over the whole range the op ran at {means['speedup']:.2f}x the fastest baseline"
        fields = {"status": "kept_baseline", "speedup": 1.0, "reason": f"{reason} ({low:.2f} to {high:.2f})"}
    return Result(
        task=task.name,
        stop_reason=next((each.stop_reason for each in searches[::-1] if each.stop_reason != "finished"), "finished"),
        buckets=rows(fields["status"] == "improved"),
        time_us=next((each.time_us for each in searches[::-1] if each.time_us), None),  # in the largest bucket with one
        measurements=sum(each.measurements for each in searches),
        gpu_s=round(sum(each.gpu_s for each in searches), 3),
        task_hash=task.hash,
        settings=options.stated(),
        folder=str(folder),
        **last.model_dump(include={"baseline", "hardware", "precision", "peak_bytes", "baseline_peak_bytes"}),
        backward=bool(task.gradients),
        **fields,
    )
