"""Tunes one recorded Triton launch. The levels join one at a time, so the last round searches all three together."""

import math
import threading
import time
from pathlib import Path
from typing import Any

from hotloop.agents.llm import sources
from hotloop.agents.models.evolution import evolve
from hotloop.agents.models.tuning import Tuner
from hotloop.agents.search.budget import Budget, Stopped, spent
from hotloop.agents.search.control import deferred_interrupt
from hotloop.agents.search.options import EFFORTS, Options
from hotloop.memory.events import EventLog, Listener, RunStarted
from hotloop.tools.replay.launch_judge import LaunchJudge
from hotloop.tools.replay.recording import Spot, digest_of
from hotloop.tools.replay.variants import LEVELS, Level
from hotloop.tools.target import detect

TRIALS = {"quick": 6, "normal": 16, "deep": 60}  # in each level's round


def remix_launch(folder: Path, spot: Spot, options: Options, listener: Listener | None) -> dict[str, Any]:
    """The fields of the spot's outcome. Raises Unfit. A second search reads a model's replies from the log."""
    assert spot.launch
    started, run_folder, pressed = time.monotonic(), folder / "runs" / spot.key, threading.Event()
    run_folder.mkdir(parents=True, exist_ok=True)
    log = EventLog(run_folder / "events.jsonl", digest_of(options.identity())[:12], listener)
    log.append(RunStarted(task=spot.name, hardware=detect(spot.device).name, resumed=False))
    budget, model = Budget(options, log, pressed, started), None
    if options.model:
        sources.check(options.model, options.api_base)
        model = sources.connect(options.model, options.api_base, budget, log, run_folder)

    levels: dict[Level, float] = {}
    stop_reason = "finished"
    with LaunchJudge(folder, spot, options.precision, options.sandbox) as judge, deferred_interrupt(pressed):
        tuner = Tuner(spot, judge, budget, log, options.seed)
        for count, level in enumerate(LEVELS, 1):
            # The first levels leave time for the later ones, out of what the server's start has left.
            now = time.monotonic()
            left = started + (options.max_time or math.inf) - now
            until = now + left / (len(LEVELS) + bool(model) - count + 1)
            try:
                tuner.tune(spot.source, LEVELS[:count], TRIALS[options.effort], until)
                if model and level == "source":
                    evolve(tuner, model, EFFORTS[options.effort])
            except Stopped as stop:
                stop_reason = str(stop)
            tuner.crown()
            levels[level] = tuner.speedup
            if stop_reason != "finished":
                break

    cost = spent(log.events)
    return {
        "status": "improved" if tuner.winner else "kept_original",
        "reason": "" if tuner.winner else tuner.why_none,
        "stop_reason": stop_reason,
        "winner": tuner.winner,
        "speedup": tuner.speedup if tuner.winner else None,
        "original_us": judge.baselines.fastest_us,
        "levels": levels,
        "provisional": spot.launch.interpreted,
        "trials": len(tuner.trials),
        "trial_s": tuner.trial_s,
        "instances": len(spot.instances) if tuner.winner else 0,
        "prompts": [str(path) for path in model.waiting] if isinstance(model, sources.FileExchange) else [],
        "usd": cost.usd,
        "tokens": cost.tokens,
        "gpu_s": cost.gpu_s,
    }
