"""Measures a dense pool: many candidates for each task, all through the judge.

python -m hotloop.evals.benchmarks.critic.pool suite --device cuda --out h100-pool.jsonl

Rows are those of `hotloop memory measurements`, with `drawn` and `repeats_us`. A task is written whole, and the same
command goes on with the tasks that the file lacks.
"""

import argparse
import json
import random
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import Any

import torch

from hotloop.agents.critic.samples import read_samples
from hotloop.agents.search.options import Options
from hotloop.agents.search.run import hardware_of
from hotloop.agents.search.workbench import Workbench
from hotloop.memory.files import write_whole
from hotloop.memory.records import kernel_id
from hotloop.tasks import Task, TaskError, expand, load_task
from hotloop.tasks.execute import execute
from hotloop.tools import compiler
from hotloop.tools.compiler import Built, Illegal, Knobs, Recipe, Strategy, Trace, Untraceable
from hotloop.tools.export import kernel_source
from hotloop.tools.ir import measures
from hotloop.tools.judge.timing import clock
from hotloop.tools.judge.timing.lock import lock_for
from hotloop.tools.moves import Map, Move, Split, parse_move
from hotloop.tools.schedules.script import Script
from hotloop.tools.target import Target

PATIENCE = 12  # draws in a row that give no new code, before a source of settings counts as used up
EDIT_PATIENCE = 60  # most edits are illegal
MOST_GROWTH = 4000  # characters of code that an edit may add: a long unrolled loop takes gcc a minute

FEWEST_CANDIDATES = 8
ROUNDS, SLOW_ROUNDS = 14, 2
CONTENDER = 1.6  # a candidate that is further than this behind the fastest leaves the race after SLOW_ROUNDS


@dataclass(frozen=True)
class _Sampled:
    drawn: str  # seed, knobs or edit
    strategy: str
    knobs: Knobs
    built: Built


def variants(trace: Trace, target: Target, strategies: Sequence[Strategy], count: int, seed: int) -> list[_Sampled]:
    """Seeds first, then random knobs. Where those run out on a CPU, one move of an earlier variant is edited.

    On a GPU an edit could turn the grid into a serial loop, which would hold the device for minutes.
    """
    draw = random.Random(seed)
    found: dict[str, _Sampled] = {}

    def add(variant: _Sampled | None) -> bool:
        return bool(variant and found.setdefault(variant.built.source, variant) is variant)

    def scheduled(drawn: str, strategy: Strategy, knobs: Knobs) -> _Sampled | None:
        with suppress(Illegal):
            return _Sampled(drawn, strategy.name, knobs, compiler.build(trace, target, knobs))
        return None

    def tuned() -> _Sampled | None:
        strategy = draw.choice(strategies)
        knobs = {knob: draw.choice(values) for knob, values in strategy.space.items()}
        return scheduled("knobs", strategy, {**strategy.seeds[0], **knobs})

    def edited() -> _Sampled | None:
        parent = draw.choice(list(found.values()))
        with suppress(Illegal):
            built = compiler.rebuild(trace, target, _edit(parent.built.recipe, trace, draw))
            if len(built.source) <= len(parent.built.source) + MOST_GROWTH:
                return _Sampled("edit", parent.strategy, {}, built)
        return None

    for strategy, knobs in _seeds(strategies):
        add(scheduled("seed", strategy, knobs))
    for source, patience in ((tuned, PATIENCE), (edited, EDIT_PATIENCE * (target.device == "cpu"))):
        misses = 0
        while 0 < len(found) < count and misses < patience:
            misses = 0 if add(source()) else misses + 1
    return list(found.values())[:count]


def _seeds(strategies: Sequence[Strategy]) -> Iterator[tuple[Strategy, Knobs]]:
    ranks = zip_longest(*([(strategy, knobs) for knobs in strategy.seeds] for strategy in strategies))
    return (seed for rank in ranks for seed in rank if seed)


def _edit(recipe: Recipe, trace: Trace, draw: random.Random) -> Recipe:
    """Inserts, deletes or alters one move."""
    moves = [parse_move(text) for text in recipe.moves]
    place = draw.randrange(len(moves) + 1)
    if place == len(moves) or draw.random() < 0.4:
        program = Script(trace.start(recipe.library).program).then(*moves[:place]).program
        kind = draw.choice([Move.kinds[name] for name in ("Split", "Interchange", "Map", "Fission", "Inline")])
        if proposals := [move for nest in program.nests for move in kind.proposals(program, nest)]:
            moves.insert(place, draw.choice(proposals))
    elif isinstance(move := moves[place], Split):
        moves[place] = replace(move, factor=int(move.factor * draw.choice((1 / 16, 1 / 8, 1 / 4, 1 / 2, 2, 4, 8))))
    elif isinstance(move, Map) and draw.random() < 0.3:
        moves[place] = Map(move.at, move.loop, draw.choice(("lane", "unroll")))
    else:
        del moves[place]
    return Recipe(tuple(map(str, moves)), recipe.library)


def race(task: Task, sources: Sequence[str], seed: int) -> dict[str, list[float]]:
    """One call of each kernel in turn, many times over, to tell which really is the fastest.

    A shared CPU's speed drifts by far more than 3% between one candidate's timing and the next one's. A GPU's does not.
    """
    reference, inputs = task.build("cpu", seed), task.draw("cpu", seed)
    calls = {source: partial(execute(source, None).ModelNew.from_module(reference), *inputs) for source in sources}
    times_us: dict[str, list[float]] = {source: [] for source in sources}
    running, draw = list(sources), random.Random(seed)
    now = time.thread_time if torch.get_num_threads() == 1 else time.perf_counter  # leaves out other processes' turns
    clock.keep_freed_memory()
    with torch.no_grad(), closing(lock_for("cpu")) as lock, lock.hold():
        for call in calls.values():
            call()
        for turn in range(1, ROUNDS + 1):
            for source in draw.sample(running, len(running)):
                clock.flush("cpu")
                began = now()
                calls[source]()
                times_us[source].append(round(1e6 * (now() - began), 1))
            if turn == SLOW_ROUNDS:
                fastest_us = min(map(min, times_us.values()), default=0.0)
                running = [source for source in running if min(times_us[source]) <= CONTENDER * fastest_us]
    return times_us


def measure_task(task: Task, bench: Workbench, count: int, seed: int) -> list[dict[str, Any]]:
    target, trace = bench.target, compiler.trace(*task.sketch())
    with bench.judge.open(task, seed=seed, compiled=False) as trial:
        strategies = compiler.strategies(trace, target, trial.baselines.tolerance)
        drafts = {kernel_source(task, each.built): each for each in variants(trace, target, strategies, count, seed)}
        jobs = {source: bench.compilers.submit(each.built.unit(source)) for source, each in drafts.items()}
        sources = [source for source, job in jobs.items() if job.result().error is None]
        if len(sources) < FEWEST_CANDIDATES or trial.baselines.degenerate:
            return []
        shuffle = random.Random(seed).sample  # so that a drift in the machine's speed favours no kind of candidate
        with bench.judge.alone():
            verdicts = {source: trial.measure(source, trusted=True) for source in shuffle(sources, len(sources))}
        baseline_us = trial.baselines.fastest_us
    right = [source for source in sources if verdicts[source].accepted]
    repeats_us = race(task, right, seed) if target.device == "cpu" else {}
    return [
        {
            "version": 1,
            "task": task.name,
            "task_hash": task.hash,
            "hardware": hardware_of(target),
            "stage": "measured",
            "outcome": verdicts[source].outcome,
            "time_us": round(verdicts[source].median_us or 0.0, 2) if source in right else None,
            "repeats_us": repeats_us.get(source, []),
            "baseline_us": round(baseline_us, 2),
            "candidate": kernel_id(source),
            "drawn": drafts[source].drawn,
            "strategy": drafts[source].strategy,
            "knobs": dict(drafts[source].knobs),
            "moves": drafts[source].built.recipe.moves,
            "library": drafts[source].built.recipe.library,
            "features": dict(drafts[source].built.features),
            "stats": jobs[source].result().stats,
        }
        for source in sources
        if verdicts[source].outcome != "memory"
    ]


def grow(path: Path, specs: Sequence[str], bench: Workbench, size: str | None, count: int, seed: int) -> Iterator[str]:
    """Adds the tasks that the file lacks, and says what came of each."""
    done = {each.task_hash for each in read_samples(path)} if path.exists() else set()
    for spec in specs:
        try:
            task = load_task(spec, device=bench.target.device, size=size)
            if task.hash in done:
                continue
            rows = measure_task(task, bench, count, seed)
        except (TaskError, Untraceable) as error:
            yield f"{spec}: skipped: {error}"
            continue
        bench.compilers.forget()
        lines = path.read_text(encoding="utf-8").splitlines() if path.exists() else []
        lines += [json.dumps(row, separators=(",", ":")) for row in rows]
        write_whole(path, "".join(f"{line}\n" for line in lines))
        yield f"{spec}: {len(rows)} candidates"


def refresh(path: Path, specs: list[str], size: str) -> None:
    """Computes the features again from the moves, so that a new feature needs no new measurement."""
    rows = [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]
    named = {Path(spec).stem: spec for spec in specs}
    for name in dict.fromkeys(row["task"] for row in rows):
        if name not in named:
            raise TaskError(f"{path} has rows of {name}, which is not among the tasks given")
        trace = compiler.trace(*load_task(named[name], device="cpu", size=size).sketch())
        for row in rows:
            if row["task"] == name and row["moves"] is not None:
                script = Script(trace.start(row["library"]).program).then(*map(parse_move, row["moves"]))
                row["features"] = measures.features(script.program)
    write_whole(path, "".join(json.dumps(row, separators=(",", ":")) + "\n" for row in rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tasks", nargs="+", help="task files, folders, names of our ops, or suite")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--device", choices=("cpu", "cuda"))
    parser.add_argument("--size", help="of our own ops: tiny, cpu or cuda")
    parser.add_argument("--candidates", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--max-seconds", type=float, default=float("inf"), help="start no task after this")
    parser.add_argument("--refresh", action="store_true", help="only recompute the features of the rows in --out")
    given, started = parser.parse_args(), time.monotonic()
    try:
        given.out.parent.mkdir(parents=True, exist_ok=True)
        specs = [spec for each in given.tasks for spec in expand(each)]
        if given.refresh:
            return refresh(given.out, specs, given.size or "cuda")
        with Workbench(Options(device=given.device, memory="off")) as bench:
            for line in grow(given.out, specs, bench, given.size, given.candidates, given.seed):
                print(line, file=sys.stderr)
                if time.monotonic() - started > given.max_seconds:
                    break
    except (TaskError, OSError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
