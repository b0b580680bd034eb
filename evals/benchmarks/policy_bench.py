"""Compares ways to search, at equal measurements, on kinds of op that no agent has seen. All on one CPU core.

python -m hotloop.evals.benchmarks.policy_bench OUT [--steps 720] [--seeds 3] [--budget 12] [--model NAME]

One Max Q agent plays the drills, as `hotloop train policy` does, and is saved as OUT/policy.safetensors. Every other
agent learns from that one's replay buffer, so they differ only in objective, state and seed.
"""

import argparse
import csv
import itertools
import random
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from hotloop.agents.policy.agent import UPDATES, Agent, Objective, Transition, train
from hotloop.agents.policy.drills import games_for, timer_for
from hotloop.agents.policy.network import HASHED, LOCAL, Embed, embedder, save_network
from hotloop.agents.policy.players import Player, QPlayer, greedy, wander
from hotloop.agents.policy.rules import Position
from hotloop.agents.policy.timer import PositionTimer
from hotloop.evals.benchmarks.resize import at_sizes
from hotloop.tools import compiler
from hotloop.tools.ir.program import Program
from hotloop.tools.ir.text import show
from hotloop.tools.schedules import cpu
from hotloop.tools.target import detect

HELD_OUT = {
    "layernorm": (320, 768),
    "groupnorm_silu": (2, 8, 64, 40, 40),
    "batchnorm_relu": (8, 32, 28, 28),
    "avg_pool": (2, 32, 56, 56),
    "cosine_similarity": (256, 768),
    "mean_pool": (8, 96, 384),
    "transmittance": (768, 256),
    "kl_divergence": (32, 4000),
}
LESSONS = 20  # of an agent that only reads the replay buffer
RETIMINGS = 2
RESAMPLES = 2000


def play(player: Player, start: Position, watch: PositionTimer, budget: int, seed: int) -> Program:
    """The best of `budget` kernels, counting the start. One that repeats an earlier one's source is free."""
    source, start_us = watch.measure(start.program)
    results, sources, chance = {start: start_us}, {source}, random.Random(seed)
    while len(sources) < budget:
        position = next((each for each in player(results, chance) if each not in results), None)
        if position is None:
            break
        source, time_us = watch.measure(position.program)
        results[position] = None if source in sources else time_us
        sources.add(source)
    return min(results, key=lambda each: results[each] or np.inf).program


def scheduled(program: Program, watch: PositionTimer, budget: int, seed: int) -> Program:
    """The strategy's seeds, then its other settings in random order."""
    target = detect("cpu")
    strategy = cpu.strategies(program, target)[-1]
    others = [dict(zip(strategy.space, values, strict=True)) for values in itertools.product(*strategy.space.values())]
    random.Random(seed).shuffle(others)
    results: dict[str, tuple[float, Program]] = {}
    for knobs in (*strategy.seeds, *others):
        if len(results) < budget:
            built = cpu.schedule(program, target, knobs).program
            source, time_us = watch.measure(built)
            results[source] = time_us or np.inf, built
    return min(results.values(), key=lambda each: each[0])[1]


def taught(experience: list[Transition], embed: Embed, objective: Objective, seed: int) -> QPlayer:
    agent = Agent(embed, objective, seed)
    for step in experience:
        agent.remember(step)
    for _ in range(LESSONS):
        agent.learn(UPDATES)
    return QPlayer(agent.network, embed)


def shipped(steps: int, out: Path) -> Agent:
    agent = Agent(embedder(HASHED))
    for progress in train(agent, games_for([]), steps):
        print(f"step {progress.steps}: {progress.geomean:.2f}x", file=sys.stderr)
    facts = {"state": HASHED, "objective": "max", "steps": steps, "seed": 0, "hardware": detect("cpu").name}
    save_network(agent.network, {name: str(fact) for name, fact in facts.items()}, out / "policy.safetensors")
    return agent


def entrants(first: Agent, states: dict[str, Embed], seed: int) -> dict[str, Player]:
    experience = [entry.transition for entry in first.buffer]
    found: dict[str, Player] = {"random": wander, "greedy": greedy, "shipped": QPlayer(first.network, first.embed)}
    objectives: dict[str, Objective] = {"max q": "max", "ordinary q": "sum"}
    for (state, embed), (name, objective) in itertools.product(states.items(), objectives.items()):
        found[f"{name}, {state}"] = taught(experience, embed, objective, seed)
    return found


def contest(
    start: Position, watch: PositionTimer, players: dict[str, Player], budget: int, seed: int
) -> Iterator[tuple[str, float, float]]:
    """Each entrant's winner is timed again beside the start, so that no lucky timing counts."""
    winners = {entrant: play(player, start, watch, budget, seed) for entrant, player in players.items()}
    winners["schedules"] = scheduled(start.program, watch, budget, seed)
    halfway = Position(scheduled(start.program, watch, budget // 2, seed), "cpu")
    winners["schedules, then shipped"] = play(players["shipped"], halfway, watch, budget - budget // 2 + 1, seed)
    distinct = {show(each): each for each in (start.program, *winners.values())}
    rounds = [{key: sum(watch.time_afresh(each).values()) for key, each in distinct.items()} for _ in range(RETIMINGS)]
    times_us = {key: min(each[key] for each in rounds) for key in distinct}
    for entrant, winner in winners.items():
        yield entrant, times_us[start.text], times_us[show(winner)]


def interval(logs: np.ndarray) -> str:
    """The geometric mean of a table of ops by seeds, with a 95% interval from resampling both."""
    chance = np.random.default_rng(0)
    draws = (np.ix_(*(chance.integers(size, size=size) for size in logs.shape)) for _ in range(RESAMPLES))
    low, high = np.exp(np.percentile([logs[draw].mean() for draw in draws], [2.5, 97.5]))
    return f"{np.exp(logs.mean()):.2f} ({low:.2f} to {high:.2f})"


def report(tables: dict[str, np.ndarray]) -> None:
    controls = ("random", "greedy", "schedules")
    print("| Search | Over the start |", *(f"Over {control} |" for control in controls), "\n|---|---|---|---|---|")
    for entrant, ours in tables.items():
        ratios = (f"{interval(ours - tables[control])} |" for control in controls)
        print(f"| {entrant} | {interval(ours)} |", *ratios, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--steps", type=int, default=720)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--budget", type=int, default=12)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)

    states = {"hashed": embedder(HASHED), "embedding": embedder(LOCAL + options.model)}
    first = shipped(options.steps, options.out)
    programs = {
        name: compiler.trace(*at_sizes(name, sizes).sketch()).with_library.program for name, sizes in HELD_OUT.items()
    }
    games = {name: (Position(program, "cpu"), timer_for(program)) for name, program in programs.items()}
    logs: dict[str, dict[str, list[float]]] = {}
    with (options.out / "policy.csv").open("w", newline="", buffering=1) as file:
        table = csv.writer(file, lineterminator="\n")
        table.writerow(["op", "entrant", "seed", "start_us", "best_us"])
        for seed in range(options.seeds):
            players = entrants(first, states, seed)
            for name, (start, watch) in games.items():
                for entrant, start_us, best_us in contest(start, watch, players, options.budget, seed):
                    table.writerow([name, entrant, seed, f"{start_us:.1f}", f"{best_us:.1f}"])
                    logs.setdefault(entrant, {}).setdefault(name, []).append(np.log(start_us / best_us))
            print(f"\nAfter {seed + 1} seeds:\n")
            report({entrant: np.array(list(by_op.values())) for entrant, by_op in logs.items()})


if __name__ == "__main__":
    main()
