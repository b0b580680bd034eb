"""Shows a recording's hot spots, what remix made of them, and what replay kept."""

import os
from statistics import median

from rich.console import Console
from rich.table import Column, Table

from hotloop.display.terminal import plain, reply_request, say
from hotloop.tools.replay.recording import FunctionSite, Outcome, Recording, Remix, Replay, Rest, Spot

MOST_ROWS = 12
ORIGINS = {"inductor": "torch.compile's kernel", "model": "a model's kernel", "memory": "a kernel from memory"}


def show_recording(screen: Console, recording: Recording, folder: str) -> None:
    parts: list[Spot | Rest] = sorted([*recording.spots, *recording.rest], key=lambda part: -part.seconds)
    if not parts:
        screen.print("hotloop: the program ran no torch op and launched no Triton kernel in its own process.")
        return
    table = _table("share", "time", "calls", "kept", left=("what",))
    for part in parts[:MOST_ROWS]:
        counts = (str(part.calls), str(len(part.instances))) if isinstance(part, Spot) else ("", "")
        table.add_row(f"{recording.share(part):.1%}", _time(part.seconds), *counts, plain(_what(part)))
    screen.print(table)
    covered = sum(recording.share(spot) for spot in recording.spots if spot.instances)
    size = f"{sum(recording.stored_bytes.values()) / 2**20:.1f} MiB"
    spots = "1 spot holds" if len(recording.spots) == 1 else f"{len(recording.spots)} spots hold"
    screen.print(f"{spots} {covered:.0%} of the {_time(recording.seconds)} in kernels. {size} kept.", soft_wrap=True)
    if recording.status:
        screen.print(f"The program ended with status {recording.status}. What it did until then is kept.")
    if covered:
        screen.print(f"Next: hotloop remix {plain(folder)}", soft_wrap=True)


def show_remix(screen: Console, remix: Remix, folder: str) -> None:
    shown = [each for each in remix.outcomes if each.status != "skipped" or each.share >= 0.01]
    table = _table("share", "original", "launch", "+compiler", "+source", left=("spot", "winner"))
    for each in shown:
        levels = [
            f"{each.levels[name]:.2f}x" if name in each.levels else "" for name in ("launch", "compiler", "source")
        ]
        original = _time(each.original_us / 1e6) if each.original_us else ""
        table.add_row(f"{each.share:.1%}", original, *levels, plain(each.name), plain(_verdict(each)))
    screen.print(table if shown else "The recording has no spot to remix.")
    if any(each.provisional for each in shown):
        screen.print("Triton ran in its interpreter, whose times say nothing about a GPU.")
    if prompts := [prompt for each in shown for prompt in each.prompts]:
        say(*reply_request(prompts))
    elif any(each.stop_reason != "finished" for each in shown):
        screen.print("Some searches were stopped early. The same command goes on with them.")
    if any(each.winner for each in shown):
        screen.print(f"Next: hotloop replay {plain(folder)} -- python ...", soft_wrap=True)


def show_replay(replay: Replay, remix: Remix) -> None:
    lines = []
    for each in remix.outcomes:
        if each.winner:
            fate = "kept" if each.key in replay.kept else f"dropped: {replay.dropped.get(each.key)}"
            lines.append(f"{each.name} ({each.share:.0%} of the time, {each.speedup:.2f}x alone): {fate}")
    if replay.before_s:
        lines.append(f"before  {_spread(replay.before_s)}")
    if replay.after_s:
        gain = 1 - median(replay.after_s) / median(replay.before_s)
        lines.append(f"after   {_spread(replay.after_s)}: {gain:.0%} less time")
        lines.append(f"The output differs: {replay.difference}" if replay.difference else "The output agrees.")
    else:
        lines.append("No winner helps the whole program, so it ran as it is.")
    say(*lines, stderr=True)


def _table(*right: str, left: tuple[str, ...]) -> Table:
    figures = [Column(name, justify="right", no_wrap=True) for name in right]
    words = [Column(name, overflow="fold") for name in left]
    return Table(*figures, *words, box=None, pad_edge=False)


def _what(part: Spot | Rest) -> str:
    if isinstance(part, Rest):
        return f"other ops in {_where(part.site)}: {part.why}"
    inputs = part.inputs if len(part.inputs) < 60 else f"{part.inputs[:56]} ..."
    return f"{part.kind} {part.label or _where(part.sites[0])} on {inputs}" + f": {part.unfit}" * bool(part.unfit)


def _where(site: FunctionSite) -> str:
    return f"{site.name} ({os.path.basename(site.path)}:{site.line})" if site.path else site.name


def _verdict(outcome: Outcome) -> str:
    if not (winner := outcome.winner):
        return f"none: {outcome.reason.strip().partition(chr(10))[0][:200]}"
    settings = " ".join(f"{name}={value}" for name, value in winner.settings.items())
    return ", ".join(filter(None, [f"{outcome.speedup:.2f}x", ORIGINS.get(winner.origin), settings]))


def _time(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.1f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.1f} us"


def _spread(seconds: list[float]) -> str:
    runs = f"median of {len(seconds)}, from {min(seconds):.2f} to {max(seconds):.2f}" if len(seconds) > 1 else "one run"
    return f"{median(seconds):.2f} s ({runs})"
