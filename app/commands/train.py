"""hotloop train"""

import dataclasses
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from hotloop import flags
from hotloop.commands.train_policy import train_policy
from hotloop.display import terminal

if TYPE_CHECKING:
    from hotloop.agents.critic.scores import Scores
    from hotloop.agents.critic.training import Tasks

train_commands = typer.Typer(help="Train the critic or the policy.", no_args_is_help=True, rich_markup_mode=None)

REPORT = "report.json"
_SHOWN = ("count", "brier", "crps", "log_loss", "calibration_error")


@train_commands.command()
def critic(
    files: Annotated[
        list[Path] | None, typer.Argument(help="Pools, or files of `hotloop memory measurements`. Default: memory.")
    ] = None,
    hardware: Annotated[str, typer.Option(metavar="TEXT", help="Part of its name, if there are several.")] = "",
    memory: flags.Memory = None,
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
    device: flags.Device = None,
    seed: flags.Seed = None,
    json: flags.Json = False,
) -> None:
    """Train a forecaster on measured kernels, and score it on kinds of op that it did not see."""
    if reward not in ("brier", "crps", "both"):
        terminal.fail(f"--reward is {reward!r}: choose brier, crps or both")
    if not 0 < adapted <= 1:
        terminal.fail(f"--adapted is {adapted}: give a share above 0 and at most 1")
    with terminal.working():
        from hotloop.agents.critic import storage
        from hotloop.memory.store import memory_path
        from hotloop.settings import load_settings

        options = load_settings(memory=memory, device=device, seed=seed)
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
    if json:
        terminal.print_json(found | {"scores": {name: dataclasses.asdict(each) for name, each in scored.items()}})
        return
    for name, value in found.items():
        print(terminal.plain(f"{name}: {value}"))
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

    import json

    from hotloop.agents.critic.coaching import coach
    from hotloop.agents.critic.grpo import Course
    from hotloop.agents.search.machine import choose_device
    from hotloop.memory.files import write_whole

    def progress(line: str) -> None:
        print(terminal.plain(line), file=sys.stderr)

    report = coach(tasks, name, Course(**course), choose_device(device), out, progress)
    write_whole(out / REPORT, json.dumps(dataclasses.asdict(report)))
    return {"path": str(out), "held_out": report.held_out, "questions": report.trained_on}, report.scores()


train_commands.command("policy")(train_policy)
