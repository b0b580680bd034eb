import csv
import json
import shutil
import sys
from pathlib import Path

import pytest

from hotloop.agents.search.options import Options
from hotloop.evals.batch import dispatch, driver
from hotloop.evals.batch.driver import run_batch
from hotloop.evals.batch.jobs import list_jobs
from hotloop.evals.benchmarks import study
from hotloop.tasks import TaskError


class Suite:
    def __init__(self, folder):
        self.tasks, self.out = folder / "suite", folder / "out"
        self.tasks.mkdir()

    def write(self, **fates):
        for name, fate in fates.items():
            (self.tasks / f"{name}.py").write_text(fate)

    def run(self, options=None, **layout):
        jobs = list_jobs(sorted(map(str, self.tasks.glob("*.py"))), (), (), None)
        self.summary = run_batch(jobs, options or Options(device="cpu"), self.out, **layout)
        return {row["task"].removeprefix("suite/"): row for row in self.summary["tasks"]}

    def starts(self, name):
        return [json.loads(line) for line in (self.tasks / f"{name}.starts").read_text().splitlines()]


@pytest.fixture
def suite(tmp_path, monkeypatch):
    monkeypatch.setattr(dispatch, "COMMAND", (sys.executable, "-S", Path(__file__).with_name("scripted_lane.py")))
    return Suite(tmp_path)


@pytest.fixture
def four_gpus(monkeypatch):
    monkeypatch.setattr(driver, "choose_device", lambda wanted: "cuda")
    monkeypatch.setattr("torch.cuda.device_count", lambda: 4)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")


def test_a_task_that_dies_hangs_or_poisons_its_process_costs_only_itself(suite):
    suite.write(a="fine", b="dies", c="hangs", d="poisons", e="fine", f="fine")
    rows = suite.run(task_timeout_s=3)

    assert [row["stop_reason"] for row in rows.values()] == ["finished", "crash", "timeout"] + 3 * ["finished"]
    assert "status 7" in rows["b"]["reason"]
    assert suite.starts("d")[0]["pid"] != suite.starts("e")[0]["pid"] == suite.starts("f")[0]["pid"]
    assert suite.summary["geomean"] == pytest.approx(2 ** (4 / 6))


def test_a_task_that_a_neighbour_may_have_harmed_runs_again_alone(suite, four_gpus):
    suite.write(a="crowded", b="dies_once", c="dies", d="fine")
    rows = suite.run(gpus=[0], lanes_per_gpu=2)
    assert [row["status"] for row in rows.values()] == ["improved", "improved", "failed", "improved"]
    assert [len(suite.starts(name)) for name in "abcd"] == [2, 2, 2, 1]
    assert len((suite.out / "journal.jsonl").read_text().splitlines()) == 4


def test_gpus_are_counted_among_the_visible_ones(suite, four_gpus):
    suite.write(**dict.fromkeys("abcdefgh", "slow"))
    suite.run(gpus=[1, 3], lanes_per_gpu=1)
    assert {suite.starts(name)[0]["gpu"] for name in "abcdefgh"} == {"5", "7"}
    with pytest.raises(TaskError, match="no GPU 4"):
        suite.run(gpus=[4])


def test_a_batch_takes_every_gpu_unless_told(suite, four_gpus):
    suite.write(**dict.fromkeys("abcd", "meets"))
    suite.run(task_timeout_s=60)
    assert {suite.starts(name)[0]["gpu"] for name in "abcd"} == {"4", "5", "6", "7"}


def test_a_resume_from_any_cut_of_the_journal_counts_each_task_once(suite):
    suite.write(a="fine", b="fine", c="fine")
    suite.run()
    journal = suite.out / "journal.jsonl"
    whole = journal.read_bytes()
    first_end = whole.index(b"\n")
    for cut in (0, 9, first_end, first_end + 1, len(whole) - 1, len(whole)):
        journal.write_bytes(whole[:cut])
        before = sum(len(suite.starts(name)) for name in "abc")
        assert list(suite.run()) == ["a", "b", "c"]
        assert sum(len(suite.starts(name)) for name in "abc") - before == 3 - whole[:cut].count(b"\n")
        assert [json.loads(line)["result"]["task"][-1] for line in journal.read_text().splitlines()] == list("abc")


def test_an_edited_task_runs_again(suite):
    suite.write(a="dies", b="fine")
    suite.run()
    suite.write(a="fine")
    assert [row["status"] for row in suite.run().values()] == ["improved", "improved"]
    assert len(suite.starts("b")) == 1


def test_budgets_are_shared_and_a_larger_one_goes_on(suite):
    suite.write(a="costly", b="fine")
    for dollars in (3, 3, 5):
        suite.run(Options(device="cpu", max_usd=dollars, max_tokens=1001, max_time=600))
    assert [(start["max_usd"], start["max_tokens"]) for start in suite.starts("a")] == [(1.5, 500), (2.5, 500)]
    (other,) = suite.starts("b")
    assert suite.starts("a")[0]["max_time"] <= 300 < other["max_time"]


def test_tasks_that_the_clock_left_out_are_pending_not_scored(suite):
    suite.write(a="fine")
    assert suite.run(Options(device="cpu", max_time=1e-9)) == {}
    assert (suite.summary["pending"], suite.summary["geomean"]) == (["suite/a"], None)


def test_other_settings_never_share_a_folder(suite):
    suite.write(a="fine")
    suite.run()
    with pytest.raises(TaskError, match="precision match, not half"):
        suite.run(Options(device="cpu", precision="half"))


def test_filters_and_shards(suite):
    suite.write(**dict.fromkeys(["1_Matmul", "2_Conv", "12_Conv_ReLU", "20_Pool", "21_Sum"], ""))

    def names(only=(), skip=(), shard=None):
        files = sorted(map(str, suite.tasks.glob("*.py")))
        return {job.name.removeprefix("suite/") for job in list_jobs(files + files, only, skip, shard)}

    assert names(only=["1,2"]) == {"1_Matmul", "2_Conv"}
    assert names(only=["*conv*"], skip=["suite/2"]) == {"12_Conv_ReLU"}
    assert names(shard="1/2") | names(shard="2/2") == names()
    assert (len(names(shard="1/2")), len(names(shard="2/2"))) == (3, 2)
    for bad in ({"shard": "0/2"}, {"shard": "3/2"}, {"only": ["nothing"]}):
        with pytest.raises(TaskError):
            names(**bad)


def test_every_task_asks_in_one_call_and_only_those_with_a_reply_go_on(suite):
    suite.write(a="asks", b="asks")
    assert [row["stop_reason"] for row in suite.run().values()] == ["awaiting_replies"] * 2
    (suite.tasks / "b.reply.md").write_text("a plan")
    assert [row["stop_reason"] for row in suite.run().values()] == ["awaiting_replies", "finished"]
    assert [len(suite.starts(name)) for name in "ab"] == [1, 2]


def test_a_batch_that_was_cut_off_gives_its_rows_and_resumes_from_its_journal_alone(suite, tmp_path):
    suite.write(**{"1_a": "slow", "2_b": "dies", "10_c": "slow"})
    suite.run()
    journal = (suite.out / "journal.jsonl").read_bytes()
    (moved := tmp_path / "elsewhere").mkdir()
    shutil.copy(suite.out / "batch.json", moved)
    (moved / "journal.jsonl").write_bytes(journal[:-20])

    def rows():
        return list(csv.DictReader(study.rows(study.finished(moved)).splitlines()))

    assert [(row["task"], row["speedup"]) for row in rows()] == [("suite/1_a", "2.0"), ("suite/10_c", "2.0")]
    first_s = sum(float(row["wall_s"]) for row in rows())
    assert 0.6 <= first_s <= suite.summary["seconds"] + 0.01
    suite.out = moved
    suite.run()
    assert [len(suite.starts(name)) for name in ("1_a", "2_b", "10_c")] == [1, 2, 1]
    assert [row["status"] for row in rows()] == ["improved", "failed", "improved"]
    assert f"geomean {4 ** (1 / 3):.3f}" in next(study.means(study.finished(moved)))
