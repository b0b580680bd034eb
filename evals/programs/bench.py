"""Times the example programs unmodified, under plain torch.compile, and replayed.

    python -m hotloop.evals.programs.bench --device cuda --out runs/programs

Each stage's figures go into results.json as it ends, and the same command goes on with the stages that are left.
"""

import argparse
import json
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

from hotloop.memory.files import write_whole
from hotloop.tools.replay import whole
from hotloop.tools.replay.command import Command

Figures = dict[str, Any]

ARGUMENTS = {
    "cuda": {
        "solver": "--size 4096 --steps 150",
        "language_model": "--width 2048 --layers 4 --batch 8 --length 1024 --batches 160",
        "liger_layers": "--rows 65536 --width 768 --steps 15000",
    },
    "cpu": {
        "solver": "--size 1024 --steps 12",
        "language_model": "--width 256 --layers 4 --batch 4 --length 256 --batches 20",
        "liger_layers": "--rows 16 --width 96 --steps 20",
    },
}


class Experiment:
    def __init__(self, name: str, args: argparse.Namespace) -> None:
        script = str(Path(__file__).with_name(f"{name}.py"))
        self._words = [sys.executable, script, "--device", args.device, *ARGUMENTS[args.device][name].split()]
        self._folder, self._args = args.out / name, args

    def record(self, known: Figures) -> Figures:
        return _hotloop("record", "--out", self._folder, "--max-size", "8G", "--json", "--", *self._words)

    def remix(self, known: Figures) -> Figures:
        budget = ("--effort", self._args.effort, "--max-time", self._args.max_time)
        return _hotloop("remix", self._folder, *budget, "--memory", "off", "--json")

    def replay(self, known: Figures) -> Figures:
        return _hotloop("replay", self._folder, "--runs", self._args.choosing_runs, "--json", "--", *self._words)

    def compile(self, known: Figures) -> Figures:
        """Fills Inductor's cache, as remix has filled ours."""
        run = whole.quiet_run(Command.parse([*self._words, "--compile"]), self._folder, [])
        return {"error": run.error if run.ended.status else None}

    def race(self, known: Figures) -> Figures:
        """The sides take turns. Where replay has kept no winner, it runs the unmodified program, and is no side."""
        sides: dict[str, tuple[list[str], list[str]]] = {"unmodified": ([], [])}
        sides |= {"compile": (["--compile"], [])} if known["compile"]["error"] is None else {}
        sides |= {"replayed": ([], known["replay"]["kept"])} if known["replay"]["kept"] else {}
        runs: dict[str, list[whole.Run]] = {side: [] for side in sides}
        for turn in range(self._args.runs):
            for side, (flags, keys) in list(sides.items())[:: -1 if turn % 2 else 1]:
                runs[side].append(run := whole.quiet_run(Command.parse([*self._words, *flags]), self._folder, keys))
                if run.ended.status or run.used != set(keys):
                    raise SystemExit(f"the {side} program failed, or did not reach its winners: {run.error}")
        originals = [run.output for run in runs["unmodified"]]
        return {
            "seconds": {side: [run.ended.seconds for run in runs[side]] for side in sides},
            "outputs": {side: runs[side][0].output for side in sides},
            "differences": {side: whole.first_difference(originals, runs[side][0].output) for side in sides},
        }


STAGES: dict[str, Callable[[Experiment, Figures], Figures]] = {
    stage.__name__: stage
    for stage in (Experiment.record, Experiment.remix, Experiment.replay, Experiment.compile, Experiment.race)
}


def report(results: dict[str, Figures]) -> str:
    times = ["| Program | Unmodified | torch.compile | Replayed | Less time | Results |", "|---" * 6 + "|"]
    spots = ["| Program | Spot | Share | Launch | + compiler | + source | In the program | Judging | Rerun / judging |"]
    spots.append("|---" * 9 + "|")
    for name, known in results.items():
        if "race" not in known:
            continue
        seconds = known["race"]["seconds"]
        before = median(seconds["unmodified"])
        cells = [_spread(seconds.get(side), otherwise) for side, otherwise in _SIDES.items()]
        gain = f"{1 - median(seconds['replayed']) / before:.0%}" if "replayed" in seconds else "none"
        agreement = next(filter(None, known["race"]["differences"].values()), "agree")
        times.append(f"| {' | '.join([name, *cells, gain, agreement])} |")
        for spot in (spot for spot in known["remix"]["outcomes"] if spot["status"] != "skipped"):
            levels = [f"{spot['levels'][level]:.2f}x" if level in spot["levels"] else "" for level in _LEVELS]
            fate = "kept" if spot["key"] in known["replay"]["kept"] else "dropped" if spot["winner"] else "no winner"
            trial_s = spot["trial_s"]
            judging = [f"{trial_s:.2f} s", f"{before / trial_s:.0f}x"] if trial_s else ["", ""]
            spots.append(
                f"| {' | '.join([name, spot['name'], format(spot['share'], '.0%'), *levels, fate, *judging])} |"
            )
    return "\n".join([*times, "", *spots])


_SIDES = {"unmodified": "", "compile": "fails", "replayed": "runs unmodified"}
_LEVELS = ("launch", "compiler", "source")


def _spread(seconds: list[float] | None, otherwise: str) -> str:
    return f"{median(seconds):.1f} s ({min(seconds):.1f} to {max(seconds):.1f})" if seconds else otherwise


def _hotloop(*words: object) -> Figures:
    command = [sys.executable, "-c", "from hotloop.cli import main; main()", *map(str, words)]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    if done.returncode:
        raise SystemExit(f"hotloop {words[0]} ended with status {done.returncode}")
    return json.loads(done.stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=ARGUMENTS, default="cuda")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--only", nargs="+", choices=ARGUMENTS["cpu"], default=list(ARGUMENTS["cpu"]))
    parser.add_argument("--until", choices=STAGES, default="race", help="the last stage to run")
    parser.add_argument("--effort", default="quick")
    parser.add_argument("--max-time", default="2m", help="of each remix")
    parser.add_argument("--choosing-runs", type=int, default=1, help="of each side, while replay chooses winners")
    parser.add_argument("--runs", type=int, default=3, help="of each side, in the race that is reported")
    args = parser.parse_args()

    args.out.mkdir(parents=True, exist_ok=True)
    path = args.out / "results.json"
    saved = json.loads(path.read_text()) if path.exists() else {"version": 1, "device": args.device, "programs": {}}
    if (saved["version"], saved["device"]) != (1, args.device):
        raise SystemExit(f"{path} is from another device or version. Pass another --out")
    for name in args.only:
        known = saved["programs"].setdefault(name, {})
        for stage in list(STAGES)[: list(STAGES).index(args.until) + 1]:
            if stage not in known:
                started = time.monotonic()
                known[stage] = STAGES[stage](Experiment(name, args), known) | {"stage_s": time.monotonic() - started}
                write_whole(path, json.dumps(saved, indent=1))
    print(report(saved["programs"]))


if __name__ == "__main__":
    main()
