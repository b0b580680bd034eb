"""hotloop train"""

import dataclasses
import json
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from hotloop import flags
from hotloop.display import terminal

if TYPE_CHECKING:
    from hotloop.agents.critic.scores import Scores
    from hotloop.agents.critic.training import Tasks

train_commands = typer.Typer(help="Train the critic or the policy.", no_args_is_help=True, rich_markup_mode=None)

REPORT = "report.json"
_SHOWN = ("count", "brier", "crps", "log_loss", "calibration_error")
REPORT_STEPS = 100


@train_commands.command()
@flags.settings("memory", "device", "seed")
def critic(
    files: Annotated[
        list[Path] | None, typer.Argument(help="Pools, or files of `hotloop memory measurements`. Default: memory.")
    ] = None,
    hardware: Annotated[str, typer.Option(metavar="TEXT", help="Part of its name, if there are several.")] = "",
    out: Annotated[
        Path | None, typer.Option(metavar="PATH", help="Default: beside memory. A folder, for a language model.")
    ] = None,
    language_model: Annotated[
        str | None, typer.Option(metavar="NAME", help="Train this Hugging Face causal model by GRPO instead.")
    ] = None,
    steps: Annotated[int, typer.Option(min=1, metavar="N", help="Of GRPO, with four questions each.")] = 500,
    reward: Annotated[str, typer.Option(metavar="brier|crps|both")] = "both",
    adapted: Annotated[float, typer.Option(metavar="SHARE", help="Of the layers, the last, that get LoRA.")] = 1.0,
    exam: Annotated[int, typer.Option(min=1, metavar="N", help="The most held-out questions.")] = 500,
    json_: flags.Json = False,
    **settings: Any,
) -> None:
    """Train a forecaster on measured kernels, and score it on kinds of op that it did not see."""
    if reward not in ("brier", "crps", "both"):
        terminal.fail(f"--reward is {reward!r}: choose brier, crps or both")
    if not 0 < adapted <= 1:
        terminal.fail(f"--adapted is {adapted}: give a share above 0 and at most 1")
    with terminal.working():
        from hotloop.agents.critic import storage
        from hotloop.memory.store import memory_path

        options = flags.options(**settings)
        store = memory_path(options.memory)
        tasks = storage.read_tasks(files or [], store, hardware)
        try:
            if language_model:
                course = {"steps": steps, "reward": reward, "adapted": adapted, "exam": exam, "seed": options.seed}
                found, scored = _coach(tasks, language_model, course, options.device, out)
            else:
                found, scored = _fit(tasks, options.seed, out, store)
        except OSError as error:
            terminal.fail(f"cannot write {out or store}: {error.strerror}")
    found |= {"hardware": tasks[0][0].hardware, "tasks": len(tasks), "measurements": sum(map(len, tasks))}
    if json_:
        terminal.print_json(found | {"scores": {name: dataclasses.asdict(each) for name, each in scored.items()}})
        return
    terminal.say(*(f"{name}: {value}" for name, value in found.items()))
    for name, each in scored.items():
        print(f"held out, {name}: " + ", ".join(f"{field} {getattr(each, field):.3g}" for field in _SHOWN))


def _fit(tasks: "Tasks", seed: int, out: Path | None, store: Path | None) -> tuple[dict[str, Any], dict[str, "Scores"]]:
    from hotloop.agents.critic import scores, storage, training

    out = out or (store and storage.trained_path(store, tasks[0][0].hardware))
    if out is None:
        terminal.fail("with --memory off there is no place for the forecaster: give --out")
    learned, entries = training.train(tasks, seed)
    storage.save(learned, out)
    held_out = [scores.Scored(each.probabilities, each.outcome) for each in entries]
    scored = {"learned": scores.score(held_out)} if held_out else {}
    return {"path": str(out), "trusted": learned.credit.trustworthy}, scored


def _coach(
    tasks: "Tasks", name: str, course: dict[str, Any], device: Any, out: Path | None
) -> tuple[dict[str, Any], dict[str, "Scores"]]:
    if out is None:
        terminal.fail("--language-model needs --out, a folder for the adapter")
    out.mkdir(parents=True, exist_ok=True)

    from hotloop.agents.critic.grpo import Course, coach
    from hotloop.agents.search.machine import choose_device
    from hotloop.memory.files import write_whole

    report = coach(tasks, name, Course(**course), choose_device(device), out, partial(terminal.say, stderr=True))
    write_whole(out / REPORT, json.dumps(dataclasses.asdict(report)))
    return {"path": str(out), "held_out": report.held_out, "questions": report.trained_on}, report.scores()


@train_commands.command()
@flags.settings("api_base")
def policy(
    tasks: Annotated[list[str] | None, typer.Argument(help="Tasks to play. Default: 15 small built-in ops.")] = None,
    steps: Annotated[int, typer.Option(min=1, max=10**6, metavar="N", help="Moves to play in all.")] = 720,
    state: Annotated[
        str, typer.Option(metavar="hashed|local:NAME|NAME", help="Hashed features, a Hugging Face model, or litellm's.")
    ] = "hashed",
    objective: Annotated[str, typer.Option(metavar="max|sum", help="Max Q-learning, or the ordinary kind.")] = "max",
    seed: Annotated[int, typer.Option(min=0, max=2**31 - 1, metavar="N", help="For weights and exploration.")] = 0,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Default: policy.safetensors under HOTLOOP_HOME, which is used.")
    ] = None,
    json_: flags.Json = False,
    **settings: Any,
) -> None:
    """Learn which moves make kernels faster, by playing on one CPU core. `--search policy` uses the result."""
    if objective not in ("max", "sum"):
        terminal.fail(f"--objective is max or sum, not {objective!r}")
    started = time.monotonic()
    with terminal.working():
        from hotloop.agents.policy.agent import Agent, train
        from hotloop.agents.policy.drills import games_for
        from hotloop.agents.policy.network import embedder, own_policy_path, save_network
        from hotloop.tools.target import detect

        out = out or own_policy_path()
        _check_writable(out)
        agent = Agent(embedder(state, settings["api_base"]), "max" if objective == "max" else "sum", seed)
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
    terminal.say(f"Wrote {out}. Its best kernels ran {progress.geomean:.2f}x as fast as the unscheduled loops.")


def _check_writable(out: Path) -> None:
    """Before the minutes of training, not after."""
    if out.exists() and not (out.is_file() and out.suffix == ".safetensors"):
        terminal.fail(f"{out} exists, and is not a .safetensors file: name another")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out.parent).close()
    except OSError as error:
        terminal.fail(f"cannot write {out}: {error.strerror}")
