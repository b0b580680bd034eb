"""What a whole model's race and searches come to, as the fields of its result."""

from collections.abc import Mapping
from statistics import median
from typing import Any

from hotloop.agents.models.entrants import OURS
from hotloop.agents.search.options import Options
from hotloop.agents.search.result import RegionResult
from hotloop.tools.judge.timing.race import compare
from hotloop.tools.models.survey import Survey
from hotloop.tools.models.wall_time import Timed
from hotloop.tools.replay.recording import Outcome


def verdict_of(times: Mapping[str, Timed], device: str, options: Options) -> dict[str, Any]:
    us = {name: median(each.us) for name, each in times.items() if name != OURS}
    best = min(us, key=us.__getitem__)
    fields: dict[str, Any] = {"status": "kept_baseline", "speedup": 1.0, "baseline": best, "baselines_us": us}
    peaks = {name: each.peak_bytes for name, each in times.items() if each.peak_bytes}
    fields |= {
        "baseline_peak_bytes": peaks.get(best),
        "peak_bytes": peaks.pop(OURS, None),
        "baselines_peak_bytes": peaks,
    }
    if OURS not in times:
        return fields | {"reason": "no faster kernel was found for any region"}
    raced = {name: compare(times[OURS].us, times[name].us, device, "wall time", name) for name in us}
    gains = {name: bool(timing.interval and timing.interval[0] > 1) for name, timing in raced.items()}
    fits = options.fits(fields["peak_bytes"], fields["baseline_peak_bytes"])
    speedups = {name: timing.speedup for name, timing in raced.items()}
    fields |= {
        "time_us": median(times[OURS].us),
        "speedup_interval": raced[best].interval,
        "helps": gains["eager"] and fits,
    }
    fields |= {"speedup_eager": speedups["eager"], "speedup_compile": speedups.get("compile")}
    if gains[best] and fits:
        return fields | {"status": "improved", "speedup": speedups[best]}
    reason = f"with its kernels the model ran at {speedups[best]:.2f}x {best}"
    return fields | {"reason": reason + (", which is no clear gain" if fits else ", but does not fit --max-memory")}


def region_rows(found: Survey, outcomes: list[Outcome], given_back: Mapping[str, str]) -> list[RegionResult]:
    spots, rows = {spot.key: spot for spot in found.recording.spots}, []
    for outcome in outcomes:
        spot, site = spots[outcome.key], spots[outcome.key].sites[0]
        stays = outcome.winner and outcome.key not in given_back
        rows.append(
            RegionResult(
                key=spot.key,
                name=site.name,
                line=f"{site.path}:{site.line}",
                inputs=spot.inputs,
                calls=spot.calls,
                share=found.recording.share(spot),
                eager_us=outcome.original_us or spot.seconds * 1e6 / (spot.calls or 1),
                replaced_by=outcome.winner.origin if stays and outcome.winner else None,
                speedup=outcome.speedup if stays else None,
                reason="" if stays else given_back.get(outcome.key, outcome.reason),
            )
        )
    left = ((each.site, each.why) for each in found.recording.rest)
    return rows + [RegionResult(name=site.name, line=f"{site.path}:{site.line}", reason=why) for site, why in left]
