"""Times the example programs unmodified, under plain torch.compile, and replayed.

    python -m hotloop.evals.benchmarks.programs.bench --device cuda --out runs/programs

Each program is recorded from a short run, and raced on a long one. Figures go into results.json after every stage of a
program and every run of the race, and the same command goes on with what is left.
"""

import argparse
import itertools
import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing, suppress
from pathlib import Path
from statistics import median
from typing import Any

from hotloop.memory.files import write_whole
from hotloop.tools.replay import whole
from hotloop.tools.replay.command import Command

Figures = dict[str, Any]

ARGUMENTS = {  # the last one takes the length of the short run, or of the long one
    "cuda": {
        "solver": ("--size 4096 --steps", 8, 100),
        "language_model": ("--width 2048 --layers 4 --batch 8 --length 1024 --batches", 4, 200),
        "liger_layers": ("--rows 393216 --width 96 --steps", 200, 7000),
    },
    "cpu": {
        "solver": ("--size 1024 --steps", 2, 12),
        "language_model": ("--width 256 --layers 4 --batch 4 --length 256 --batches", 4, 20),
        "liger_layers": ("--rows 16 --width 96 --steps", 5, 20),
    },
}
STAGES = ("record", "compile", "remix", "replay", "race")


class StageFailed(Exception):
    """Of one program. The others go on."""


class Experiment:
    """Each stage is a method, which gives its figures."""

    def __init__(self, name: str, args: argparse.Namespace, known: Figures) -> None:
        arguments, short, long = ARGUMENTS[args.device][name]
        words = [sys.executable, str(Path(__file__).with_name(f"{name}.py")), "--device", args.device]
        self._short, self._long = ([*words, *arguments.split(), str(length)] for length in (short, long))
        self.name, self.known, self._folder, self._args = name, known, args.out / name, args

    def record(self) -> Figures:
        if (self._folder / "recording.json").exists():  # of an attempt that was cut off
            self._folder.rename(self._folder.with_name(f"{self.name}-{time.time_ns()}"))
        limits = ("--instances", 2, "--max-size", "8G")
        return _hotloop("record", "--out", self._folder, *limits, "--json", "--", *self._short)

    def compile(self) -> Figures:
        """Fills Inductor's cache."""
        run = self._run([*self._short, "--compile"], [])
        return {"error": run.error if run.ended.status else None}

    def remix(self) -> Figures:
        budget = ("--effort", self._args.effort, "--max-time", self._args.max_time, "--jobs", self._args.jobs)
        return _hotloop("remix", self._folder, *budget, "--memory", "off", "--json")

    def replay(self) -> Figures:
        """Fills Triton's cache, and chooses the winners for the race."""
        if self._args.choosing_runs:
            return _hotloop("replay", self._folder, "--runs", self._args.choosing_runs, "--json", "--", *self._long)
        origins = {each["key"]: each["winner"]["origin"] for each in self.known["remix"]["outcomes"] if each["winner"]}
        keys = [key for key, origin in origins.items() if origin != "inductor"] or list(origins)
        dropped = {key: "Inductor takes seconds to start" for key in origins if key not in keys}
        kept = whole.working(lambda keys: self._run(self._short, keys), keys, dropped) if keys else []
        return {"kept": kept, "dropped": dropped}

    def race(self, turn: int) -> Iterator[str]:
        """Each side's run of this turn. With no winner, replay runs the unmodified program, and is no side."""
        sides: dict[str, tuple[list[str], list[str]]] = {"unmodified": ([], [])}
        sides |= {"replayed": ([], self.known["replay"]["kept"])} if self.known["replay"]["kept"] else {}
        sides |= {"compile": (["--compile"], [])} if self.known["compile"]["error"] is None else {}
        race = self.known.setdefault("race", {"seconds": {}, "outputs": {}, "differences": {}})
        for side in sides:
            race["seconds"].setdefault(side, [])
        for side, (flags, keys) in list(sides.items())[:: -1 if turn % 2 else 1]:
            if len(race["seconds"][side]) > turn:
                continue
            run = self._run([*self._long, *flags], keys)
            if run.ended.status or run.used != set(keys):
                raise StageFailed(f"the {side} program failed, or did not reach its winners: {run.error}")
            race["seconds"][side].append(run.ended.seconds)
            race["outputs"].setdefault(side, run.output)
            difference = whole.first_difference([race["outputs"]["unmodified"]], run.output)
            race["differences"][side] = race["differences"].get(side) or difference
            yield f"{side} took {run.ended.seconds:.2f} s, and printed {run.output.strip()!r}"

    def _run(self, words: Sequence[str], keys: Sequence[str]) -> whole.ProgramRun:
        return whole.quiet_run(Command.parse(words), self._folder, keys)


def prepare(experiments: Sequence[Experiment], stages: Sequence[str], at_once: int, tell: Callable[..., None]) -> None:
    """Runs these stages of all programs side by side."""

    def timed(experiment: Experiment, stage: str) -> Figures:
        started = time.monotonic()
        return getattr(experiment, stage)() | {"stage_s": time.monotonic() - started}

    due = [(each, stage) for each in experiments for stage in stages if stage not in each.known]
    with ThreadPoolExecutor(at_once) as pool:
        futures = {pool.submit(timed, *pair): pair for pair in due}
        for future in as_completed(futures):
            experiment, stage = futures[future]
            try:
                experiment.known[stage] = future.result()
                tell(experiment, f"{stage} took {experiment.known[stage]['stage_s']:.0f} s")
            except StageFailed as failure:
                tell(experiment, failure)


def race(experiments: Sequence[Experiment], device: str, turns: int, tell: Callable[..., None]) -> None:
    """Every program has its first turn before any has its second, so a cut-off leaves whole rows."""
    from hotloop.tools.judge.timing.lock import lock_for

    with closing(lock_for(device)) as lock:
        for turn, experiment in itertools.product(range(turns), experiments):
            try:
                with lock.hold():
                    for news in experiment.race(turn):
                        tell(experiment, news)
            except StageFailed as failure:
                tell(experiment, failure)


def report(results: dict[str, Figures]) -> str:
    times = ["| Program | Unmodified | torch.compile | Replayed | Less time | Results |", "|---" * 6 + "|"]
    spots = ["| Program | Spot | Call | Launch | + compiler | + source | In the program | Judging | Rerun / judging |"]
    spots.append("|---" * 9 + "|")
    for name, known in results.items():
        if not known.get("race", {}).get("seconds", {}).get("unmodified"):
            continue
        seconds = known["race"]["seconds"]
        before = median(seconds["unmodified"])
        cells = [_spread(seconds[side]) if side in seconds else otherwise for side, otherwise in _SIDES.items()]
        saved = 1 - median(seconds.get("replayed") or [before]) / before
        helps = saved >= whole.LEAST_GAIN
        gain = f"{saved:.0%}" + ", so replay drops the winners" * (not helps) if seconds.get("replayed") else "none"
        agreement = next(filter(None, known["race"]["differences"].values()), "agree")
        times.append(f"| {' | '.join([name, *cells, gain, agreement])} |")
        for spot in (spot for spot in known["remix"]["outcomes"] if spot["status"] != "skipped"):
            levels = [f"{spot['levels'][level]:.2f}x" if level in spot["levels"] else "" for level in _LEVELS]
            kept = helps and spot["key"] in known["replay"]["kept"]
            fate = "kept" if kept else "dropped" if spot["winner"] else "no winner"
            trial_s = spot["trial_s"]
            judging = [f"{trial_s:.2f} s", f"{before / trial_s:.0f}x"] if trial_s else ["", ""]
            call = f"{spot['original_us'] / 1e3:.2f} ms" if spot["original_us"] else ""
            spots.append(f"| {' | '.join([name, spot['name'], call, *levels, fate, *judging])} |")
    return "\n".join([*times, "", *spots])


_SIDES = {"unmodified": "", "compile": "fails", "replayed": "runs unmodified"}
_LEVELS = ("launch", "compiler", "source")


def _spread(seconds: list[float]) -> str:
    if len(seconds) < 2:
        return f"{seconds[0]:.1f} s (one run)" if seconds else "not run yet"
    return f"{median(seconds):.1f} s ({min(seconds):.1f} to {max(seconds):.1f})"


def _hotloop(*words: object) -> Figures:
    command = [sys.executable, "-c", "from hotloop.cli import main; main()", *map(str, words)]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    if done.returncode:
        raise StageFailed(f"hotloop {words[0]} ended with status {done.returncode}")
    return json.loads(done.stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=ARGUMENTS, default="cuda")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--only", nargs="+", choices=ARGUMENTS["cpu"], default=list(ARGUMENTS["cpu"]))
    parser.add_argument("--until", choices=STAGES, default="race", help="the last stage to run")
    parser.add_argument("--effort", default="quick")
    parser.add_argument("--max-time", default="2m", help="of each remix")
    parser.add_argument("--jobs", type=int, help="programs, and spots of each, at once: 6 on a GPU and 1 on a CPU")
    parser.add_argument("--choosing-runs", type=int, default=0, help="let `hotloop replay --runs N` choose the winners")
    parser.add_argument("--runs", type=int, default=3, help="of each side in the race; 0 only prints the tables")
    args = parser.parse_args()
    args.jobs = args.jobs or (6 if args.device == "cuda" else 1)

    args.out.mkdir(parents=True, exist_ok=True)
    path = args.out / "results.json"
    saved = json.loads(path.read_text()) if path.exists() else {"version": 1, "device": args.device, "programs": {}}
    if (saved["version"], saved["device"]) != (1, args.device):
        raise SystemExit(f"{path} is from another device or version. Pass another --out")
    experiments = [Experiment(name, args, saved["programs"].setdefault(name, {})) for name in args.only]
    failures = []

    def tell(experiment: Experiment, news: str | StageFailed) -> None:
        write_whole(path, json.dumps(saved, indent=1))
        print(f"{experiment.name}: {news}", file=sys.stderr)
        if isinstance(news, StageFailed):
            failures.append(news)

    def ready(stage: str) -> list[Experiment]:
        earlier = set(STAGES[: STAGES.index(stage)])
        return [each for each in experiments if stage in wanted and earlier <= each.known.keys()]

    wanted = STAGES[: STAGES.index(args.until) + 1]
    with suppress(KeyboardInterrupt, whole.Interrupted):
        prepare(experiments, wanted[:2], args.jobs, tell)
        prepare(ready("remix"), ["remix"], args.jobs, tell)
        prepare(ready("replay"), ["replay"], 1 if args.choosing_runs else args.jobs, tell)
        if args.runs and ready("race"):
            race(ready("race"), args.device, args.runs, tell)
    print(report(saved["programs"]))
    raise SystemExit(bool(failures))


if __name__ == "__main__":
    main()
