"""Optimises a whole model for a range of sizes: one run for each bucket, and one plan of all their winners."""

import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from hotloop.agents.models.program import DEFAULT_SECONDS
from hotloop.agents.models.whole import Progress, folder_of, optimize_model
from hotloop.agents.search.options import Options
from hotloop.agents.search.result import Bucket, Result
from hotloop.memory.files import StorageError, write_whole
from hotloop.tasks import TaskError
from hotloop.tasks.dims import Ranges
from hotloop.tools.models.applied import own_forward, release_memory
from hotloop.tools.models.example import Example
from hotloop.tools.models.ranges import NamedAxes, SizeBucket, buckets_of, model_dims, sizes_name
from hotloop.tools.replay import recording as files
from hotloop.tools.replay.recording import Plan, Region

_SPENT = ("measurements", "gpu_s", "usd", "tokens")


def optimize_sizes(
    call: Example,
    ranges: Ranges,
    axes: NamedAxes,
    options: Options,
    folder: Path | None = None,
    progress: Progress | None = None,
    jobs: int | None = None,
) -> Result:
    """The result is that of the example's bucket, which gets twice the budget of another, with a row for each."""
    if not (dims := model_dims(ranges, axes, own_forward(call.model), call.args, call.kwargs)):
        return optimize_model(call, options, folder, progress, jobs)
    progress, (first, *others) = progress or Progress(), buckets_of(dims)
    started = progress.started
    call = replace(call, bucket=first)
    folder = (folder or folder_of(call, options)).absolute()
    results = [optimize_model(call, _share(options, 2 / (2 + len(others)), 0.0, []), folder, progress, jobs)]
    plan = _plan(folder)
    regions = [*plan.regions]
    rows, stop_reason = [_row(first, results[0], regions)], results[0].stop_reason
    for place, bucket in enumerate(others):
        found: list[Region] = []
        allowed = _share(options, 1 / (len(others) - place), time.monotonic() - started, results)
        outcome: Result | str = "the run was stopped before it came to these sizes"
        if stop_reason != "interrupted" and allowed.max_time and allowed.max_gpu_time != 0:
            progress.say(f"optimising for {sizes_name(bucket.sizes)}")
            place_of_run = folder / "buckets" / f"{bucket.least}-{bucket.most}"
            try:
                smaller = replace(call.at(bucket.sizes), bucket=bucket)
                alone = allowed.model_copy(update={"compile_baseline": False})
                outcome = optimize_model(
                    smaller, alone, place_of_run, replace(progress, started=time.monotonic(), seconds={}), jobs
                )
            except StorageError:
                raise
            except TaskError as error:  # as where the device has no room for these sizes
                outcome = str(error)
            release_memory(call.device)
            if isinstance(outcome, Result):
                results.append(outcome)
                found = _plan(place_of_run).regions
                stop_reason = stop_reason if outcome.stop_reason == "finished" else outcome.stop_reason
        elif stop_reason == "finished":
            stop_reason = "max_gpu_time" if allowed.max_time else "max_time"
        regions += found
        rows.append(_row(bucket, outcome, found))
    files.save(folder, plan.model_copy(update={"regions": regions, "dims": list(dims)}))
    order = sorted(zip([first, *others], rows, strict=True), key=lambda pair: pair[0].least)
    fields = {name: sum(getattr(each, name) or 0 for each in results) for name in _SPENT}
    result = results[0].model_copy(
        update={
            "buckets": [row for _, row in order],
            "stop_reason": stop_reason,
            "seconds": round(time.monotonic() - started, 3),
            "usage": call.usage(folder) if regions else results[0].usage,
            "settings": options.stated(),
            **fields,
        }
    )
    write_whole(folder / "result.json", result.model_dump_json(indent=2))
    return result


def _share(options: Options, part: float, elapsed_s: float, earlier: Sequence[Result]) -> Options:
    shares = {"max_time": part * max(0.0, (options.max_time or DEFAULT_SECONDS) - elapsed_s)}
    if options.max_gpu_time:
        shares["max_gpu_time"] = part * max(0.0, options.max_gpu_time - sum(each.gpu_s for each in earlier))
    return options.model_copy(update=shares)


def _plan(folder: Path) -> Plan:
    plan = files.read(folder, Plan)
    assert plan
    return plan


def _row(bucket: SizeBucket, outcome: Result | str, regions: Sequence[Region]) -> Bucket:
    ranges = {" * ".join(bucket.sizes): (bucket.least, bucket.most)}
    if isinstance(outcome, str):
        return Bucket(
            ranges=ranges, strategy=None, reason=outcome, speedup=None, speedup_eager=None, speedup_compile=None
        )
    count = sum(bool(each.varying) for each in regions)
    only = "only the example's own sizes have kernels" if regions else outcome.reason
    return Bucket(
        ranges=ranges,
        strategy=f"{count} region{'s' * (count > 1)}" if count else None,
        reason="" if count else only,
        **outcome.model_dump(include={"speedup", "speedup_eager", "speedup_compile"}),
    )
