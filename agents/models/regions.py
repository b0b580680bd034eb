"""A region of torch ops is a task like any other: the one graph searches, and the one judge decides."""

import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

import torch
from torch import Tensor

from hotloop.agents.models import recall
from hotloop.agents.search.optimize import search
from hotloop.agents.search.options import Options
from hotloop.agents.search.result import Result
from hotloop.agents.search.run import Stake
from hotloop.agents.search.workbench import Workbench
from hotloop.memory.events import CandidateJudged, Listener, last_run
from hotloop.memory.files import StorageError
from hotloop.memory.records import RegionVerdict
from hotloop.tasks import Task, TaskError
from hotloop.tasks.capture import recorded
from hotloop.tasks.dims import Dim
from hotloop.tools.judge import NotEnoughMemory
from hotloop.tools.judge.accuracy.rule import errors
from hotloop.tools.judge.results import Verdict
from hotloop.tools.judge.timing.race import PROCESS_BIAS
from hotloop.tools.models.ranges import sizes_name
from hotloop.tools.partition import Unfit
from hotloop.tools.partition.graphs import forward_of
from hotloop.tools.partition.pieces import region_task
from hotloop.tools.replay import storages
from hotloop.tools.replay.recording import Instance, Probe, Spot, View, Winner

REPEATS_WITHIN = 0.02  # relative RMS: wide enough for TF32 and another count of threads. The judge does the fine work

INDUCTOR = '''"""Inductor's kernel was the fastest."""

import torch


class ModelNew:
    @staticmethod
    def from_module(function):
        function.__code__ = function.__code__.replace()  # Dynamo counts its graphs by code object
        return torch.compile(function, dynamic=False)
'''


def remix_region(
    folder: Path,
    spot: Spot,
    options: Options,
    benches: Callable[[str], Workbench],
    listener: Listener | None,
    stake: Stake | None = None,
) -> dict[str, Any]:
    """The fields of the spot's outcome, from memory or from a search. `benches` opens a device's. Raises Unfit."""
    started, run_folder = time.monotonic(), folder / "runs" / spot.key
    options = options.model_copy(
        update={"device": spot.device, "backward": bool(spot.gradients), "autocast": spot.autocast}
    )
    if spot.dims:  # Inductor would compile again at each size
        options = options.model_copy(update={"compile_baseline": False, "model": None})
    share = stake.share(1e6 * spot.seconds / stake.calls) if stake else 1.0
    earlier = recall.earlier_verdict(spot.key, options, share)
    if earlier and not earlier.winner:
        return _recalled(earlier, Winner(origin="inductor", kernel=INDUCTOR) if earlier.inductor_won else None)
    if not earlier:
        benches(spot.device)  # its workers start meanwhile
    first, *others = (_faithful_inputs(folder, spot, instance) for instance in spot.instances)
    try:
        homes = storages.homes_of(folder, spot.instances[0])
        task = region_task(spot.key, spot.source, first, run_folder, spot.gradients, spot.autocast, homes, spot.dims)
        del first  # the judge needs the room
        if earlier and earlier.winner and (source := recall.certified_kernel(task, earlier)):
            return _recalled(
                earlier, Winner(origin="memory", kernel=source, settings={"strategy": earlier.winner.strategy})
            )
        bench = benches(spot.device)
        for terms in dict.fromkeys([stake, None]):  # if the critic's few candidates prove wrong, all seeds are tried
            result = search(task, options, bench, run_folder, listener, started, whole_baselines=True, stake=terms)
            judged = [event for event in last_run(run_folder) if isinstance(event, CandidateJudged)]
            raced = next((event for event in judged if event.stage == "certified" and event.speedup), None)
            if raced or result.stop_reason != "finished" or all(event.stage != "certified" for event in judged):
                break
        winner, reason = _winner(task, result, raced, others, options, bench)
        if winner and spot.probes:
            winner, reason = _over_its_range(task, winner, result.speedup_eager or 1.0, spot.probes, options, bench)
    except StorageError:
        raise
    except (NotEnoughMemory, torch.OutOfMemoryError) as error:
        return {"status": "failed", "reason": str(error), "out_of_memory": True}
    except TaskError as error:
        raise Unfit(str(error)) from None
    eager_us = result.baselines_us["eager"]
    levels = {"compiler": eager_us / result.baselines_us["compile"]} if "compile" in result.baselines_us else {}
    if ours := result.speedup_eager or _over_eager(result, raced):
        levels["source"] = ours
    if not (winner and winner.up_to):  # a device with more room may serve all of its sizes
        recall.remember_verdict(bench, spot.key, options, result, winner, share=share, levels=levels, reason=reason)
    trials = [
        sum(event.seconds.values()) - event.seconds.get("wait", 0) for event in judged if event.stage == "measured"
    ]
    return _ending(winner, reason, eager_us, levels) | {
        "trials": len(trials),
        "trial_s": median(trials) if trials else None,
        "instances": len(spot.instances) if winner else 0,
        "usd": result.usd or 0.0,
        **result.model_dump(include={"stop_reason", "prompts", "tokens", "gpu_s", "out_of_memory"}),
    }


def _recalled(verdict: RegionVerdict, winner: Winner | None) -> dict[str, Any]:
    reason = verdict.reason and f"in an earlier search, {verdict.reason}"
    return _ending(winner, reason, verdict.eager_us, verdict.levels)


def _ending(winner: Winner | None, reason: str, eager_us: float, levels: dict[str, float]) -> dict[str, Any]:
    return {
        "status": "improved" if winner else "kept_original",
        "reason": reason,
        "winner": winner,
        "speedup": winner and levels["compiler" if winner.origin == "inductor" else "source"],
        "original_us": eager_us,
        "levels": levels,
    }


def _faithful_inputs(folder: Path, spot: Spot, instance: Instance) -> list[Tensor]:
    """The instance's inputs, once the region's text has given the recorded results on them."""
    if instance.results is None:
        return storages.inputs_of(folder, instance, spot.device)
    views = [view for view in instance.arguments.values() if isinstance(view, View)]
    digests = list(dict.fromkeys([*instance.before, *instance.after]))
    loaded = dict(zip(digests, storages.load(folder, digests, spot.device), strict=True))
    before, scratch = ([loaded[digest].clone() for digest in instance.before] for _ in range(2))
    after = [loaded[digest] for digest in instance.after]
    inputs = [storages.over(view, scratch) for view in views]
    with torch.no_grad():
        found = [*forward_of(spot.source)(*inputs), *inputs]
    for tensor, view in zip(found, [*instance.results, *views], strict=True):
        truth = storages.over(view, after)
        same_kind = (tensor.shape, tensor.dtype) == (truth.shape, truth.dtype)
        if not same_kind or errors(tensor, truth).total_rms > REPEATS_WITHIN * errors(truth, None).total_rms:
            raise Unfit(f"alone, it does not give what call {instance.call} gave in the program")
    return [storages.over(view, before) for view in views]


def _over_eager(result: Result, raced: CandidateJudged | None) -> float:
    """Of a kernel that was raced against the fastest baseline, and did not clearly beat it."""
    speedup = (raced.speedup if raced else None) or 0.0
    return speedup * result.baselines_us["eager"] / min(result.baselines_us.values())


def _winner(
    task: Task,
    result: Result,
    raced: CandidateJudged | None,
    others: Sequence[list[Tensor]],
    options: Options,
    bench: Workbench,
) -> tuple[Winner | None, str]:
    """Our kernel if it beat every baseline. Otherwise Inductor's, if that beat what the program runs.

    In a tie with Inductor ours is taken, since it spares the program Inductor's seconds of start-up. A region with
    dropout never gets Inductor's, whose masks nothing else can make.
    """
    times_us, bias = result.baselines_us, PROCESS_BIAS[task.device]
    reason, kernel, margin = result.reason, result.kernel, bias**2
    close = raced and (task.seeded or (raced.speedup or 0.0) * bias >= 1)
    tied = close and _over_eager(result, raced) > margin
    if not kernel and raced and tied and result.moves is not None and not options.model:
        kernel = f"{result.folder}/candidates/{raced.candidate}.py"
    if kernel:
        source = Path(kernel).read_text(encoding="utf-8")
        reason = _objection(task, source, result.moves is not None, others, options, bench)
        if not reason:
            origin = "model" if result.moves is None else result.origin or "compiler"
            return Winner(origin=origin, kernel=source, settings={"strategy": result.strategy or ""}), ""
    gains = times_us.get("compile", times_us["eager"]) * margin < times_us["eager"]
    if gains and result.status != "degenerate" and not task.seeded:
        if objection := _objection(task, None, True, others, options, bench):
            return None, objection
        return Winner(origin="inductor", kernel=INDUCTOR), reason
    return None, reason


def _over_its_range(
    task: Task, winner: Winner, speedup: float, probes: Sequence[Probe], options: Options, bench: Workbench
) -> tuple[Winner | None, str]:
    """It must be right at each probe, and beat eager on average. Where the device has no room, its range ends."""
    speedups, up_to = [speedup], 0
    for probe in probes:
        sized = task.sized(tuple(map(Dim.at, task.dims, probe.sizes)))
        if sized != task:
            try:
                with bench.judge.open(sized, options.precision, seed=0, compiled=False) as trial:
                    verdict, eager_us = trial.measure(winner.kernel, trusted=True), trial.baselines.fastest_us
            except StorageError:
                raise
            except TaskError as error:
                verdict, eager_us = Verdict(outcome="error", reason=str(error)), 0.0
            searched = next(each for each in probes if each.sizes == [dim.size for dim in task.dims])
            if not verdict.accepted and verdict.outcome != "wrong" and probe.product > searched.product:
                break
            if not (verdict.accepted and verdict.median_us):
                where = sizes_name({dim.name: dim.size for dim in sized.dims})
                return None, f"the fastest kernel fails at {where}: {verdict.reason}"
            speedups.append(eager_us / verdict.median_us)
        up_to = probe.product
    if (mean := geometric_mean(speedups)) <= 1:
        return None, f"over its range of sizes, the fastest kernel ran at {mean:.2f}x eager"
    return winner.model_copy(update={"up_to": up_to if up_to < probes[-1].product else None}), ""


def _objection(
    task: Task, source: str | None, trusted: bool, others: Sequence[list[Tensor]], options: Options, bench: Workbench
) -> str:
    """Why a kernel, or with None Inductor's, is wrong on another instance. Seed 0 gives a task's values as they are."""
    for inputs in others:
        with tempfile.TemporaryDirectory() as folder:
            recorded.save(path := Path(folder, "tensors.safetensors"), {}, inputs)
            other = task.model_copy(update={"tensors": str(path)})
            with bench.judge.open(other, options.precision, seed=0, compiled=source is None) as trial:
                if source is None:
                    flaw = next(entry.dropped for entry in trial.baselines.entries if entry.name == "compile")
                else:
                    verdict = trial.measure(source, trusted=trusted)
                    flaw = None if verdict.accepted else verdict.reason
        if flaw:
            return f"the fastest kernel fails on another instance: {flaw}"
    return ""
