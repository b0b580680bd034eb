"""Each phase takes too long in turn. The clock is moved by hand, so a busy machine changes nothing."""

import json
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest

from hotloop.agents.search import budget, loading, writer
from hotloop.agents.search.options import Options
from hotloop.sandbox import time_limit
from hotloop.tools import compiler

BUDGET_S = 1000


@pytest.fixture
def clock(monkeypatch):
    """`spend` moves the budget's clock. `hang` uses up all the time, and returns only if it is not interrupted."""
    clock = SimpleNamespace(ahead_s=0.0)
    fake = SimpleNamespace(monotonic=lambda: time.monotonic() + clock.ahead_s)

    def spend(seconds):
        clock.ahead_s += seconds

    def hang(*arguments, **keywords):
        spend(2 * BUDGET_S)
        end = time.monotonic() + 30
        while time.monotonic() < end:
            time.sleep(0.001)
        pytest.fail("it was not interrupted")

    clock.spend, clock.hang = spend, hang
    monkeypatch.setattr(budget, "time", fake)
    monkeypatch.setattr(time_limit, "time", fake)
    monkeypatch.setattr(writer, "BUILD_S", 100 * BUDGET_S)
    return clock


def search(world, clock, **options):
    clock.ahead_s = 0.0
    return world.search(max_time=BUDGET_S, **options)


def test_loading_is_cut_short(clock):
    result = loading.in_time(clock.hang, "slow.py", Options(max_time=BUDGET_S), time.monotonic())
    assert (result.task, result.status, result.stop_reason) == ("slow.py", "kept_baseline", "max_time")
    assert "while loading the task" in result.reason


@pytest.mark.parametrize("phase", ["tracing the reference", "timing the baselines"])
def test_a_run_that_gets_no_baselines_says_so_and_resumes(world, clock, monkeypatch, phase):
    world.offer(a=["us=50"])
    with monkeypatch.context() as patch, ThreadPoolExecutor(1) as chat:
        if phase.startswith("tracing"):
            patch.setattr(compiler, "trace", clock.hang)
        else:
            patch.setattr(world, "open", lambda task, meanwhile, **rules: (meanwhile(), clock.hang()))
        result = chat.submit(search, world, clock).result()
    assert (result.status, result.speedup, result.stop_reason) == ("kept_baseline", 1.0, "max_time")
    assert f"while {phase}" in result.reason
    assert json.loads((world.folder / "result.json").read_text()) == result.model_dump(mode="json")
    assert search(world, clock).speedup == 2.0


def test_a_resumed_run_that_gets_no_baselines_keeps_its_kernel(world, clock, monkeypatch):
    world.offer(a=["us=50", "us=25"])
    assert search(world, clock, max_gpu_time=1).speedup == 2.0
    monkeypatch.setattr(compiler, "trace", clock.hang)
    result = search(world, clock)
    assert (result.status, result.speedup, result.stop_reason) == ("improved", 2.0, "max_time")
    assert Path(result.kernel).read_text() == "us=50"


@pytest.mark.parametrize("step", ["strategies", "build"])
def test_planning_and_building_are_cut_short_and_done_again(world, clock, monkeypatch, step):
    world.offer(a=["us=50", "us=25"])
    with monkeypatch.context() as patch:
        patch.setattr(compiler, step, clock.hang)
        result = search(world, clock)
    assert (result.status, result.stop_reason, world.calls) == ("kept_baseline", "max_time", [])
    assert world.events("candidate_dropped") == []
    assert (search(world, clock).speedup, sorted(world.judged("measure"))) == (4.0, ["us=25", "us=50"])


def test_a_hanging_kernel_does_not_cost_the_best_one_and_is_not_blamed(world, clock):
    world.offer(a=["us=50", "us=25"])
    world.before_verdict = lambda: len(world.calls) == 1 and not clock.ahead_s and clock.hang()
    result = search(world, clock)
    assert (result.status, result.speedup, result.stop_reason) == ("improved", 2.0, "max_time")
    assert {row["outcome"] for row in world.memory.measurements()} == {"accepted"}
    assert search(world, clock).speedup == 4.0


def test_slow_builds_leave_time_to_measure_and_the_rest_follow(world, clock):
    texts = [f"us={time_us}" for time_us in range(50, 58)]
    world.offer(a=texts)
    world.behaviour = lambda knobs: (clock.spend(0.3 * BUDGET_S), knobs["text"])[1]
    result = search(world, clock)
    assert (result.status, result.stop_reason, result.measurements) == ("improved", "max_time", 3)

    world.behaviour = lambda knobs: knobs["text"]
    assert search(world, clock).stop_reason == "finished"
    assert sorted(world.judged("measure")) == texts


def test_a_slow_compilation_waits_for_a_later_round(world, clock, monkeypatch):
    def submit(source):
        if source == "us=25" and not world.calls:
            clock.spend(0.3 * BUDGET_S)  # asked for by the writer, and again by the step that waits
            return Future()
        return compile_now(source)

    compile_now = world.submit
    monkeypatch.setattr(world, "submit", submit)
    world.offer(a=["us=50", "us=25"])
    result = search(world, clock)
    assert (result.speedup, result.stop_reason, world.judged("measure")) == (4.0, "finished", ["us=50", "us=25"])


def test_time_is_kept_back_for_certifying(world, clock, monkeypatch):
    def measure(source, trusted):
        clock.spend(0.2 * BUDGET_S)
        return timed(source, trusted).model_copy(update={"seconds": {"time": 0.2 * BUDGET_S}})

    timed = world.measure
    monkeypatch.setattr(world, "measure", measure)
    world.offer(a=[f"us={time_us}" for time_us in range(50, 58)])
    result = search(world, clock)
    assert (result.status, result.measurements) == ("improved", 4)


def test_with_no_budget_an_endless_build_costs_only_its_strategy(world, clock, monkeypatch):
    monkeypatch.setattr(writer, "time", budget.time)
    monkeypatch.setattr(writer, "BUILD_S", BUDGET_S)
    world.offer(a=["endless", "endless too"], b=["us=50"])
    world.behaviour = lambda knobs: clock.hang() if "endless" in knobs["text"] else knobs["text"]
    result = world.search()
    assert (result.speedup, result.stop_reason, clock.ahead_s) == (2.0, "finished", 2 * BUDGET_S)
    assert ["took over" in event.reason for event in world.events("candidate_dropped")] == [True, True]
