"""hotloop train policy"""

import time
from pathlib import Path
from typing import Annotated

import typer

from hotloop import flags
from hotloop.display import terminal

REPORT_STEPS = 100


def train_policy(
    tasks: Annotated[list[str] | None, typer.Argument(help="Tasks to play. Default: 15 small built-in ops.")] = None,
    steps: Annotated[int, typer.Option(min=1, max=10**6, metavar="N", help="Moves to play in all.")] = 720,
    state: Annotated[
        str, typer.Option(metavar="hashed|local:NAME|NAME", help="Hashed features, a Hugging Face model, or litellm's.")
    ] = "hashed",
    api_base: flags.ApiBase = None,
    objective: Annotated[str, typer.Option(metavar="max|sum", help="Max Q-learning, or the ordinary kind.")] = "max",
    seed: Annotated[int, typer.Option(min=0, max=2**31 - 1, metavar="N", help="For weights and exploration.")] = 0,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Default: policy.safetensors under HOTLOOP_HOME, which is used.")
    ] = None,
    json_: flags.Json = False,
) -> None:
    """Learn which moves make kernels faster, by playing on one CPU core. `--search policy` uses the result."""
    if objective not in ("max", "sum"):
        terminal.fail(f"--objective is max or sum, not {objective!r}")
    started = time.monotonic()
    with terminal.working():
        from hotloop.agents.policy.agent import Agent
        from hotloop.agents.policy.drills import games_for
        from hotloop.agents.policy.network import own_policy_path, save_network
        from hotloop.agents.policy.states import embedder
        from hotloop.agents.policy.training import train
        from hotloop.tools.target import detect

        out = out or own_policy_path()
        _check_writable(out)
        agent = Agent(embedder(state, api_base), "max" if objective == "max" else "sum", seed)
        games = games_for(tasks or [])
        reported = 0
        for progress in train(agent, games, steps, seed):
            if progress.steps >= reported + REPORT_STEPS:
                reported = progress.steps
                line = f"step {reported} of {steps}: loss {progress.loss:.3f}, best so far {progress.geomean:.2f}x"
                terminal.console(stderr=True).print(line)
        facts = {"state": state, "objective": objective, "steps": steps, "seed": seed, "hardware": detect("cpu").name}
        save_network(agent.network, {name: str(fact) for name, fact in facts.items()}, out)
    if json_:
        seconds = round(time.monotonic() - started, 1)
        return terminal.print_json(facts | {"policy": str(out), "best_speedups": progress.records, "seconds": seconds})
    said = f"Wrote {out}. Its best kernels ran {progress.geomean:.2f}x as fast as the unscheduled loops."
    terminal.console().print(terminal.plain(said), soft_wrap=True)


def _check_writable(out: Path) -> None:
    """Before the minutes of training, not after."""
    import tempfile

    if out.exists() and not (out.is_file() and out.suffix == ".safetensors"):
        terminal.fail(f"{out} exists, and is not a .safetensors file: name another")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out.parent).close()
    except OSError as error:
        terminal.fail(f"cannot write {out}: {error.strerror}")
