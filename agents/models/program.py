"""Remixes a recording: each hot spot in turn, with the part of the budget that its share of the time earns it."""

import math
import multiprocessing
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache
from pathlib import Path
from typing import Any

from hotloop.agents.models.launches import remix_launch
from hotloop.agents.models.regions import remix_region
from hotloop.agents.search.control import deferred_interrupt
from hotloop.agents.search.folders import own_folder
from hotloop.agents.search.machine import choose_device
from hotloop.agents.search.options import AS_IT_RUNS, Options
from hotloop.agents.search.workbench import Workbench
from hotloop.memory.events import Listener
from hotloop.tasks import TaskError
from hotloop.tools.partition import Unfit
from hotloop.tools.replay import recording as files
from hotloop.tools.replay.recording import Outcome, Recording, Remix, Spot
from hotloop.tools.target import detect

LEAST_SHARE = 0.01
DEFAULT_SECONDS = 600.0

Watch = Callable[[Spot, Options], AbstractContextManager[Listener | None]]  # is entered for each spot's search


def remix(folder: Path, options: Options, watch: Watch = lambda spot, options: nullcontext(), jobs: int = 1) -> Remix:
    """Saves after each spot. The same options go on with the spots that a budget or Ctrl-C left unfinished."""
    started, recording = time.monotonic(), files.load(folder)
    hot = [spot for spot in recording.hottest() if not _objection(spot, recording)]
    devices = sorted({spot.device for spot in hot})
    if "cuda" in devices and choose_device(None) != "cuda":
        raise TaskError(f"{folder} was recorded on a GPU, and none is visible here")
    # A recording has its own device, dtypes and modes, and its weights are inputs, which may change.
    fixed = {"device": None, "dtype": None, "mode": None, "frozen_weights": False, **AS_IT_RUNS}
    options = options.model_copy(update=fixed | {"cuda_graphs": options.decode and devices == ["cuda"]})
    hardware, terms = ", ".join(detect(device).name for device in devices), files.digest_of(options.identity())

    with own_folder(folder), _benches(options) as bench:
        blank = Remix(hardware=hardware, precision=options.precision, terms=terms)
        earlier = files.read(folder, Remix) or blank
        comparable = (earlier.hardware, earlier.precision) == (hardware, options.precision)
        outcomes = {each.key: each for each in earlier.outcomes if comparable}
        settled = (each for each in outcomes.values() if each.stop_reason == "finished" and each.status != "failed")
        done = {each.key for each in settled if earlier.terms == terms}
        for spot in recording.spots:
            if why := _objection(spot, recording):
                outcomes[spot.key] = _outcome(spot, recording, status="skipped", reason=why)
            elif spot.key not in done:
                waiting = _outcome(spot, recording, status="skipped", reason="the search was stopped before its turn")
                outcomes[spot.key] = outcomes.get(spot.key, waiting).model_copy(update={"stop_reason": "waiting"})

        def save() -> Remix:
            ordered = [outcomes[spot.key] for spot in recording.hottest()]
            files.save(folder, result := blank.model_copy(update={"outcomes": ordered}))
            return result

        queue = [spot for spot in hot if spot.key not in done]
        if min(jobs, len(queue)) > 1:
            others = [each for key, each in outcomes.items() if key in done]
            for spot, fields in _side_by_side(folder, queue, options, jobs, started, others):
                outcomes[spot.key] = _better(outcomes[spot.key], _outcome(spot, recording, **fields))
                save()
            return save()
        for place, spot in enumerate(queue):
            part = spot.seconds / sum(later.seconds for later in queue[place:])
            others = [each for key, each in outcomes.items() if key != spot.key]
            allowed = allowance(options, part, time.monotonic() - started, others)
            if allowed is None:
                break
            with watch(spot, allowed) as listener:
                fields = _search(folder, spot, allowed, bench, listener)
            outcomes[spot.key] = _better(outcomes[spot.key], _outcome(spot, recording, **fields))
            save()
            if outcomes[spot.key].stop_reason == "interrupted":
                break
        return save()


@contextmanager
def _benches(options: Options) -> Iterator[Callable[[str], Workbench]]:
    """One for each device, opened when a region first needs it."""
    with ExitStack() as stack:
        yield cache(lambda device: stack.enter_context(Workbench(options.model_copy(update={"device": device}))))


def _search(
    folder: Path, spot: Spot, options: Options, bench: Callable[[str], Workbench], listener: Listener | None
) -> dict[str, Any]:
    try:
        if spot.launch:
            return remix_launch(folder, spot, options, listener)
        return remix_region(folder, spot, options, bench(spot.device), listener)
    except Unfit as unfit:
        return {"status": "failed", "reason": str(unfit)}


def _search_alone(folder: Path, spot: Spot, options: Options) -> dict[str, Any]:
    with _benches(options) as bench:
        return _search(folder, spot, options, bench, None)


def _side_by_side(
    folder: Path, queue: Sequence[Spot], options: Options, jobs: int, started: float, others: list[Outcome]
) -> Iterator[tuple[Spot, dict[str, Any]]]:
    """Each spot has a process, and they take turns on the device. A failure is raised once the others have ended."""
    waiting, total_s, pressed = list(queue), sum(spot.seconds for spot in queue), threading.Event()
    running: dict[Future[dict[str, Any]], Spot] = {}
    failures: list[BaseException] = []
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(jobs, context) as pool, deferred_interrupt(pressed):
        while True:
            while waiting and len(running) < jobs and not failures and not pressed.is_set():
                elapsed_s, turns = time.monotonic() - started, math.ceil(len(waiting) / jobs)
                spot = waiting.pop(0)
                if allowed := allowance(options, spot.seconds / total_s, elapsed_s, others):
                    seconds = ((options.max_time or DEFAULT_SECONDS) - elapsed_s) / turns
                    allowed = allowed.model_copy(update={"max_time": seconds})
                    running[pool.submit(_search_alone, folder, spot, allowed)] = spot
            if not running:
                break
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                spot = running.pop(future)
                if failure := future.exception():
                    failures.append(failure)
                else:
                    yield spot, future.result()
    if failures:
        raise failures[0]


def allowance(options: Options, part: float, elapsed_s: float, others: list[Outcome]) -> Options | None:
    """One spot's part of what is left, so that what an earlier spot did not need goes to the later ones."""
    left: dict[str, float] = {"max_time": (options.max_time or DEFAULT_SECONDS) - elapsed_s}
    for budget, field in (("max_gpu_time", "gpu_s"), ("max_usd", "usd"), ("max_tokens", "tokens")):
        if (limit := getattr(options, budget)) is not None:
            left[budget] = max(0, limit - sum(getattr(each, field) for each in others))
    if left["max_time"] <= 0 or left.get("max_gpu_time") == 0:
        return None
    shares = {name: int(rest * part) if name == "max_tokens" else rest * part for name, rest in left.items()}
    return options.model_copy(update=shares)


def _objection(spot: Spot, recording: Recording) -> str:
    if not spot.instances:
        return spot.unfit or "the program ended before a call of it was stored"
    return f"it takes under {LEAST_SHARE:.0%} of the time" if recording.share(spot) < LEAST_SHARE else ""


def _outcome(spot: Spot, recording: Recording, **fields: object) -> Outcome:
    known = {"key": spot.key, "name": spot.name, "kind": spot.kind, "share": recording.share(spot)}
    return Outcome.model_validate(known | fields)


def _better(old: Outcome, new: Outcome) -> Outcome:
    """A search that is cut short does not cost the winner of an earlier one."""
    if new.stop_reason == "finished" or not old.winner or (new.speedup or 0.0) >= (old.speedup or 0.0):
        return new
    return old.model_copy(update=new.model_dump(include={"stop_reason", "prompts", "usd", "tokens", "gpu_s"}))
