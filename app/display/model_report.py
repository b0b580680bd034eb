"""The report on a whole model: the words that the terminal and the page share, and the terminal's form of them."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from rich.table import Column, Table
from rich.text import Text

from hotloop.agents.search.result import RegionResult, Result, in_mib
from hotloop.display.run import STATUS_STYLES, duration, gist, short_path
from hotloop.display.terminal import console, plain, reply_request, say
from hotloop.tasks.dims import ranges_name

PAGE = "report.html"
MOST_ROWS = 12  # of each table in a terminal. The page has them all
UNFOLDED = 400  # columns, for a pipe
ORIGINS = {
    "compiler": "hotloop's kernel",
    "tuner": "hotloop's kernel",
    "memory": "a kernel from memory",
    "model": "an LLM's kernel",
    "user": "your kernel",
    "inductor": "Inductor's kernel",
}
WAYS = {"compile": "torch.compile"}
_PACKAGES = re.compile(r".*[/\\](?:site|dist)-packages[/\\]")


@dataclass(frozen=True)
class Way:
    """To run the whole model."""

    name: str
    time_us: float
    peak_bytes: int | None
    remark: str
    ours: bool = False


def ways(result: Result) -> list[Way]:
    found = [
        Way(
            WAYS.get(name, name),
            us,
            result.baselines_peak_bytes.get(name),
            "fastest baseline" * (name == result.baseline),
        )
        for name, us in result.baselines_us.items()
    ]
    if result.time_us:
        ratios = {"eager": result.speedup_eager, "torch.compile": result.speedup_compile}
        remark = ", ".join(f"{ratio:.2f}x {name}" for name, ratio in ratios.items() if ratio)
        found.append(Way("hotloop", result.time_us, result.peak_bytes, remark, ours=True))
    return found


def verdict(result: Result) -> str:
    baseline = WAYS.get(result.baseline or "", result.baseline)
    if result.status == "improved" and result.speedup_interval:
        low, high = result.speedup_interval
        return f"{result.speedup:.2f}x ({low:.2f} to {high:.2f}) the fastest baseline, which is {baseline}."
    advice = f"Keep {baseline}" if result.stop_reason == "finished" else "No gain yet"
    return f"{advice}: {result.reason}."


def what_was_timed(result: Result) -> str:
    call = "one step" if result.backward else "one call"
    call = f"generating {result.new_tokens} tokens" if result.new_tokens else call
    return call + f" on {result.example}" * bool(result.example)


def remarks(result: Result) -> Iterator[str]:
    yield from result.notes
    if result.unraced:
        yield f"{result.unraced.rstrip('.')}."
    if result.new_tokens:
        rates = (f"{way.name} {result.new_tokens / way.time_us * 1e6:.1f}" for way in ways(result))
        yield f"Tokens a second: {', '.join(rates)}. The regions are those of one step."
    if result.cuda_graph:
        yield f"Each {'step of decoding' if result.new_tokens else 'call'} is replayed as a CUDA graph."
    if result.uncaptured:
        yield f"There is no CUDA graph: {result.uncaptured.rstrip('.')}."
    if replaced(result) and not (result.backward or result.new_tokens):
        yield "Training will not use these kernels: they have no backward pass. To get one, add --backward."
    cost = "at an unknown price" if result.usd is None else f"${result.usd:.2f}"
    paid = f", {result.tokens} tokens, {cost}" * bool(result.tokens)
    yield f"{result.measurements} candidates timed. This command took {result.seconds:.0f} s{paid}."
    if result.stop_reason != "finished" and not result.prompts:
        yield f"Stopped early ({result.stop_reason}). The same command goes on from here, within its budgets."


def buckets(result: Result) -> Iterator[tuple[str, str]]:
    """With --dim, each range of sizes and what serves it."""
    for each in result.buckets:
        served = f"kernels for {each.strategy}" + (f", {each.speedup_eager:.2f}x eager" if each.speedup_eager else "")
        yield ranges_name(each.ranges), served if each.strategy else f"left as it is: {gist(each.reason)}"


def replaced(result: Result) -> list[RegionResult]:
    return [each for each in result.regions if each.replaced_by]


def left(result: Result) -> list[RegionResult]:
    return [each for each in result.regions if not each.replaced_by]


def replacement(region: RegionResult) -> str:
    return ORIGINS.get(region.replaced_by or "", region.replaced_by or "")


def line_of(region: RegionResult) -> str:
    """From the package's folder, or from here."""
    return _PACKAGES.sub("", region.line) if _PACKAGES.match(region.line) else short_path(region.line)


def show_report(result: Result) -> None:
    screen = console()
    screen.print(Text.assemble((plain(result.task), "bold"), ": ", (result.status, STATUS_STYLES[result.status])))
    screen.print(Text(plain(f"{result.hardware}; {what_was_timed(result)}"), "dim"), soft_wrap=True)
    _show_replaced(replaced(result))
    _show_left(left(result))
    table = _table("", *(Column(name, justify="right") for name in ("time", "peak memory")), "")
    for way in ways(result):
        cells = plain(way.name), duration(way.time_us), in_mib(way.peak_bytes), way.remark
        table.add_row(*cells, style="bold" * way.ours)
    screen.print("", table)
    say(verdict(result))
    if result.buckets:
        say("", *(f"{name}: {outcome}" for name, outcome in buckets(result)))
    say("", *remarks(result), *reply_request([*map(short_path, result.prompts)]))
    say("", f"report  {short_path(f'{result.folder}/{PAGE}')}")
    if result.usage:
        say(
            "Use it with:" if result.status == "improved" else "To use the kernels in place of eager:",
            f"  {result.usage}",
        )


def _show_replaced(regions: list[RegionResult]) -> None:
    if not regions:
        return
    figures = (Column(name, justify="right", no_wrap=True) for name in ("share", "calls", "eager", "speedup"))
    table = _table(*figures, Column("replaced by", no_wrap=True), Column("region", overflow="fold"))
    for each in regions[:MOST_ROWS]:
        cells = f"{each.share:.0%}", str(each.calls), duration(each.eager_us or 0), f"{each.speedup or 1:.2f}x"
        table.add_row(*cells, plain(replacement(each)), plain(each.name))
    screen = console()
    screen.width = screen.width if screen.is_terminal else UNFOLDED
    screen.print("", table)
    _show_rest(regions[MOST_ROWS:])


def _show_left(regions: list[RegionResult]) -> None:
    """Calls that no region can hold have no time, and come before the regions that have next to none."""
    regions = sorted(regions, key=lambda each: bool(each.key) and each.share < 0.01)
    count = min(MOST_ROWS, sum(not each.key or each.share >= 0.01 for each in regions))
    if count:
        say("", "share  left as it is")
    for each in regions[:count]:
        share = f"{each.share:.0%}" * bool(each.key)
        say(f"{share:>5}  {each.name} ({line_of(each)})")
        console().print(Text(f"         {gist(each.reason)}", "dim"), soft_wrap=True)
    _show_rest(regions[count:], " left as they are" * (not count))


def _show_rest(regions: list[RegionResult], what: str = "") -> None:
    if regions:
        say(f"{sum(each.share for each in regions):5.0%}  {len(regions)} more{what}, which the report lists")


def _table(*columns: Column | str) -> Table:
    return Table(*columns, box=None, pad_edge=False)
