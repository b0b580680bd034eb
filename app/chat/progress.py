"""A run as the chat shows it: the agents, the candidates, and a plot of the best time. All from its events."""

import math
import time
from dataclasses import dataclass

from rich.console import Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from hotloop.agents.search.options import Options
from hotloop.display.run import AGENTS, Board, duration, gist
from hotloop.display.terminal import plain
from hotloop.memory import events
from hotloop.memory.events import Event
from hotloop.tasks import TaskError

BARS = "▁▂▃▄▅▆▇█"
PLOT_WIDTH = 32


@dataclass
class CandidateRow:
    candidate: str
    strategy: str
    promise: float | None = None
    queued: bool = False
    time_us: float | None = None
    speedup: float | None = None
    stage: str = "waiting"
    objection: str = ""


class ChatBoard(Board):
    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._since = time.time()
        self._rows: dict[str, CandidateRow] = {}
        self._best_us: list[float] = []  # the fastest baseline, then the best time after each verdict
        self._exported = ""
        self.unread_advice: list[str] = []

    def hear(self, event: Event) -> str | None:
        """Returns a line only for what the panel does not show, and not for a resumed run's past."""
        line = super().hear(event)
        row = self._rows.get(getattr(event, "candidate", ""))
        match event:
            case events.BaselinesTimed() if not self._best_us:
                self._best_us.append(event.times_us[event.fastest])
            case events.CandidateWritten() if not row:
                self._rows[event.candidate] = CandidateRow(event.candidate, event.strategy)
            case events.CandidateForecast() if row:
                row.promise, row.queued = event.promise, True
                row.stage, row.objection = ("dropped", event.reason) if event.decision == "drop" else ("waiting", "")
            case events.CandidateDropped() if row and not row.queued:  # otherwise its twin was dropped
                row.stage, row.objection = "dropped", event.reason
            case events.CandidateJudged() if row:
                right = event.outcome == "accepted"
                row.stage, row.objection = (event.stage, "") if right else (event.outcome, event.reason)
                row.time_us, row.speedup = event.time_us, event.speedup
                times = [each.time_us for each in self._rows.values() if each.time_us]
                self._best_us += [min(times)] if times else []
            case events.Steered():
                self.unread_advice.append(event.text)
            case events.ModelAsked():
                prompt = "".join(message["content"] for message in event.messages)
                self.unread_advice = [advice for advice in self.unread_advice if advice not in prompt]
            case events.RunEnded(status="improved", speedup=float(speedup)):
                finalists = (each for each in self._rows.values() if each.stage == "certified")
                self._exported = min(finalists, key=lambda each: abs((each.speedup or 0.0) - speedup)).candidate
        routine = isinstance(event, events.CandidateDropped | events.Steered) or (row and not row.objection)
        routine = routine or (isinstance(event, events.ModelReplied) and not event.problem)
        return None if routine or event.at < self._since else line

    def ranked(self) -> list[CandidateRow]:
        """The exported kernel, the other right ones by speed, those that wait, and last those that are out."""

        def place(row: CandidateRow) -> tuple[bool, bool, float, float]:
            return row.candidate != self._exported, bool(row.objection), -(row.speedup or 0.0), -(row.promise or 0.0)

        return sorted(self._rows.values(), key=place)

    def find(self, start: str) -> CandidateRow:
        found = [row for row in self._rows.values() if row.candidate.startswith(start)]
        if len(found) != 1:
            raise TaskError(f"{'several kernels start' if found else 'no kernel starts'} with {start}: see /kernels")
        return found[0]

    def panel(self, rows: int) -> RenderableType:
        if not self._doing:
            return Text("Loading PyTorch and the task, and starting the judge...", "dim")
        agents = Table.grid(
            Column(style="cyan", min_width=8), Column(no_wrap=True, ratio=1), padding=(0, 1), expand=True
        )
        for agent in AGENTS:
            agents.add_row(agent, Text(gist(self._doing.get(agent, "")), "bold" if agent == self._active else "dim"))
        agents.add_row("baseline", Text(self._baseline))
        halves = Table.grid(Column(ratio=1), Column(width=41), padding=(0, 2), expand=True)
        halves.add_row(agents, self.table(rows))
        return Group(halves, self.plot(), Text.assemble(("used     ", "cyan"), self._budget(), no_wrap=True))

    def table(self, rows: int | None = None) -> Table:
        """With a number of rows, it is the narrow form that fits beside the agents."""
        table = Table(box=None, padding=(0, 1, 0, 0), pad_edge=False, header_style="cyan", expand=True)
        table.add_column("kernel", no_wrap=True, ratio=2)
        for heading in ("forecast", "time", "speedup"):
            table.add_column(heading, justify="right", no_wrap=True)
        if rows is None:
            table.add_column("verdict", ratio=3)
        for row in self.ranked()[:rows]:
            cells = [
                f"{row.candidate[:6]} {row.strategy}",
                "" if row.promise is None else f"{row.promise:.2f}",
                duration(row.time_us) if row.time_us else "",
                f"{row.speedup:.2f}x" if row.speedup else row.stage,
            ]
            cells += [gist(row.objection) or row.stage] if rows is None else []
            style = "red" if row.objection and row.stage != "dropped" else "" if row.time_us else "dim"
            table.add_row(*(Text(plain(cell)) for cell in cells), style=style)
        return table

    def plot(self) -> Text:
        line, times = Text.assemble(("best     ", "cyan"), no_wrap=True), self._best_us
        if len(times) < 2:
            return line
        shown = [times[round(step * (len(times) - 1) / (PLOT_WIDTH - 1))] for step in range(PLOT_WIDTH)]
        line.append("".join(BARS[math.ceil(len(BARS) * (us / max(shown))) - 1] for us in shown), "green")
        return line.append(f" baseline {duration(times[0])}, now {duration(times[-1])}")
