"""One task before the judge, and any number of candidates for it."""

import secrets
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from statistics import median
from typing import Any

import torch

from hotloop.tools.judge import certificate
from hotloop.tools.judge.accuracy import form, seeded_faults, seeds
from hotloop.tools.judge.accuracy.cases import Case, exact_cases, integer_case, made_positive, own_case, stress_cases
from hotloop.tools.judge.accuracy.expectations import Broken
from hotloop.tools.judge.bench import Bench
from hotloop.tools.judge.certificate import Certificate
from hotloop.tools.judge.nvidia import counters, sanitizer
from hotloop.tools.judge.nvidia.counters import Counters
from hotloop.tools.judge.results import (
    Baseline,
    Baselines,
    CaseResult,
    Effort,
    JudgeError,
    Outcome,
    Raced,
    Rejected,
    Strength,
    Timing,
    Verdict,
    right_in,
)
from hotloop.tools.judge.timing import clock
from hotloop.tools.judge.timing.kernel_race import check_limit, race_kernel
from hotloop.tools.judge.timing.rivals import Invited, Rival, invite, race_all
from hotloop.tools.judge.uses import USES, judge_use
from hotloop.tools.judge.worker.messages import Form, Watching
from hotloop.tools.judge.worker.remote import Remote
from hotloop.tools.judge.worker.step import is_gradient
from hotloop.tools.target import Target

Findings = dict[str, Any]  # the fields of a Verdict, as they become known

_MOST_NAMES = 12
_IN_A_GRAPH = "This was a replay of its CUDA graph, which repeats only what was launched on torch's current stream."


class Trial(AbstractContextManager["Trial"]):
    def __init__(self, bench: Bench, target: Target, timeout_s: float) -> None:
        self._bench = bench
        self._stage = bench.stage
        self._target = target
        self._timeout_s = timeout_s
        self._held_before_s = bench.lock.held_s
        self._best_us: float | None = None
        self._user: Remote | None = None
        self.invited: list[Invited] = []  # the rivals that it was opened with

    @property
    def baselines(self) -> Baselines:
        return self._bench.baselines

    @property
    def strides(self) -> list[tuple[int, ...]]:
        """Of each leaf of eager's result."""
        return [
            each.stride
            for each, slot in zip(self._bench.form.placements, self._stage.outputs, strict=True)
            if not is_gradient(slot)
        ]

    @property
    def gpu_seconds(self) -> float:
        """How long this trial has held the device."""
        return self._bench.lock.held_s - self._held_before_s

    def measure(self, source: str, trusted: bool = False) -> Verdict:
        """For a search: the task's own inputs, and a time. A stranger's kernel is raced all the same."""
        return self._judge(source, trusted, [self._bench.oracle.own], None if trusted else "quick")

    def verify(self, source: str, trusted: bool = False) -> Verdict:
        """Every case, then a race against the fastest baseline."""
        terms = self._bench.terms
        return self._judge(source, trusted, self._cases(terms.seed), terms.effort)

    def certify(self, kernel_path: Path | str, trusted: bool = False) -> Certificate:
        """All that `verify` does, from the file, in a fresh process, on seeds that no search has seen."""
        bench, terms, source = self._bench, self._bench.terms, certificate.read_text(kernel_path)
        case_seed = 1 + secrets.randbits(30)
        cases = self._cases(case_seed)
        bench.oracle.forget(keep_own=False)
        verdict = self._judge(source, trusted, cases, terms.effort, fresh=True)
        strength = None
        sanitized: list[str] = []
        unchecked = self._never_varied(verdict)
        if terms.effort != "deep":
            unchecked.append("seeded faults and compute-sanitizer, which need --effort deep")
        elif verdict.accepted:
            try:
                sanitized, unseen = self._sanitize(source, trusted)
                unchecked += unseen
                strength = self._strength(source, trusted, cases)
            except Rejected as rejected:
                verdict = Verdict(outcome=rejected.outcome, reason=rejected.reason, cases=verdict.cases)
        if terms.cuda_graphs:
            unchecked.append("speed outside a CUDA graph, and weights that change between a capture and its replays")
        if self.baselines.compile_us is None:
            unchecked.append("speed against torch.compile")
        return Certificate.issue(
            bench.task,
            kernel_path,
            source,
            verdict,
            unchecked,
            device=self._target.device,
            hardware=self._target.name,
            sandbox=bench.workers.describe(trusted),
            precision=terms.precision,
            effort=terms.effort,
            seed=terms.seed,
            case_seed=case_seed,
            frozen_weights=terms.frozen_weights,
            cuda_graphs=terms.cuda_graphs,
            mode=self._stage.mode,
            inputs=self._stage.signature.inputs,
            baselines=self.baselines,
            strength=strength,
            sanitized=tuple(sanitized),
        )

    def read_counters(self, source: str, trusted: bool = False) -> Counters:
        """Nsight Compute's view of one call of a GPU kernel, or why there is none."""
        try:
            with self._kernel(source, trusted, fresh=True) as kernel:
                kernel.timeout_s = min(self._timeout_s, counters.TIMEOUT_S)
                kernel.tell("start_counters")
                with self._bench.turn():
                    self._stage.trim()
                    return kernel.ask(Counters, "read_counters")
        except Rejected as rejected:
            return Counters(failure=rejected.reason)

    def invite(self, rivals: Sequence[Rival]) -> list[Invited]:
        """Starts to compile them, for `race_beside`."""
        return invite(self._bench, rivals, self._timeout_s)

    def race_beside(self, source: str | None, rivals: Sequence[Invited]) -> dict[str, Raced]:
        """Times a trusted kernel that has been judged, if there is one, in turn with the baselines and the rivals."""
        self._bench.revive()
        with self._kernel(source, trusted=True, fresh=False) if source else nullcontext() as kernel:
            return race_all(self._bench, kernel, rivals)

    def enter_own_kernel(self, source: str) -> None:
        """The user's kernel joins the baselines, if it is right."""
        verdict, old = self.verify(source), self.baselines
        entry = Baseline(
            name="user",
            median_us=verdict.median_us,
            peak_bytes=verdict.peak_bytes,
            dropped=None if verdict.speedup else verdict.reason,
        )
        update: Findings = {"entries": (*old.entries, entry)}
        if verdict.speedup and verdict.speedup > 1:
            self._user = Remote(self._bench.workers.fresh(trusted=False), "user", self._timeout_s)
            self._stage.remotes.append(self._user)
            try:
                self._user.open(self._bench.setup(), source)
            except Rejected as rejected:
                raise JudgeError(f"the kernel given as a baseline failed: {rejected.reason}") from None
            update |= {"fastest": "user", "fastest_us": old.fastest_us / verdict.speedup}
        self._bench.baselines = old.model_copy(update=update)

    def close(self) -> None:
        if self._user:
            self._user.worker.close()
        self._bench.close()

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _cases(self, seed: int) -> list[Case]:
        stage, traits = self._stage, self._bench.oracle.traits
        cases = [own_case(seed), *stress_cases(seed, self._bench.terms.effort, stage.has_weights)]
        if traits.jumps and stage.float_inputs:
            cases += exact_cases(seed, traits.exponents)
        return cases + [integer_case(seed, weights) for weights in (False, True) if self._integers(weights)]

    def _integers(self, weights: bool) -> list[int]:
        return self._stage.integer_weights if weights else self._stage.integer_inputs

    def _with_integers(self, case: Case, found: Findings) -> Case:
        indices, slots = self._integers(case.new_weights), self._stage.signature.slots
        case = self._bench.oracle.with_integers(case, indices)
        found["unvaried"] += tuple(slots[index].name for index in indices if index not in dict(case.integers))
        if not case.integers:
            raise Broken("the reference accepted none of the other integers that were tried")
        return case

    def _never_varied(self, verdict: Verdict) -> list[str]:
        stage, targets = self._stage, self._bench.oracle.traits.targets
        what = {
            "other values of {}: the reference accepted none that were tried": verdict.unvaried,
            "other values of {}: masks, and what no state_dict holds, are taken as fixed": stage.constants,
            "{} out of order: integers that rise are kept rising": [
                f"input {i}" for i in stage.rising if i not in targets
            ],
            "{}, beyond being small: eager's is mostly rounding error": verdict.unresolved,
        }
        notes = [note.format(_listed(names)) for note, names in what.items() if names]
        if any(isinstance(leaf, int | float | str) for leaf in stage.signature.leaves):
            notes.append("other values of forward's Python arguments")
        if self._bench.oracle.promoted:
            notes.append("that the reference's casts are kept: only its plain float64 run worked")
        return notes

    def _judge(
        self, source: str, trusted: bool, cases: Sequence[Case], effort: Effort | None, fresh: bool = False
    ) -> Verdict:
        """With an effort the kernel is raced, and without one it is timed alone."""
        bench, found = self._bench, Findings()
        self._stage.seconds.clear()
        bench.revive()
        outcome: Outcome
        try:
            with self._kernel(source, trusted, fresh) as kernel, bench.turn():
                self._check(kernel, cases, found, trusted, trace=effort is not None, graphs=bench.terms.cuda_graphs)
                if not found["provisional"] and not self.baselines.degenerate:
                    with self._stage.phase("wait"):
                        bench.workers.settle()
                    found |= self._race(kernel, effort, trusted) if effort else self._time(kernel)
                    if not effort or found["peak_bytes"] is None:  # a watched call holds on to more
                        found["peak_bytes"] = self._stage.peak_bytes(kernel)
                        self._stage.check_arguments()
            outcome, reason = "accepted", _acceptance(found)
        except Rejected as rejected:
            if rejected.outcome != "memory" and not all(r.worker.alive for r in (bench.reference, self._user) if r):
                raise JudgeError(f"{bench.task.name}: a baseline failed: {rejected.reason}") from None
            outcome, reason = rejected.outcome, rejected.reason
        except torch.OutOfMemoryError as error:
            outcome, reason = "memory", f"the judge has not enough memory to tell: {error}"
        return Verdict(outcome=outcome, reason=reason, seconds=dict(self._stage.seconds), **found)

    @contextmanager
    def _kernel(self, source: str, trusted: bool, fresh: bool, fault: str | None = None) -> Iterator[Remote]:
        workers, kept = self._bench.workers, trusted and not fresh
        with self._stage.phase("worker"):
            remote = Remote(workers.kept("kernel") if kept else workers.fresh(trusted), "kernel", self._timeout_s)
            if self._bench.lock.shared():  # or others would wait for the device while this trial waits for a worker
                workers.settle()
        previous = next((other for other in self._stage.remotes if other.worker is remote.worker), None)
        remote = previous or remote
        # A hang holds the device, and our own GPU kernels come compiled.
        remote.timeout_s = self._timeout_s / (4 if trusted and self._stage.device == "cuda" else 1)
        if previous is None:
            self._stage.remotes.append(remote)
        try:
            with self._stage.phase("load"):
                remote.open(self._bench.setup(fault), source.removeprefix("\ufeff"))
            yield remote
        finally:
            if not kept or not remote.worker.alive:
                self._stage.remotes.remove(remote)
                with self._stage.phase("worker"):
                    workers.dismiss(remote.worker, wait=not trusted)

    def _check(
        self, kernel: Remote, cases: Sequence[Case], found: Findings, trusted: bool, trace: bool, graphs: bool
    ) -> None:
        stage, oracle = self._stage, self._bench.oracle
        stage.wipe(kernel.outputs)
        found |= {"cases": (), "provisional": False, "unvaried": ()}
        queue, forms = list(cases), list[Form]()

        def attempt(case: Case, watch: Watching) -> CaseResult:
            replay = graphs and watch == "no"
            stage.fill(case)
            with stage.phase("run"):
                ran = stage.run(kernel, watch=watch, replay=replay)
            if not replay:
                forms.append(ran.form)
            found["provisional"] |= ran.interpreted
            found["peak_bytes"] = ran.peak_bytes
            if ran.custom is not None:
                found["custom_kernel"] = found.get("custom_kernel") or ran.custom
            with stage.phase("compare"):
                stage.check_arguments()
            results = stage.results(kernel)
            if case is queue[0]:
                oracle.listen_to_reference(case)
            result = oracle.judge(case, results)
            if result.status == "failed" and ran.drew and (case is queue[0] or ran.drew != "a seed"):
                result = result.model_copy(update={"note": f"{result.note}\n{seeds.advice(ran.drew)}"})
            if replay and result.status == "failed":
                return result.model_copy(update={"note": f"{result.note}\n{_IN_A_GRAPH}"})
            return result

        for case in queue:
            # Two calls are watched, since an autotuner fills the first one's output. The rest look like timed calls.
            watch: Watching = "no" if len(forms) > 1 else "trace" if trace else "guard"
            try:
                if case.name in ("integers", "quantised"):
                    case = self._with_integers(case, found)
                oracle.expected(case)
                result = attempt(case, watch)
                if graphs and watch != "no" and result.status == "passed":  # a replay cannot be watched
                    result = attempt(case, "no")
            except Broken as broken:
                result = CaseResult(name=case.name, status="skipped", note=str(broken)[:300])
                if second_try := made_positive(case):
                    queue.append(second_try)
            found["cases"] += (result,)
            if result.status == "failed":
                raise Rejected("wrong", result.note)
            if result.status == "passed" and stage.task.gradients:
                unresolved = oracle.unresolved(case)
                is_first = "unresolved" not in found
                found["unresolved"] = tuple(name for name in found.get("unresolved", unresolved) if name in unresolved)
                for use in USES if is_first and trace else ():
                    found["cases"] += (result := judge_use(self._bench, kernel, case, use),)
                    if result.status == "failed":
                        raise Rejected("wrong", result.note)
        if all(result.status == "skipped" for result in found["cases"]):
            raise JudgeError(f"{self._bench.task.name}: every case breaks the reference: {result.note}")
        warnings = [note for each in forms for note in form.compare(each, self._bench.form, stage.outputs, trusted)]
        found["warnings"] = tuple(dict.fromkeys(warnings))

    def _time(self, kernel: Remote) -> Findings:
        graphs = self._bench.terms.cuda_graphs
        give_up_us = 1.3 * self._best_us if self._best_us else 2 * self.baselines.fastest_us
        with self._stage.phase("time"):
            times = self._stage.repeat(kernel, "kernel", graphs, give_up_us, profile=True)
        us = median(times.us)
        check_limit(us, self.baselines)
        self._best_us = min(us, self._best_us or us)
        method = clock.method(self._stage.device, drain=False, graphs=graphs)
        timing = Timing(method=method, baseline=self.baselines.fastest, candidate_us=times.us)
        return self._speed(timing, self.baselines.fastest_us / us) | {"kernel_us": times.kernel_us}

    def _race(self, kernel: Remote, effort: Effort, trusted: bool) -> Findings:
        timing = race_kernel(self._bench, kernel, self._user or self._bench.reference, effort, trusted)
        return self._speed(timing, timing.speedup)

    def _speed(self, timing: Timing, speedup: float) -> Findings:
        known, us = self.baselines, median(timing.candidate_us)
        return {
            "timing": timing,
            "median_us": us,
            "speedup": speedup,
            "speedup_eager": speedup * known.eager_us / known.fastest_us,
            "speedup_compile": speedup * known.compile_us / known.fastest_us if known.compile_us else None,
            "roofline_share": known.floor_us / us,
        }

    def _sanitize(self, source: str, trusted: bool) -> tuple[list[str], list[str]]:
        """The tools that found nothing, and notes on those that could not look."""
        if self._stage.device != "cuda":
            return [], []
        clean, unchecked = [], []
        with self._kernel(source, trusted, fresh=True) as kernel, self._bench.turn():
            self._stage.trim()
            kernel.timeout_s = self._timeout_s
            for tool in sanitizer.TOOLS:
                if why := kernel.tell("sanitize", tool=tool, timeout_s=0.9 * self._timeout_s).get("unchecked"):
                    unchecked.append(f"compute-sanitizer's {tool}: {why}")
                else:
                    clean.append(tool)
        return clean, unchecked

    def _strength(self, source: str, trusted: bool, cases: Sequence[Case]) -> Strength:
        faults, missed = seeded_faults.faults(self._stage.signature), []
        for fault in faults:
            with suppress(Rejected), self._kernel(source, trusted, False, fault) as kernel, self._bench.turn():
                self._check(kernel, cases, {}, trusted=False, trace=False, graphs=False)
                missed.append(fault)
        return Strength(caught=tuple(fault for fault in faults if fault not in missed), missed=tuple(missed))


def _listed(names: Sequence[str]) -> str:
    more = len(names) - _MOST_NAMES
    return ", ".join(names[:_MOST_NAMES]) + f" and {more} more" * (more > 0)


def _acceptance(found: Findings) -> str:
    reason = right_in(found["cases"])
    if found["provisional"]:
        return f"{reason} in Triton's interpreter: provisional until it has run on a GPU"
    if found.get("custom_kernel") is False:
        return f"{reason}, but no custom kernel ran: the result comes from PyTorch calls alone"
    return reason
