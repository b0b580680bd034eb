"""The critic decides which candidates are worth the device's time, and in what order.

It forecasts afresh before every measurement. Where its forecasts have not earned trust, it keeps the planner's order
and drops nothing on their word.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from hotloop.agents.critic import bins, record
from hotloop.agents.critic.panel import Decision, Opinion, decide, score_weight
from hotloop.agents.critic.record import LEARNED, ScoredForecast, sure_loser
from hotloop.agents.critic.samples import Sample
from hotloop.agents.llm import model_critic
from hotloop.agents.search.run import TaskRun
from hotloop.agents.search.state import Forecast, State, Update
from hotloop.memory.events import CandidateDropped, CandidateForecast
from hotloop.memory.records import Candidate, Measurement

HEAVY_SPILLS = 512  # bytes
DRAFTS_PER_MEASUREMENT = 5


def screen(state: State, run: TaskRun) -> list[str]:
    """This round's candidates, less those that need no forecast to be ruled out."""
    candidates = [state.candidates[name] for name in state.queue]
    # A strategy's lightest spiller is kept however much it spills: it may still beat the baseline.
    lightest: dict[str, str] = {}
    for candidate in sorted((each for each in candidates if each.error is None), key=_spills):
        lightest.setdefault(candidate.strategy, candidate.id)
    measured = {each.candidate for each in state.measurements}
    queue, dropped = [], []
    for candidate in candidates:
        spared = run.options.critic == "off" or candidate.origin == "memory" or candidate.id in lightest.values()
        if candidate.error is not None:
            dropped.append((candidate.id, f"did not compile: {candidate.error}"))
        elif candidate.id in measured or candidate.id in queue:
            dropped.append((candidate.id, "same code as another candidate"))
        elif _spills(candidate) > HEAVY_SPILLS and not spared:
            dropped.append((candidate.id, f"spills heavily ({_spills(candidate):.0f})"))
        else:
            queue.append(candidate.id)
    for opinion in _opinions(queue, state, run) if run.options.critic != "off" else map(Opinion, queue):
        _announce(opinion, "queue", "", state, run)
    for name, reason in dropped:
        run.log.append(CandidateDropped(candidate=name, reason=reason))
    run.say("critic", f"{len(queue)} of {len(candidates)} candidates are in the running")
    return queue


def choose(state: State, run: TaskRun) -> Update:
    """Puts the next candidate to measure at the front of the queue, or leaves in it only those to audit."""
    state = state.model_copy(update={"readings": state.readings | _new_readings(state, run)})
    salt = f"{run.options.seed} {state.round}"
    decisions = decide(_opinions(state.queue, state, run), state.allowance, salt)
    first, decision = decisions[0]
    if decision not in ("measure", "defer"):
        return _dismiss(decisions, state, run) | {"readings": state.readings}
    _announce(first, decision, first.doubt, state, run)
    return {
        "queue": [first.candidate, *(name for name in state.queue if name != first.candidate)],
        "allowance": state.allowance and state.allowance - 1,
        "readings": state.readings,
    }


def drafts_per_measurement(state: State, run: TaskRun) -> int:
    """More than one only on request, since each must be compiled, and if the critic can be relied on to pick."""
    names = [LEARNED, *filter(None, [run.options.critic_model])]
    if run.options.critic != "wide" or run.panel.doubt(names, _measured(state, run), _record(state, run)):
        return 1
    return DRAFTS_PER_MEASUREMENT


def keep_score(measurement: Measurement, run: TaskRun) -> None:
    """Later runs find the record beside memory."""
    if run.bench.memory and (entry := _entry(measurement, _last_forecasts(run), run)):
        with run.bench.memory.saving():
            record.append_entry(record.record_path(run.bench.memory.path), entry)


def _dismiss(decisions: Sequence[tuple[Opinion, Decision]], state: State, run: TaskRun) -> Update:
    incumbent = state.standings()[0].candidate
    audits, dropped, outranked = [], dict(state.dropped), list(state.outranked)
    for opinion, decision in decisions:
        assert opinion.forecast is not None
        loses = sure_loser(opinion.forecast)
        chance = f"{bins.win_chance(opinion.forecast):.0%} chance to beat the best kernel"
        reason = f"{'sure to lose' if loses else 'others were more promising'}: {chance}"
        _announce(opinion, decision, reason, state, run)
        if decision == "audit":
            audits.append(opinion.candidate)
            continue
        dropped[opinion.candidate] = incumbent
        outranked += [] if loses else [opinion.candidate]
    run.say("critic", f"dropped {len(decisions) - len(audits)} candidates, and audits {len(audits)}")
    return {"queue": audits, "auditing": True, "dropped": dropped, "outranked": outranked}


def _opinions(names: Sequence[str], state: State, run: TaskRun) -> list[Opinion]:
    against_us, model = next((each.time_us for each in state.standings()), None), run.options.critic_model
    readings = {
        name: {model: bins.rebased(reading.probabilities, reading.against_us, against_us)}
        for name, reading in state.readings.items()
        if reading.probabilities and against_us and model
    }
    waiting = [_sample(state.candidates[name], None, run) for name in names]
    opinions = run.panel.opinions(waiting, _measured(state, run), against_us, _record(state, run), readings)
    return [replace(each, doubt=_duty(each.candidate, state, run) or each.doubt) for each in opinions]


def _duty(name: str, state: State, run: TaskRun) -> str:
    """Why a candidate is measured whatever the forecast."""
    candidate = state.candidates[name]
    if state.round <= 1:
        return "the opening round is measured in full"
    if run.stake and not (state.tuning_rounds or state.model_rounds):
        return "a seed that was worth compiling is worth measuring"
    if candidate.origin == "memory" or name in state.answers():
        return "what memory or a model gives is always measured"
    if any(plan.kind == "moves" for plan in state.plans):
        return "the game needs the time of every move"
    if all(state.candidates[each.candidate].strategy != candidate.strategy for each in state.measurements):
        return "it is the first of its strategy"
    return ""


def _new_readings(state: State, run: TaskRun) -> dict[str, Forecast]:
    incumbent = next((_sample(state.candidates[each.candidate], each, run) for each in state.standings()), None)
    unread = [_sample(state.candidates[name], None, run) for name in state.queue if name not in state.readings]
    return model_critic.read(unread, incumbent, state, run) if run.options.critic_model and incumbent and unread else {}


def _announce(opinion: Opinion, decision: Decision, reason: str, state: State, run: TaskRun) -> None:
    forecast, standings = opinion.forecast, state.standings()
    run.log.append(
        CandidateForecast(
            candidate=opinion.candidate,
            promise=None if forecast is None else bins.win_chance(forecast),
            decision=decision,
            reason=reason,
            against_us=standings[0].time_us if standings else None,
            probabilities=[] if forecast is None else np.round(forecast, 5).tolist(),
            forecasters={name: np.round(each, 5).tolist() for name, each in opinion.forecasters.items()},
            weight=score_weight(decision),
        )
    )


def _record(state: State, run: TaskRun) -> list[ScoredForecast]:
    forecasts = _last_forecasts(run)
    return [entry for each in state.measurements if (entry := _entry(each, forecasts, run))]


def _last_forecasts(run: TaskRun) -> dict[str, CandidateForecast]:
    return {event.candidate: event for event in list(run.log.events) if isinstance(event, CandidateForecast)}


def _entry(measurement: Measurement, forecasts: dict[str, CandidateForecast], run: TaskRun) -> ScoredForecast | None:
    said = forecasts.get(measurement.candidate)
    if not (said and said.probabilities and said.against_us) or measurement.stage != "measured":
        return None
    if measurement.outcome == "memory":  # says nothing about the kernel
        return None
    return ScoredForecast(
        run=run.log.run,
        hardware=run.problem.hardware,
        outcome=bins.outcome(said.against_us, measurement.time_us),
        **said.model_dump(include={"forecasters", "probabilities", "weight"}),
    )


def _measured(state: State, run: TaskRun) -> list[Sample]:
    timings = (each for each in state.measurements if each.stage == "measured" and each.outcome != "memory")
    return [_sample(state.candidates[each.candidate], each, run) for each in timings]


def _sample(candidate: Candidate, timing: Measurement | None, run: TaskRun) -> Sample:
    return Sample(
        task_hash=run.problem.task_hash,
        hardware=run.problem.hardware,
        candidate=candidate.id,
        outcome=timing.outcome if timing else "",
        time_us=timing.time_us if timing else None,
        **candidate.model_dump(include={"strategy", "moves", "features", "stats"}),
    )


def _spills(candidate: Candidate) -> float:
    return candidate.stats.get("spills", 0.0)
