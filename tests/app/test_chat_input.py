import os
import pty
import select
import subprocess
import sys
import termios

import pytest
from typer.testing import CliRunner

from hotloop.chat.choices import Choices
from hotloop.chat.reading import Request, code_in, command_in, task_in
from hotloop.cli import app
from hotloop.tasks import TaskError


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("gelu", Request("gelu")),
        ("optimize gelu", Request("gelu")),
        ("make 'my net.py' faster", Request("my net.py")),
        ("it's in /tmp/net.py, thanks", Request("/tmp/net.py")),
        ("f.py:fn x=f32[8, 64] --input 'w=bf16[64]'", Request("f.py:fn", ("x=f32[8, 64]", "w=bf16[64]"))),
        ("/data/lr=3/net.py", Request("/data/lr=3/net.py")),
        ("definition.json#2", Request("definition.json#2")),
        ("softmax with a mask, rows=64", None),
    ],
)
def test_a_task_is_told_from_a_description(text, meant):
    assert (command_in(text), code_in(text), task_in(text)) == (None, None, meant)


def test_a_flag_is_refused_and_not_ignored():
    with pytest.raises(TaskError, match="--dtype"):
        task_in("gelu --dtype bf16")


def test_model_off_overrides_the_environment_and_a_bad_value_changes_nothing(monkeypatch):
    monkeypatch.setenv("HOTLOOP_MODEL", "openai/local")
    choices = Choices()
    choices.choose_model(["off"])
    with pytest.raises(TaskError, match="huge"):
        choices.set(effort="huge")
    choices.set(seed="3")
    assert (choices.options.model, choices.options.effort, choices.options.seed) == (None, "normal", 3)


def test_without_a_terminal_hotloop_prints_its_help():
    run = CliRunner().invoke(app, [])
    assert run.exit_code == 0
    assert "Usage:" in run.stdout and "optimize" in run.stdout


def test_on_a_terminal_the_chat_opens_takes_a_burst_of_keys_and_leaves():
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(ours, (24, 80))
    command = [sys.executable, "-c", "from hotloop.cli import main; main()"]
    environment = {"TERM": "xterm-256color", "PYTHONPATH": os.environ.get("PYTHONPATH", "")}
    chat = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=environment)

    def wait_for(text):
        shown = b""
        while text not in shown:
            assert select.select([ours], [], [], 60)[0], shown
            shown += os.read(ours, 65536)

    try:
        wait_for(b"nothing is spent")
        os.write(ours, b"/ops\r")
        wait_for(b"rmsnorm")
        os.write(ours, b"\x03")
        wait_for(b"\x1b[?1049l")  # back from the alternate screen
        assert chat.wait(60) == 0
    finally:
        chat.kill()
        os.close(ours)
        os.close(theirs)
