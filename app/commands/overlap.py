"""hotloop overlap"""

import math
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from hotloop import flags
from hotloop.display import terminal

if TYPE_CHECKING:
    from hotloop.agents.overlap.run import OverlapResult

MOST_RANKS = 64  # that one command starts, or emulates


@flags.settings("device", "effort", "dtype", "mode", "max_time", "max_gpu_time", "memory", "seed")
def overlap(
    task: Annotated[
        str,
        typer.Argument(
            help="matmul_all_reduce, all_gather_matmul, matmul_reduce_scatter, or a task file that holds collectives."
        ),
    ],
    size: Annotated[str | None, typer.Option(metavar="M,K,N", help="Of a pattern's matmul, on each rank.")] = None,
    ranks: Annotated[
        int | None,
        typer.Option(min=2, max=MOST_RANKS, metavar="N", help="To start here. Default: one for each GPU, or 2."),
    ] = None,
    emulate: Annotated[
        float | None,
        typer.Option(
            metavar="RATIO",
            help="One process, and a stand-in collective that takes RATIO times the compute. Default with one GPU: 1.",
        ),
    ] = None,
    timeout: Annotated[float, typer.Option(metavar="SECONDS", help="A rank that is silent this long has hung.")] = 60.0,
    inputs: flags.Inputs = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Default: a folder under hotloop-runs/.")] = None,
    json: flags.Json = False,
    **settings: Any,
) -> None:
    """Overlap a module's compute with its collectives, and export the fastest way.

    It starts its own ranks, or takes torchrun's: torchrun --nproc-per-node 8 --no-python hotloop overlap TASK
    """
    if emulate is not None and not 0 < emulate <= 100:
        terminal.fail(f"--emulate is {emulate:g}: give a ratio above 0, and at most 100")
    if not (math.isfinite(timeout) and 0 < timeout <= 86400):
        terminal.fail(f"--timeout is {timeout:g}: give a number of seconds, up to a day")
    sizes = _sizes(size) if size is not None else None
    with terminal.working():
        from hotloop.agents.search.options import AS_IT_RUNS

        options = flags.options(**settings).model_copy(update=AS_IT_RUNS)

        import torch

        from hotloop.agents.search.machine import choose_device
        from hotloop.tasks import TaskError
        from hotloop.tools.overlap.load import check_setup
        from hotloop.tools.overlap.messages import Setup
        from hotloop.tools.overlap.team import Team, Torchrun, follow

        chosen = choose_device(options.device)
        if chosen == "cuda" and torch.version.hip:
            raise TaskError("overlap needs NVIDIA GPUs, or --device cpu")
        gpus = torch.cuda.device_count() if chosen == "cuda" else 0
        torchrun = Torchrun.connect(os.environ)
        if torchrun and (ranks or emulate):
            raise TaskError("torchrun has started the ranks: leave out --ranks and --emulate")
        if gpus == 1 and not (torchrun or ranks or emulate):
            emulate = 1.0
        world_size = torchrun.world_size if torchrun else ranks or max(2, gpus)
        setup = Setup(
            task=task,
            size=sizes,
            inputs=tuple(inputs or ()),
            dtype=options.dtype,
            mode=options.mode,
            seed=options.seed,
            emulate=emulate,
        )
        check_setup(setup, world_size)
        if torchrun and torchrun.rank:
            return follow(torchrun, chosen, setup, timeout)

        from hotloop.agents.overlap.run import overlap as run_overlap
        from hotloop.display.run import watching

        with watching(options) as listener, Team(chosen, world_size, setup, timeout, torchrun) as team:
            result = run_overlap(team, options, out, listener)
    if json:
        terminal.print_json(result.model_dump(mode="json"))
    else:
        print(terminal.plain("\n".join(_report(result))))
    raise typer.Exit(130 if result.stop_reason == "interrupted" else 0)


def _sizes(text: str) -> tuple[int, int, int]:
    parts = re.split(r"\s*[,xX]\s*", text.strip())
    if len(parts) != 3 or not all(re.fullmatch(r"[1-9][0-9]{0,8}", part) for part in parts):
        terminal.fail(f"--size is {text!r}: give three positive whole numbers, such as 8192,8192,8192")
    return int(parts[0]), int(parts[1]), int(parts[2])


def _report(result: "OverlapResult") -> list[str]:
    from hotloop.display.run import duration

    def ratio(speedup: float | None, interval: tuple[float, float] | None, over: str | None) -> list[str]:
        return [f"{speedup:.2f}x {over} ({interval[0]:.2f} to {interval[1]:.2f})"] if interval else []

    gains = ratio(result.speedup_serial, result.speedup_serial_interval, "serial")
    if result.baseline != "serial":
        gains += ratio(result.speedup, result.speedup_interval, result.baseline)
    times_us = {
        "compute alone": result.compute_us,
        "communication alone": result.communication_us,
        **result.baselines_us,
        str(result.strategy): result.time_us or 0.0,
    }
    width, label = max(map(len, times_us)), f"  [{result.label}]" * bool(result.label)
    lines = [f"{result.task}: {result.status}", f"{result.world_size} ranks, {result.hardware}"]
    lines += [f"{name:{width}}  {duration(us):>11}{label}" for name, us in times_us.items()]
    bound = f"{(result.time_us or 0.0) / (result.floor_us or math.inf):.2f} times the larger half alone"
    lines += ["", f"Winner: {result.strategy}. {'; '.join([*gains, bound])}.{label}"]
    if result.reason:
        lines.append(f"A baseline won: {result.reason}.")
    if held := result.occupancy:
        lines.append(
            f"By the driver, an SM holds {held.blocks_per_sm} of its blocks and has {held.free_bytes} bytes free."
        )
    found = "recalled from memory and judged again" if result.origin == "memory" else "timed"
    lines.append(f"{result.measurements} strategies {found} in {result.seconds:.0f} s.")
    if result.stop_reason != "finished":
        lines.append(f"Stopped early ({result.stop_reason}), so nothing was remembered. The same command goes on.")
    paste = "  from kernel import ModelNew; model = ModelNew.from_module(model)"
    return [
        *lines,
        "",
        f"kernel       {result.kernel}",
        *[f"certificate  {result.certificate}"] * bool(result.certificate),
        "Copy kernel.py into your project, then paste, on every rank:",
        paste,
    ]
