"""The critic in the graph. The compiler and the judge are scripted, and a kernel's time follows its bytes."""

import re
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from hotloop.agents.critic import bins, local, record, scores, storage
from hotloop.agents.critic.learned import Spreads
from hotloop.agents.llm import sources
from hotloop.agents.llm.sources import reply_path
from hotloop.agents.search import options, planner
from hotloop.agents.search.state import Plan
from hotloop.memory.events import read_events
from hotloop.tasks import TaskError
from hotloop.tools import compiler
from hotloop.tools.compiler import Strategy

HARDWARE = "Test CPU, 2 threads"
SLOWER = "[0, 0, 1, 0, 0, 0, 0, 0, 0]"


@pytest.fixture
def tunable(world, monkeypatch):
    """64 settings of which the fastest, at 20 us, is far from the seed. One tuning round measures four."""

    def rebuild(trace, target, recipe):
        moved = 1e6 * float(re.search(r"us=([\d.]+)", recipe.moves[0])[1])
        features = {"bytes": moved, "vector_ops": 0.0, "input_bytes": 1.0, "output_bytes": 1.0}
        return replace(plain(trace, target, recipe), features=features)

    plain, world.rebuild = world.rebuild, rebuild
    monkeypatch.setattr(compiler, "rebuild", rebuild)
    monkeypatch.setitem(options.EFFORTS, "normal", replace(options.EFFORTS["normal"], tuning_rounds=1, tuning_width=4))
    world.strategies = [Strategy("rows", "", {"tile": tuple(range(64))}, ({"tile": 1},))]
    world.behaviour = lambda knobs: knobs.get("text") or f"us={20 + 3 * (knobs['tile'] * 37 % 64)}"
    return world


def trust(world, **changes):
    """As after training on this hardware."""
    spreads = Spreads(noise=0.01, rates=0.01, sizes=0.01, smooth=0.01)
    learned = storage.shipped("cpu").model_copy(update={"hardware": HARDWARE, "spreads": spreads, **changes})
    storage.save(learned, storage.trained_path(world.memory.path, HARDWARE))


def second_round(monkeypatch, *texts):
    def plans(state, run):
        later = [Plan(kind="schedule", round=2, strategy="a", knobs={"text": text}) for text in texts]
        return later if state.round == 1 else opening(state, run)

    opening = planner.keyless_plans
    monkeypatch.setattr(planner, "keyless_plans", plans)


def decisions(world, *kinds):
    return [event for event in world.events("candidate_forecast") if event.decision in kinds]


def drafted_us(world):
    return [float(text.removeprefix("us=")) for text in set(world.compiled)]


def test_a_wide_critic_drafts_five_times_as_many_and_measures_the_best_first(tunable):
    trust(tunable)
    result = tunable.search(effort="normal", critic="wide")

    audits = decisions(tunable, "audit")
    assert len(drafted_us(tunable)) == 1 + 20
    assert result.time_us == min(drafted_us(tunable))
    assert result.measurements <= 1 + 4 + len(audits)
    assert result.measurements + len(decisions(tunable, "drop")) == 21
    scored = scores.logged_forecasts(read_events(tunable.folder / "events.jsonl"))
    assert len(scored) == result.measurements - 1
    assert [each.weight for each in scored].count(10) == len(audits)
    kept = record.read_entries(record.record_path(tunable.memory.path), HARDWARE)
    assert [(each.outcome, each.weight) for each in kept] == [(each.outcome, each.weight) for each in scored]


def test_by_default_a_trusted_critic_drafts_no_more_and_drops_sure_losers(tunable):
    trust(tunable)
    result = tunable.search(effort="normal")
    assert (len(drafted_us(tunable)), result.time_us) == (1 + 4, min(drafted_us(tunable)))
    assert result.measurements == 5 - len(decisions(tunable, "drop")) < 5


@pytest.mark.parametrize(
    ("critic", "changes", "doubt"),
    [("wide", {"hardware": "Another CPU"}, "on this hardware"), ("on", {"families": {}}, "is new"), ("off", {}, None)],
)
def test_a_critic_that_is_unsure_or_off_measures_all_in_the_planners_order(tunable, critic, changes, doubt):
    trust(tunable, **changes)
    assert tunable.search(effort="normal", critic=critic).measurements == len(drafted_us(tunable)) == 1 + 4
    queued = [event.candidate for event in decisions(tunable, "queue")]
    assert [event.candidate for event in tunable.events("candidate_judged") if event.stage == "measured"] == queued
    assert [doubt in event.reason for event in decisions(tunable, "defer")[1:]] == [True] * 4 * bool(doubt)


def test_off_measures_even_a_heavy_spiller(world):
    world.offer(a=["us=50", "us=25 spills"])
    assert world.search(critic="off").speedup == 4.0


def test_seeds_are_measured_however_sure_their_loss(tunable):
    trust(tunable)
    tunable.offer(a=["us=10", "us=90", "us=99"])
    assert tunable.search().measurements == 3
    assert all(record.sure_loser(event.probabilities) for event in decisions(tunable, "defer")[1:])


def test_kernels_that_lost_to_a_wrong_one_get_their_turn(tunable, monkeypatch):
    trust(tunable)
    tunable.offer(b=["us=90"])
    second_round(monkeypatch, "us=10 subtle", "us=40", "us=50", "us=60")
    assert tunable.search(effort="normal").time_us == 40
    judged = [(stage, text) for stage, text, _ in tunable.calls]
    assert judged.index(("verify", "us=10 subtle")) < judged.index(("measure", "us=40"))


def test_a_model_forecasts_through_files_and_the_run_goes_on(tunable):
    tunable.offer(a=["us=50", "us=125", "us=25"])
    waiting = tunable.search(critic_model="files")
    assert (waiting.stop_reason, waiting.measurements, len(waiting.prompts)) == ("awaiting_replies", 1, 2)
    for prompt in map(Path, waiting.prompts):
        text = prompt.read_text()
        assert all(part in text for part in ("2 * x", "us=50", *bins.LABELS))
        reply_path(prompt).write_text(f"It moves more bytes.\n{SLOWER}" if "us=125" in text else "No idea.")

    result = tunable.search(critic_model="files")
    assert (result.stop_reason, result.speedup, result.measurements) == ("finished", 4.0, 3)
    slow, fast = decisions(tunable, "defer")[1:]
    assert (slow.forecasters["files"][2], list(fast.forecasters)) == (1.0, ["learned"])
    assert "no forecast for 1 kernels" in tunable.events("notice")[-1].text


def test_a_cap_silences_the_critics_model_but_not_the_search(tunable, server):
    tunable.offer(a=["us=50", "us=125", "us=25"])
    server.replies(server.says(SLOWER, prompt_tokens=1000, completion_tokens=1000))
    result = tunable.search(critic_model="openai/gpt-4o", api_base=server.url, max_tokens=2500)
    assert (result.stop_reason, result.speedup, result.tokens, len(server.requests)) == ("finished", 4.0, 2000, 1)
    assert "max_tokens" in tunable.events("notice")[-1].text


def test_a_local_model_reads_the_moves_and_a_wrong_folder_is_named(tunable, tmp_path, monkeypatch):
    with pytest.raises(TaskError, match="is not a folder that this version"):
        sources.check_critic(f"local:{tmp_path}", None)

    def forecast(incumbent, candidate):
        asked.append((incumbent.moves, candidate.moves))
        return np.eye(bins.OUTCOMES)[2]

    asked = []
    monkeypatch.setattr(local, "loaded", lambda folder: SimpleNamespace(forecast=forecast))
    tunable.offer(a=["us=50", "us=125"])
    tunable.search(critic_model="local:adapter")
    assert asked == [(["us=50"], ["us=125"])]
    assert decisions(tunable, "defer")[-1].forecasters["local:adapter"][2] == 1.0
