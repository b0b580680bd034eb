import json
import os
import shutil
import socket
import subprocess
import sys
from collections import Counter
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest

from hotloop.agents.search.options import Options
from hotloop.evals.batch.driver import run_batch
from hotloop.evals.batch.jobs import list_jobs
from hotloop.evals.cluster.loopback import isolated
from hotloop.evals.cluster.remote_lane import order_for
from hotloop.memory.records import Candidate, Measurement, Problem
from hotloop.memory.store import Memory
from hotloop.tasks import TaskError, load_task

needs_ray = pytest.mark.skipif(not find_spec("ray"), reason="needs the extra `ray`")
FATES = dict.fromkeys("abcdef", "fine") | {"g": "dies", "h": "asks"}
LOOPBACK = {"0100007F", "0000000000000000FFFF00000100007F", "00000000000000000000000001000000"}


@pytest.fixture(scope="module")
def story(tmp_path_factory):
    notes, driver = tmp_path_factory.mktemp("notes"), tmp_path_factory.mktemp("driver")
    (driver / "suite").mkdir()
    for name, fate in FATES.items():
        (driver / "suite" / f"{name}.py").write_text(f"FATE = {fate!r}\n")
    (driver / "suite" / "i.py").write_text("def broken(:\n")
    memory = Memory(driver / "memory.sqlite")
    problem = Problem(task="old", task_hash="old", structure="", hardware="H", precision="match", frozen_weights=False)
    timing = Measurement(candidate="k", stage="measured", outcome="accepted", time_us=1.0)
    memory.remember(problem, "run", [(Candidate(id="k", origin="compiler", strategy="s"), "")], [timing])
    (driver / "memory.sqlite.critic-0.json").write_text("trained")
    (driver / "memory.sqlite.forecasts.jsonl").write_text("old")

    command = isolated([sys.executable, str(Path(__file__).with_name("cluster_story.py")), str(notes), str(driver)])
    subprocess.run(command, check=True, timeout=600, env=os.environ | {"TMPDIR": str(notes)})

    def lines(name):
        return [json.loads(line) for line in (notes / name).read_text().splitlines()]

    first, second = ({row["task"][-1]: row for row in summary["tasks"]} for summary in lines("summaries")[0])
    return SimpleNamespace(
        driver=driver,
        memory=memory,
        first=first,
        second=second,
        warnings=lines("summaries")[0][0]["warnings"],
        starts=lines("starts"),
        journal=lines("journal"),
        victim=(notes / "victim").read_text(),
        listeners=lines("listeners")[0] if command[0] == "unshare" else None,
    )


@needs_ray
def test_a_killed_node_loses_no_task_and_doubles_none(story):
    assert sorted(line["result"]["task"][-1] for line in story.journal) == list("abcdefghi")
    (lost,) = [start["task"] for start in story.starts if start["node"] == story.victim]
    assert Counter(start["task"] for start in story.starts) == dict.fromkeys(FATES, 1) | {lost: 2, "h": 2}
    assert story.first[lost]["status"] == "improved"
    assert any(f"lost suite/{lost}" in warning for warning in story.warnings)
    assert (story.first["g"]["stop_reason"], story.first["i"]["stop_reason"]) == ("crash", "bad_input")


@needs_ray
def test_each_lane_has_one_gpu_of_its_own(story):
    assert sorted((start["node"] == story.victim, start["gpu"]) for start in story.starts[:3]) == [
        (False, "0"),
        (False, "1"),
        (True, "0"),
    ]


@needs_ray
def test_a_lane_can_hear_ctrl_c(story):
    assert [start["blocked"] for start in story.starts] == [[]] * len(story.starts)


@needs_ray
def test_lanes_touch_no_file_of_the_driver_and_their_files_arrive(story):
    assert not [path for start in story.starts for path in start["paths"] if str(story.driver) in path]
    for name in "abcdef":
        kernel = Path(story.first[name]["kernel"])
        assert kernel.is_relative_to(story.driver / "out") and kernel.read_text() == f"# {name}"
    assert "working on g" in Path(story.first["g"]["reason"].rpartition("See ")[2]).read_text()
    assert (story.first["h"]["stop_reason"], story.second["h"]["stop_reason"]) == ("awaiting_replies", "finished")


@needs_ray
def test_memory_goes_out_as_a_copy_and_comes_back_once(story):
    assert all("old" in start["knows"] and start["critic"] == "trained" for start in story.starts)
    assert sorted((story.driver / "memory.sqlite.forecasts.jsonl").read_text().split()) == [*"abcdefhh", "old"]
    assert sorted(row["task"] for row in story.memory.measurements()) == [*"abcdefh", "old"]


@needs_ray
def test_the_cluster_listens_on_loopback_alone(story):
    if story.listeners is None:
        pytest.skip("without a network namespace, other programs' sockets are among them")
    assert story.listeners and set(story.listeners) <= LOOPBACK


@needs_ray
def test_a_wrong_address_is_refused_at_once(tmp_path, monkeypatch):
    monkeypatch.setattr("os.environ", dict(os.environ))
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for address, message in ((f"127.0.0.1:{closed.getsockname()[1]}", "cannot join"), ("local", "HOST:PORT")):
            with pytest.raises(TaskError, match=message):
                run_batch([], Options(), tmp_path, ray=address)


def test_a_task_with_neighbours_is_the_same_task_on_a_node(tmp_path):
    (tmp_path / "sizes.py").write_text("ROWS = 3  # few\n")
    (tmp_path / "task.py").write_text(
        "import torch\nfrom sizes import ROWS\n\nclass Model(torch.nn.Module):\n    def forward(self, x):\n"
        "        return x + 1\n\ndef get_inputs():\n    return [torch.rand(ROWS)]\n"
    )
    (job,) = list_jobs([str(tmp_path / "task.py")], (), (), None)
    order = order_for(job, Options(), 1.0, tmp_path / "run", tmp_path / "log")
    at_home = load_task(job.spec, device="cpu")
    shutil.rmtree(tmp_path)
    assert load_task(order.job.spec, device="cpu", **order.contents) == at_home
