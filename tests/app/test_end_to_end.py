"""The real compiler, judge and processes. The race is against eager alone, on an op that eager does in many passes."""

import copy
import importlib.util
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

import hotloop
from hotloop.cli import app

TASK = """
import torch
print("noise from the task")

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.bias = torch.nn.Parameter(torch.randn(256))

    def forward(self, x):
        y = x + self.bias
        for _ in range(8):
            y = torch.relu(y * 0.5 + x) - 0.25 * x
        return y

def get_inputs():
    return [torch.randn(2048, 256)]

def get_init_inputs():
    return []
"""
DEFINITION = {
    "name": "chain",
    "axes": {"rows": {"type": "var"}, "width": {"type": "const", "value": 256}},
    "inputs": {"x": {"shape": ["rows", "width"], "dtype": "float32"}},
    "outputs": {"y": {"shape": ["rows", "width"], "dtype": "float32"}},
    "reference": "def run(x):\n    return ((((x * 3 + 1).relu() - x).abs() * 2 + x).relu() * 0.5 + 1).abs() - x",
}
HOTLOOP = [sys.executable, "-c", "from hotloop.cli import main; main()"]
QUICK = ["--device", "cpu", "--effort", "quick", "--json"]


@pytest.fixture(autouse=True)
def quick_and_steady(clean_settings, monkeypatch):
    monkeypatch.setenv("HOTLOOP_COMPILE_BASELINE", "0")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # threads that wait for a busy core make times erratic


def test_optimize_prints_one_object_and_leaves_its_measurements_in_memory():
    Path("task.py").write_text(TASK)
    run = subprocess.run([*HOTLOOP, "optimize", "task.py", "--memory", "m.db", *QUICK], capture_output=True, text=True)
    result = json.loads(run.stdout)
    assert (run.returncode, result["status"], result["origin"]) == (0, "improved", "compiler"), run.stderr
    assert "class ModelNew" in Path(result["kernel"]).read_text()
    assert json.loads(Path(result["certificate"]).read_text())["verdict"]["speedup"] == result["speedup"] > 1

    assert CliRunner().invoke(app, ["memory", "measurements", "rows.jsonl", "--memory", "m.db"]).exit_code == 0
    rows = [json.loads(line) for line in Path("rows.jsonl").read_text().splitlines()]
    assert sum(row["stage"] == "measured" for row in rows) == result["measurements"]
    assert rows[-1]["time_us"] == result["time_us"]


def checked_chain(x, limits):
    assert (limits > 0).all()
    y = x
    for _ in range(8):
        y = torch.relu(y * 0.5 + x) - 0.25 * x
    return -y if limits.max() > 1e9 else y


def test_code_that_branches_on_values_gets_a_kernel_and_other_paths_run_the_original():
    x, limits = torch.randn(2048, 256), torch.ones(4)
    result = hotloop.optimize(checked_chain, [x, limits], effort="quick", memory="off")
    assert result.status == "improved", result.reason
    with torch.no_grad():
        for each in (limits, limits * 1e10):
            torch.testing.assert_close(result.module(x, each), checked_chain(x, each))
        with pytest.raises(AssertionError):
            result.module(x, -limits)


def test_a_kernel_gets_the_strides_of_a_real_call_where_the_trace_guesses_others():
    def both(column, table):
        return torch.logical_and(column, table)

    inputs = [torch.ones(16, 1, dtype=torch.int32), torch.ones(2, 16, dtype=torch.int8).t()]
    inputs[1][::3] = 0
    result = hotloop.optimize(both, inputs, effort="quick", memory="off")
    assert result.strides == [(1, 16)] and result.time_us, result.reason


def test_the_python_api_returns_a_module_on_the_same_parameters():
    Path("chain.py").write_text(TASK)
    spec = importlib.util.spec_from_file_location("chain", Path("chain.py").absolute())
    chain = sys.modules["chain"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(chain)
    model, (x,) = chain.Model(), chain.get_inputs()
    result = hotloop.optimize(model, [x], effort="quick", memory="off")

    assert result.status == "improved", result.reason
    assert result.module is not model
    with torch.no_grad():
        model.bias.mul_(300)
        torch.testing.assert_close(result.module(x), wanted := model(x))
        for applied in (hotloop.apply(copy.deepcopy(model), result.folder), result.apply(model)):
            applied(x)
            with torch.profiler.profile() as profile:
                torch.testing.assert_close(applied(x), wanted)
            with torch.profiler.profile() as own:
                torch.testing.assert_close(chain.Model.forward(applied, x), wanted)
            assert type(applied) is chain.Model and len(profile.events()) < len(own.events())
            torch.testing.assert_close(applied(x[:3]), wanted[:3])


def test_a_batch_outlives_bad_tasks_and_kill_9():
    level = Path("level1")
    level.mkdir()
    sources = {
        "1_Broken": "def (:",
        "2_Fine": TASK,
        "3_Dies": f"import os; os._exit(3)\n{TASK}",
    }
    for name, source in sources.items():
        (level / f"{name}.py").write_text(source)
    (level / "chain").mkdir()
    (level / "chain" / "definition.json").write_text(json.dumps(DEFINITION))
    (level / "chain" / "workload.jsonl").write_text('{"uuid": "a", "axes": {"rows": 2048}, "inputs": {}}')
    command = [*HOTLOOP, "batch", "level1", "--out", "out", *QUICK]

    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as first:
        while not any("candidate_judged" in log.read_text() for log in Path("out").glob("tasks/*Fine*/events.jsonl")):
            assert first.poll() is None
            time.sleep(0.02)
        os.kill(first.pid, signal.SIGKILL)
    run = subprocess.run(command, capture_output=True, text=True)
    summary = json.loads(run.stdout)

    assert [(row["task"], row["status"]) for row in summary["tasks"]] == [
        ("chain/definition#1", "improved"),
        ("level1/1_Broken", "failed"),
        ("level1/2_Fine", "improved"),
        ("level1/3_Dies", "failed"),
    ]
    assert "line 1" in summary["tasks"][1]["reason"]
    assert "2 already done" in run.stderr
    assert len(Path("out/journal.jsonl").read_text().splitlines()) == 4
    assert len(list(Path("out/kernelbench/level1").glob("*_kernel.py"))) == 1
    solution = json.loads(Path("out/solutions/sol-execbench/chain.json").read_text())
    assert solution["sources"][0]["content"] == Path(summary["tasks"][0]["kernel"]).read_text()
