"""A batch's kernels in the formats of KernelBench, SOL-ExecBench and flashinfer-bench."""

import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from hotloop.agents.search.folders import folder_name
from hotloop.agents.search.options import Options
from hotloop.agents.search.result import Result
from hotloop.evals.batch.jobs import Job
from hotloop.memory.files import write_whole
from hotloop.tasks import Task
from hotloop.tasks.formats.definitions import is_definition

_PROBLEM = re.compile(r"level(?P<level>\d+)/(?P<file>(?P<number>\d+)_[^:]*)")
_BASELINE_FILES = {"eager": "baseline_time_torch", "compile": "baseline_time_torch_compile_inductor_default"}


def write_kernelbench(folder: Path, results: Mapping[Job, Result], options: Options) -> None:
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
