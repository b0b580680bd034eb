"""Searches one spot, here or in a lane. Lanes keep their workers from spot to spot, and take turns on the device."""

import math
import select
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import torch
from pydantic import TypeAdapter

from hotloop.agents.models.gains import Prospect
from hotloop.agents.models.launches import remix_launch
from hotloop.agents.models.regions import remix_region
from hotloop.agents.search.control import deferred_interrupt
from hotloop.agents.search.lanes import POLL_S, LaneLost, LaneProcess, Message, compile_workers, serve
from hotloop.agents.search.machine import usable_cores
from hotloop.agents.search.options import Options
from hotloop.agents.search.workbench import Workbench
from hotloop.memory.events import Listener
from hotloop.tasks import TaskError
from hotloop.tools.partition import Unfit
from hotloop.tools.replay.recording import Spot

COMMAND = (sys.executable, "-P", "-m", "hotloop.agents.models.lanes")

Fields = dict[str, Any]  # of a spot's outcome
Search = Callable[[Prospect, Options, Listener | None], Fields]

_PROSPECT, _FIELDS = TypeAdapter(Prospect), TypeAdapter(Fields)
INTERRUPTED: Fields = {
    "status": "skipped",
    "reason": "the search was stopped before its turn",
    "stop_reason": "interrupted",
}


@contextmanager
def searcher(folder: Path, options: Options, workers: int | None = None) -> Iterator[Search]:
    """A device's workers start when a region first needs them."""

    @cache
    def bench(device: str) -> Workbench:
        return stack.enter_context(Workbench(options.model_copy(update={"device": device}), workers))

    def search(prospect: Prospect, allowed: Options, listener: Listener | None) -> Fields:
        try:
            if prospect.spot.launch:
                return remix_launch(folder, prospect.spot, allowed, listener)
            return remix_region(folder, prospect.spot, allowed, bench, listener, prospect.stake)
        except Unfit as unfit:
            return {"status": "failed", "reason": str(unfit)}
        except torch.OutOfMemoryError as error:
            cause = str(error).partition(". GPU")[0]
            return {"status": "failed", "reason": f"not enough memory: {cause}", "out_of_memory": True}

    with ExitStack() as stack:
        yield search


def side_by_side(
    folder: Path, queue: Sequence[Prospect], options: Options, jobs: int, allowed: Callable[[int], Options | None]
) -> Iterator[tuple[Spot, Fields]]:
    """Outcomes as they come. `allowed` gives the options for a place in the queue, or None when the budget is spent.

    A lane that dies costs only its spot.
    """
    waiting, pressed, jobs = deque(enumerate(queue)), threading.Event(), min(jobs, len(queue))
    setup = {"folder": str(folder), "options": options.model_dump(), "workers": compile_workers(usable_cores(), jobs)}
    (logs := folder / "logs").mkdir(exist_ok=True)
    lanes: dict[int, LaneProcess] = {}
    busy: dict[int, Spot] = {}

    def feed(number: int) -> None:
        lane = lanes.get(number)
        if lane is None and len(waiting) > len(lanes) - len(busy):
            lanes[number] = LaneProcess(COMMAND, setup, logs / f"lane-{number}.log")
        elif lane and lane.ready and waiting and (given := allowed(waiting[0][0])):
            prospect = waiting.popleft()[1]
            lane.send(
                {"prospect": _PROSPECT.dump_python(prospect, mode="json"), "options": given.model_dump()}, math.inf
            )
            busy[number] = prospect.spot
        elif lane and (lane.ready or not waiting):
            waiting.clear()
            lanes.pop(number).close()

    with deferred_interrupt(pressed), ExitStack() as stack:
        stack.callback(lambda: [lane.close() for lane in lanes.values()])
        while waiting or busy:
            if pressed.is_set():
                if waiting:
                    yield waiting[0][1].spot, INTERRUPTED
                waiting.clear()
                for lane in (lanes[number] for number in busy if not lanes[number].interrupted):
                    lane.interrupt()
            for number in set(range(jobs)) - busy.keys():
                feed(number)
            readable, _, _ = select.select(list(lanes.values()), [], [], POLL_S)
            for number, lane in list(lanes.items()):
                if reply := _heard(lane, lane in readable):
                    if not reply["healthy"]:
                        del lanes[number]
                    if spot := busy.pop(number, None):
                        yield spot, reply["fields"]


def _heard(lane: LaneProcess, readable: bool) -> Message | None:
    try:
        return lane.reply(readable)
    except LaneLost as lost:
        if not lane.ready:
            raise TaskError(f"a process for the search {lost.ending} before it took a spot. See {lane.log}") from None
        failed = {"status": "failed", "reason": f"its search's process {lost.ending}. See {lane.log}"}
        return {"healthy": False, "fields": INTERRUPTED if lane.interrupted else failed}


@contextmanager
def _start(setup: Message) -> Iterator[Callable[[Message], Message]]:
    def answer(order: Message) -> Message:
        fields = search(_PROSPECT.validate_python(order["prospect"]), Options(**order["options"]), None)
        return {"fields": _FIELDS.dump_python(fields, mode="json")}

    with searcher(Path(setup["folder"]), Options(**setup["options"]), setup["workers"]) as search:
        yield answer


if __name__ == "__main__":
    serve(_start)
