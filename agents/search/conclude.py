"""The end of a run: certify the fastest candidate, export it if it beats the baseline, and state the result."""

import difflib
from collections import Counter
from pathlib import Path
from typing import Any

from hotloop.agents.search.result import ModelAdded, Result, Status, at_pace, in_mib
from hotloop.agents.search.run import TaskRun
from hotloop.agents.search.state import State
from hotloop.memory.files import write_whole
from hotloop.memory.records import Candidate, Measurement
from hotloop.tools.judge import Certificate

MOST_CERTIFICATIONS = 4
# A first timing this near the baseline's may still win the interleaved race. On a busy CPU it can be tenfold off.
WORTH_A_RACE = {"cuda": 0.95, "cpu": 0.0}


def conclude(state: State, run: TaskRun, stop_reason: str) -> Result:
    run.bench.compilers.forget()
    if run.trial.baselines.degenerate:
        reason = "the output is the same for all inputs and weights"
        return _result(state, run, "degenerate", stop_reason, reason=reason)
    # A first timing can flatter a model's kernel, so the best one without the model is certified beside it.
    finalists: list[tuple[Measurement, Certificate]] = []
    with run.phase("certify"):
        for by_model in (False, True):
            passed = _certify_leaders(state, run, by_model)
            finalists += [(state.measurements[-1], passed)] if passed else []
    remember(state, run)

    finalists.sort(key=lambda each: (each[1].verdict.improved, _merit(each[0], run.bench.target.device)), reverse=True)
    best, certificate = finalists[0] if finalists else (None, None)
    if best and certificate and certificate.verdict.improved:
        winner = state.candidates[best.candidate]
        fields = _describe(winner) | _export(winner, certificate, run)
        return _result(state, run, "improved", stop_reason, best, **fields)
    if standings := state.standings():
        best = best or standings[0]
        reason = f"the best kernel ran at {best.speedup:.2f}x {run.trial.baselines.fastest}"
        refusals = [each for each in state.measurements if each.stage == "certified" and not each.accepted]
        if refusals and not certificate:
            reason += f" on one case, but no leader passed them all. The first: {refusals[0].reason}"
        if certificate and (timing := certificate.verdict.timing) and timing.interval:
            reason += " ({:.2f} to {:.2f}), which is no clear gain".format(*timing.interval)
        baselines = run.trial.baselines
        if certificate and not run.options.fits(baselines.peak_bytes, baselines.peak_bytes):
            reason += f". Unlike {baselines.fastest} it fits --max-memory: {run.kernel_path(best.candidate)}"
        fields = _describe(state.candidates[best.candidate]) | best.model_dump(include={"time_us", "peak_bytes"})
        fields["origin"] = None
        return _result(state, run, "kept_baseline", stop_reason, best, speedup=1.0, reason=reason, **fields)
    if too_large := state.too_large():
        most = in_mib(run.options.most_bytes(run.trial.baselines.peak_bytes))
        reason = f"no kernel fits --max-memory, which is {most}: the smallest takes {in_mib(too_large[0].peak_bytes)}"
        return _result(state, run, "kept_baseline", stop_reason, speedup=1.0, reason=reason)
    if stop_reason != "finished":
        reason = "the search was stopped before it found a right kernel"
        return _result(state, run, "kept_baseline", stop_reason, speedup=1.0, reason=reason)
    objections = filter(None, map(state.objection_to, state.drafts))
    reason = run.untraceable or f"no candidate was right. The first: {next(objections, 'there was none to try')}"
    return _result(state, run, "failed", stop_reason, reason=reason)


def remember(state: State, run: TaskRun) -> None:
    if run.bench.memory:
        kernels = [(candidate, run.kernel(candidate.id)) for candidate in state.candidates.values()]
        run.bench.memory.remember(run.problem, state.run, kernels, state.measurements)


def _certify_leaders(state: State, run: TaskRun, by_model: bool) -> Certificate | None:
    """Goes down the standings until a candidate passes. Each verdict is added to the state's measurements."""
    for _ in range(MOST_CERTIFICATIONS):
        candidate = _next_contender(state, run, by_model)
        if candidate is None:
            break
        run.say("verifier", f"certifying {candidate.strategy} in a fresh process")
        certificate = run.trial.certify(run.kernel_path(candidate.id), trusted=candidate.trusted)
        measurement = run.record_trial(certificate.verdict, candidate, "certified")
        state.measurements.append(measurement)
        if measurement.accepted and measurement.fits:
            return certificate
    return None


def _next_contender(state: State, run: TaskRun, by_model: bool) -> Candidate | None:
    """Tilings of one strategy tend to be wrong together, so after a rejection another strategy goes first."""

    def strategy(measurement: Measurement) -> str:
        return state.candidates[measurement.candidate].strategy

    def contends(measurement: Measurement) -> bool:
        candidate = state.candidates[measurement.candidate]
        if (candidate.origin == "model") != by_model or (run.own_kernel and run.kernel(candidate.id) == run.own_kernel):
            return False
        # With a model, both sides are raced however slow, to say what it added. So too under a baseline over the bound.
        peak_bytes = run.trial.baselines.peak_bytes
        anyway = bool(run.models) or not run.options.fits(peak_bytes, peak_bytes)
        return anyway or (measurement.speedup or 0.0) >= WORTH_A_RACE[run.bench.target.device]

    strikes = Counter(strategy(each) for each in state.measurements if each.stage == "certified" and not each.accepted)
    first = min(filter(contends, state.standings()), key=lambda each: strikes[strategy(each)], default=None)
    return state.candidates[first.candidate] if first else None


def _export(winner: Candidate, certificate: Certificate, run: TaskRun) -> dict[str, Any]:
    kernel_path, certificate_path = run.folder / "kernel.py", run.folder / "certificate.json"
    write_whole(kernel_path, run.kernel(winner.id))
    certificate.model_copy(update={"kernel": str(kernel_path)}).save(certificate_path)
    verdict = certificate.verdict
    return {
        "kernel": str(kernel_path),
        "certificate": str(certificate_path),
        "diff": _write_diff(run.own_kernel, run.kernel(winner.id), run.folder) if run.own_kernel else None,
        "speedup": verdict.speedup,
        "speedup_interval": verdict.timing.interval if verdict.timing else None,
        "speedup_eager": verdict.speedup_eager,
        "speedup_compile": verdict.speedup_compile,
        "time_us": verdict.median_us,
        "roofline_share": verdict.roofline_share,
        "peak_bytes": verdict.peak_bytes,
    }


def _write_diff(old: str, new: str, folder: Path) -> str:
    lines = difflib.unified_diff(old.splitlines(True), new.splitlines(True), "a/kernel.py", "b/kernel.py")
    marked = (line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n" for line in lines)
    write_whole(folder / "kernel.diff", "".join(marked))
    return str(folder / "kernel.diff")


def _describe(candidate: Candidate) -> dict[str, Any]:
    return candidate.model_dump(
        include={"origin", "strategy", "moves", "library", "algebraic", "fallback_ops", "library_ops"}
    )


def _result(
    state: State, run: TaskRun, status: Status, stop_reason: str, best: Measurement | None = None, **fields: Any
) -> Result:
    baselines = run.trial.baselines
    return run.end(
        Result,
        task=run.task.name,
        status=status,
        stop_reason=stop_reason,
        baseline=baselines.fastest,
        baselines_us=at_pace(run.baselines_us, baselines.fastest, (best and best.baseline_us) or baselines.fastest_us),
        baselines_alone_us=run.baselines_us,
        floor_us=baselines.floor_us,
        backward=bool(run.task.gradients),
        baseline_peak_bytes=baselines.peak_bytes,
        strides=run.trial.strides,
        measurements=sum(each.stage == "measured" and each.time_us is not None for each in state.measurements),
        out_of_memory=any(each.outcome == "memory" for each in state.measurements),
        model_added=_model_added(state, run.bench.target.device) if run.models else None,
        task_hash=run.task.hash,
        hardware=run.problem.hardware,
        **fields,
    )


def _merit(measurement: Measurement, device: str) -> float:
    """Compares a model's certified kernel with the compiler's. Higher is better.

    A CPU's speed drifts, so there each counts by its own race. On a GPU a model's kernel and its rival start from idle,
    which can slow the rival more and so flatter the ratio. Its time errs only against it.
    """
    if device == "cpu":
        return measurement.speedup or 0.0
    return 1 / measurement.time_us if measurement.time_us else 0.0


def _model_added(state: State, device: str) -> ModelAdded:
    """A kernel is right once it has passed every case. One that a stop left unjudged counts neither way."""
    proven = {each.candidate for each in state.measurements if each.stage != "measured" and each.accepted}
    verdicts: list[tuple[str, bool]] = []
    for draft in state.drafts:
        if draft.plan.kind == "model" and draft.answered:
            if state.objection_to(draft) is not None:
                verdicts.append((draft.plan.name, False))
            elif draft.candidate and draft.candidate.id in proven:
                verdicts.append((draft.plan.name, True))
    right, best = sum(is_right for _, is_right in verdicts), {True: 0.0, False: 0.0}
    for each in (each for each in state.measurements if each.stage == "certified" and each.speedup):
        by_model = state.candidates[each.candidate].origin == "model"
        best[by_model] = max(best[by_model], _merit(each, device))
    return ModelAdded(
        speedup=best[True] / best[False] if best[True] and best[False] else None,
        kernels=len(verdicts),
        right=right,
        share_right=right / len(verdicts) if verdicts else None,
        plans=len(dict(verdicts)),
        plans_right=sum(dict(verdicts).values()),
    )
