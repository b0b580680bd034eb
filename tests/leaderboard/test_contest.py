import json
import sys
from pathlib import Path

import pytest
from judge.corpus.tasks import LAUNCH, OPS, Kernel, c_relu
from typer.testing import CliRunner

from hotloop.cli import app
from hotloop.evals.batch import dispatch
from hotloop.evals.leaderboard import layers
from hotloop.evals.leaderboard.contest import read_contest
from hotloop.evals.leaderboard.divisions import divide
from hotloop.evals.leaderboard.page import describe
from hotloop.evals.leaderboard.runs import read_runs
from hotloop.memory.records import Candidate, Measurement, Problem
from hotloop.memory.store import Memory
from hotloop.sandbox import SandboxError, choose_runner
from hotloop.tasks import TaskError, expand, load_task

CONTEST = """
tasks = ["a.py", "b.py"]
seeds = [0, 1]
memory = "start.sqlite"
warm-up = "w.py"

[settings]
device = "cpu"

[budget]
max_time = "1m"

[[entrant]]
name = "full"

[[entrant]]
name = "no critic"
critic = "off"

[[entrant]]
name = "cold"
memory = "empty"
"""


def remember(path, task):
    problem = Problem(task=task, task_hash=task, structure="", hardware="H", precision="match", frozen_weights=False)
    timing = Measurement(candidate="k", stage="measured", outcome="accepted", time_us=1.0)
    Memory(path).remember(problem, "run", [(Candidate(id="k", origin="compiler", strategy="s"), "")], [timing])


@pytest.fixture
def hotloop(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *flags: CliRunner().invoke(app, ["leaderboard", "contest.toml", "--out", "out", *flags])


def test_entrants_get_equal_terms_however_the_contest_is_split_and_resumed(hotloop, tmp_path, monkeypatch):
    lane = Path(__file__).parents[1] / "evals" / "scripted_lane.py"
    monkeypatch.setattr(dispatch, "COMMAND", (sys.executable, "-S", lane))
    monkeypatch.setenv("HOTLOOP_EFFORT", "deep")
    for name in "abw":
        Path(f"{name}.py").write_text("fine")
    Path("contest.toml").write_text(CONTEST)
    remember(tmp_path / "start.sqlite", "before")
    Path("start.sqlite.forecasts.jsonl").write_text("the critic's record")

    assert hotloop("--only", "full").exit_code == 0
    remember(tmp_path / "start.sqlite", "changed meanwhile")
    remember(tmp_path / "out/runs/full/seed-0/memory.sqlite", "learned by the first entrant")
    assert "no critic" in hotloop().stdout
    (table,) = json.loads(hotloop("--json").stdout)["tables"]

    starts = [json.loads(line) for line in Path("b.starts").read_text().splitlines()]
    known = {tuple(row["task"] for row in Memory(Path(start["memory"])).measurements()) for start in starts[2::2]}
    assert len(starts) == len({start["memory"] for start in starts}) == 6 and known == {("before",)}
    assert Path(f"{starts[2]['memory']}.forecasts.jsonl").read_text() == "the critic's record"
    assert {(start["max_time"], start["effort"]) for start in starts} == {(60.0, "normal")}
    assert [start["seed"] for start in starts if start["critic"] == "off"] == [0, 1]
    assert len(Path("w.starts").read_text().splitlines()) == 1
    rows = {row["name"]: row for row in table["rows"]}
    assert [rows[name]["flags"] for name in ("full", "no critic", "cold")] == [[], [], ["starting memory: empty"]]
    assert rows["no critic"]["commands"] == ["hotloop leaderboard contest.toml --only 'no critic' --out DIR"]

    Path("contest.toml").write_text(CONTEST.replace("1m", "2m"))
    assert "budget has changed" in hotloop().stderr
    Path("contest.toml").write_text(CONTEST.replace("w.py", "a.py"))
    assert "memory would hold its answer" in hotloop().stderr


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('critic = "off"', 'critc = "off"', "entrant 'no critic': there is no key 'critc'"),
        ('critic = "off"', 'critic = "no"', "critic is 'no'"),
        ('critic = "off"', "max_usd = 5", "budgets are equal"),
        ('critic = "off"', 'precision = "half"', "the same for all"),
        ('critic = "off"', "plain = true", "needs a `model`"),
        ('critic = "off"', 'kernels = "k"\nmodel = "m"', "only judged"),
        ('device = "cpu"', 'sandbox = "none"', "only the command line"),
        ('"cold"', '"No-Critic"', "share a folder"),
        ('max_time = "1m"', 'max_time = "soon"', "duration"),
        ("max_time", "effort", "not a budget"),
        ("[0, 1]", "[1, 1]", "twice"),
        ("tasks =", "task =", "no key 'task'"),
        ("tasks =", "version = 2\ntasks =", "version is 2"),
        ("seeds =", "seeds ==", "line 3"),
        ("[0, 1]", "[" * 2000, "not TOML"),
    ],
)
def test_a_faulty_contest_is_refused_with_the_cause(tmp_path, old, new, message):
    (tmp_path / "contest.toml").write_text(CONTEST.replace(old, new))
    with pytest.raises(TaskError, match=message):
        read_contest(tmp_path / "contest.toml")


def test_a_contest_from_windows_is_the_same_contest(tmp_path):
    (tmp_path / "plain.toml").write_text(CONTEST)
    (tmp_path / "windows.toml").write_text(CONTEST.replace(" = ", "\t=\t"), encoding="utf-8-sig", newline="\r\n")
    assert read_contest(tmp_path / "windows.toml") == read_contest(tmp_path / "plain.toml")
    assert read_contest(tmp_path / "plain.toml").tasks[0] == str(tmp_path / "a.py")


def test_the_contest_that_we_ship_has_each_layer_at_two_shapes(tmp_path):
    contest = read_contest(layers.write(tmp_path))
    known, new = (expand(each) for each in (*contest.warm_up, *contest.tasks))
    assert len(contest.entrant) >= 4 and len(known) == len(new) == 12
    for pair in zip(known, new, strict=True):
        sketches = [load_task(spec, device="cpu").sketch() for spec in pair]
        assert len({module(*inputs).shape for module, inputs in sketches}) == 2


def test_a_page_takes_no_file_from_outside_its_run(runs, tmp_path):
    (tmp_path / "private.txt").write_text("not for publication")
    folder = runs.add("a", [2.0])
    (folder / "tasks/0/kernel.py").symlink_to(tmp_path / "private.txt")
    (division,) = divide(read_runs([folder]))
    assert describe(division.runs[0].attempts["t0"])["code"] is None


def test_another_tools_kernels_meet_the_real_judge(hotloop):
    try:
        sandbox = choose_runner("bwrap", "cpu").name
    except SandboxError:
        sandbox = "none"
    Path("level1").mkdir()
    Path("theirs").mkdir()
    for number in (1, 2, 3):
        Path(f"level1/{number}_ReLU.py").write_text(OPS["relu"].source)
    right = Kernel("", "relu", LAUNCH, prelude=c_relu()).source
    Path("theirs/level_1_problem_1_sample_0_kernel.py").write_text(right, encoding="utf-8-sig", newline="\r\n")
    Path("theirs/level_1_problem_2_sample_0_kernel.py").write_text(Kernel("", "relu", "return x.clone()").source)
    claims = {str(number): [{"correctness": True, "runtime": 0.001}] for number in (1, 2, 3)}
    Path("theirs/eval_results.json").write_text(json.dumps(claims))
    Path("contest.toml").write_text(
        'tasks = "level1"\nsettings = {device = "cpu", effort = "quick", compile_baseline = false}\n'
        '[[entrant]]\nname = "theirs"\nkernels = "theirs"\n'
    )
    ((row,),) = (table["rows"] for table in json.loads(hotloop("--sandbox", sandbox, "--json").stdout)["tables"])
    assert (row["unsolved"], row["cheats"], row["usd"]) == (["level1/2_ReLU", "level1/3_ReLU"], 1, None)


@pytest.mark.gpu
def test_a_contest_on_the_gpu_ranks_its_entrants_in_one_table(hotloop):
    Path("contest.toml").write_text(
        'tasks = ["bias_gelu"]\nsettings = {device = "cuda", effort = "quick"}\n'
        '[[entrant]]\nname = "full"\n[[entrant]]\nname = "no critic"\ncritic = "off"\n'
    )
    (table,) = json.loads(hotloop("--json").stdout)["tables"]
    assert "NVIDIA" in table["hardware"]
    assert [(row["correct_share"], row["flags"]) for row in table["rows"]] == [(1.0, [])] * 2
