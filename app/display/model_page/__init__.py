"""The report on a whole model as one HTML file, which needs no network and has no script."""

from dataclasses import dataclass
from pathlib import Path

from hotloop.agents.search.result import RegionResult, Result, in_mib
from hotloop.display import model_report as report
from hotloop.display.run import duration
from hotloop.evals.pages import render
from hotloop.memory.files import write_whole

COLOURS = 7  # for the largest regions. The rest share one
PHASES = {
    "survey": "Finding the regions",
    "search": "Searching them",
    "compile": "Waiting for torch.compile",
    "check": "Checking the model",
    "race": "Racing it",
}


@dataclass(frozen=True)
class _Segment:
    """Of a bar, in percent of eager's."""

    start: float
    width: float
    colour: int
    name: str


def write_page(result: Result) -> None:
    write_whole(Path(str(result.folder), report.PAGE), page_of(result))


def page_of(result: Result) -> str:
    regions = sorted((each for each in result.regions if each.key), key=lambda each: -each.share)
    bars = {"Eager": _bar(regions, after=False)}
    if report.replaced(result):
        bars["With the kernels"] = _bar(regions, after=True)
    return render(
        Path(__file__).parent,
        result=result,
        report=report,
        regions=regions,
        calls=[each for each in result.regions if not each.key],
        bars=bars,
        colours=COLOURS,
        phases={PHASES.get(name, name): seconds for name, seconds in result.phases.items()},
        duration=duration,
        in_mib=in_mib,
    )


def _bar(regions: list[RegionResult], after: bool) -> list[_Segment]:
    segments, start = [], 0.0
    for place, region in enumerate(regions):
        width = 100 * region.share / ((after and region.speedup) or 1.0)
        segments.append(_Segment(start, width, min(place, COLOURS), region.name))
        start += width
    return segments
