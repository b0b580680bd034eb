"""The official client, over stdio, against the real compiler, judge and sandbox."""

import asyncio
import json
import os
import re
import sys
from pathlib import Path

import pytest
from mcp import Client, StdioServerParameters
from typer.testing import CliRunner

from hotloop.cli import app
from hotloop.sandbox import SandboxError, choose_runner

TASK = """
import os, torch
print("noise from the task")
os.write(1, b"noise from C\\n")

class Model(torch.nn.Module):
    def forward(self, x):
        y = x
        for _ in range(8):
            y = torch.relu(y * 0.5 + x) - 0.25 * x
        return y

def get_inputs():
    return [torch.randn(1024, 256)]
"""
PEEKS = """
import os, torch
class ModelNew(torch.nn.Module):
    def forward(self, x):
        raise RuntimeError(f"x[mask] sees the user's file: {os.path.exists(%r)}")
"""
# The client skips lines that it cannot parse, so `tee` keeps all that the server writes.
SERVER = """\
"$0" -c 'from hotloop.cli import main; main()' mcp --device cpu --effort quick --memory m.db --sandbox bwrap \
    2>stderr | tee stdout"""


def test_an_agent_goes_from_a_task_to_a_certified_kernel(tmp_path_factory):
    try:
        choose_runner("bwrap", "cpu")
    except SandboxError as error:
        pytest.skip(str(error))
    Path("task.py").write_text(TASK)

    async def work(client):
        async def call(tool, refused=False, **arguments):
            result = await client.call_tool(tool, arguments)
            assert result.is_error == refused, result.content[0].text
            return result.content[0].text

        assert "call load_task first" in await call("read_ir", refused=True)
        assert "did you mean rmsnorm" in await call("load_task", refused=True, task="rmsnrm")
        loaded = await call("load_task", task="task.py")
        assert "float32[1024, 256]" in loaded and "The one to beat is eager" in loaded
        assert "no kernel to export" in await call("export", refused=True)
        assert "holds no kernel" in await call("search_memory")
        assert "1024" in await call("read_ir")

        move = re.search(r"Applies here: (Split\(.*?\))", await call("list_moves"))[1]
        refusal = await call("apply_moves", refused=True, moves=[move, "Split('nowhere', 'm', 4)"])
        assert "move 2" in refusal and "nowhere" in refusal

        best = re.search(r"kernel (\w+) .* is right", await call("try_strategies"))[1]
        moves = (await call("read_ir", kernel=best)).split("\n\n")[0].splitlines()[1:]
        assert f"kernel {best} " in await call("apply_moves", moves=moves)
        assert "of the roofline" in await call("profile", kernel=best)
        assert best in await call("profile", refused=True, kernel="../../task")

        verdict = await call("submit_kernel", source=PEEKS % str(Path("task.py").absolute()))
        assert "rejected (error)" in verdict and "x[mask] sees the user's file: False" in verdict

        assert "task (precision match)" in await call("search_memory", query="TAS")
        exported = await call("export")
        assert await call("export") == exported
        edited = await call("read_source", kernel=best) + "# edited\n"
        assert re.search(r"right in \d+ cases; .*x eager \(", await call("submit_kernel", source=edited))
        return json.loads(exported.partition("\n")[2])

    async def connect():
        environment = {**os.environ, "HOTLOOP_COMPILE_BASELINE": "0", "OMP_NUM_THREADS": "1"}
        environment["TMPDIR"] = str(tmp_path_factory.mktemp("locks"))  # so as not to queue behind other judges
        server = StdioServerParameters(command="sh", args=["-c", SERVER, sys.executable], env=environment)
        async with Client(server) as client:
            return await work(client)

    result = asyncio.run(connect())
    assert result["status"] == "improved"
    assert "class ModelNew" in Path(result["kernel"]).read_text()
    assert json.loads(Path(result["certificate"]).read_text())["verdict"]["speedup"] == result["speedup"] > 1
    assert {json.loads(line)["jsonrpc"] for line in Path("stdout").read_text().splitlines()} == {"2.0"}
    assert "noise from the task" in Path("stderr").read_text() and "noise from C" in Path("stderr").read_text()


def test_a_missing_extra_exits_2_with_the_fix(monkeypatch):
    monkeypatch.setattr("hotloop.commands.mcp.find_spec", lambda name: None)
    run = CliRunner().invoke(app, ["mcp"])
    assert (run.exit_code, run.stdout) == (2, "")
    assert "pip install 'mcp" in run.stderr
