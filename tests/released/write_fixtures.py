"""Writes ae9b6be.tar.xz, beside this file. Run it with the Python of a checkout of that commit, on a CPU.

The H100's recipes are built without a GPU, so their times in memory are made up.
"""

import asyncio
import json
import os
import shutil
import signal
import subprocess
import sys
import tarfile
import time
from dataclasses import asdict
from pathlib import Path

ROOT = Path("/tmp/hotloop-released")  # the tests put their own folder in its place
HOTLOOP = [sys.executable, "-c", "from hotloop.cli import main; main()"]
TASK = """\
import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        {state}

    def forward(self, x):
        {body}


def get_inputs():
    return [torch.randn({shape})]
"""
CHAIN = "y = x\n        for _ in range(8):\n            y = torch.relu(y * self.scale + x) - 0.25 * x\n        return y"
TASKS = {
    "chain": ("self.scale = nn.Parameter(torch.rand(256))", CHAIN, "1024, 256"),
    "summed": ("self.layer = nn.Linear(2048, 2048)", "return (self.layer(x) / 2).sum(1)", "1024, 2048"),
    "masked": ("self.w = nn.Parameter(torch.randn(2048, 2048))", "return torch.tril(x @ self.w)", "2048, 2048"),
}
PROGRAM = """\
import os

import torch

os.environ["TRITON_INTERPRET"] = "1"

import triton
import triton.language as tl


@triton.jit
def double(x, count, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + offsets, 2 * tl.load(x + offsets, offsets < count), offsets < count)


def relax(x):
    y = x
    for _ in range(6):
        y = torch.relu(y * 0.5 + x) - 0.25 * x
    return y


x, row = (torch.arange(1024 * 256) % 17 - 8.0).reshape(1024, 256), torch.ones(250)
for _ in range(6):
    y = relax(x)
    double[lambda meta: (triton.cdiv(250, meta["BLOCK"]),)](row, 250, BLOCK=16)
print(f"{y.double().sum():.1f} {row.sum():.1f}")
"""
printed = {}


def hotloop(command):
    print(command, flush=True)
    words = [sys.executable if word == "python" else word for word in command.split()]
    printed[command] = json.loads(subprocess.run([*HOTLOOP, *words], stdout=subprocess.PIPE, check=True).stdout)


def cut_short(command, log, sign, how):
    print(command, flush=True)
    with subprocess.Popen([*HOTLOOP, *command.split()], stdout=subprocess.DEVNULL, start_new_session=True) as process:
        while not (os.path.exists(log) and sign in Path(log).read_text()):
            assert process.poll() is None
            time.sleep(0.002)
        process.send_signal(how)


def runs():
    hotloop("optimize chain.py --effort quick --memory memory.sqlite --out finished --json")
    hotloop("optimize chain.py --memory forecasts.sqlite --out tuned --json")
    shutil.rmtree("tuned")
    cut_short(
        "optimize chain.py --effort quick --memory off --out stopped",
        "stopped/events.jsonl",
        '"candidate_judged"',
        signal.SIGINT,
    )
    cut_short(
        "optimize chain.py --effort quick --memory off --out killed",
        "killed/events.jsonl",
        '"candidate_written"',
        signal.SIGKILL,
    )
    cut_short(
        "batch suite --only mish,silu --effort quick --memory off --out batch",
        "batch/journal.jsonl",
        "\n",
        signal.SIGINT,
    )
    hotloop("verify finished/certificate.json --json")


def reports():
    printed["batch --json"] = json.loads(Path("batch/results.json").read_text())
    for run in ("finished", "batch"):
        hotloop(f"leaderboard {run} --out report --json")
    Path("report/index.html").unlink()


def recording():
    hotloop("record --out rec --instances 1 --json -- python program.py")
    hotloop("remix rec --effort quick --memory off --json")
    hotloop("replay rec --runs 1 --json -- python program.py")


def overlap():
    hotloop("overlap matmul_all_reduce --size 64,32,48 --effort quick --memory memory.sqlite --out overlap --json")


def recipes():
    from hotloop.agents.identity import problem_of
    from hotloop.agents.options import Options
    from hotloop.evals import llama_block
    from hotloop.evals.megakernel import llama
    from hotloop.memory.records import Candidate, Measurement, kernel_id
    from hotloop.memory.store import Memory
    from hotloop.tasks import load_task
    from hotloop.tools import compiler
    from hotloop.tools.target import H100, detect

    shutil.copy(llama_block.__file__, "block.py")
    one_layer = Path(llama.__file__).read_text().replace("layers: int = 16", "layers: int = 1")
    Path("llama.py").write_text(one_layer.replace("128256", "4096").replace("8192", "2048"))
    cpu, small = detect("cpu"), {"size": "tiny"}
    large = [(name, {"size": "cuda"}) for name in ("layernorm", "conv_relu_pool", "causal_attention", "mse_loss")]
    large += [("summed.py", {}), ("masked.py", {}), ("block.py", {"dtype": "bf16"}), ("llama.py", {})]
    large += [("rmsnorm", {"size": "cuda", "dims": ["rows=129:1024"]})]
    tiny = [(name, small) for name in ("softmax", "cumsum", "depthwise_conv", "linear_gelu_residual", "attention")]
    memory, entries = Memory(Path("memory.sqlite")), []
    for target, (spec, terms) in [*((H100, each) for each in large), *((cpu, each) for each in tiny)]:
        task = load_task(spec, device="cpu", **terms)
        trace = compiler.trace(*task.sketch(), task.dims)
        problem, texts = problem_of(task, trace, target, Options()), {}
        offered = {
            each.name: each for tolerance in (0.0, 1e-3) for each in compiler.strategies(trace, target, tolerance)
        }
        for name, strategy in offered.items():
            try:
                built = compiler.build(trace, target, strategy.seeds[0])
            except compiler.Illegal:
                continue
            facts = {key: getattr(built, key) for key in ("algebraic", "fallback_ops", "library_ops", "features")}
            candidate = Candidate(
                id=kernel_id(built.source),
                origin="compiler",
                strategy=name,
                knobs=strategy.seeds[0],
                **asdict(built.recipe),
                **facts,
            )
            timing = Measurement(
                candidate=candidate.id, stage="verified", outcome="accepted", time_us=100, baseline_us=200
            )
            memory.remember(problem, "recipes", [(candidate, built.source)], [timing])
            texts[candidate.id] = built.ir
            print(spec, name, sorted({move.partition("(")[0] for move in built.recipe.moves}), flush=True)
        entries.append(
            {"task": task.model_dump(mode="json"), "device": target.device, "lowered": trace.ir, "ir": texts}
        )
    Path("recipes.json").write_text(json.dumps(entries, indent=1))


def stores():
    hotloop("memory export export.jsonl --memory memory.sqlite --json")
    hotloop("memory export kernels.jsonl --hardware H100 --memory memory.sqlite --json")
    hotloop("memory import kernels.jsonl --memory imported.sqlite --json")  # ae9b6be refused its own overlaps
    hotloop("memory list --memory memory.sqlite --json")
    hotloop("memory show chain --memory memory.sqlite --json")
    hotloop("memory prune --keep 1 --dry-run --memory memory.sqlite --json")
    from hotloop import memory

    shutil.copy(Path(memory.__file__).with_name("data") / "cpu-pool.jsonl", "whole-pool.jsonl")
    Path("pool.jsonl").write_text("".join(Path("whole-pool.jsonl").read_text().splitlines(True)[:60]))
    Path("whole-pool.jsonl").unlink()
    hotloop("train critic pool.jsonl --memory forecasts.sqlite --json")
    hotloop("doctor --json")
    hotloop("train policy silu --steps 2 --out policy.safetensors --json")
    Path("policy.safetensors").unlink()


def interface():
    import typer
    from mcp import Client, StdioServerParameters

    from hotloop.agents.identity import hardware_of
    from hotloop.agents.options import Options
    from hotloop.chat.commands import COMMANDS
    from hotloop.cli import app
    from hotloop.tasks import suite_names
    from hotloop.tools.target import detect

    def flags(command, name):
        found = {
            name: {
                each.opts[0] if each.opts[0][0] == "-" else f"argument {place}": each.default
                for place, each in enumerate(command.params)
            }
        }
        for word, inner in getattr(command, "commands", {}).items():
            found |= flags(inner, f"{name} {word}".strip())
        return found

    async def tools():
        async with Client(
            StdioServerParameters(command=HOTLOOP[0], args=[*HOTLOOP[1:], "mcp"], env=dict(os.environ))
        ) as client:
            return {tool.name: list(tool.input_schema["properties"]) for tool in (await client.list_tools()).tools}

    target = detect("cpu")
    facts = {
        "commands": flags(typer.main.get_command(app), ""),
        "settings": Options().model_dump(),
        "chat": list(COMMANDS),
        "mcp": asyncio.run(tools()),
        "suite": suite_names(),
        "target": asdict(target),
        "hardware": hardware_of(target),
    }
    Path("interface.json").write_text(json.dumps(facts, indent=1))


def pack():
    def plain(member):
        member.uid = member.gid = member.mtime = 0
        member.uname = member.gname = ""
        return (
            None
            if member.name.endswith((".lock", "-shm", "__pycache__")) or "imported.sqlite" in member.name
            else member
        )

    checkout = str(Path(sys.prefix).parent).encode()
    for path in ROOT.rglob("*.json*"):
        path.write_bytes(path.read_bytes().replace(sys.executable.encode(), b"python").replace(checkout, b"/hotloop"))
    with tarfile.open(Path(__file__).with_name("ae9b6be.tar.xz"), "w:xz", preset=9) as archive:
        archive.add(ROOT, ".", filter=plain)


if __name__ == "__main__":
    ROOT.mkdir(exist_ok=True)
    os.chdir(ROOT)
    os.environ.update(HOTLOOP_HOME=f"{ROOT}-home", HOTLOOP_COMPILE_BASELINE="false", OMP_NUM_THREADS="1")
    for name, (state, body, shape) in TASKS.items():
        Path(f"{name}.py").write_text(TASK.format(state=state, body=body, shape=shape))
    Path("program.py").write_text(PROGRAM)
    for step in sys.argv[1:] or ("runs", "reports", "recording", "overlap", "recipes", "stores", "interface", "pack"):
        globals()[step]()
        earlier = json.loads(Path("printed.json").read_text()) if os.path.exists("printed.json") else {}
        Path("printed.json").write_text(json.dumps(earlier | printed, indent=1))
