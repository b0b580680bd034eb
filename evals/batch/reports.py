"""A batch's results: as JSON and CSV, and in the formats of KernelBench, SOL-ExecBench and flashinfer-bench.

All of it can be rebuilt from the journal.
"""

import csv
import io
import json
import re
import shlex
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from statistics import fmean, geometric_mean
from typing import Any

from hotloop.agents.search.folders import folder_name
from hotloop.agents.search.options import Options
from hotloop.agents.search.result import Result
from hotloop.evals.batch.jobs import Job
from hotloop.memory.files import write_whole
from hotloop.tasks import Task
from hotloop.tasks.formats.definitions import is_definition

COLUMNS = (
    *("task", "status", "speedup", "speedup_eager", "speedup_compile", "baseline", "time_us", "floor_us"),
    *("roofline_share", "strategy", "origin", "algebraic", "fallback_ops", "library_ops", "measurements"),
    *("seconds", "gpu_s", "usd", "stop_reason", "kernel", "reason", "backward", "peak_bytes", "baseline_peak_bytes"),
)

THRESHOLDS = (0.0, 0.5, 0.8, 1.0, 1.5, 2.0)

_NO_FLAG = ("compile_baseline", "planner_api_base")
_SERVERS = ("api_base", "planner_api_base")  # an address can hold a password, and reports get published

_PROBLEM = re.compile(r"level(?P<level>\d+)/(?P<file>(?P<number>\d+)_[^:]*)")
_BASELINE_FILES = {"eager": "baseline_time_torch", "compile": "baseline_time_torch_compile_inductor_default"}


def write(
    folder: Path,
    results: Mapping[Job, Result | None],
    options: Options,
    seconds: float,
    interrupted: bool,
    **about: Any,
) -> dict[str, Any]:
    finished = {job: result for job, result in results.items() if result}
    summary = {
        "version": 1,
        **score(list(finished.values())),
        "settings": options.identity(),
        **about,
        "seconds": round(seconds, 3),
        "interrupted": interrupted,
        "pending": [job.name for job in results if job not in finished],
        "tasks": [result.model_dump(mode="json") for result in finished.values()],
    }
    write_whole(folder / "results.json", json.dumps(summary, indent=2))
    write_whole(folder / "results.csv", as_csv(COLUMNS, summary["tasks"]))
    _write_kernelbench(folder / "kernelbench", finished, options)
    return summary


def as_csv(columns: Sequence[str], rows: Sequence[Mapping[str, Any]]) -> str:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(columns)
    writer.writerows([_cell(row[column]) for column in columns] for row in rows)
    return text.getvalue()


def _cell(value: Any) -> Any:
    """A spreadsheet runs text that starts like a formula, unless an apostrophe comes first."""
    if isinstance(value, list):
        value = " ".join(value)
    if isinstance(value, str) and (value.startswith(("\t", "\r")) or value.lstrip().startswith(("=", "+", "-", "@"))):
        return f"'{value}"
    return value


def score(results: Sequence[Result]) -> dict[str, Any]:
    """Degenerate tasks enter no figure. Those that kept the baseline or failed count as 1.0 in every mean."""
    scored = [result for result in results if result.status != "degenerate"]

    def mean_of(speedup: Callable[[Result], float | None]) -> float | None:
        values = [(speedup(result) or 1.0) if result.status == "improved" else 1.0 for result in scored]
        return geometric_mean(values) if values else None

    def share_above(threshold: float) -> float | None:
        return fmean((result.speedup or 0.0) > threshold for result in scored) if scored else None

    phases: dict[str, float] = {}
    for result in results:
        for phase, seconds in result.phases.items():
            phases[phase] = phases.get(phase, 0.0) + seconds
    compiled = any(result.speedup_compile or "compile" in result.baselines_us for result in scored)
    costs = [result.usd for result in results if result.usd is not None]
    return {
        "geomean": mean_of(lambda result: result.speedup),
        "geomean_eager": mean_of(lambda result: result.speedup_eager),
        "geomean_compile": mean_of(lambda result: result.speedup_compile) if compiled else None,
        "geomean_without_algebraic": mean_of(lambda result: 1.0 if result.algebraic else result.speedup),
        "fast_p": {str(threshold): share_above(threshold) for threshold in THRESHOLDS},
        "counts": dict(Counter(result.status for result in results)),
        "hardware": sorted({result.hardware for result in results if result.hardware}),
        "usd": sum(costs) if len(costs) == len(results) else None,
        "tokens": sum(result.tokens for result in results),
        "gpu_s": sum(result.gpu_s for result in results),
        "phases": phases,
    }


def command_line(words: Sequence[str], flags: Mapping[str, Any]) -> str:
    """The command that repeats a run, with what came from variables and hotloop.toml spelled out."""
    variables, arguments = [], ["hotloop", *words]
    for name, value in flags.items():
        if value is None:
            continue
        value = "URL" if name in _SERVERS else value
        flag = f"--{name.replace('_', '-')}"
        if name in _NO_FLAG:
            variables.append(f"HOTLOOP_{name.upper()}={str(value).lower() if isinstance(value, bool) else value}")
        elif isinstance(value, bool):
            arguments += [flag] * value
        else:
            for each in value if isinstance(value, list | tuple) else [value]:
                arguments += [flag, str(each)]
    return " ".join([*variables, shlex.join([*arguments, "--out", "DIR"])])


def _write_kernelbench(folder: Path, results: Mapping[Job, Result], options: Options) -> None:
    """A run folder for each level. Only exported kernels count as correct, as KernelBench cannot keep a baseline."""
    problems = [(match, result) for job, result in results.items() if (match := _PROBLEM.fullmatch(job.name))]
    baselines: dict[str, dict[str, dict[str, Any]]] = {name: {} for name in _BASELINE_FILES}
    for level in {match["level"] for match, _ in problems}:
        run = folder / f"level{level}"
        run.mkdir(parents=True, exist_ok=True)
        evaluations = {}
        for match, result in problems:
            if match["level"] != level:
                continue
            number = int(match["number"])
            _place_kernel(run / f"level_{level}_problem_{number}_sample_0_kernel.py", result)
            evaluations[str(number)] = [_evaluation(result)]
            for name, by_level in baselines.items():
                times = by_level.setdefault(f"level{level}", {})
                times[f"{match['file']}.py"] = _statistics(result.baselines_us.get(name), result)
        # KernelBench skips problems that eval_results.json lists, so its own evaluation needs that file moved away.
        write_whole(run / "eval_results.json", json.dumps(evaluations, indent=2))
        config = {"run_name": run.name, "level": int(level), "num_samples": 1, "hotloop": options.identity()}
        write_whole(run / "generation_config.yaml", json.dumps(config, indent=2))  # JSON is YAML
    if problems:
        for name, file in _BASELINE_FILES.items():
            write_whole(folder / f"{file}.json", json.dumps(baselines[name], indent=2))


def _place_kernel(path: Path, result: Result) -> None:
    if not result.kernel or not Path(result.kernel).exists():
        path.unlink(missing_ok=True)
        return
    kernel = Path(result.kernel).read_text(encoding="utf-8")
    if not path.exists() or path.read_text(encoding="utf-8") != kernel:
        write_whole(path, kernel)


def _evaluation(result: Result) -> dict[str, Any]:
    improved = result.status == "improved"
    statistics = _statistics(result.time_us if improved else None, result)
    return {
        "sample_id": 0,
        "compiled": improved,
        "correctness": improved,
        "metadata": {"judge": "hotloop", "status": result.status, "reason": result.reason},
        "runtime": statistics["mean"],
        "runtime_stats": statistics if improved else {},
    }


def _statistics(time_us: float | None, result: Result) -> dict[str, Any]:
    """KernelBench reads `mean`, in milliseconds, and -1 as not measured. We give it our median."""
    return {"mean": time_us / 1000 if time_us else -1.0, "hardware": result.hardware}


def write_solutions(folder: Path, results: Iterable[tuple[Job, Result | None]]) -> None:
    """One for each definition. Workloads that were not improved run the reference."""
    paths = [result.certificate for job, result in results if result and result.certificate and is_definition(job.spec)]
    if not paths:
        return
    from hotloop.tools.export import solution_file
    from hotloop.tools.judge import Certificate

    by_definition: dict[str | None, list[tuple[Task, str]]] = {}
    for path in paths:
        certificate = Certificate.load(path)
        certificate.check_hashes()
        kernel = Path(certificate.kernel).read_text(encoding="utf-8")
        by_definition.setdefault(certificate.task.path, []).append((certificate.task, kernel))
    for kernels in by_definition.values():
        name = folder_name(kernels[0][0].name.rpartition(".")[0])
        texts = {
            "sol-execbench": solution_file(kernels, "sol-execbench"),
            "flashinfer-bench": solution_file(kernels, "flashinfer-bench", hardware=certificate.hardware),
        }
        for benchmark, text in texts.items():
            (folder / benchmark).mkdir(parents=True, exist_ok=True)
            write_whole(folder / benchmark / f"{name}.json", text)
