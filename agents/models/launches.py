"""The variants of one recorded Triton launch: its settings, level by level, and then a model's rewrites of its text."""

import ast
import math
import re
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from hotloop.agents.llm import sources
from hotloop.agents.llm.answers import code_in
from hotloop.agents.llm.prompting import render
from hotloop.agents.search import planner, writer
from hotloop.agents.search.budget import spent
from hotloop.agents.search.checkpoints import resumable, thread_name
from hotloop.agents.search.conclude import MOST_CERTIFICATIONS
from hotloop.agents.search.graph import SearchSpace
from hotloop.agents.search.options import Options
from hotloop.agents.search.result import Result
from hotloop.agents.search.run import Run
from hotloop.agents.search.state import Draft, Plan, State, Update
from hotloop.agents.search.tuner import Sampler
from hotloop.memory.events import CandidateJudged, Listener
from hotloop.memory.records import Candidate, Measurement
from hotloop.tools.compiler import Illegal
from hotloop.tools.judge import Verdict
from hotloop.tools.judge.results import CLEAR_GAIN
from hotloop.tools.partition import Unfit, digest_of
from hotloop.tools.replay import variants
from hotloop.tools.replay.launch_judge import LaunchJudge
from hotloop.tools.replay.recording import Knobs, Spot, View, Winner
from hotloop.tools.replay.variants import LEVELS, Level
from hotloop.tools.target import detect

TRIALS = {"quick": 6, "normal": 16, "deep": 60}  # for each level
MOST_DRAWS = 40  # before concluding that a space has no new point
FOCUSES = (
    "its memory traffic",
    "its arithmetic, masks and index computation",
    "its loops and reductions",
    "a different algorithm",
)

_TOP_LEVEL = re.compile(r"""(?:import|from) (?:triton|math)\b|@triton\.jit\b|\w+(?:: tl\.constexpr)? = |['"]""")


class LaunchResult(Result):
    winner: Winner | None = None
    levels: dict[str, float]  # the best speedup once each level has joined the search


class LaunchSpace(SearchSpace):
    """The levels join one at a time, so the last searches all three together. A plan's strategy is its level."""

    def __init__(self, run: Run, spot: Spot, judge: LaunchJudge) -> None:
        self.run, self._spot, self._judge = run, spot, judge
        self._original = self._candidate("", {})
        # Each stage but the last leaves time for the later ones, out of what the server's start has left.
        now, stages = time.monotonic(), len(LEVELS) + bool(run.models)
        share_s = (run.started + (run.options.max_time or math.inf) - now) / stages
        self._deadlines = [now + share_s * count for count in range(1, stages)] + [math.inf]

    def plan(self, state: State) -> Update:
        run, effort, original_us = self.run, self.run.effort, self._judge.baselines.fastest_us
        timing = Measurement(candidate=self._original.id, stage="measured", outcome="accepted", time_us=original_us)
        state = state.after(
            {"candidates": state.candidates | {timing.candidate: self._original}, "measurements": [timing]}
        )
        for count, (level, deadline) in enumerate(zip(LEVELS, self._deadlines, strict=False), 1):
            if time.monotonic() < deadline and (
                plan := self._next_variant(state, self._original, level, LEVELS[:count], TRIALS[run.options.effort])
            ):
                return state.next_round([plan])
        for draft in state.last_tries():
            if draft.candidate and draft.candidate.text and state.objection_to(draft) is None:
                most = effort.variant_rounds * effort.variant_width
                if plan := self._next_variant(state, draft.candidate, draft.candidate.id, LEVELS, most):
                    return state.next_round([plan])
        return planner.model_round(state, run, partial(self._rewrites, state))

    def write(self, plan: Plan) -> Draft:
        if plan.sibling:
            return Draft(plan=plan, candidate=self._candidate(plan.sibling.text, plan.knobs))
        ask = partial(self.run.models["writer"].ask, plan.question, [{"role": "user", "content": self._prompt(plan)}])
        return writer.draft(plan, self.run, ask, lambda reply: self._candidate(_module_in(reply), {}))

    def measure(self, queue: list[Candidate]) -> list[Measurement]:
        try:
            verdict = self._judge.measure(self._variant(queue[0]))
        except Unfit as error:
            verdict = Verdict(outcome="error", reason=str(error))
        return [self.run.record(verdict, queue[0].id, "measured")]

    def next_to_verify(self, state: State) -> Candidate | None:
        """A model's answer, or a leader that may be faster than the original."""
        leaders = [each.candidate for each in state.standings()[:1] if (each.speedup or 0.0) > 1]
        return state.first_unverified([*state.answers(), *leaders])

    def verify(self, candidate: Candidate) -> Measurement:
        return self.run.record(self._judge.verify(self._variant(candidate)), candidate.id, "verified")

    def conclude(self, state: State, stop_reason: str) -> LaunchResult:
        with self.run.phase("certify"):
            name, fields = self._certify(state)
        right, tried = len(state.standings()), len({each.candidate for each in state.measurements})
        return self.run.end(
            LaunchResult,
            task=self._spot.name,
            status="improved" if name else "kept_baseline",
            reason="" if name else f"of {tried} variants {right} were right, and none was clearly faster",
            stop_reason=stop_reason,
            baseline=self._judge.baselines.fastest,
            baselines_us={self._judge.baselines.fastest: self._judge.baselines.fastest_us},
            levels=_by_level(state, name, fields["speedup"], stop_reason == "finished"),
            measurements=tried,
            hardware=detect(self._spot.device).name,
            **fields,
        )

    def _certify(self, state: State) -> tuple[str | None, dict[str, Any]]:
        """The winner, if there is one, and the result's fields about it. A stop may have left the leader unverified."""
        kernel, path = self.run.folder / "variant.json", self.run.folder / "certificate.json"
        path.unlink(missing_ok=True)
        for _ in range(MOST_CERTIFICATIONS):
            if leader := self.next_to_verify(state):
                state.measurements.append(self.verify(leader))
        for name in list(_gains(state))[:MOST_CERTIFICATIONS]:
            self.run.say("verifier", f"certifying {state.candidates[name].strategy} in a fresh process")
            certificate = self._judge.certify(variant := self._variant(state.candidates[name]), kernel)
            verdict = certificate.verdict
            state.measurements.append(self.run.record(verdict, name, "certified"))
            if verdict.improved:
                certificate.save(path)
                files = {"winner": variant, "kernel": str(kernel), "certificate": str(path)}
                return name, files | {"speedup": verdict.speedup, "time_us": verdict.median_us}
            if verdict.accepted:
                break
        kernel.unlink(missing_ok=True)
        return None, {"speedup": 1.0}

    def _next_variant(self, state: State, of: Candidate, stage: str, levels: Sequence[Level], most: int) -> Plan | None:
        """New settings for one text, unless the stage has had its `most` or its last level has nothing to add."""
        if sum(draft.plan.strategy == stage for draft in state.drafts) >= most:
            return None
        spaces = variants.space(self._spot, of.text or self._spot.source)
        if not (spaces[levels[-1]] or of.text):
            return None
        space = {knob: values for level in levels for knob, values in spaces[level].items()}
        own = {knob: values[0] for knob, values in space.items()}
        times_us = {each.candidate: each.time_us for each in state.standings()}
        tried = [each for each in state.candidates.values() if each.text == of.text and each.knobs.keys() <= own.keys()]
        timings = ((own | each.knobs, times_us.get(each.id) or math.inf) for each in tried)
        sampler = Sampler(space, timings, self.run.options.seed, state.round)
        wrong = {each.candidate for each in state.measurements if (each.stage, each.outcome) == ("measured", "wrong")}
        for turn in range(MOST_DRAWS):
            drawn = sampler.uniform() if turn else sampler.bayesian()  # in a small space, TPE comes back to its best
            changes = {knob: value for knob, value in drawn.items() if value != own[knob]}
            for candidate in (each for each in tried if each.id in wrong):
                changes = self._without_wrong_sizes(changes, candidate.knobs, own)
            if all(changes != each.knobs for each in tried):
                return Plan(kind="variant", round=state.round + 1, strategy=stage, knobs=changes, sibling=of)
        return None

    def _without_wrong_sizes(self, changes: Knobs, wrong: Knobs, own: Knobs) -> Knobs:
        """Where a block must hold a whole row, one that was too small rules out all smaller ones. So for larger."""
        assert self._spot.launch
        blamed = wrong.keys() & self._spot.launch.blocks.keys()
        sizes = [(int(own[knob]), int(wrong[knob]), int((own | changes)[knob])) for knob in blamed]
        beyond = all(asked <= bad < good or good < bad <= asked for good, bad, asked in sizes)
        return {knob: value for knob, value in changes.items() if not (beyond and knob in blamed)}

    def _rewrites(self, state: State) -> list[Plan]:
        """Each starts from another elite of the archive, and hears why the latest rewrites were rejected."""
        elites = state.elites(lambda candidate: _niche(candidate.text or self._spot.source))
        objections = [each for draft in state.last_tries() if draft.candidate and (each := state.objection_to(draft))]
        return [
            Plan(
                kind="model",
                round=state.round + 1,
                name=f"rewrite-{state.model_rounds + 1}.{turn + 1}",
                idea=FOCUSES[turn % len(FOCUSES)],
                parent=elites[turn % len(elites)],
                feedback="\n".join(f"- {each[-300:]}" for each in objections[-3:]),
            )
            for turn in range(self.run.effort.model_width)
        ]

    def _prompt(self, plan: Plan) -> str:
        spot = self._spot
        arguments = {
            name: f"{each.dtype}{list(each.shape)}, strides {each.stride}" if isinstance(each, View) else each.text
            for name, each in spot.instances[0].arguments.items()
        }
        facts = {"hardware": detect(spot.device).name, "original_us": self._judge.baselines.fastest_us}
        return render("rewrite", spot=spot, launch=spot.launch, arguments=arguments, plan=plan, **facts)

    def _candidate(self, text: str, changes: Knobs) -> Candidate:
        """`text` is a model's, or empty for the program's own. `changes` differ from the recorded settings."""
        text = "" if text == self._spot.source else text
        return Candidate(
            id=digest_of(text, sorted(changes.items()))[:12],
            origin="model" if text else "compiler",
            strategy=" ".join(f"{knob}={value}" for knob, value in changes.items()) or "as written",
            knobs=changes,
            text=text,
        )

    def _variant(self, candidate: Candidate) -> Winner:
        return variants.variant(self._spot, candidate.text or self._spot.source, candidate.knobs)


def remix_launch(folder: Path, spot: Spot, options: Options, listener: Listener | None) -> dict[str, Any]:
    """The fields of the spot's outcome. Raises Unfit."""
    assert spot.launch
    started, run_folder, hardware = time.monotonic(), (folder / "runs" / spot.key).absolute(), detect(spot.device).name
    if options.model:
        sources.check(options.model, options.api_base)
    thread, name = thread_name(spot.key, hardware, options.identity()), digest_of(options.identity())[:12]
    with (
        resumable(run_folder, thread, spot.name, hardware, listener, name) as graph,
        LaunchJudge(folder, spot, options.precision, options.sandbox) as judge,
    ):
        run = Run(options, run_folder, graph.log, started, lambda: judge.gpu_seconds)
        result: LaunchResult = graph.search(LaunchSpace(run, spot, judge))
    judged = (each for each in run.log.events if isinstance(each, CandidateJudged))
    trials_s = [sum(each.seconds.values()) for each in judged if each.stage == "measured" and each.time_us]
    return {
        "status": "improved" if result.winner else "kept_original",
        "winner": result.winner,
        "speedup": result.winner and result.speedup,
        "original_us": judge.baselines.fastest_us,
        "provisional": spot.launch.interpreted,
        "trials": result.measurements,
        "trial_s": median(trials_s) if trials_s else None,
        "instances": len(spot.instances) if result.winner else 0,
        "usd": spent(run.log.events).usd,
        **result.model_dump(include={"reason", "stop_reason", "levels", "prompts", "tokens", "gpu_s"}),
    }


def _gains(state: State) -> dict[str, float]:
    """The speedups of the variants that met every case and won their race, largest first."""
    right = {each.candidate for each in state.standings()}
    raced = [(each.speedup or 0.0, each.candidate) for each in state.measurements if each.stage == "verified"]
    return {name: speedup for speedup, name in sorted(raced, reverse=True) if name in right and speedup > CLEAR_GAIN}


def _by_level(state: State, winner: str | None, speedup: float, finished: bool) -> dict[str, float]:
    """No level claims more than the certificate. A model's rewrites count as the last level."""
    gains = _gains(state) | ({winner: speedup} if winner else {})
    places = {
        draft.candidate.id: LEVELS.index(draft.plan.strategy) if draft.plan.strategy in LEVELS else len(LEVELS) - 1
        for draft in state.drafts
        if draft.candidate
    }
    reached = LEVELS if finished else LEVELS[: max(places.values(), default=0) + 1]
    return {
        level: min(speedup, max((gain for name, gain in gains.items() if places[name] <= place), default=1.0))
        for place, level in enumerate(reached)
    }


def _niche(source: str) -> tuple[int, bool, bool, bool]:
    loops = len(re.findall(r"(?m)^\s+(?:for|while) ", source))
    return min(loops, 2), "tl.dot" in source, "atomic_" in source, "block_ptr" in source or "descriptor" in source


def _module_in(reply: str) -> str:
    code = code_in(reply, "triton.jit", "a @triton.jit function")
    for statement in ast.parse(code).body:
        if not _TOP_LEVEL.match(text := ast.unparse(statement)):
            raise Illegal(f"the module may hold only Triton's imports, kernels and constants, not: {text[:200]}")
    return code
