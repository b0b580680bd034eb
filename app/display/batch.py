"""Shows a batch: a line for each task, under a progress bar on a terminal, then the suite's figures."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from pathlib import Path
from typing import Any

from rich import progress as bars
from rich.table import Table

from hotloop.agents.search.result import peaks
from hotloop.display.run import gist
from hotloop.display.terminal import console, plain, reply_request, say
from hotloop.evals.batch.driver import Progress

MEANS = {
    "geomean": "over the fastest baseline",
    "geomean_without_algebraic": "without algebraic wins",
    "geomean_compile": "over default torch.compile",
    "geomean_eager": "over eager",
}


@contextmanager
def following(heading: str = "") -> Iterator[Callable[[Progress], None]]:
    screen = console(stderr=True)
    if heading:
        say(f"== {heading}", stderr=True)
    columns = (bars.BarColumn(), bars.MofNCompleteColumn(), bars.TimeElapsedColumn(), "{task.description}")
    bar = bars.Progress(*columns, console=screen, transient=True, refresh_per_second=1)
    row = bar.add_task("")

    def report(progress: Progress) -> None:
        eta = "" if progress.eta_s is None else f"ETA {timedelta(seconds=round(progress.eta_s))}"
        bar.update(row, completed=progress.done, total=progress.total, description=eta)
        line = _line(progress) if screen.is_terminal else f"{_line(progress)}  {eta}".rstrip()
        screen.print(plain(line), soft_wrap=True)

    with bar if screen.is_terminal else nullcontext():
        yield report


def _line(progress: Progress) -> str:
    result = progress.result
    if result is None:
        return f"{progress.total} tasks" + (f", {progress.done} already done" if progress.done else "")
    outcome = f"{result.speedup:.2f}x {result.baseline}" if result.status == "improved" else gist(result.reason)
    if result.status == "improved" and (
        memory := peaks(result.peak_bytes, result.baseline_peak_bytes, result.baseline)
    ):
        outcome += f", {memory}"
    return f"[{progress.done}/{progress.total}] {result.task}: {result.status}, {outcome} ({result.seconds:.1f} s)"


def show_summary(summary: Mapping[str, Any], folder: Path) -> None:
    table = Table.grid(padding=(0, 2))
    counts = summary["counts"] | ({"pending": len(summary["pending"])} if summary["pending"] else {})
    table.add_row("tasks", ", ".join(f"{count} {status}" for status, count in counts.items()) or "none")
    if summary["geomean"] is not None:
        for key, label in MEANS.items():
            if summary[key] is not None:
                table.add_row("geometric mean" if key == "geomean" else "", f"{summary[key]:.2f}x {label}")
        table.add_row("fast_p", "  ".join(f"{p}: {share:.0%}" for p, share in summary["fast_p"].items()))
    table.add_row("hardware", plain(", ".join(summary["hardware"])))
    table.add_row("time", f"{summary['seconds']:.0f} s in this call, {summary['gpu_s']:.0f} s on the device in all")
    console().print(table)
    say(f"Results are in {folder / 'results.json'} and {folder / 'results.csv'}")
    if any(task["kernel"] and not task["backward"] for task in summary["tasks"]):
        say("Training will not use these kernels: they have no backward pass. To get one, add --backward.")
    show_waiting([summary])


def show_waiting(summaries: Sequence[Mapping[str, Any]]) -> None:
    """What is left for the user to do."""
    say(*(f"warning: {warning}" for summary in summaries for warning in summary["warnings"]))
    if any(summary["pending"] for summary in summaries):
        say("Run the same command again for the pending tasks.")
    say(*reply_request([prompt for summary in summaries for task in summary["tasks"] for prompt in task["prompts"]]))
