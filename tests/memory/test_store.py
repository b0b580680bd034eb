import json
import math
import sqlite3
import subprocess
import sys

import pytest

from hotloop.memory.records import Candidate, Measurement, Problem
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
