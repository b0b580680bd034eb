"""A suite's figures. Degenerate tasks enter none; tasks that kept the baseline or failed count as 1.0 in every mean."""

from collections import Counter
from collections.abc import Callable, Sequence
from statistics import fmean, geometric_mean
from typing import Any

from hotloop.agents.search.result import Result

THRESHOLDS = (0.0, 0.5, 0.8, 1.0, 1.5, 2.0)


def score(results: Sequence[Result]) -> dict[str, Any]:
    scored = [result for result in results if result.status != "degenerate"]

    def mean_of(speedup: Callable[[Result], float | None]) -> float | None:
        values = [(speedup(result) or 1.0) if result.status == "improved" else 1.0 for result in scored]
        return geometric_mean(values) if values else None

    def share_above(threshold: float) -> float | None:
        return fmean((result.speedup or 0.0) > threshold for result in scored) if scored else None

    phases: dict[str, float] = {}
    for result in results:
        for phase, seconds in result.phases.items():
            phases[phase] = phases.get(phase, 0.0) + seconds
    compiled = any(result.speedup_compile or "compile" in result.baselines_us for result in scored)
    costs = [result.usd for result in results if result.usd is not None]
    return {
        "geomean": mean_of(lambda result: result.speedup),
        "geomean_eager": mean_of(lambda result: result.speedup_eager),
        "geomean_compile": mean_of(lambda result: result.speedup_compile) if compiled else None,
        "geomean_without_algebraic": mean_of(lambda result: 1.0 if result.algebraic else result.speedup),
        "fast_p": {str(threshold): share_above(threshold) for threshold in THRESHOLDS},
        "counts": dict(Counter(result.status for result in results)),
        "hardware": sorted({result.hardware for result in results if result.hardware}),
        "usd": sum(costs) if len(costs) == len(results) else None,
        "tokens": sum(result.tokens for result in results),
        "gpu_s": sum(result.gpu_s for result in results),
        "phases": phases,
    }
