"""One run of `hotloop overlap`: recall or search, decide in fresh processes, export and remember."""

import hashlib
import threading
import time
import uuid
from pathlib import Path
from statistics import median
from typing import Any

from hotloop.agents.overlap.final import Final, decide
from hotloop.agents.overlap.recall import recall, remember
from hotloop.agents.overlap.result import OverlapResult
from hotloop.agents.overlap.search import Search
from hotloop.agents.overlap.space import is_baseline
from hotloop.agents.search.budget import Budget, Stopped, spent
from hotloop.agents.search.control import deferred_interrupt
from hotloop.agents.search.folders import RUNS, folder_name, own_folder
from hotloop.agents.search.options import Options
from hotloop.memory import events
from hotloop.memory.events import EventLog, Listener
from hotloop.memory.files import write_whole
from hotloop.memory.store import Memory, memory_path
from hotloop.tools.overlap.judge import OverlapJudge, name
from hotloop.tools.overlap.runtime.strategy import SERIAL
from hotloop.tools.overlap.team import Team


def overlap(
    team: Team, options: Options, folder: Path | None = None, listener: Listener | None = None
) -> OverlapResult:
    """Starts the team's ranks, and leaves them to the caller to close."""
    started = time.monotonic()
    path = memory_path(options.memory)
    memory = Memory(path) if path else None
    team.start()
    judge = OverlapJudge(team, team.open(), options.effort)
    folder = (folder or _default_folder(judge)).absolute()
    with own_folder(folder):
        log = EventLog(folder / "events.jsonl", uuid.uuid4().hex[:12], listener)
        result = _Run(judge, options, memory, folder, log, started).result()
        write_whole(folder / "result.json", result.model_dump_json(indent=2))
        log.append(events.RunEnded(status=result.status, speedup=result.speedup, stop_reason=result.stop_reason))
    return result


def _default_folder(judge: OverlapJudge) -> Path:
    identity = f"{judge.survey.task_hash} {judge.hardware}"
    return RUNS / f"{folder_name(judge.survey.name)}-{hashlib.sha256(identity.encode()).hexdigest()[:6]}"


class _Run:
    def __init__(
        self, judge: OverlapJudge, options: Options, memory: Memory | None, folder: Path, log: EventLog, started: float
    ) -> None:
        self._judge, self._options, self._memory, self._folder, self._log = judge, options, memory, folder, log
        self._started = self._marked = started
        self._marked_device_s = 0.0
        self._interrupt = threading.Event()
        self._budget = Budget(options, log, self._interrupt, started)
        self._search = Search(judge, options.effort, log.append, self._check_budget)

    def result(self) -> OverlapResult:
        judge, search, log = self._judge, self._search, self._log
        hardware = f"{judge.team.world_size} ranks, {judge.hardware}"
        log.append(events.RunStarted(task=judge.survey.name, hardware=hardware, resumed=False))
        if not judge.sites and any(survey.sites for survey in judge.surveys):
            log.append(
                events.Notice(text="The ranks differ between a matmul and its collective, so nothing is chunked.")
            )
        self._mark("start")

        stop_reason, recalled = "finished", False
        with deferred_interrupt(self._interrupt):
            try:
                recalled = self._recall_or_search()
            except Stopped as stop:
                stop_reason = str(stop)
            self._mark("measure")
            log.append(events.AgentActed(agent="verifier", doing="judging the exported finalists in fresh processes"))
            judge.restart()
            final, parts = decide(judge, search), judge.parts()
            self._mark("certify")

        if self._memory and stop_reason == "finished":
            raced = {strategy: median(us) for strategy, us in final.times_us.items()}
            with self._memory.warning_only(lambda text: log.append(events.Notice(text=text))):
                remember(self._memory, judge, {**search.problems, **raced})
        write_whole(self._folder / "kernel.py", judge.export(final.winner))
        return OverlapResult(
            task=judge.survey.name,
            stop_reason=stop_reason,
            origin="memory" if recalled else "compiler",
            kernel=str(self._folder / "kernel.py"),
            floor_us=parts.bound_us,
            compute_us=parts.compute_us,
            communication_us=parts.communication_us,
            occupancy=judge.occupancy.get(final.winner),
            measurements=len(search.times_us) + len(search.problems),
            gpu_s=round(spent(log.events).gpu_s, 3),
            seconds=round(time.monotonic() - self._started, 3),
            phases=events.phase_seconds(log.events),
            task_hash=judge.survey.task_hash,
            hardware=judge.hardware,
            world_size=judge.team.world_size,
            label=judge.label,
            precision="match",
            settings=self._options.model_dump(include={"effort", "dtype", "mode", "seed", "max_time", "max_gpu_time"}),
            folder=str(self._folder),
            **_verdict(final),
        )

    def _recall_or_search(self) -> bool:
        """Whether memory's finalists stood. They are measured and judged again like any others."""
        finalists, hints = recall(self._memory, self._judge) if self._memory else ([], [])
        if finalists and self._options.effort != "deep":
            self._search.measure(finalists, "memory's finalists")
            if not self._search.problems:
                return True
        self._search.run(hints)
        return False

    def _check_budget(self) -> None:
        self._mark("measure")
        self._budget.check()

    def _mark(self, phase: str) -> None:
        """Logs the time since the last mark."""
        now, device_s = time.monotonic(), self._judge.team.device_seconds
        seconds, gpu_s = now - self._marked, device_s - self._marked_device_s
        self._log.append(events.PhaseTimed(phase=phase, seconds=seconds, gpu_s=gpu_s))
        self._marked, self._marked_device_s = now, device_s


def _verdict(final: Final) -> dict[str, Any]:
    winner, baseline = final.winner, final.baseline
    reason = ""
    if is_baseline(winner):
        rivals = list(final.verdicts)[: list(final.verdicts).index(winner)]
        reason = "nothing else was in the race"
        if rivals and (interval := final.interval(rivals[0], winner)):
            ratio = f"{final.speedup(rivals[0], winner):.2f}x {name(winner)} ({interval[0]:.2f} to {interval[1]:.2f})"
            reason = f"{name(rivals[0])} ran at {ratio}, and was not clearly faster than every baseline"
        elif winner != SERIAL:
            reason = "two plain streams beat serial, and no other lever applies"
    return {
        "status": "kept_baseline" if is_baseline(winner) else "improved",
        "reason": reason,
        "strategy": name(winner),
        "levers": winner._asdict(),
        "time_us": final.verdicts[winner].median_us,
        "baseline": name(baseline),
        "baselines_us": {
            name(each): final.verdicts[each].median_us for each in reversed(final.verdicts) if is_baseline(each)
        },
        "speedup": final.speedup(winner, baseline),
        "speedup_interval": final.interval(winner, baseline),
        "speedup_serial": final.speedup(winner, SERIAL),
        "speedup_serial_interval": final.interval(winner, SERIAL),
        "race_us": {name(strategy): us for strategy, us in final.times_us.items()},
        "cases": final.verdicts[winner].cases,
    }
