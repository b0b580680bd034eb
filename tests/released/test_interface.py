"""All that the README and docs/ showed at ae9b6be. The fields of `--json` are held in test_stored.py."""

import asyncio
import importlib
import runpy
import sys
from pathlib import Path

import pytest
import torch
import typer

import hotloop
from hotloop.cli import app

# What the manual gave to each `python -m hotloop.evals...`.
MODULES = {
    "cluster_bench": "run memory tasks",
    "coverage": "--check compile lower --dtype bf16 fp16 --device",
    "critic.ablate": "--plot --reports",
    "critic.pool": "--device --out --candidates",
    "graph_race": "certificates",
    "judge_bench": "self-race verdicts --size --device --runs --trusted --sample",
    "leaderboard.ablation": "folders",
    "leaderboard.layers": "folder",
    "lookup_bench": "",
    "megakernel": "--out --device none",
    "overlap_bench": "--effort --out --device --size",
    "policy_bench": "out",
    "programs.bench": "--device --runs --out --only --until --choosing-runs",
    "scaling_bench": "",
    "study": "plot sample autotune",
    "warm_bench": "--ops --search",
}


def test_every_command_keeps_its_flags_and_their_defaults(released):
    for words, flags in released.interface["commands"].items():
        command = typer.main.get_command(app)
        for word in words.split():
            command = command.commands[word]
        now = {flag: each.default for each in command.params for flag in each.opts}
        now |= {f"argument {place}": each.default for place, each in enumerate(command.params)}
        assert {flag: now.get(flag, "gone") for flag in flags} == flags, words


def test_every_setting_is_read_from_the_file_and_from_its_variable(released, monkeypatch):
    from hotloop.settings import load_settings

    monkeypatch.delenv("HOTLOOP_DEVICE")
    monkeypatch.delenv("HOTLOOP_COMPILE_BASELINE")
    assert load_settings().model_dump().items() >= released.interface["settings"].items()

    Path("hotloop.toml").write_text('effort = "quick"\nmax_time = "10m"\ncompile_baseline = false\n')
    monkeypatch.setenv("HOTLOOP_EFFORT", "deep")
    monkeypatch.setenv("HOTLOOP_PLANNER_API_BASE", "URL")
    found = load_settings()
    assert (found.effort, found.max_time, found.compile_baseline, found.planner_api_base) == ("deep", 600, False, "URL")


def test_the_chat_the_mcp_server_and_the_suite_keep_their_names(released):
    from mcp import Client, StdioServerParameters

    from hotloop.chat.commands import COMMANDS
    from hotloop.tasks import suite_names

    async def tools():
        arguments = ["-c", "from hotloop.cli import main; main()", "mcp", "--memory", "off"]
        async with Client(StdioServerParameters(command=sys.executable, args=arguments)) as client:
            return {tool.name: set(tool.input_schema["properties"]) for tool in (await client.list_tools()).tools}

    offered = asyncio.run(tools())
    assert all(offered[name] >= set(arguments) for name, arguments in released.interface["mcp"].items())
    assert set(COMMANDS) >= set(released.interface["chat"])
    assert set(suite_names()) >= set(released.interface["suite"])


@pytest.mark.parametrize("command", ["doctor", "train policy", "record"])
def test_the_other_commands_print_their_fields(released, command):
    (words,) = (each for each in released.json("printed.json") if each.startswith(command))

    assert released.hotloop(words.replace("--out rec", "--out again"), like=command)


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
@pytest.mark.parametrize("module", MODULES)
def test_python_m_takes_the_arguments_that_were_shown(module, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", [module, "--help"])
    with pytest.raises(SystemExit, match="0"):
        runpy.run_module(f"hotloop.evals.{module}", run_name="__main__")

    usage = capsys.readouterr().out
    assert "usage:" in usage and [word for word in MODULES[module].split() if word not in usage] == []


def test_the_files_that_commands_named_are_there():
    tasks = ("evals/llama_block.py", "evals/megakernel/llama.py", "tests/agents/transcripts/median_filter.py")
    data = ("memory/data/cpu-pool.jsonl", "memory/data/h100-pool.jsonl", "sandbox/Dockerfile")

    assert [name for name in (*tasks, *data) if not (Path(__file__).parents[2] / name).is_file()] == []


def test_the_example_of_the_compiler():
    from hotloop.tasks import load_task
    from hotloop.tools import compiler
    from hotloop.tools.target import H100

    trace = compiler.trace(*load_task("softmax", device="cpu", size="cuda").sketch())
    strategy = compiler.strategies(trace, H100, tolerance=0.0)[0]
    built = compiler.build(trace, H100, strategy.seeds[0])

    assert trace.ir.startswith("hotloop ir ") and built.recipe.moves and "@grid" in built.ir
    assert "@triton.jit" in str(built.source)
    compiled = compiler.precompile(built.source, H100)
    assert compiled.error is None and compiled.stats["registers"] > 0


def test_the_examples_of_tasks_the_judge_and_the_kernel(released):
    from hotloop.tasks import load_task
    from hotloop.tools.judge import Judge

    task, source = load_task("chain.py", device="cpu"), Path("finished/kernel.py").read_text()
    with Judge("cpu") as judge, judge.open(task, compiled=False) as trial:
        assert trial.baselines.fastest_us > 0
        assert trial.measure(source, trusted=True).accepted and trial.verify(source, trusted=True).accepted
        trial.certify("finished/kernel.py", trusted=True).save("certificate.json")
    assert (
        released.json("certificate.json")["task_hash"]
        == task.hash
        == released.json("finished/result.json")["task_hash"]
    )


def test_the_example_of_optimize(released):
    def swish(x):
        return x * torch.sigmoid(1.702 * x)

    x = torch.randn(2048, 2048)
    result = hotloop.optimize(swish, [x], effort="quick", dims=None, axes=(), start_from=None, out="run")

    assert all(hasattr(result, field) for field in released.json("finished/result.json"))
    with torch.no_grad():
        torch.testing.assert_close(result.module(x), swish(x))
    with pytest.raises(hotloop.TaskError):
        hotloop.optimize(swish, [x], effort="endless")


def test_the_example_of_the_sandbox(tmp_path, monkeypatch):
    from hotloop.sandbox import Limits, Pool, choose_runner

    (tmp_path / "doubling.py").write_text("def double(message, fds):\n    return {'size': 2 * message['size']}\n")
    monkeypatch.syspath_prepend(tmp_path)
    runner = choose_runner("none", "cpu")
    with Pool(runner, "doubling:double", "cpu", Limits(memory_bytes=2**32)) as pool, pool.take() as worker:
        assert worker.call({"size": 1024}, fds=[], timeout_s=10) == {"size": 2048}


EXPORTED = {
    "": "Optimized TaskError optimize",
    ".sandbox": "Limits Pool Runner SandboxError Worker WorkerFault cache_environment choose_runner home",
    ".tasks": "Task TaskError expand from_live load_task suite_names",
    ".tools.compiler": "Argument Built Compiled Illegal Knobs Recipe Strategy Trace Untraceable build rebuild",
    ".tools.export": "combine kernel_source solution_file",
    ".tools.judge": "Baseline Baselines CaseResult Certificate JudgeError NotEnoughMemory Strength Timing Verdict",
}


@pytest.mark.parametrize("package", EXPORTED)
def test_a_package_keeps_what_it_exported(package):
    module = importlib.import_module(f"hotloop{package}")
    assert [name for name in EXPORTED[package].split() if not hasattr(module, name)] == []


def test_the_other_names():
    from hotloop.agents.forecast.scores import score_log
    from hotloop.agents.game.env import KernelGame
    from hotloop.tools.export import solution_file

    assert score_log([]) is None
    assert callable(KernelGame.reset) and callable(KernelGame.step) and callable(solution_file)
    assert callable(torch._dynamo.lookup_backend("hotloop"))
