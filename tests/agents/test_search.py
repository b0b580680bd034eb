import json
import os
import signal
import sqlite3
import threading
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

from hotloop.agents.search.control import deferred_interrupt
from hotloop.agents.search.folders import own_folder
from hotloop.tasks import TaskError
from hotloop.tools import compiler
from hotloop.tools.compiler import Strategy, Untraceable


def test_quick_times_every_seed_and_certifies_only_the_winner(world):
    world.offer(rows=["us=50", "us=25"], columns=["us=80"])
    result = world.search()

    assert world.judged("measure") == ["us=50", "us=80", "us=25"]
    assert (world.judged("verify"), world.judged("certify")) == ([], ["us=25"])
    assert (result.status, result.speedup, result.baseline, result.origin) == ("improved", 4.0, "compile", "compiler")
    assert (result.measurements, result.usd, result.stop_reason, result.gpu_s) == (3, 0.0, "finished", 4.0)
    assert Path(result.kernel).read_text() == "us=25"
    certificate = json.loads(Path(result.certificate).read_text())
    assert (certificate["kernel"], certificate["verdict"]["median_us"]) == ("kernel.py", 25)
    assert json.loads((world.folder / "result.json").read_text()) == result.model_dump(mode="json")
    assert {"baselines", "trace", "write", "compile", "measure", "certify"} <= result.phases.keys()


def test_each_kind_of_bad_candidate_costs_only_itself(world):
    world.offer(a=["illegal", "us=1 broken", "us=2 wrong"], b=["us=50", "us=50", "us=3 spills"])
    result = world.search()

    assert sorted(world.judged("measure")) == ["us=2 wrong", "us=50"]
    assert result.speedup == 2.0
    reasons = " ".join(event.reason for event in world.events("candidate_dropped"))
    for cause in ("do not fit", "no luck", "same code", "spills heavily"):
        assert cause in reasons


def test_a_bug_of_the_compiler_s_is_raised_and_is_no_refusal(world):
    world.offer(a=["us=50", "bug"])
    with pytest.raises(KeyError, match="loop"):
        world.search()
    assert not world.events("candidate_dropped")


def test_a_strategy_whose_kernels_all_spill_is_still_tried_once(world):
    world.offer(a=["us=20 spills", "us=30 spills"])
    assert world.search().speedup == 5.0
    assert world.judged("measure") == ["us=20 spills"]


def test_a_rejected_winner_gives_way_to_another_strategy(world):
    world.offer(fast=["us=10 subtle", "us=11 subtle"], safe=["us=50"])
    result = world.search()
    assert world.judged("certify") == ["us=10 subtle", "us=50"]
    assert (result.speedup, result.strategy) == (2.0, "safe")


@pytest.mark.parametrize(
    ("device", "text", "races"), [("cuda", "us=99", 1), ("cuda", "us=300", 0), ("cpu", "us=300", 1)]
)
def test_no_clear_gain_keeps_the_baseline_and_exports_nothing(world, device, text, races):
    world.target = replace(world.target, device=device)
    world.offer(a=[text])
    result = world.search()
    assert (result.status, result.speedup, result.kernel, result.certificate) == ("kept_baseline", 1.0, None, None)
    assert len(world.judged("certify")) == races
    assert not (world.folder / "kernel.py").exists()


def test_only_wrong_kernels_is_a_failure_with_the_cause(world):
    world.offer(a=["us=10 wrong"])
    result = world.search()
    assert (result.status, result.speedup) == ("failed", None)
    assert "row 3 is off by 7" in result.reason


def test_an_untraceable_task_says_why(world, monkeypatch):
    def refuse(*given, **training):
        raise Untraceable("it branches on a value")

    monkeypatch.setattr(compiler, "trace", refuse)
    result = world.search()
    assert result.status == "failed"
    assert "it branches on a value" in result.reason


def test_a_degenerate_task_is_not_searched(world):
    world.offer(a=["us=10"])
    world.degenerate = True
    result = world.search()
    assert (result.status, result.speedup, world.calls) == ("degenerate", None, [])


def test_a_second_run_starts_from_the_best_kernel(world):
    world.offer(a=["us=50", "us=20"])
    world.search()
    world.calls.clear()
    world.offer(a=["us=50", "us=19.9"])
    result = world.search()

    assert world.calls[0] == ("measure", "us=20", True)
    assert (result.origin, result.speedup, result.measurements) == ("memory", 5.0, 3)
    assert len(list(world.memory.measurements())) == 3 + 4


def test_a_crash_resumes_without_measuring_anything_twice(world):
    def crash_on_the_third():
        if len(world.calls) == 2:
            raise MemoryError

    world.offer(a=["us=50", "us=40", "us=25"])
    world.before_verdict = crash_on_the_third
    with pytest.raises(MemoryError):
        world.search()
    world.before_verdict = lambda: None
    result = world.search()

    assert world.judged("measure") == ["us=50", "us=40", "us=25"]
    assert (result.speedup, result.measurements) == (4.0, 3)
    assert [event.resumed for event in world.events("run_started")] == [False, True]


def test_ctrl_c_keeps_the_best_so_far_and_the_same_command_goes_on(world):
    world.offer(a=["us=50", "us=40", "us=25"])
    world.before_verdict = lambda: len(world.calls) == 1 and os.kill(os.getpid(), signal.SIGINT)
    stopped = world.search()
    assert (stopped.status, stopped.speedup, stopped.stop_reason) == ("improved", 2.5, "interrupted")
    assert Path(stopped.kernel).read_text() == "us=40"

    assert world.search().speedup == 4.0
    assert world.judged("measure") == ["us=50", "us=40", "us=25"]


def test_one_ctrl_c_may_arrive_twice_but_a_later_one_exits(monkeypatch):
    pressed = threading.Event()
    with deferred_interrupt(pressed):
        monkeypatch.setattr("hotloop.agents.search.control.ECHO_S", 60)
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)
        assert pressed.is_set()
        monkeypatch.setattr("hotloop.agents.search.control.ECHO_S", 0)
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize(("device", "early"), [("cuda", ["us=50", "us=40"]), ("cpu", [])])
def test_seeds_compile_during_the_baselines_only_on_a_gpu(world, device, early):
    world.target = replace(world.target, device=device)
    world.offer(a=["us=50", "us=40"])
    assert world.search(max_time=1e-6).measurements == 0
    assert world.compiled == early


def test_gpu_seconds_add_up_over_resumes(world):
    world.offer(a=["us=50", "us=40", "us=25"])
    for _ in range(2):
        result = world.search(max_gpu_time=2)
        assert (result.speedup, result.stop_reason, result.measurements) == (2.5, "max_gpu_time", 2)
    assert world.search(max_gpu_time=60).speedup == 4.0


def test_the_baselines_are_outside_the_gpu_budget(world):
    def open_slowly(*args, **kwargs):
        world.gpu_seconds += 30.0
        return opened(*args, **kwargs)

    opened, world.open = world.open, open_slowly
    world.offer(a=["us=50", "us=40", "us=25"])
    result = world.search(max_gpu_time=2)
    assert (result.measurements, result.gpu_s) == (2, 33.0)


def test_a_spent_clock_keeps_the_baseline(world):
    world.offer(a=["us=50"])
    result = world.search(max_time=1e-6)
    assert (result.status, result.stop_reason, world.calls) == ("kept_baseline", "max_time", [])


def test_tuning_beats_the_seed_and_never_repeats_a_setting(world):
    def behaviour(knobs):
        distance = abs(knobs["tile"].bit_length() - 8) + abs(knobs["warps"].bit_length() - 3)
        return "illegal" if knobs["tile"] == 512 else f"us={20 + 10 * distance} {knobs['tile']} {knobs['warps']}"

    space = {"tile": (16, 32, 64, 128, 256, 512), "warps": (1, 2, 4, 8), "idle": ("a", "b", "c")}
    world.strategies = [Strategy("rows", "", space, ({"tile": 16, "warps": 1, "idle": "a"},))]
    world.behaviour = behaviour
    result = world.search(effort="normal")

    measured = world.judged("measure")
    assert result.time_us <= 30
    assert len(measured) == len(set(measured)) > 8
    assert world.judged("verify") == [measured[0]]
    assert world.events("candidate_dropped") == []


def test_tuning_finds_a_narrow_peak_beside_the_seed(world):
    def behaviour(knobs):
        steps = sum(abs(value - 3) for value in knobs.values())
        return f"us={[50, 40][steps] if steps < 2 else 90} {sorted(knobs.items())}"

    names = [f"knob{number}" for number in range(10)]
    world.strategies = [Strategy("rows", "", dict.fromkeys(names, tuple(range(7))), (dict.fromkeys(names, 3),))]
    world.behaviour = behaviour
    assert world.search(effort="normal").time_us == 40


def test_a_strategy_that_fails_the_full_cases_is_not_tuned(world):
    world.strategies = [Strategy(way, "", {"tile": (1, 2, 3)}, ({"tile": 1, "way": way},)) for way in ("bad", "good")]
    world.behaviour = lambda knobs: (
        f"us={knobs['tile']} subtle" if knobs["way"] == "bad" else f"us={60 / knobs['tile']}"
    )
    assert world.search(effort="normal").speedup == 5.0
    assert [text for text in world.judged("measure") if "subtle" in text] == ["us=1 subtle"]


def test_two_runs_never_share_a_folder(world, monkeypatch):
    monkeypatch.setattr("hotloop.agents.search.folders.WAIT_S", 0)
    with own_folder(world.folder), pytest.raises(TaskError, match="another hotloop process"):
        world.search()


def test_langsmith_stays_off_whatever_the_environment_says(world, server, monkeypatch):
    from langsmith.utils import get_env_var, tracing_is_enabled

    monkeypatch.setenv("LANGSMITH_TRACING", "true")
    monkeypatch.setenv("LANGSMITH_ENDPOINT", server.url)
    get_env_var.cache_clear()
    assert tracing_is_enabled()
    seen = []
    world.offer(a=["us=50"])
    world.before_verdict = lambda: seen.append(tracing_is_enabled())
    world.search()
    get_env_var.cache_clear()
    assert seen == [False, False]


def test_only_the_latest_checkpoint_is_kept(world):
    world.offer(a=["us=50", "us=40", "us=25"])
    world.search(max_gpu_time=2)
    with closing(sqlite3.connect(world.folder / "checkpoints.sqlite")) as db:
        assert db.execute("SELECT count(*) FROM checkpoints").fetchone() == (1,)
