"""Real searches with the critic and without it, at equal seconds on the device."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from hotloop.agents.folders import folder_name
from hotloop.agents.forecast import scores, storage
from hotloop.agents.forecast.learned import Learned
from hotloop.agents.options import Options
from hotloop.agents.result import Result
from hotloop.agents.search import search
from hotloop.agents.workbench import Workbench
from hotloop.evals.critic.ablate import geometric_mean, interval, table
from hotloop.memory.events import CandidateForecast, Event, PhaseTimed, read_events
from hotloop.memory.store import Memory
from hotloop.tasks import Task


@dataclass(frozen=True)
class Arm:
    result: Result
    events: list[Event]

    @property
    def weighed(self) -> int:
        return len({event.candidate for event in self.events if isinstance(event, CandidateForecast)})

    @property
    def search_gpu_s(self) -> float:
        return sum(event.gpu_s for event in self.events if isinstance(event, PhaseTimed) and event.phase != "certify")


def duel(task: Task, options: Options, bench: Workbench, learned: Learned, out: Path) -> tuple[Arm, Arm]:
    """Without the critic first. What that run spent on the device is the other's cap."""

    def arm(critic: str, max_gpu_time: float | None) -> Arm:
        name = f"{folder_name(task.name)}-{options.seed}"
        folder = out / f"critic-{critic}" / name
        if not (folder / "result.json").exists():
            bench.memory = Memory(out / "memories" / f"{critic}-{name}.sqlite")  # empty, so that nothing is recalled
            storage.save(learned, storage.trained_path(bench.memory.path, learned.hardware))
            search(task, options.model_copy(update={"critic": critic, "max_gpu_time": max_gpu_time}), bench, folder)
        result = Result.model_validate_json((folder / "result.json").read_bytes())
        return Arm(result, list(read_events(folder / "events.jsonl")))

    without = arm("off", None)
    return without, arm("on", without.search_gpu_s)


def summary(duels: Sequence[tuple[Arm, Arm]]) -> str:
    def totals(arms: Sequence[Arm]) -> list[str]:
        figures = [(arm.weighed, arm.result.measurements, arm.search_gpu_s, arm.result.seconds) for arm in arms]
        return [f"{total:.0f}" for total in np.sum(figures, axis=0)]

    head = ["Critic", "Candidates weighed", "Measured", "Device seconds", "Wall seconds"]
    lines = [table(head, {"off": totals([off for off, _ in duels]), "on": totals([on for _, on in duels])}), ""]
    gains: dict[str, list[float]] = {}
    for off, on in duels:
        if off.result.time_us and on.result.time_us:
            gains.setdefault(off.result.task, []).append(np.log(off.result.time_us / on.result.time_us))
    if gains:
        (gain,) = interval([np.mean(each) for each in gains.values()], geometric_mean, 3)
        lines.append(f"On {len(gains)} tasks, the kernels found with the critic are {gain} times as fast.")
    if scored := scores.score_log(event for _, on in duels for event in on.events):
        lines.append(f"Its {scored.count} forecasts had a calibration error of {scored.calibration_error:.3f}.")
    return "\n".join(lines)
