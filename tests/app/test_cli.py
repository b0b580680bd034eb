import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

from hotloop.agents.search.options import Options
from hotloop.agents.search.result import Result
from hotloop.cli import app
from hotloop.commands.doctor import CHECKS
from hotloop.display.run import Board, show_result
from hotloop.display.terminal import console
from hotloop.memory import events

TASK = """
import torch
print("noise from the task")
class Model(torch.nn.Module):
    def forward(self, x):
        return {}
def get_inputs():
    return [torch.rand(4)]
def get_init_inputs():
    return []
"""


def hotloop(*arguments):
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


def test_help_loads_nothing_heavy():
    script = "import sys, hotloop.cli; hotloop.cli.app(['--help'], standalone_mode=False); print(*sys.modules)"
    words = set(subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout.split())
    assert {"optimize", "batch", "doctor"} <= words
    assert not words & {"torch", "litellm", "langgraph", "pydantic", "optuna"}


@pytest.mark.parametrize(
    ("source", "flags", "cause"),
    [
        (None, [], "task.py"),
        ("def (:", [], "line 1"),
        ("x = 1", [], "Model"),
        (TASK.format("1 / 0"), [], "ZeroDivisionError"),
        (TASK.format("x"), ["--effort", "huge"], "--effort is 'huge'"),
        (TASK.format("x"), ["--memory", "task.py"], "not a database"),
        (TASK.format("x"), ["--from", "mine.py"], "cannot read mine.py"),
        (TASK.format("x"), ["--planner-model", "files"], "name a model too"),
    ],
)
def test_bad_input_exits_2_with_its_cause(source, flags, cause):
    if source:
        Path("task.py").write_text(source)
    run = hotloop("optimize", "task.py", "--json", *flags)
    assert (run.exit_code, run.stdout) == (2, "")
    assert cause in run.stderr


def test_a_missing_gpu_or_compiler_exits_2(monkeypatch):
    Path("task.py").write_text(TASK.format("x"))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setenv("CC", "no-such-cc")
    for device, cause in [("cuda", "needs a GPU"), ("cpu", "needs a C compiler")]:
        run = hotloop("optimize", "task.py", "--device", device)
        assert run.exit_code == 2
        assert cause in run.stderr


def test_doctor_says_what_is_missing_and_how_to_get_it(monkeypatch):
    monkeypatch.setenv("CC", "no-such-cc")
    monkeypatch.setattr("hotloop.commands.doctor.CHECKS", [each for each in CHECKS if each[0] != "sandbox"])
    run = hotloop("doctor", "--json")
    checks = {check["name"]: check for check in json.loads(run.stdout)["checks"]}
    assert (run.exit_code, checks["torch"]["ok"], checks["C compiler"]["ok"]) == (1, True, False)
    assert "Install gcc" in checks["C compiler"]["detail"]


def test_code_and_control_characters_are_shown_as_text(capsys):
    text = "x[mask] [/a/k.py] \x1b[2J"
    board = Board(Options())
    board.hear(events.RunStarted(task=text, hardware="cpu", resumed=False))
    board.hear(events.AgentActed(agent="writer", doing=text))
    console().print(board)
    show_result(Result(task=text, status="failed", stop_reason="finished", reason=text))
    assert capsys.readouterr().out.count("x[mask] [/a/k.py] ?[2J") == 4


def test_the_board_forgets_a_best_kernel_that_is_rejected(capsys):
    board = Board(Options())
    for name, outcome, speedup in [("a", "accepted", 2.0), ("b", "accepted", 9.0), ("b", "wrong", None)]:
        fields = {"stage": "measured", "reason": "", "time_us": 5.0}
        board.hear(events.CandidateJudged(candidate=name, outcome=outcome, speedup=speedup, **fields))
    console().print(board)
    assert "a: 5.0 us, 2.00x" in capsys.readouterr().out


def test_a_race_at_another_pace_shows_the_baselines_time_in_it(capsys, tmp_path):
    (kernel := tmp_path / "kernel.py").write_text("")
    fields = {"task": "op", "status": "improved", "stop_reason": "finished", "baseline": "eager", "time_us": 2000.0}
    for speedup, shown in ((3.0, True), (1.5, False)):
        show_result(
            Result(**fields, baselines_us={"eager": 3000.0}, speedup=speedup, kernel=str(kernel), certificate="c")
        )
        assert ("6.000 ms in the race" in capsys.readouterr().out) == shown
