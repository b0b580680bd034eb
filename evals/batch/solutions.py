"""A batch's kernels as SOL-ExecBench and flashinfer-bench solutions, one for each definition."""

from collections.abc import Iterable
from pathlib import Path

from hotloop.agents.search.folders import folder_name
from hotloop.agents.search.result import Result
from hotloop.evals.batch.journal import Job
from hotloop.memory.files import write_whole
from hotloop.tasks import Task
from hotloop.tasks.formats.definitions import is_definition


def write_solutions(folder: Path, results: Iterable[tuple[Job, Result | None]]) -> None:
    """Workloads that were not improved run the reference."""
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
