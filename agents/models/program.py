"""Remixes a recording: the spots with most to gain first, each with the part of the budget that its gain earns it."""

import math
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path

import torch

from hotloop.agents.models import gains, lanes
from hotloop.agents.models.gains import Prospect
from hotloop.agents.search.control import ended_by_interrupt
from hotloop.agents.search.folders import own_folder
from hotloop.agents.search.machine import choose_device
from hotloop.agents.search.options import AS_IT_RUNS, Options
from hotloop.memory.events import Listener
from hotloop.tasks import TaskError
from hotloop.tools.partition.work import Work
from hotloop.tools.replay import recording as files
from hotloop.tools.replay.recording import Outcome, Recording, Remix, Spot, View
from hotloop.tools.target import detect

LEAST_SHARE = 0.01
DEFAULT_SECONDS = 600.0
TRUTH_BYTES = 48  # that the judge needs for each element of a region's largest input

Watch = Callable[[Spot, Options], AbstractContextManager[Listener | None]]  # is entered for each spot's search


def remix(
    folder: Path,
    options: Options,
    watch: Watch = lambda spot, options: nullcontext(),
    jobs: int = 1,
    works: Mapping[str, Work] | None = None,
) -> Remix:
    """Saves after each spot. The same options go on with the spots that a budget or Ctrl-C left unfinished.

    `works` are those that the caller has counted already, by the region's key.
    """
    started, recording = time.monotonic(), files.load(folder)
    works = works or {}
    hot = [spot for spot in recording.hottest() if not _objection(spot, recording, works)]
    devices = sorted({spot.device for spot in hot})
    if "cuda" in devices and choose_device(None) != "cuda":
        raise TaskError(f"{folder} was recorded on a GPU, and none is visible here")
    # A recording has its own device, dtypes and modes, and its weights are inputs, which may change.
    fixed = {"device": None, "dtype": None, "mode": None, "frozen_weights": False, **AS_IT_RUNS}
    options = options.model_copy(update=fixed | {"cuda_graphs": options.decode and devices == ["cuda"]})
    hardware, terms = ", ".join(detect(device).name for device in devices), files.digest_of(options.identity())

    with own_folder(folder), lanes.searcher(folder, options) as search:
        blank = Remix(hardware=hardware, precision=options.precision, terms=terms)
        earlier = files.read(folder, Remix) or blank
        comparable = (earlier.hardware, earlier.precision) == (hardware, options.precision)
        outcomes = {each.key: each for each in earlier.outcomes if comparable}
        settled = (each for each in outcomes.values() if each.stop_reason == "finished" and each.status != "failed")
        done = {each.key for each in settled if earlier.terms == terms}
        for spot in recording.spots:
            if why := _objection(spot, recording, works):
                outcomes[spot.key] = _outcome(spot, recording, status="skipped", reason=why)
            elif spot.key not in done:
                waiting = _outcome(spot, recording, status="skipped", reason="the search was stopped before its turn")
                outcomes[spot.key] = outcomes.get(spot.key, waiting).model_copy(update={"stop_reason": "waiting"})

        def save() -> Remix:
            ordered = [outcomes[spot.key] for spot in recording.hottest()]
            files.save(folder, result := blank.model_copy(update={"outcomes": ordered}))
            return result

        queue, left = [], [spot for spot in hot if spot.key not in done]
        for each in gains.prospects(folder, recording, left, options, works):
            if each.objection:
                outcomes[each.spot.key] = _outcome(each.spot, recording, status="skipped", reason=each.objection)
            else:
                queue.append(each)
        if min(jobs, len(queue)) > 1:
            others = [each for key, each in outcomes.items() if key in done]

            def in_lanes(some: Sequence[Prospect], count: int, among: Sequence[Prospect]) -> None:
                if some and all(outcomes[each.spot.key].stop_reason != "interrupted" for each in queue):
                    shares = partial(_beside_others, options, among, jobs, started, others)
                    for spot, fields in lanes.side_by_side(folder.absolute(), some, options, count, shares):
                        outcomes[spot.key] = _better(outcomes[spot.key], _outcome(spot, recording, **fields))
                        save()

            huge = [each for each in queue if _needs_the_device(each.spot)]
            rest = [each for each in queue if each not in huge]
            in_lanes(huge, 1, [*huge, *rest])
            in_lanes(rest, jobs, rest)
            crowded = [each for each in queue if _was_crowded(outcomes[each.spot.key])]
            in_lanes(crowded, 1, crowded)
            return save()
        pressed = threading.Event()
        for place, prospect in enumerate(queue):
            spot = prospect.spot
            others = [each for key, each in outcomes.items() if key != spot.key]
            allowed = allowance(options, _part(prospect, queue[place:]), time.monotonic() - started, others)
            if allowed is None:
                break
            fields = lanes.INTERRUPTED
            with ended_by_interrupt(pressed):
                if not pressed.is_set():  # as it is after a Ctrl-C that came too late to stop the last search
                    with watch(spot, allowed) as listener:
                        fields = search(prospect, allowed, listener)
            outcomes[spot.key] = _better(outcomes[spot.key], _outcome(spot, recording, **fields))
            save()
            if outcomes[spot.key].stop_reason == "interrupted":
                break
        return save()


def _needs_the_device(spot: Spot) -> bool:
    """As a language model's loss does, whose truth holds several copies of the logits in float64."""
    views = [each for each in spot.instances[0].arguments.values() if isinstance(each, View)]
    largest = max((math.prod(view.shape) for view in views), default=0)
    return spot.device == "cuda" and largest * TRUTH_BYTES > torch.cuda.get_device_properties().total_memory / 2


def _was_crowded(outcome: Outcome) -> bool:
    return outcome.out_of_memory and not (outcome.winner and outcome.winner.origin != "inductor")


def _part(prospect: Prospect, among: Sequence[Prospect]) -> float:
    total_s = sum(each.gain_s for each in among)
    return prospect.gain_s / total_s if prospect.gain_s else 1 / len(among)


def _beside_others(
    options: Options, queue: Sequence[Prospect], jobs: int, started: float, others: list[Outcome], place: int
) -> Options | None:
    """A spot gets its part of all lanes' time, and at least an even turn: a search that is cut short gains little."""
    elapsed_s, later = time.monotonic() - started, queue[place:]
    allowed = allowance(options, _part(later[0], queue), elapsed_s, others)
    part = min(1.0, max(jobs * _part(later[0], later), 1 / math.ceil(len(later) / jobs)))
    seconds = part * ((options.max_time or DEFAULT_SECONDS) - elapsed_s)
    return allowed and allowed.model_copy(update={"max_time": seconds})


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


def _objection(spot: Spot, recording: Recording, works: Mapping[str, Work]) -> str:
    if not spot.instances:
        return spot.unfit or "the program ended before a call of it was stored"
    cold = recording.share(spot) < LEAST_SHARE and spot.key not in works  # with its work, its gain decides
    return f"it takes under {LEAST_SHARE:.0%} of the time" if cold else ""


def _outcome(spot: Spot, recording: Recording, **fields: object) -> Outcome:
    known = {"key": spot.key, "name": spot.name, "kind": spot.kind, "share": recording.share(spot)}
    return Outcome.model_validate(known | fields)


def _better(old: Outcome, new: Outcome) -> Outcome:
    """A search that is cut short does not cost the winner of an earlier one."""
    if new.stop_reason == "finished" or not old.winner or (new.speedup or 0.0) >= (old.speedup or 0.0):
        return new
    return old.model_copy(update=new.model_dump(include={"stop_reason", "prompts", "usd", "tokens", "gpu_s"}))
