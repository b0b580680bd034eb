"""Which runs may be ranked together, and what a reader should know about those that are."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from hotloop.evals.leaderboard.runs import EntrantRun

RULES = ("precision", "frozen_weights", "compile_baseline")  # they change what a kernel may do, or what it must beat
SHORTFALLS = {
    "unfinished tasks": ("pending", "interrupted", "model_refused", "awaiting_replies"),
    "tasks whose run broke down": ("bad_input", "timeout", "crash", "out_of_memory", "error"),
}

_UNITS = {"max_time": "{:g} s", "max_gpu_time": "{:g} device s", "max_usd": "${:g}", "max_tokens": "{:,.0f} tokens"}


@dataclass
class Division:
    """Runs on the same hardware, under the same rules, of the same versions of the same tasks."""

    hardware: dict[str, str | None]  # by task. Here and below, None: every attempt died before it could say
    hashes: dict[str, str | None]
    rules: dict[str, Any]
    runs: list[EntrantRun] = field(default_factory=list)

    @property
    def machines(self) -> list[str]:
        return sorted(set(filter(None, self.hardware.values())))

    @property
    def degenerate(self) -> list[str]:
        return [
            task for task in self.hashes if any(run.attempts[task].result.status == "degenerate" for run in self.runs)
        ]

    @property
    def entrants(self) -> dict[str, list[EntrantRun]]:
        names = dict.fromkeys(run.name for run in self.runs)
        return {name: [run for run in self.runs if run.name == name] for name in names}

    def difference(self, other: "Division") -> str | None:
        """Why the two cannot be ranked together."""
        shared = [task for task in self.hashes if task in other.hashes]
        if _clashes(self.hardware, other.hardware, shared) or (
            self.machines and other.machines and not set(self.machines) & set(other.machines)
        ):
            return "other hardware"
        if changed := [name for name in RULES if self.rules[name] != other.rules[name]]:
            return f"other settings of {' and '.join(changed)}"
        if edited := _clashes(self.hashes, other.hashes, shared):
            return f"another version of {edited[0]}" + (f" and {len(edited) - 1} more" if edited[1:] else "")
        return None if self.hashes.keys() == other.hashes.keys() else "another list of tasks"


def divide(runs: Sequence[EntrantRun]) -> list[Division]:
    """The largest first."""
    divisions: list[Division] = []
    for run in runs:
        alone = Division(
            hardware={task: attempt.result.hardware for task, attempt in run.attempts.items()},
            hashes={task: attempt.result.task_hash for task, attempt in run.attempts.items()},
            rules={name: run.settings[name] for name in RULES},
        )
        home = next((division for division in divisions if not division.difference(alone)), None)
        if home is None:
            divisions.append(home := alone)
        home.runs.append(run)
        home.hardware |= {task: name for task, name in alone.hardware.items() if name}
        home.hashes |= {task: digest for task, digest in alone.hashes.items() if digest}
    return sorted(divisions, key=lambda division: -len(division.entrants))


def caveats(division: Division) -> tuple[dict[str, str], dict[str, list[str]]]:
    """The conditions that most entrants had, and for each entrant the ways in which its row is not like for like."""
    entrants = division.entrants
    ours = {name: runs for name, runs in entrants.items() if runs[0].agent != "kernels"}
    remembering = {name: runs for name, runs in ours.items() if runs[0].agent != "plain"}
    conditions: dict[str, tuple[Mapping[str, list[EntrantRun]], Callable[[list[EntrantRun]], str]]] = {
        "baselines": (entrants, lambda runs: _baselines(runs[0])),
        "budget for each task": (ours, lambda runs: _budgets(runs[0].budgets)),
        "starting memory": (remembering, lambda runs: runs[0].starting_memory or "not recorded"),
        "seeds": (entrants, lambda runs: ", ".join(map(str, sorted(run.seed for run in runs)))),
    }
    usual: dict[str, str] = {}
    flags: dict[str, list[str]] = {name: [] for name in entrants}
    for label, (among, describe) in conditions.items():
        values = {name: describe(runs) for name, runs in among.items()}
        counts = Counter(values.values()).most_common(2)
        if len(counts) == 1 or (counts and counts[0][1] > counts[1][1]):
            usual[label] = counts[0][0]
        for name, value in values.items():
            if value != usual.get(label) or (value == "not recorded" and len(entrants) > 1):
                flags[name].append(f"{label}: {value}")
    for name, runs in entrants.items():
        if name not in ours:
            flags[name].append("made by another tool, at an unknown cost")
        stops = Counter(attempt.result.stop_reason for run in runs for attempt in run.attempts.values())
        for label, reasons in SHORTFALLS.items():
            if count := sum(stops[reason] for reason in reasons):
                flags[name].append(f"{label}: {count}")
    return usual, flags


def _clashes(ours: Mapping[str, str | None], theirs: Mapping[str, str | None], tasks: Sequence[str]) -> list[str]:
    return [task for task in tasks if ours[task] and theirs[task] and ours[task] != theirs[task]]


def _baselines(run: EntrantRun) -> str:
    if not run.settings["compile_baseline"]:
        return "eager alone"
    return "eager, torch.compile" + (", max-autotune" if run.settings["effort"] != "quick" else "")


def _budgets(budgets: Mapping[str, float]) -> str:
    return ", ".join(unit.format(budgets[name]) for name, unit in _UNITS.items() if name in budgets) or "none"
