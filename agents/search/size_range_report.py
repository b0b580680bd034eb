"""What a range of sizes came to: the figures of each bucket, and their means."""

from collections.abc import Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from hotloop.agents.search.options import Options
from hotloop.agents.search.result import Bucket, JudgedSize, Result
from hotloop.tasks import Task
from hotloop.tasks.dims import Dims, ranges_of
from hotloop.tools.compiler import Built
from hotloop.tools.judge import Certificate
from hotloop.tools.judge.results import CLEAR_GAIN

Judged = dict[Dims, list[Certificate]]

_RATIOS = ("speedup", "speedup_eager", "speedup_compile")


def point_name(dims: Dims) -> str:
    return "-".join(f"{dim.name}-{dim.size}" for dim in dims)


def mean(ratios: Sequence[float | None]) -> float | None:
    known = [ratio for ratio in ratios if ratio]
    return geometric_mean(known) if ratios and len(known) == len(ratios) else None


def certificate_path(folder: Path, certificate: Certificate) -> Path:
    return folder / "certificates" / f"{point_name(certificate.task.dims)}.json"


def _raced(
    bucket: Dims, strategy: str | None, reason: str, certificates: Sequence[Certificate], folder: Path | None
) -> Bucket:
    judged = [
        JudgedSize(
            sizes={dim.name: dim.size for dim in each.task.dims},
            time_us=each.verdict.median_us or 0.0,
            baseline=each.baselines.fastest,
            speedup_interval=timing.interval,
            certificate=str(certificate_path(folder, each)) if folder else None,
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
    return {name: mean([getattr(row, name) for row in rows]) for name in _RATIOS}


def _interval(rows: Sequence[Bucket]) -> tuple[float, float]:
    """The geometric means of the ends, which is wider than the mean's own interval would be."""

    def end(row: Bucket, side: int) -> float:
        return mean([each.speedup_interval[side] for each in row.judged]) or row.speedup or 1.0

    return geometric_mean(end(row, 0) for row in rows), geometric_mean(end(row, 1) for row in rows)


def summary(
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
        **last.model_dump(include={"baseline", "hardware", "precision"}),
        **fields,
    )
