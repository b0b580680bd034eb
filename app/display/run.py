"""Shows one run from its events: live on a terminal, as plain lines elsewhere, and as a table at the end."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from rich.console import Group, RenderableType
from rich.live import Live
from rich.table import Column, Table
from rich.text import Text

from hotloop.agents.search.budget import spent
from hotloop.agents.search.options import Options
from hotloop.agents.search.result import NO_BACKWARD, Bucket, JudgedSize, Result, at_pace, peaks
from hotloop.display.terminal import console, plain, reply_request
from hotloop.memory import events
from hotloop.memory.events import Event, Listener
from hotloop.tasks.dims import ranges_name

AGENTS = ("planner", "writer", "compiler", "critic", "verifier", "tuner")
STATUS_STYLES = {"improved": "bold green", "kept_baseline": "yellow", "degenerate": "yellow", "failed": "bold red"}


def duration(time_us: float) -> str:
    return f"{time_us / 1000:.3f} ms" if time_us >= 1000 else f"{time_us:.1f} us"


def gist(text: str) -> str:
    """One line of a message: the last of a traceback, the first of anything else."""
    lines = plain(text).strip().splitlines() or [""]
    return lines[-1 if "Traceback (most recent call last)" in text else 0][:200]


class Board:
    """What the events so far add up to."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._started = time.monotonic()
        self._events: list[Event] = []
        self._title = "starting"
        self._doing: dict[str, str] = {}
        self._active = ""
        self._baseline = ""
        self._names: dict[str, str] = {}
        self._right: dict[str, events.CandidateJudged] = {}

    def hear(self, event: Event) -> str | None:
        """Takes the event in. Returns a line about it, if it is worth one."""
        self._events.append(event)
        match event:
            case events.RunStarted():
                self._right, self._baseline = {}, ""
                self._title = f"{event.task} on {event.hardware}" + (", resumed" if event.resumed else "")
                return self._title
            case events.AgentActed():
                self._doing[event.agent], self._active = event.doing, event.agent
            case events.BaselinesTimed():
                self._baseline = f"{event.fastest}, {duration(event.times_us[event.fastest])}"
                return "baselines: " + ", ".join(f"{name} {duration(us)}" for name, us in event.times_us.items())
            case events.CandidateWritten():
                self._names.setdefault(event.candidate, f"{event.strategy} {event.candidate[:6]} ({event.origin})")
            case events.CandidateDropped():
                return f"dropped {self._names.get(event.candidate, event.candidate)}: {gist(event.reason)}"
            case events.CandidateJudged(outcome="accepted"):
                self._right = self._right | {event.candidate: event}
                return f"{event.stage} {self._describe(event)}"
            case events.CandidateJudged():
                self._right = {name: each for name, each in self._right.items() if name != event.candidate}
                return f"rejected {self._names.get(event.candidate, event.candidate)}: {gist(event.reason)}"
            case events.ModelReplied():
                cost = f"${event.usd:.4f}" if event.priced else "price unknown"
                return f"model: {gist(event.problem or 'replied')} ({event.tokens} tokens, {cost})"
            case events.Notice():
                return event.text
        return None

    def __rich__(self) -> RenderableType:
        table = Table.grid(padding=(0, 2))
        table.add_column(style="cyan", no_wrap=True)
        table.add_column(no_wrap=True, overflow="ellipsis", max_width=max(20, console(stderr=True).width - 12))
        for agent in AGENTS:
            table.add_row(agent, Text(plain(self._doing.get(agent, "")), "bold" if agent == self._active else "dim"))
        best = max(self._right.values(), key=lambda each: each.speedup or 0.0, default=None)
        table.add_row("baseline", Text(self._baseline))
        table.add_row("best", Text(plain(self._describe(best)) if best else "", "green"))
        table.add_row("budget", Text(self._budget()))
        return Group(Text(plain(self._title), "bold"), table)

    def _describe(self, event: events.CandidateJudged) -> str:
        speed = f"{duration(event.time_us)}, {event.speedup:.2f}x" if event.time_us and event.speedup else "not timed"
        if event.time_us and event.speedup and event.stage != "measured":  # a race times the baseline again
            speed += f" against {duration(event.time_us * event.speedup)}"
        return f"{self._names.get(event.candidate, event.candidate)}: {speed}"

    def _budget(self) -> str:
        def used(amount: str, limit: float | None) -> str:
            return amount if limit is None else f"{amount} of {limit:g}"

        options, cost = self._options, spent(self._events)
        parts = [
            used(f"{time.monotonic() - self._started:.0f}", options.max_time) + " s",
            used(f"{cost.search_gpu_s:.1f}", options.max_gpu_time) + " s on the device",
        ]
        if options.model:
            parts.append(used(str(cost.tokens), options.max_tokens) + " tokens")
            parts.append(used(f"${cost.usd:.2f}", options.max_usd) if cost.priced else "price unknown")
        return ", ".join(parts)


@contextmanager
def watching(options: Options) -> Iterator[Listener]:
    board, screen, since = Board(options), console(stderr=True), time.time()

    def listen(event: Event) -> None:
        line = board.hear(event)
        if line and event.at >= since and (not screen.is_terminal or isinstance(event, events.Notice)):
            screen.print(plain(line), soft_wrap=True)

    # Each redraw takes a core from a kernel that is being timed on the CPU, so there are few.
    with Live(board, console=screen, refresh_per_second=2, transient=True) if screen.is_terminal else nullcontext():
        yield listen


def show_result(result: Result) -> None:
    for part in result_view(result).renderables:
        console().print(part, soft_wrap=isinstance(part, Text))  # a path stays whole, so that it can be copied


def result_view(result: Result) -> Group:
    times = Table.grid(Column(), Column(justify="right"), Column(), padding=(0, 2))
    for name, time_us in _baseline_times(result).items():
        times.add_row(name, duration(time_us), "fastest baseline" if name == result.baseline else "")
    if result.time_us:
        times.add_row(f"hotloop ({result.strategy})", duration(result.time_us), _ratios(result), style="bold")

    title = Text.assemble((plain(result.task), "bold"), ": ", (result.status, STATUS_STYLES[result.status]))
    lines = (Text(plain(line)) for line in [*_remarks(result), *_next_step(result)])
    table = _bucket_table(result) if result.buckets else times
    return Group(title, Text(plain(result.hardware or ""), "dim"), table, *lines)


def _bucket_table(result: Result) -> Table:
    headers = ("time", "fastest", "", "eager", "compile")
    table = Table("", *(Column(header, justify="right") for header in headers), box=None, pad_edge=False)

    def ratios(row: Bucket | JudgedSize | Result, interval: tuple[float, float] | None) -> list[str]:
        cells = [f"{ratio:.2f}x" if ratio else "" for ratio in (row.speedup, row.speedup_eager, row.speedup_compile)]
        return [cells[0], "({:.2f} to {:.2f})".format(*interval) if interval else "", *cells[1:]]

    for bucket in result.buckets:
        name = ranges_name(bucket.ranges)
        table.add_row(name, "" if bucket.strategy else "original", *ratios(bucket, None), style="bold")
        for size in bucket.judged:
            name = f"  at {', '.join(map(str, size.sizes.values()))}"
            table.add_row(name, duration(size.time_us), *ratios(size, size.speedup_interval))
    if result.speedup_interval:
        table.add_row("geometric mean", "", *ratios(result, result.speedup_interval), style="bold")
    return table


def _baseline_times(result: Result) -> dict[str, float]:
    """A stored result may still have them as they were timed alone."""
    if result.status == "improved" and result.time_us and result.speedup and result.baseline in result.baselines_us:
        return at_pace(result.baselines_us, result.baseline, result.time_us * result.speedup)
    return result.baselines_us


def _ratios(result: Result) -> str:
    if result.speedup_interval:
        return "{:.2f}x ({:.2f} to {:.2f})".format(result.speedup or 0.0, *result.speedup_interval)
    baseline_us = result.baselines_us.get(result.baseline or "")
    return f"{baseline_us / result.time_us:.2f}x" if baseline_us and result.time_us else ""


def _remarks(result: Result) -> Iterator[str]:
    ratios = {"eager": result.speedup_eager, "torch.compile": result.speedup_compile}
    facts = [f"{ratio:.2f}x {name}" for name, ratio in ratios.items() if ratio]
    if result.roofline_share:
        facts.append(f"{result.roofline_share:.0%} of the roofline")
    if facts and not result.buckets:
        yield ", ".join(facts)
    if memory := peaks(result.peak_bytes, result.baseline_peak_bytes, result.baseline):
        yield f"{memory}{', at the largest size' * bool(result.buckets)}"
    if result.kernel and not result.backward:
        yield NO_BACKWARD
    name = result.baseline or ""
    alone_us, raced_us = (result.baselines_alone_us or result.baselines_us).get(name), _baseline_times(result).get(name)
    if alone_us and raced_us and abs(raced_us / alone_us - 1) > 0.1:
        paces = f"{name} took {duration(alone_us)} at first and {duration(raced_us)} in the race"
        yield f"The machine's pace changed: {paces}. All times above are at the race's pace."
    for reason in dict.fromkeys(bucket.reason for bucket in result.buckets if bucket.reason != result.reason):
        if reason:
            yield f"Where the original code runs: {reason}"
    if result.kernel and result.settings.get("cuda_graphs"):
        yield "These times are of CUDA graphs. Call the kernel once, capture it with torch.cuda.graph, then replay it."
    if result.algebraic:
        yield "Part of the gain is algebraic: the kernel does less arithmetic than the reference."
    if result.fallback_ops:
        yield f"Left to PyTorch, since hotloop cannot lower them: {', '.join(result.fallback_ops)}"
    if result.library_ops:
        yield f"Left to PyTorch's libraries, by choice: {', '.join(result.library_ops)}"
    cost = "at an unknown price" if result.usd is None else f"${result.usd:.2f}"
    paid = f", {result.tokens} tokens, {cost}" if result.tokens else ""
    yield f"{result.measurements} candidates timed in {result.seconds:.0f} s{paid}."
    if (added := result.model_added) and added.kernels:
        speed = f"; its best ran at {added.speedup:.2f}x the best kernel without it" if added.speedup else ""
        yield f"{added.right} of the model's {added.kernels} answers were right{speed}."
    if result.prompts:
        yield from reply_request([short_path(prompt) for prompt in result.prompts])
    elif result.stop_reason != "finished":
        yield f"Stopped early ({result.stop_reason}). The same command goes on from here, within its budgets."


def _next_step(result: Result) -> Iterator[str]:
    yield ""
    if not result.kernel or not result.certificate:
        keep = {"eager": "Keep eager PyTorch", "compile": "Keep torch.compile", "user": "Keep your own kernel"}
        advice = keep.get(result.baseline or "") or f"Keep the baseline ({result.baseline})"
        advice = advice if result.baseline else "Keep what you have"
        yield f"{advice}: {result.reason}." if result.status == "kept_baseline" else result.reason
        return
    kernel = short_path(result.kernel)
    yield f"kernel       {kernel}"
    yield f"certificate  {short_path(result.certificate)}"
    if result.diff:
        yield f"diff         {short_path(result.diff)}"
    yield "Copy kernel.py into your project, then paste:"
    if "def from_module(" in Path(result.kernel).read_text(encoding="utf-8"):
        yield "  from kernel import ModelNew; model = ModelNew.from_module(model)"
    else:
        yield "  from kernel import ModelNew; fast = ModelNew(*init_args); fast.load_state_dict(model.state_dict())"


def short_path(path: str) -> str:
    return min(os.path.relpath(path), path, key=len)
