import json
import math
import sqlite3
import subprocess
import sys

import pytest

from hotloop.evals.benchmarks.lookup_bench import fill, look_up
from hotloop.memory import schema
from hotloop.memory.records import Candidate, Measurement, Outline, Overlap, Problem
from hotloop.memory.store import Memory
from hotloop.tasks import TaskError

PROBLEM = Problem(task="t'; --", task_hash="h", structure="s", hardware="H100", precision="match", frozen_weights=False)


def remember(memory, name, time_us, stage="measured", outcome="accepted", run="r", problem=PROBLEM):
    candidate = Candidate(id=name, origin="compiler", strategy="rows", moves=["split"], features={"flops": 8.0})
    measurement = Measurement(candidate=name, stage=stage, outcome=outcome, reason="secret", time_us=time_us)
    memory.remember(problem, run, [(candidate, f"secret source of {name}")], [measurement])


@pytest.fixture
def memory(tmp_path):
    return Memory(tmp_path / "memory.sqlite")


def test_the_best_is_the_fastest_proven_kernel_that_still_stands(memory):
    assert memory.best(PROBLEM) is None
    remember(memory, "timed", 5.0)
    assert memory.best(PROBLEM)[1] == "secret source of timed"
    remember(memory, "slow", 30.0, "certified")
    remember(memory, "fast", 10.0, "certified")
    remember(memory, "fast", None, outcome="memory", run="crowded")
    assert memory.best(PROBLEM)[0].id == "fast"
    remember(memory, "fast", None, "certified", "wrong", run="later")
    assert memory.best(PROBLEM)[0].id == "slow"


def test_timing_a_proven_kernel_again_leaves_it_proven(memory):
    remember(memory, "proven", 10.0, "certified")
    remember(memory, "proven", 10.0, run="later")
    remember(memory, "timed", 5.0, run="later")
    assert memory.best(PROBLEM)[0].id == "proven"


@pytest.mark.parametrize(
    "change", [{"task_hash": "x"}, {"hardware": "A100"}, {"precision": "half"}, {"frozen_weights": True}]
)
def test_a_kernel_is_tied_to_its_problem(memory, change):
    remember(memory, "a", 5.0)
    assert memory.best(PROBLEM.model_copy(update=change)) is None


def test_exported_rows_hold_moves_and_times_but_no_source(memory):
    remember(memory, "a", 5.0)
    remember(memory, "a", 5.0)
    remember(memory, "b", 9.0, problem=PROBLEM.model_copy(update={"hardware": "Xeon"}))
    (row,) = memory.measurements("h100")
    assert (row["moves"], row["features"], row["time_us"], row["task"]) == (["split"], {"flops": 8.0}, 5.0, "t'; --")
    assert "secret" not in json.dumps(row)


def test_times_as_cuda_graphs_are_not_among_those_of_the_plain_name(memory):
    remember(memory, "plain", 5.0)
    remember(memory, "graphed", 1.0, problem=PROBLEM.model_copy(update={"hardware": "H100, as CUDA graphs"}))
    assert [row["candidate"] for row in memory.measurements("H100", latest=1, exact=True)] == ["plain"]
    assert [row["candidate"] for row in memory.measurements("H100")] == ["plain", "graphed"]


def test_an_infinite_feature_survives(memory):
    candidate = Candidate(id="a", origin="compiler", strategy="s", features={"intensity": math.inf})
    timed = Measurement(candidate="a", stage="measured", outcome="accepted", time_us=1.0)
    memory.remember(PROBLEM, "r", [(candidate, "")], [timed])
    assert memory.best(PROBLEM)[0] == candidate


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("PRAGMA user_version = 99", "version 99"),
        ("CREATE TABLE mine (x)", "another program"),
        ("PRAGMA user_version = 1", "another program"),
        ("PRAGMA user_version = 2", "another program"),
        (None, "not a database"),
    ],
)
def test_a_foreign_file_is_refused_and_left_alone(tmp_path, script, cause):
    path = tmp_path / "other"
    if script:
        sqlite3.connect(path, isolation_level=None).execute(script).connection.close()
    else:
        path.write_text("my notes " * 100)
    before = path.read_bytes()
    with pytest.raises(TaskError, match=cause):
        Memory(path)
    assert path.read_bytes() == before
    assert list(tmp_path.iterdir()) == [path]


def test_a_refusal_removes_only_a_lock_that_it_made(tmp_path):
    for name in ("alone", "locked"):
        (tmp_path / name).mkdir()
    (tmp_path / "locked.lock").touch()
    for name in ("alone", "locked"):
        with pytest.raises(TaskError, match="unable to open"):
            Memory(tmp_path / name)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["alone", "locked", "locked.lock"]


def test_one_passed_case_does_not_clear_a_kernel_that_failed_them_all(memory):
    remember(memory, "a", None, "verified", "wrong")
    remember(memory, "a", 5.0, run="later")
    assert (memory.best(PROBLEM), memory.failure(PROBLEM, "a").stage) == (None, "verified")
    remember(memory, "a", 5.0, "certified", run="later")
    assert (memory.best(PROBLEM)[0].id, memory.failure(PROBLEM, "a")) == ("a", None)


@pytest.mark.parametrize(
    ("outcomes", "ruled_out"),
    [
        (["wrong"], True),
        (["timeout"], False),
        (["timeout", "crash"], True),
        (["crash", "accepted", "crash"], False),
        (["memory", "memory"], False),
    ],
)
def test_a_fault_that_may_be_the_machines_gets_a_second_chance(memory, outcomes, ruled_out):
    for run, outcome in enumerate(outcomes):
        remember(memory, "a", None, outcome=outcome, run=str(run))
    assert bool(memory.failure(PROBLEM, "a")) == ruled_out
    assert memory.failure(PROBLEM.model_copy(update={"hardware": "A100"}), "a") is None


def like(name, sizes=(1024, 1024), skeleton="cuda f32 max sum", ops=("exp",), **change):
    outline = Outline(skeleton=skeleton, ops=ops, sizes=sizes)
    return PROBLEM.model_copy(update={"task": name, "task_hash": name, "outline": outline, **change})


def test_similar_problems_come_by_structure_size_and_hardware(memory):
    problems = [
        like("twice", (1024, 2048)),
        like("transposed", (512, 2048)),
        like("one op more", ops=("exp", "log"), structure="other"),
        like("other ops", ops=("abs",), structure="third"),
        like("elsewhere", hardware="A100"),
        like("on a CPU", skeleton="cpu f32 max sum", hardware="Xeon"),
        like("a scan", skeleton="cuda f32 scan-sum", structure="scan"),
    ]
    for problem in reversed(problems):
        remember(memory, "slow", 9.0, problem=problem)
        remember(memory, "fast", 3.0, problem=problem)
        remember(memory, "bad", None, outcome="wrong", problem=problem)
    found = memory.similar(like("new"), most=10)
    assert [each.problem for each in found] == problems[:5]
    assert [each.distance for each in found] == [1, 2, 8, 12, 16]
    assert [each.candidate.id for each in found[0].winners + found[0].failures] == ["fast", "slow", "bad"]


def test_untraced_tasks_are_not_alike(memory):
    remember(memory, "a", 5.0, problem=PROBLEM.model_copy(update={"structure": ""}))
    assert memory.similar(PROBLEM.model_copy(update={"structure": "", "task_hash": "other"})) == []


def test_the_work_of_a_look_up_does_not_grow_with_the_store(tmp_path, monkeypatch):
    """Counted in SQLite's own steps, which no busy machine changes."""
    steps, connect = [], sqlite3.connect

    def counting(*arguments, **options):
        db = connect(*arguments, **options)
        db.set_progress_handler(lambda: steps.append(1), 100)
        return db

    counts = []
    for problems, kernels in ((150, 60), (1500, 600)):
        memory = Memory(tmp_path / f"{problems}.sqlite")
        fill(memory, problems, 1)
        problem = fill(memory, 1, kernels)
        with monkeypatch.context() as patch:
            patch.setattr(sqlite3, "connect", counting)
            steps.clear()
            assert look_up(memory, problem)
        counts.append(len(steps))
    assert counts[1] < 2 * counts[0]


def test_overlap_strategies_come_nearest_and_fastest_first(memory):
    def overlap(strategy, m, time_us, world_size=2):
        key = {"pattern": "gemm", "hardware": "H100", "world_size": world_size, "sizes": {"m": m, "n": 8}}
        return Overlap(**key, strategy=strategy, time_us=time_us)

    memory.remember_overlaps([overlap("far", 16, 1.0), overlap("broken", 512, None), overlap("slow", 512, 2.0)])
    memory.remember_overlaps([overlap("slow", 512, 9.0), overlap("fast", 512, 5.0), overlap("wide", 512, 1.0, 8)])
    found = memory.overlaps("gemm", "H100", 2, {"n": 8, "m": 1024})
    assert [(each.strategy, each.time_us) for each in found] == [("fast", 5), ("slow", 9), ("broken", None), ("far", 1)]


def test_a_workers_store_merges_once(memory, tmp_path):
    remember(memory, "old", 9.0, "certified")
    memory.copy_to(tmp_path / "worker.sqlite")
    worker = Memory(tmp_path / "worker.sqlite")
    remember(worker, "new", 4.0, "certified", run="theirs")
    remember(worker, "other", 1.0, problem=like("other"))
    assert [memory.merge(worker.path, "h"), memory.merge(worker.path), memory.merge(worker.path)] == [1, 1, 0]
    assert memory.best(PROBLEM)[1] == "secret source of new"
    assert [row["candidate"] for row in memory.measurements(latest=2)] == ["new", "other"]


def test_a_store_of_version_1_is_upgraded_with_its_verdicts(tmp_path):
    db = sqlite3.connect(tmp_path / "old.sqlite", isolation_level=None)
    db.executescript(f"{schema.SCRIPTS[0]} PRAGMA user_version = 1")
    db.execute("INSERT INTO problems VALUES (1, 't', 'h', 's', 'H100', 'match', 0)")
    for name, time_us in (("fast", 1.0), ("slow", 2.0)):
        record = json.dumps({"id": name, "origin": "compiler", "strategy": "rows"})
        db.execute("INSERT INTO candidates VALUES (1, ?, ?, 'text')", (name, record))
        db.execute("INSERT INTO measurements VALUES (1, ?, 'r', 'measured', 'accepted', '', ?, 3, 0)", (name, time_us))
    db.execute("INSERT INTO measurements VALUES (1, 'fast', 'r', 'certified', 'wrong', '', NULL, 3, 0)")
    db.close()
    memory = Memory(tmp_path / "old.sqlite")
    assert (memory.best(PROBLEM)[0].id, memory.failure(PROBLEM, "fast").outcome) == ("slow", "wrong")
    assert len(list(memory.measurements())) == 3


WRITER = f"""
import itertools, pathlib, sys
from hotloop.memory.records import *
from hotloop.memory.store import Memory
memory, name = Memory(pathlib.Path(sys.argv[1])), sys.argv[2]
for number in itertools.count() if name == "0" else range(20):
    id = f"{{name}}-{{number}}"
    kernel = Candidate(id=id, origin="compiler", strategy="s"), ""
    memory.remember({PROBLEM!r}, name, [kernel], [Measurement(candidate=id, stage="measured", outcome="accepted")])
    print(id, flush=True)
"""


def test_eight_writers_one_of_them_killed_lose_no_committed_row(tmp_path):
    path = tmp_path / "memory.sqlite"
    command = [sys.executable, "-c", WRITER, path]
    writers = [subprocess.Popen([*command, str(name)], stdout=subprocess.PIPE, text=True) for name in range(8)]
    committed = [writers[0].stdout.readline().strip() for _ in range(10)]
    writers[0].kill()
    committed += [name for writer in writers for name in writer.communicate(timeout=300)[0].split()]

    assert [writer.returncode for writer in writers] == [-9] + 7 * [0]
    assert len(committed) >= 150
    assert set(committed) <= {row["candidate"] for row in Memory(path).measurements()}
