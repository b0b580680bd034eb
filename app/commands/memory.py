"""hotloop memory"""

import json
import math
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from hotloop import flags
from hotloop.display import terminal
from hotloop.display.terminal import say

if TYPE_CHECKING:
    from hotloop.memory.store import Memory

memory_commands = typer.Typer(help="Work with what hotloop remembers.", no_args_is_help=True, rich_markup_mode=None)

Task = Annotated[str, typer.Option(metavar="TEXT", help="Only tasks and overlap patterns whose name holds this.")]
Hardware = Annotated[str, typer.Option(metavar="TEXT", help="Only hardware whose name holds this.")]
Out = Annotated[Path, typer.Argument(help="The JSON Lines file to write.")]

MOST = 2**31


@memory_commands.command("list")
@flags.settings("memory")
def list_(
    task: Task = "",
    hardware: Hardware = "",
    limit: Annotated[int, typer.Option(min=1, max=MOST, metavar="N", help="The most rows, newest first.")] = 50,
    json_: flags.Json = False,
    **settings: Any,
) -> None:
    """List the remembered tasks, each with its best kernel, and the overlap strategies."""
    with _opened(settings) as store:
        from hotloop.memory.catalog import listing

        found = listing(store, task, hardware, limit)
    if json_:
        return terminal.print_json(found)
    if found["problems"]:
        _table(("task", "sizes", "hardware", "kernels", "failed", "best", "time"), map(_problem_row, found["problems"]))
    if found["overlaps"]:
        _table(("overlap", "sizes", "hardware", "ranks", "strategy", "time"), map(_overlap_row, found["overlaps"]))
    if not any(found.values()):
        say(f"{store.path} holds nothing" + " that matches" * bool(task or hardware))


@memory_commands.command()
@flags.settings("memory")
def show(
    name: Annotated[str, typer.Argument(help="The start of a kernel's id, or a task's name for its best kernel.")],
    source: Annotated[bool, typer.Option("--source", help="Print the kernel's file, and nothing else.")] = False,
    json_: flags.Json = False,
    **settings: Any,
) -> None:
    """Show one kernel: its settings, its moves and every verdict on it."""
    with _opened(settings) as store:
        from hotloop.memory.catalog import kernel

        found = kernel(store, name)
    if json_:
        return terminal.print_json(found)
    if source:
        if not found["source"]:
            terminal.fail(
                f"{found['id']} was imported as moves, and has no source until `hotloop optimize` rebuilds it"
            )
        return print(terminal.plain(found["source"]) if sys.stdout.isatty() else found["source"], end="")
    say(f"{found['id']}: {found['task']} [{_sizes(found['sizes'])}] on {found['hardware']}, {found['precision']}")
    say(f"{found['strategy']} {json.dumps(found['knobs'])}, from {'a file' if found['imported'] else found['origin']}")
    say(*filter(None, (found["idea"], found["error"])))
    for move in ["written as code: see --source"] if found["moves"] is None else found["moves"]:
        say(f"  {move}")
    _table(("when", "stage", "outcome", "time", "reason"), map(_measurement_row, found["measurements"]))


@memory_commands.command()
@flags.settings("memory")
def export(
    out: Out,
    task: Task = "",
    hardware: Hardware = "",
    no_code: Annotated[bool, typer.Option("--no-code", help="Only moves. Code holds its task's source.")] = False,
    json_: flags.Json = False,
    **settings: Any,
) -> None:
    """Write the accepted kernels and the overlap strategies to a file that `import` reads."""
    with _opened(settings) as store:
        from hotloop.memory.exchange import export_memory

        _prepare_to_write(out, store)
        tally = export_memory(store, out, task, hardware, code=not no_code)
    if json_:
        return terminal.print_json({key: count for key, count in asdict(tally).items() if key != "known"})
    say(f"Wrote {tally.kernels} kernels ({tally.with_code} as code) and {tally.overlaps} overlap strategies to {out}")


@memory_commands.command("import")
@flags.settings("memory")
def import_(
    file: Annotated[Path, typer.Argument(help="A file that `hotloop memory export` wrote.")],
    json_: flags.Json = False,
    **settings: Any,
) -> None:
    """Add someone's kernels. Nothing is run now, and none is trusted until it is judged here."""
    with terminal.working():
        from hotloop.memory.exchange import import_entries, read_export

        entries = read_export(file)
    with _opened(settings, create=True) as store:
        tally = import_entries(store, entries)
    if json_:
        return terminal.print_json(asdict(tally))
    added = f"{tally.kernels} kernels ({tally.with_code} as code) and {tally.overlaps} overlap strategies"
    say(f"Imported {added}; {tally.known} were already there. Each is judged again before it is used.")


@memory_commands.command()
@flags.settings("memory")
def prune(
    task: Task = "",
    hardware: Hardware = "",
    older_than: Annotated[
        float, typer.Option(min=0, metavar="DAYS", help="Only what was last judged so long ago.")
    ] = 0,
    keep: Annotated[int, typer.Option(min=0, max=MOST, metavar="N", help="Spare each problem's N best kernels.")] = 0,
    imported: Annotated[bool, typer.Option("--imported", help="Only what came from a file.")] = False,
    failures: Annotated[bool, typer.Option("--failures", help="Only what failed, so that it is tried again.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Count, and remove nothing.")] = False,
    json_: flags.Json = False,
    **settings: Any,
) -> None:
    """Forget what meets all of the conditions given."""
    if not math.isfinite(older_than):
        terminal.fail(f"--older-than takes a number of days, not {older_than}")
    if not (task or hardware or older_than or keep or imported or failures):
        terminal.fail("say what to forget: --keep, --older-than, --task, --hardware, --imported or --failures")
    with _opened(settings) as store:
        from hotloop.memory import catalog

        conditions = catalog.KernelFilter(task, hardware, older_than, keep, imported, failures)
        counts = catalog.prune(store, conditions, dry_run)
    if json_:
        return terminal.print_json(counts | {"dry_run": dry_run})
    what = "{kernels} kernels, {measurements} measurements and {overlaps} overlap strategies".format(**counts)
    what += f", and how {counts['regions']} regions' searches ended" * bool(counts["regions"])
    say(f"{'Would forget' if dry_run else 'Forgot'} {what}")


@memory_commands.command()
@flags.settings("memory")
def measurements(out: Out, hardware: Hardware = "", **settings: Any) -> None:
    """Export every measurement with its features, moves and times, and no source code."""
    with _opened(settings) as store:
        from hotloop.memory.files import write_whole

        _prepare_to_write(out, store)
        lines = [json.dumps(row, separators=(",", ":")) + "\n" for row in store.measurements(hardware)]
        if not lines:
            like = f" on hardware like {hardware!r}" if hardware else ""
            terminal.fail(f"{store.path} holds no measurements{like}")
        write_whole(out, "".join(lines))
    say(f"Wrote {len(lines)} measurements to {out}")


@contextmanager
def _opened(settings: dict[str, Any], create: bool = False) -> Iterator["Memory"]:
    with terminal.working():
        from hotloop.memory.store import Memory, memory_path

        path = memory_path(flags.options(**settings).memory)
        if path is None or not (create or path.exists()):
            terminal.fail("memory is off" if path is None else f"there is no memory at {path}")
        try:
            yield Memory(path)
        except UnicodeEncodeError:
            terminal.fail("an argument is not valid text")


def _prepare_to_write(out: Path, store: "Memory") -> None:
    if str(out.resolve()) in (f"{store.path.resolve()}{suffix}" for suffix in ("", "-wal", "-shm")):
        terminal.fail(f"{out} is the memory itself: name another file")
    if out.exists() and not out.is_file():
        terminal.fail(f"{out} is not a file")
    if out.exists() and out.stat().st_size and out.suffix != ".jsonl":
        terminal.fail(f"{out} exists, and only a .jsonl file is overwritten: name another")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        terminal.fail(f"cannot write {out}: {error.strerror}")


def _table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """One line a row, however narrow the terminal, so that ids can be copied and lines searched."""
    cells = [headings, *([" ".join(str(cell).split())[:120] for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        say("  ".join(map(str.ljust, row, widths)).rstrip())


def _sizes(sizes: Iterable[int]) -> str:
    return "x".join(map(str, sizes))


def _time(time_us: float | None, baseline_us: float | None, claimed: bool) -> str:
    if not time_us:
        return ""
    return f"{time_us:.1f} us" + (f", {baseline_us / time_us:.2f}x" if baseline_us else "") + " (claimed)" * claimed


def _problem_row(row: dict[str, Any]) -> Sequence[object]:
    best = row["best"]
    timing = _time(best["time_us"], best["baseline_us"], best["stage"] == "claimed") if best else ""
    name = f"{best['id']} {best['strategy']}" if best else "none"
    return row["task"], _sizes(row["sizes"]), row["hardware"], row["kernels"], row["failures"], name, timing


def _overlap_row(row: dict[str, Any]) -> Sequence[object]:
    timing = _time(row["time_us"], row["baseline_us"], row["imported"]) or "failed"
    strategy = f"{row['strategy']} {json.dumps(row['knobs'])}"
    return row["pattern"], _sizes(row["sizes"].values()), row["hardware"], row["world_size"], strategy, timing


def _measurement_row(row: dict[str, Any]) -> Sequence[object]:
    when = time.strftime("%Y-%m-%d %H:%M", time.localtime(row["at"]))
    return when, row["stage"], row["outcome"], _time(row["time_us"], row["baseline_us"], row["imported"]), row["reason"]
