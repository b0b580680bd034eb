import csv
import json

import pytest

from hotloop.agents.search.options import Options
from hotloop.agents.search.result import Result
from hotloop.evals.batch import reports
from hotloop.evals.batch.jobs import Job
from hotloop.evals.batch.reports import score


def result(status, task="t", **fields):
    return Result(task=task, status=status, stop_reason="finished", **fields)


def write(folder, *results):
    return reports.write(folder, {Job("", each.task, each.task): each for each in results}, Options(), 1.0, False)


def test_losses_count_as_one_and_degenerate_tasks_not_at_all():
    figures = score(
        [
            result("improved", speedup=2.0, speedup_eager=9.0, speedup_compile=4.0),
            result("improved", speedup=8.0, speedup_eager=9.0, speedup_compile=64.0, algebraic=True),
            result("kept_baseline", speedup=1.0),
            result("failed"),
            result("degenerate"),
        ]
    )
    means = [figures[f"geomean{kind}"] for kind in ("", "_eager", "_compile", "_without_algebraic")]
    assert means == pytest.approx([2.0, 3.0, 4.0, 2**0.25])
    assert figures["fast_p"] == {"0.0": 0.75, "0.5": 0.75, "0.8": 0.75, "1.0": 0.5, "1.5": 0.5, "2.0": 0.25}


def test_there_is_no_mean_over_a_baseline_that_never_ran():
    assert score([result("improved", speedup=2.0, baselines_us={"eager": 1.0})])["geomean_compile"] is None


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", ' =A1,"x"\ny'])
def test_text_in_the_csv_is_never_a_formula(tmp_path, text):
    write(tmp_path, result("failed", task=text, reason=text, fallback_ops=[text]))
    with (tmp_path / "results.csv").open(newline="") as file:
        (row,) = csv.DictReader(file)
    assert row["task"] == row["reason"] == row["fallback_ops"] == f"'{text}"
    assert json.loads((tmp_path / "results.json").read_text())["tasks"][0]["task"] == text


def test_kernelbench_gets_a_folder_a_level_in_milliseconds_joined_by_number(tmp_path):
    kernel = tmp_path / "kernel.py"
    kernel.write_text("class ModelNew: ...")
    write(
        tmp_path,
        result("improved", "level1/12_B", time_us=500.0, kernel=str(kernel), baselines_us={"eager": 2000.0}),
        result("failed", "level1/3_A"),
        result("kept_baseline", "level2/12_C", time_us=900.0, baselines_us={"eager": 100.0}),
        result("failed", "mine/4_D"),
    )
    runs = tmp_path / "kernelbench"
    evaluations = json.loads((runs / "level1" / "eval_results.json").read_text())
    assert {key: (row["correctness"], row["runtime"]) for key, (row,) in evaluations.items()} == {
        "12": (True, 0.5),
        "3": (False, -1.0),
    }
    eager = json.loads((runs / "baseline_time_torch.json").read_text())
    assert {name: row["mean"] for name, row in eager["level1"].items()} == {"12_B.py": 2.0, "3_A.py": -1.0}
    assert [path.relative_to(runs).as_posix() for path in runs.rglob("*.py")] == [
        "level1/level_1_problem_12_sample_0_kernel.py"
    ]
