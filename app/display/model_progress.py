"""Shows a whole model's search by region: live on a terminal, and as plain lines elsewhere.

It reads the run's folder, so it does not matter which process searches a region.
"""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Column, Table
from rich.text import Text

from hotloop.display.model_report import ORIGINS
from hotloop.display.run import gist
from hotloop.display.terminal import console, plain
from hotloop.memory import events
from hotloop.memory.events import Event
from hotloop.tasks import TaskError
from hotloop.tools.replay import recording as files
from hotloop.tools.replay.recording import Outcome, Recording, Remix

POLL_S = 0.5  # each look takes a core from a kernel that is being timed on the CPU


@dataclass
class _Row:
    name: str
    share: float
    log: Path
    read: int = 0  # bytes of the log
    doing: str = ""  # while it is searched
    timed: int = 0
    best: float = 0.0
    outcome: Outcome | None = None

    def hear(self, event: Event) -> None:
        self.doing = event.doing if isinstance(event, events.AgentActed) else self.doing or "starting"
        if isinstance(event, events.CandidateJudged) and event.outcome == "accepted" and event.stage == "measured":
            self.timed, self.best = self.timed + 1, max(self.best, event.speedup or 0.0)

    @property
    def settled(self) -> bool:
        return bool(self.outcome and self.outcome.stop_reason != "waiting" and not self.doing)

    def state(self) -> Text:
        if self.doing:
            so_far = f"{self.timed} timed, best {self.best:.2f}x its rivals; " * bool(self.timed)
            return Text(plain(so_far + self.doing), "cyan")
        if not (self.outcome and self.settled):
            return Text("waiting", "dim")
        if winner := self.outcome.winner:
            return Text(f"{self.outcome.speedup:.2f}x eager, {ORIGINS[winner.origin]}", "green")
        return Text(f"stays: {gist(self.outcome.reason)}", "dim")


class RegionBoard:
    def __init__(self, title: str, screen: Console) -> None:
        self._title, self._screen, self._doing = title, screen, "starting"
        self._started, self._lock = time.monotonic(), threading.RLock()
        self._rows: dict[str, _Row] = {}
        self._folder: Path | None = None
        self._saved = 0  # when remix.json was last written

    def say(self, doing: str) -> None:
        self.look()
        self._doing = doing
        self._line(doing)

    def note(self, *lines: str) -> None:
        """These stay on a terminal."""
        for line in lines:
            self._screen.print(plain(line), soft_wrap=True)

    def follow(self, folder: Path, recording: Recording) -> None:
        """From before the searches start, so that what the folder has by now is an earlier command's."""
        rows = {}
        for spot in recording.hottest():
            log = folder / "runs" / spot.key / "events.jsonl"
            rows[spot.key] = _Row(spot.name, recording.share(spot), log, log.stat().st_size if log.exists() else 0)
        with self._lock:
            self._folder, self._rows = folder, rows
            self._read_outcomes(quietly=True)
        calls, done = sum(spot.calls for spot in recording.spots), sum(row.settled for row in rows.values())
        earlier = f"; an earlier run has searched or skipped {done}" * bool(done)
        self._line(f"{len(rows)} distinct regions, run {calls} times in all{earlier}")

    def look(self) -> None:
        with self._lock, suppress(OSError, TaskError, ValueError):  # the search reports damage, in better words
            self._read_outcomes()
            for row in self._rows.values():
                was_searched = row.doing
                found, row.read = events.events_after(row.log, row.read)
                for event in found:
                    row.hear(event)
                if row.doing and not was_searched:
                    self._line(f"searching {row.name} ({row.share:.0%} of the time)")

    def _read_outcomes(self, quietly: bool = False) -> None:
        path = self._folder and files.path_of(self._folder, Remix)
        if not (path and path.exists()) or path.stat().st_mtime_ns == self._saved:
            return
        self._saved, remix = path.stat().st_mtime_ns, files.read(path.parent, Remix)
        for outcome in remix.outcomes if remix else ():
            if (row := self._rows.get(outcome.key)) and outcome != row.outcome:
                row.outcome = outcome
                if outcome.stop_reason != "waiting":
                    row.doing, row.read = "", row.log.stat().st_size if row.log.exists() else 0
                if row.settled and outcome.status != "skipped" and not quietly:
                    self._line(f"{row.name}: {row.state().plain}")

    def _line(self, line: str) -> None:
        if not self._screen.is_terminal:
            self._screen.print(f"[{time.monotonic() - self._started:4.0f} s] {plain(line)}", soft_wrap=True)

    def __rich__(self) -> RenderableType:
        rows, room = [*self._rows.values()], max(3, self._screen.height - 4)
        # Those that are being searched always show, and then the largest.
        shown = sorted(sorted(rows, key=lambda row: not row.doing)[:room], key=lambda row: -row.share)
        words = (Column(ratio=1, no_wrap=True, overflow="ellipsis") for _ in range(2))
        table = Table.grid(Column(justify="right", width=4), *words, padding=(0, 2), expand=True)
        for row in shown:
            table.add_row(f"{row.share:.0%}", Text(plain(row.name), "bold" if row.doing else ""), row.state())
        done = f", {sum(row.settled for row in rows)} of {len(rows)} regions done" * bool(rows)
        status = f": {plain(self._doing)}{done}, {time.monotonic() - self._started:.0f} s"
        more = [Text(f"      and {len(rows) - room} more", "dim")] * (len(rows) > room)
        return Group(Text.assemble((plain(self._title), "bold"), status), table, *more)


@contextmanager
def following(title: str) -> Iterator[RegionBoard]:
    screen, ended = console(stderr=True), threading.Event()
    screen.file = sys.stderr  # as it is now, since tracing swallows what is written there meanwhile
    board = RegionBoard(title, screen)

    def keep_looking() -> None:
        while not ended.wait(POLL_S):
            board.look()

    thread = threading.Thread(target=keep_looking, daemon=True)
    with Live(board, console=screen, refresh_per_second=2, transient=True) if screen.is_terminal else nullcontext():
        thread.start()
        try:
            yield board
        finally:
            ended.set()
            thread.join()
