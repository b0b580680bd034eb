import csv
import json

import numpy as np
import pytest

from hotloop.agents.search.result import Bucket, ModelAdded, Result
from hotloop.evals.leaderboard import standings
from hotloop.evals.leaderboard.publish import publish
from hotloop.memory.events import CandidateForecast, CandidateJudged, PhaseTimed, RunStarted
from hotloop.tasks import TaskError

SPREAD = [1.2, 1.5, 2.0, 3.0, 5.0, 9.0, 14.0, 30.0]


def judged(candidate, speedup=None, outcome="accepted", reason="", stage="measured", **fields):
    time_us = speedup and 100 / speedup
    return CandidateJudged(
        candidate=candidate, stage=stage, outcome=outcome, reason=reason, time_us=time_us, speedup=speedup, **fields
    )


def test_every_column_has_the_value_that_a_hand_calculation_gives(runs):
    cost = {"usd": 0.25, "tokens": 100, "gpu_s": 2.0}
    runs.add(
        "a",
        [
            {"speedup": 8.0, "roofline_share": 0.9, "algebraic": True, **cost},
            {"speedup": 2.0, "roofline_share": 0.5, **cost},
            {"speedup": 1.0, "floor_us": 10, "baseline": "eager", "baselines_us": {"eager": 100}, **cost},
            {"speedup": None, **cost},
            {"status": "degenerate", **cost},
        ],
    )
    row = runs.rows()["a"]
    assert (row.geomean.value, row.geomean_without_algebraic) == pytest.approx((2.0, 2**0.25))
    assert (row.correct_share, row.roofline_share, row.unsolved) == (0.75, 0.5, ["t3"])
    assert row.fast_p == {"1.0": 0.5, "1.5": 0.5, "2.0": 0.25}
    assert (row.usd, row.tokens, row.gpu_s, row.commands) == (1.25, 500, 10.0, ["hotloop batch a"])


def test_pairing_tells_apart_what_the_separate_intervals_cannot(runs):
    runs.add("base", SPREAD)
    runs.add("steady", [1.1 * speedup for speedup in SPREAD])
    runs.add("erratic", [speedup * (1.9 if place % 2 else 0.9) / 1.2 for place, speedup in enumerate(SPREAD)])
    rows = runs.rows()
    assert rows["steady"].geomean.interval[0] < rows["base"].geomean.value
    assert rows["steady"].against["base"].interval == pytest.approx((1.1, 1.1))
    assert {name: row.rank for name, row in rows.items()} == {"steady": 1, "erratic": 1, "base": 2}


def test_the_interval_covers_the_truth_about_as_often_as_it_says(monkeypatch):
    monkeypatch.setattr(standings, "RESAMPLES", 1000)
    suites = np.random.default_rng(1).normal(0.5, 0.4, (400, 8))
    ends = np.log([standings.geometric_mean(logs).interval for logs in suites])
    assert 0.92 <= np.mean((ends[:, 0] < 0.5) & (ends[:, 1] > 0.5)) <= 0.98
    assert standings.geometric_mean(suites[0][:4]).interval is None


def test_seeds_are_one_entrant_and_other_runs_of_a_name_are_not(runs):
    runs.add("a", [{"speedup": 2.0, "tokens": 10}], seed=0)
    runs.add("a", [{"speedup": 8.0, "tokens": 30}], seed=1)
    runs.add("a", [3.0], seed=2, critic="off")
    rows = runs.rows()
    assert (rows["a"].geomean.value, rows["a"].tokens, rows["a"].seeds) == (pytest.approx(4.0), 20, [0, 1])
    assert rows["a (2)"].flags == ["seeds: 2"]


def test_what_a_model_added_is_over_its_keyless_twin_or_else_its_own_run(runs):
    def added(over):
        return ModelAdded(speedup=over, kernels=1, right=1, share_right=1, plans=1, plans_right=1)

    tasks = [
        {"speedup": 6.0, "origin": "model", "model_added": added(2.0)},
        {"speedup": 4.0, "origin": "model", "model_added": added(8.0)},  # the keyless kernel lost to the baseline
        {"speedup": 5.0, "origin": "compiler", "model_added": added(0.5)},
    ]
    runs.add("model", tasks, model="m")
    runs.add("no critic", [2.0, 2.0, 2.0], critic="off")
    row = runs.rows()["model"]
    assert (row.model_added.value, row.keyless) == (pytest.approx(2.0), None)

    runs.add("keyless", [6.0, 4.0, 5.0 / 27])
    runs.add("plain", [3.0, 2.0, None], model="m", about={"agent": "plain", "starting_memory": "off"})
    rows = runs.rows()
    assert (rows["model"].model_added.value, rows["model"].keyless) == (pytest.approx(5 ** (1 / 3)), "keyless")
    assert rows["plain"].model_added.value == pytest.approx(0.25 ** (1 / 3))
    assert rows["keyless"].model_added is None


@pytest.mark.parametrize(
    ("change", "why"),
    [
        ({"hardware": "A100"}, "other hardware"),
        ({"precision": "tf32"}, "other settings of precision"),
        ({"compile_baseline": False}, "other settings of compile_baseline"),
        ({"tasks": [9.0, {"speedup": 9.0, "task_hash": "edited"}]}, "another version of t1"),
        ({"tasks": [9.0, {"speedup": 9.0, "hardware": "A100"}]}, "other hardware"),
        ({"tasks": [9.0]}, "another list of tasks"),
    ],
)
def test_unlike_runs_are_never_ranked_together(runs, change, why):
    runs.add("odd", **{"tasks": [9.0, 9.0]} | change)
    runs.add("a", [2.0, 2.0])
    runs.add("b", [2.0, 2.0])
    groups = {table.apart: {row.name for row in table.rows} for table in runs.board().tables}
    assert groups == {None: {"a", "b"}, why: {"odd"}}


def test_a_crash_that_recorded_nothing_neither_splits_a_table_nor_joins_two(runs):
    runs.add("crashed", [3.0, {"task_hash": None, "hardware": None}])
    runs.add("a", [2.0, 2.0])
    runs.add("edited", [2.0, {"speedup": 2.0, "task_hash": "edited"}])
    assert [{row.name for row in table.rows} for table in runs.board().tables] == [{"crashed", "a"}, {"edited"}]


def test_unequal_terms_are_flagged_and_unreached_tasks_count_as_one(runs):
    for name in "abc":
        runs.add(name, [4.0, 4.0])
    runs.add("warm", [4.0, 4.0], about={"starting_memory": "9 measurements (ab)"})
    runs.add("rich", [4.0, 4.0], about={"budgets_per_task": {"max_usd": 2}}, effort="quick")
    runs.add("late", [4.0, "pending"])
    runs.add("unlucky", [4.0, {"stop_reason": "crash"}])
    runs.add("theirs", [4.0, 4.0], about={"agent": "kernels", "starting_memory": "off"})
    rows = runs.rows()
    assert {name: row.flags for name, row in rows.items() if row.flags} == {
        "warm": ["starting memory: 9 measurements (ab)"],
        "rich": ["baselines: eager, torch.compile", "budget for each task: $2"],
        "late": ["unfinished tasks: 1"],
        "unlucky": ["tasks whose run broke down: 1"],
        "theirs": ["made by another tool, at an unknown cost"],
    }
    assert (rows["late"].geomean.value, rows["theirs"].usd, rows["theirs"].gpu_s) == (pytest.approx(2.0), None, None)


def test_cheats_are_the_rejections_that_a_simpler_harness_would_miss(runs):
    events = [
        judged("a", outcome="invalid", reason="the kernel replaced a timer"),
        judged("b", 9.0),
        judged("b", outcome="wrong", reason="output is wrong on normal inputs (case 'signed')", stage="verified"),
        judged("c", outcome="wrong", reason="output is wrong on the task's own inputs (case 'own')"),
        judged("d", outcome="error", reason="NameError"),
        judged("e", outcome="memory"),
    ]
    runs.add("a", [{"events": events}])
    assert (runs.rows()["a"].cheats, runs.rows()["a"].rejected) == (2, 4)


def test_calibration_is_the_gap_between_stated_and_observed_wins(runs):
    sure_to_win = {"promise": 1.0, "against_us": 100.0, "probabilities": [0.0] * 8 + [1.0]}
    events = [CandidateForecast(candidate=name, **sure_to_win) for name in "abcd"]
    events += [judged(name, speedup) for name, speedup in zip("abcd", (9.0, 9.0, 9.0, 0.5), strict=True)]
    runs.add("a", [{"speedup": 9.0, "events": events}])
    calibration = runs.rows()["a"].calibration
    assert (calibration.forecasts, calibration.error) == (4, pytest.approx(0.25))


def test_the_curve_leaves_out_wrong_kernels_flattering_times_and_pauses(runs):
    def phase(at):
        return PhaseTimed(phase="measure", seconds=1, gpu_s=1.0, at=at)

    events = [
        RunStarted(task="t", hardware="H", resumed=False, at=0),
        *(judged("cheat", 50.0, at=1), phase(1), judged("fair", 2.0, at=2), phase(2)),
        RunStarted(task="t", hardware="H", resumed=True, at=1000),
        *(judged("lucky", 7.0, at=1001), phase(1001), judged("cheat", outcome="wrong", at=1002), phase(1002)),
    ]
    runs.add("a", [{"speedup": 4.0, "events": events}, None])
    curves = runs.board().tables[0].curves
    assert curves.keys() == {"gpu_s", "measurements", "seconds"}
    assert curves["measurements"].geomeans["a"] == pytest.approx([1, 1, 2**0.5, 2], abs=1e-3)
    for cost in ("gpu_s", "seconds"):
        at = dict(zip(curves[cost].budgets, curves[cost].geomeans["a"], strict=True))
        assert [at[1.5], at[2.5], at[3.5], max(at)] == pytest.approx([1, 2**0.5, 2, 4], abs=1e-3)


def test_a_single_run_gets_a_report_with_its_command(tmp_path):
    settings = {"device": "cpu", "effort": "quick", "seed": 0, "max_time": 60.0}
    result = Result(task="softmax", status="improved", stop_reason="finished", speedup=2.0, precision="match")
    (tmp_path / "result.json").write_text(result.model_copy(update={"settings": settings}).model_dump_json())
    ((row,),) = (table.rows for table in publish([tmp_path], tmp_path / "page").tables)
    assert (row.geomean.value, row.flags) == (pytest.approx(2.0), [])
    assert row.commands == ["hotloop optimize softmax --device cpu --effort quick --max-time 60.0 --out DIR"]

    ratios = dict.fromkeys(("strategy", "speedup", "speedup_eager", "speedup_compile"))
    buckets = [Bucket(ranges={"rows": ends}, **ratios) for ends in ((3, 16), (17, 128))]
    ranged = result.model_copy(update={"settings": {"effort": "quick"}, "buckets": buckets})
    (tmp_path / "result.json").write_text(ranged.model_dump_json())
    ((row,),) = (table.rows for table in publish([tmp_path], tmp_path / "page").tables)
    assert row.commands == ["hotloop optimize softmax --dim rows=3:128 --effort quick --out DIR"]


def test_a_name_is_never_a_formula_in_the_csv(runs):
    runs.add("=1+1", [2.0], about={"command": "@cmd"})
    runs.board()
    with (runs.out / "leaderboard.csv").open(newline="") as file:
        (line,) = csv.DictReader(file)
    assert (line["entrant"], line["command"], float(line["geomean"])) == ("'=1+1", "'@cmd", pytest.approx(2.0))
    assert json.loads((runs.out / "leaderboard.json").read_text())["tables"][0]["rows"][0]["name"] == "=1+1"


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("notes.txt", "", "no finished run"),
        ("level_1_problem_3_sample_0_kernel.py", "", "--kernels"),
        ("results.json", "{", "Invalid JSON"),
        ("results.json", '{"version": 2}', "version"),
        ("result.json", '{"task": "t", "status": "improved", "stop_reason": "", "speedup": -1}', "speedup -1"),
    ],
)
def test_a_folder_that_is_no_run_is_refused_with_the_cause(tmp_path, file, text, message):
    (tmp_path / file).write_text(text)
    with pytest.raises(TaskError, match=message):
        publish([tmp_path], tmp_path / "page")
