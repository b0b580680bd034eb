"""Optimises a whole model: finds its regions, searches each distinct one, and judges and races what they add up to."""

import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from hotloop.agents.models import program
from hotloop.agents.models.compiled import CompiledBaseline
from hotloop.agents.models.entrants import entrants_of, with_the_best
from hotloop.agents.models.verdict import region_rows, verdict_of
from hotloop.agents.search.control import deferred_interrupt
from hotloop.agents.search.folders import RUNS, folder_name, own_folder
from hotloop.agents.search.machine import usable_cores
from hotloop.agents.search.options import Options
from hotloop.agents.search.result import Result
from hotloop.agents.search.run import hardware_of
from hotloop.memory.files import write_whole
from hotloop.tasks import TaskError
from hotloop.tasks.errors import blame
from hotloop.tools.models.applied import TRITON_CACHE, release_memory
from hotloop.tools.models.check import sound_regions
from hotloop.tools.models.example import Example
from hotloop.tools.models.survey import survey
from hotloop.tools.models.wall_time import race_models
from hotloop.tools.partition import Function, digest_of, dtype_name
from hotloop.tools.partition.blocks import blocks
from hotloop.tools.replay import recording as files
from hotloop.tools.replay.recording import Plan, Recording
from hotloop.tools.target import detect

if TYPE_CHECKING:
    from hotloop.agents.models.decode import Generation

CORES_FOR_A_JOB, MOST_JOBS = 3, 5


@dataclass
class Progress:
    """What a display overrides."""

    say: Callable[[str], None] = lambda doing: None
    follow: Callable[[Path, Recording], None] = lambda folder, recording: None  # the searches will log in that folder
    started: float = field(default_factory=time.monotonic)  # `max_time` counts from here
    seconds: dict[str, float] = field(default_factory=dict)

    @contextmanager
    def phase(self, name: str, doing: str) -> Iterator[None]:
        if doing:
            self.say(doing)
        began = time.monotonic()
        yield
        self.seconds[name] = round(time.monotonic() - began, 3)


def optimize_model(
    call: Example,
    options: Options,
    folder: Path | None = None,
    progress: Progress | None = None,
    jobs: int | None = None,
    rivals: Mapping[str, Function] | None = None,
) -> Result:
    """The same call resumes. `rivals` are further forwards to race, which count as baselines."""
    progress = progress or Progress()
    started = progress.started
    folder = (folder or folder_of(call, options)).absolute()
    jobs = jobs or (min(MOST_JOBS, max(1, usable_cores() // CORES_FOR_A_JOB)) if call.device == "cuda" else 1)
    with own_folder(folder), _naming_memory(call), ExitStack() as ending:
        with progress.phase("survey", "finding the regions"):
            generation = _generation(call) if options.decode else None
            call, raced = (generation.step, generation.raced) if generation else (call, call)
            with blame(f"{call.name}: the example call"):
                call.results()
            found = survey(call, folder / "regions", blocks if generation else None)
            release_memory(call.device)
        # From here Ctrl-C ends the searches and torch.compile. The check and the race make what was found usable.
        ending.enter_context(deferred_interrupt(pressed := threading.Event()))
        progress.follow(folder / "regions", found.recording)
        compiled = None
        if options.compile_baseline:
            compiled = CompiledBaseline(raced, generation.compiled() if generation else None)
        with progress.phase("search", "searching the regions"):
            # The searches are in other processes. The CUDA graphs of torch.compile belong to one thread.
            if compiled and jobs > 1 and not generation:
                os.environ.setdefault("TRITON_CACHE_DIR", TRITON_CACHE)  # or the lanes would inherit Inductor's
                compiled.start()
            left = options.max_time and max(options.max_time - (time.monotonic() - started), 1e-3)
            remix = program.remix(
                folder / "regions", options.model_copy(update={"max_time": left}), jobs=jobs, works=found.works
            )
        stops = [each.stop_reason for each in remix.outcomes if each.stop_reason not in ("finished", "waiting")]
        waiting = any(each.stop_reason == "waiting" for each in remix.outcomes)
        stop_reason = (
            "interrupted" if "interrupted" in stops else next(iter(stops), "max_time" if waiting else "finished")
        )
        winners = [(found.regions[each.key], each.winner) for each in remix.outcomes if each.winner]
        nothing_to_race = not (winners or generation) and (call.backward or call.device == "cpu")
        wait = not pressed.is_set() and (stop_reason == "finished" or not nothing_to_race)
        with progress.phase("compile", "waiting for torch.compile of the whole model" * bool(compiled and wait)):
            baselines = {"eager": generation.eager() if generation else call.under(), **(rivals or {})}
            unraced = compiled.finish(baselines, wait, pressed) if compiled else ""
        with progress.phase("check", "checking the whole model"):
            regions = [region.model_copy(update={"winner": winner}) for region, winner in winners]
            kept, given_back = sound_regions(call, regions, options.precision)
            for variant in found.variants:
                kept, reasons = sound_regions(variant, kept, options.precision)
                given_back |= reasons
            plan = Plan(device=call.device, regions=kept, decode=generation.decode if generation else None)
            if generation and kept and call.device == "cpu" and generation.changes_text(plan):
                given_back |= dict.fromkeys((each.key for each in kept), "the kernels change the example's text")
                kept, plan = [], plan.model_copy(update={"regions": []})
        with progress.phase("race", "racing the whole model"):
            release_memory(call.device)
            ours, uncaptured = entrants_of(raced, plan)
            held = {name: each.held_bytes for name, each in ours.items()}
            times = race_models(raced, baselines | {name: each.function for name, each in ours.items()}, held)
        best, times = with_the_best(times, call.device)
        verdict = verdict_of(times, call.device, options)
        if verdict.pop("helps", False):
            plan = ours[best].plan
        else:
            why = "with the kernels, the whole model was not clearly faster than eager"
            why += ", or did not fit --max-memory" * bool(options.max_memory)
            given_back |= dict.fromkeys((each.key for each in kept), why)
            plan = Plan(device=call.device)
        files.save(folder, plan)
        result = Result.model_validate(
            {
                "task": call.name,
                "stop_reason": "interrupted" if pressed.is_set() else stop_reason,
                "backward": call.backward,
                "regions": region_rows(found, remix.outcomes, given_back),
                "plan": str(files.path_of(folder, Plan)),
                "unraced": unraced,
                "cuda_graph": plan.graph is not None or bool(plan.decode and call.device == "cuda" and not uncaptured),
                "uncaptured": uncaptured,
                "new_tokens": generation and generation.tokens * generation.decode.batch,
                "example": raced.in_words(),
                "notes": call.notes,
                "usage": call.usage(folder) if plan != Plan(device=call.device) else "",
                "prompts": [prompt for each in remix.outcomes for prompt in each.prompts],
                **{name: sum(getattr(each, name) for each in remix.outcomes) for name in ("usd", "tokens", "gpu_s")},
                "measurements": sum(each.trials for each in remix.outcomes),
                "seconds": round(time.monotonic() - started, 3),
                "phases": progress.seconds,
                "hardware": hardware_of(detect(call.device), backward=call.backward),
                "precision": options.precision,
                "settings": options.stated(),
                "folder": str(folder),
                **verdict,
            }
        )
        write_whole(folder / "result.json", result.model_dump_json(indent=2))
    return result


def _generation(call: Example) -> "Generation":
    try:
        from hotloop.agents.models.decode import Generation
    except ImportError as error:
        raise TaskError(f"decoding needs transformers 5: {error}") from None
    return Generation(call)


def folder_of(call: Example, options: Options) -> Path:
    tensors = [*call.model.parameters(), *torch.utils._pytree.tree_leaves((call.args, dict(call.kwargs)))]
    layouts = [(dtype_name(x.dtype), *x.shape, x.requires_grad) for x in tensors if isinstance(x, torch.Tensor)]
    terms = digest_of(layouts, sorted(call.kwargs), call.model.training, call.device, options.identity())
    terms = digest_of(terms, call.bucket) if call.bucket else terms
    return RUNS / f"{folder_name(call.name)}-{terms[:6]}"


@contextmanager
def _naming_memory(call: Example) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        cause = str(error).partition(". GPU")[0]
        raise TaskError(f"{call.name} is too large for the device at this size of input: {cause}") from None
