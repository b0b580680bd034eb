import json

import pytest
import torch

from hotloop.tasks import TaskError, expand, load_task
from hotloop.tools.export import kernel_source, solution_file

DEFINITION = {
    "name": "negate",
    "axes": {"n": {"type": "var"}},
    "inputs": {"x": {"shape": ["n"], "dtype": "float32"}},
    "outputs": {"y": {"shape": ["n"], "dtype": "float32"}},
    "reference": "def run(x):\n    return -x",
}


@pytest.fixture
def kernels(tmp_path, built):
    (tmp_path / "definition.json").write_text(json.dumps(DEFINITION))
    workloads = [json.dumps({"uuid": f"w{n}", "axes": {"n": n}, "inputs": {}}) for n in (1, 2)]
    (tmp_path / "workload.jsonl").write_text("\n".join(workloads))
    tasks = [load_task(spec, device="cpu") for spec in expand(tmp_path)]
    sources = [f"def run(x):\n    return ({mark} - x,)" for mark in (100, 200)]
    return [(task, kernel_source(task, built(source, 0))) for task, source in zip(tasks, sources, strict=True)]


@pytest.mark.parametrize(
    ("benchmark", "language"),
    [("sol-execbench", {"languages": ["pytorch"]}), ("flashinfer-bench", {"language": "python"})],
)
def test_a_solution_gives_each_workload_its_kernel(kernels, tmp_path, import_file, benchmark, language):
    solution = json.loads(solution_file(kernels, benchmark))
    assert solution["definition"] == "negate"
    assert language.items() <= solution["spec"].items()
    assert solution["spec"]["destination_passing_style"] is False
    for source in solution["sources"]:
        (tmp_path / source["path"]).write_text(source["content"])
    file, function = solution["spec"]["entry_point"].split("::")
    run = getattr(import_file(tmp_path / file), function)
    assert [run(torch.ones(n))[0] for n in (1, 2)] == [99, 199]
    with pytest.warns(RuntimeWarning, match="shape"):
        assert run(torch.ones(3))[0] == -1


def test_kernels_of_other_tasks_are_refused(kernels):
    with pytest.raises(TaskError, match="one definition"):
        solution_file([*kernels, (load_task("silu", device="cpu", size="tiny"), "")], "sol-execbench")
