"""When and where each task of a megakernel ran, and a drawing of that with a row for each multiprocessor."""

from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

from torch import Tensor

from hotloop.tools.megakernel.body import title
from hotloop.tools.megakernel.kernel import MARKS
from hotloop.tools.megakernel.plan import TaskPlan

MOST_DRAWN = 6000  # tasks; a longer timeline is drawn from its start
_COLOURS = "#0072b2 #e69f00 #009e73 #cc79a7 #56b4e9 #d55e00 #6a3d9a #8c6d31 #b2b200 #17606b #e31a1c #333333"
_LEFT, _TOP, _WIDTH, _LEGEND_WIDTH = 56, 52, 1100, 180


@dataclass(frozen=True)
class Span:
    """One task. Times count from the start of the first."""

    stage: str
    sm: int
    start_us: float
    ready_us: float  # its waits ended; until then its weights were loading
    end_us: float


def spans(plan: TaskPlan, marks: Tensor) -> list[Span]:
    """In the order of the tasks, from what a timed kernel left in `run.marks`."""
    rows = marks.view(plan.tasks, MARKS).tolist()
    zero_ns = min(row[1] for row in rows)
    names = [name for stage in plan.stages for name in [title(plan.program, stage)] * stage.tiles]
    return [
        Span(name, sm, *((time_ns - zero_ns) / 1e3 for time_ns in times_ns))
        for name, (sm, *times_ns) in zip(names, rows, strict=True)
    ]


def waiting_share(tasks: Sequence[Span]) -> float:
    return sum(task.ready_us - task.start_us for task in tasks) / sum(task.end_us - task.start_us for task in tasks)


def draw(tasks: Sequence[Span], heading: str) -> str:
    """SVG. Each task is a pale bar while it waits, and a solid one while it works."""
    drawn = sorted(tasks, key=lambda task: task.start_us)[:MOST_DRAWN]
    lanes, until_us = _lanes(drawn), max(task.end_us for task in drawn)
    rows = {sm: row for row, sm in enumerate(sorted({task.sm for task in drawn}))}
    row_height = max(6, min(40, 400 // len(rows)))
    lane_height, bottom = (row_height - 1) / (max(lanes) + 1), _TOP + row_height * len(rows)
    palette = _COLOURS.split()
    stages = dict.fromkeys(task.stage for task in drawn)
    colours = {stage: palette[place % len(palette)] for place, stage in enumerate(stages)}

    def x(time_us: float) -> float:
        return _LEFT + _WIDTH * time_us / until_us

    note = f"Pale: waiting, while weights load. Solid: working. The first {len(drawn)} of {len(tasks)} tasks."
    parts = [_text(_LEFT, 20, heading, 'font-size="15"'), _text(_LEFT, 40, note)]
    for task, lane in zip(drawn, lanes, strict=True):
        y = _TOP + rows[task.sm] * row_height + lane * lane_height
        parts.append(_bar(x(task.start_us), x(task.ready_us), y, lane_height, colours[task.stage] + "40"))
        parts.append(_bar(x(task.ready_us), x(task.end_us), y, lane_height, colours[task.stage]))
    for sm, row in list(rows.items())[:: len(rows) // 16 + 1]:
        parts.append(_text(_LEFT - 6, _TOP + (row + 0.5) * row_height + 4, f"SM {sm}", 'text-anchor="end"'))
    for time_us in (until_us * tick / 8 for tick in range(9)):
        parts.append(_text(x(time_us), bottom + 16, f"{time_us:,.1f} µs", 'text-anchor="middle"'))
    across = _WIDTH // _LEGEND_WIDTH
    for place, (stage, colour) in enumerate(colours.items()):
        left, y = _LEFT + place % across * _LEGEND_WIDTH, bottom + 32 + place // across * 18
        parts += [_bar(left, left + 10, y, 10, colour), _text(left + 15, y + 9, stage[:26])]
    size = f"0 0 {_LEFT + _WIDTH + 48} {bottom + 58 + len(colours) // across * 18}"
    head = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="{size}" font-family="sans-serif" font-size="12">'
    return "\n".join([head, '<rect width="100%" height="100%" fill="white"/>', *parts, "</svg>\n"])


def _lanes(tasks: Sequence[Span]) -> list[int]:
    """Tasks that overlap on a multiprocessor are drawn one above the other."""
    free_us: dict[int, list[float]] = {}
    lanes = []
    for task in tasks:
        ends = free_us.setdefault(task.sm, [])
        lanes.append(next((lane for lane, end_us in enumerate(ends) if end_us <= task.start_us), len(ends)))
        ends[lanes[-1] : lanes[-1] + 1] = [task.end_us]
    return lanes


def _bar(left: float, right: float, y: float, height: float, colour: str) -> str:
    return f'<rect x="{left:.1f}" y="{y:.1f}" width="{right - left:.1f}" height="{height:.1f}" fill="{colour}"/>'


def _text(x: float, y: float, text: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(text)}</text>'
