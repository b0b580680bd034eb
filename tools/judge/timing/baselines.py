"""Times what PyTorch gives for free, and learns whether a task is worth a search."""

from collections.abc import Callable, Sequence
from statistics import median

import torch

from hotloop.tools.judge.accuracy.cases import Case, integer_case, lively_case
from hotloop.tools.judge.accuracy.expectations import Broken
from hotloop.tools.judge.accuracy.oracle import Oracle, relative_rms
from hotloop.tools.judge.accuracy.rule import Errors, errors
from hotloop.tools.judge.buffers.stage import Stage
from hotloop.tools.judge.results import Baseline, Effort, Precision, Rejected
from hotloop.tools.judge.worker.messages import Form
from hotloop.tools.judge.worker.remote import Remote
from hotloop.tools.judge.worker.variants import AUTOCAST, BENCHMARK

# The relative RMS error that each arithmetic explains. They are generous: to drop a baseline is to flatter a kernel.
_FLOAT32, _TF32, _HALF = 1e-4, 3e-3, 3e-2
_WORSE_THAN_EAGER = 16


def variants(precision: Precision, effort: Effort, compiled: bool, cudnn: bool) -> list[str]:
    names = ["eager"]
    if compiled:
        names += ["compile"] if effort == "quick" else ["compile", "max-autotune"]
    if precision == "half":
        names += [name + AUTOCAST for name in names]
    return names + [name + BENCHMARK for name in names] if cudnn else names


def time_baselines(
    stage: Stage,
    oracle: Oracle,
    reference: Remote,
    names: Sequence[str],
    tf32: bool,
    graphs: bool,
    settle: Callable[[], None],
) -> tuple[list[Baseline], dict[str, list[Errors]], Form]:
    """The first name is eager. Also returns the errors of each baseline that counts, and the form of eager's result."""
    entries: dict[str, Baseline] = {}
    found: dict[str, list[Errors]] = {}
    for name in names:
        stage.fill(oracle.own)
        try:
            with stage.phase("warm-up"):
                ran = stage.run(reference, name)
        except Rejected as rejected:
            if name == "eager" or rejected.outcome == "memory" or not reference.worker.alive:
                raise
            entries[name] = Baseline(name=name, dropped=f"it failed: {rejected.reason[:500]}")
            continue
        if name == "eager":
            form = ran.form
        results = stage.results(reference)
        mine = oracle.hear(oracle.own, (name, 0), results) if name == "eager" else oracle.compare(oracle.own, results)
        error = relative_rms(mine, oracle.expected(oracle.own))
        entries[name] = Baseline(name=name, error=error, peak_bytes=ran.peak_bytes)
        explained = max(_explained(stage, name, tf32), _WORSE_THAN_EAGER * (entries["eager"].error or 0))
        if name != "eager" and (error > explained or any(one.mismatches for one in mine)):
            dropped = "it is less accurate than its precision flags explain"
            entries[name] = entries[name].model_copy(update={"dropped": dropped})
        else:
            found[name] = mine
    times: dict[str, list[float]] = {name: [] for name in found}
    with stage.phase("wait"):
        settle()
    with stage.phase("time"):
        for _ in range(1 if stage.device == "cuda" else 3):  # a CPU's speed drifts, so its baselines take turns
            for name in reversed(times):
                stage.make_room(entries[name].peak_bytes or 0, reference)
                give_up_us = 2 * min((median(us) for us in times.values() if us), default=0.0) or None
                times[name] += stage.repeat(reference, name, graphs, give_up_us).us
    for name, us in times.items():
        entries[name] = entries[name].model_copy(update={"median_us": median(us)})
    return list(entries.values()), found, form


def _explained(stage: Stage, name: str, tf32: bool) -> float:
    if AUTOCAST in name or any(slot.torch_dtype in (torch.float16, torch.bfloat16) for slot in stage.signature.slots):
        return _HALF
    return _TF32 if tf32 else _FLOAT32


def constant(stage: Stage, oracle: Oracle, reference: Remote, new_weights: bool) -> bool:
    """Whether the outputs stay as they are under other inputs, mild and wild."""
    own, count = oracle.expected(oracle.own), len(stage.outputs)
    if not count or any(index < len(stage.signature.inputs) for index in stage.mutated):
        return False
    allowed, evidence = oracle.allowed(oracle.own), False

    def moves_truth(case: Case) -> bool:
        pairs = zip(oracle.expected(case)[:count], own, strict=False)
        moved = ((errors(new.values, one.values), one.size.worst) for new, one in pairs)
        return any(found.mismatches or (found.worst > 1e-12 + 2e-7 * size).any() for found, size in moved)

    for turn, spread in enumerate((1.0, 30.0, None)):
        case = lively_case(stage.seed + 101 + turn, spread, new_weights)
        try:
            if oracle.checks_indices:  # before eager, which a GPU would stop for good
                oracle.expected(case)
            stage.fill(case)
            stage.run(reference, "eager")
            moved = [errors(got, one.values) for got, one in zip(stage.results(reference)[:count], own, strict=False)]
            if any(e.total_rms > 100 * limit.total_rms for e, limit in zip(moved, allowed, strict=False)):
                return False
            if moves_truth(case):  # too close to call in the task's own precision
                return False
            evidence = True
        except Broken:
            continue
        except Rejected as rejected:
            if rejected.outcome != "error":
                raise
    if indices := stage.integer_weights if new_weights else stage.integer_inputs:
        case = oracle.with_integers(integer_case(stage.seed, new_weights), indices)
        all_varied = len(case.integers) == len(indices)
        return evidence and all_varied and not moves_truth(case)
    return evidence
