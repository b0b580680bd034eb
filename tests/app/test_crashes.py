"""Tasks that really take their process down, and output that really cannot be written."""

import asyncio
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from hotloop.agents.search.control import Control
from hotloop.agents.search.options import Options
from hotloop.chat import work
from hotloop.chat.reading import Request
from hotloop.tasks import TaskError

HOTLOOP = [sys.executable, "-c", "from hotloop.cli import main; main()"]
TASK = """
import ctypes, os, time, torch

class Model(torch.nn.Module):
    def forward(self, x):
        if isinstance(x, torch._subclasses.FakeTensor):
            {traced}
        return 2 * x

def get_inputs():
    {loaded}
    return [torch.rand(4)]
"""
SEGFAULT = "died of signal 11 (Segmentation fault) while torch.export traced it, in `forward` of the task"
ABORT = "died of signal 6 (Aborted), in `get_inputs` of the task"


@pytest.fixture(autouse=True)
def tasks(clean_settings, monkeypatch):
    for name, value in {"DEVICE": "cpu", "COMPILE_BASELINE": "0", "MEMORY": "off"}.items():
        monkeypatch.setenv(f"HOTLOOP_{name}", value)
    monkeypatch.setenv("TMPDIR", os.getcwd())  # so as not to queue behind other judges
    Path("traced.py").write_text(TASK.format(traced="ctypes.string_at(0)", loaded=""))
    Path("loaded.py").write_text(TASK.format(traced="pass", loaded="os.abort()"))


@pytest.mark.parametrize(
    ("arguments", "cause"), [(["optimize", "traced.py"], SEGFAULT), (["verify", "loaded.py", "traced.py"], ABORT)]
)
def test_a_command_exits_2_with_the_cause(arguments, cause):
    run = subprocess.run([*HOTLOOP, *arguments, "--json"], capture_output=True, text=True)
    assert (run.returncode, run.stdout) == (2, "")
    assert run.stderr.endswith(f"hotloop: the task's process {cause}\n")


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -signal.SIGKILL)])
def test_a_signal_to_the_command_reaches_its_work(number, status):
    Path("slow.py").write_text(TASK.format(traced="pass", loaded="open('started', 'w'); time.sleep(600)"))
    with subprocess.Popen([*HOTLOOP, "optimize", "slow.py"], stderr=subprocess.PIPE) as command:
        while not Path("started").exists() and command.poll() is None:
            time.sleep(0.02)
        command.send_signal(number)
        assert b"Traceback" not in command.communicate(timeout=60)[1]  # which ends once no process holds the pipe
    assert command.returncode == status


def test_the_chat_and_the_mcp_server_outlive_it():
    pytest.importorskip("mcp")
    from mcp.server.mcpserver.exceptions import ToolError

    from hotloop.mcp.server import Tools

    with pytest.raises(TaskError) as raised:
        work.optimize(Request("traced.py"), Options(device="cpu"), Control(), print, print)
    assert str(raised.value) == f"traced.py: the task's process {SEGFAULT}"

    tools = Tools(Options(device="cpu"))
    with pytest.raises(ToolError) as raised:
        asyncio.run(tools.load_task("loaded.py"))
    tools.close()
    assert str(raised.value) == f"loaded.py: the task's process {ABORT}"


@pytest.mark.parametrize(("output", "cause"), [(">/dev/full", "No space left on device"), (">&-", "it is closed")])
def test_a_standard_output_that_cannot_be_written_is_named(output, cause):
    run = subprocess.run(["sh", "-c", f'"$@" {output}', "sh", *HOTLOOP, "--help"], capture_output=True, text=True)
    assert (run.returncode, run.stderr) == (2, f"hotloop: cannot write standard output: {cause}\n")
