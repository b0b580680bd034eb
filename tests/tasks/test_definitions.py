import json

import pytest
import torch
from safetensors.torch import save

from hotloop.tasks import TaskError, expand, load_task

DEFINITION = {
    "name": "scaled_rows",
    "axes": {
        "rows": {"type": "var"},
        "half": {"type": "const", "value": 3},
        "width": {"type": "expr", "expression": "2 * half"},
    },
    "inputs": {"x": {"shape": ["rows", "width"], "dtype": "bfloat16"}, "scale": {"shape": None, "dtype": "float32"}},
    "outputs": {"y": {"shape": ["rows", "width"], "dtype": "bfloat16"}},
    "reference": (
        "import torch\n\ndef run(x, scale):\n    return x * scale\n\n"
        "def get_inputs(sizes, device):\n    return {'x': torch.ones(sizes['rows'], sizes['width'], device=device)}"
    ),
    "custom_inputs_entrypoint": "get_inputs",
}


def workload(rows, x=None):
    inputs = {"x": x or {"type": "random"}, "scale": {"type": "scalar", "value": 0.5}}
    return {"uuid": f"id-{rows}", "axes": {"rows": rows}, "inputs": inputs}


def lines(*records):
    return "".join(f"{json.dumps(record)}\n" for record in records)


def run(spec):
    task = load_task(spec, device="cpu")
    inputs = task.draw("cpu")
    return inputs[0], task.build("cpu")(*inputs)


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\n\n"), ("utf-8", "\r")]
)
def test_each_sol_workload_is_a_task(write, tmp_path, encoding, newline):
    path = write("p/definition.json", json.dumps(DEFINITION, indent="\t").replace("\n", newline).encode(encoding))
    write("p/workload.jsonl", lines(workload(2), workload(7)).replace("\n", newline).encode(encoding))
    write("p/reference.py", "")
    assert expand(tmp_path) == [f"{path}#1", f"{path}#2"]
    for spec in (f"{path}#2", f"{path}#id-7", f"{tmp_path}/p#2"):
        x, y = run(spec)
        assert (x.shape, x.dtype) == ((7, 6), torch.bfloat16)
        assert torch.equal(y, x / 2)


def test_a_flashinfer_trace_set_with_stored_tensors(write, tmp_path):
    write("definitions/scale/scaled_rows.json", json.dumps(DEFINITION))
    stored = {"type": "safetensors", "path": "./blob/x.safetensors", "tensor_key": "x"}
    write("workloads/scale/scaled_rows.jsonl", lines({"workload": workload(2, stored), "solution": None}))
    write("solutions/mine.json", "{}")
    hashes = set()
    for value in (4.0, 6.0):
        write("blob/x.safetensors", save({"x": torch.full((2, 6), value)}))
        (spec,) = expand(tmp_path)
        assert torch.equal(run(spec)[1], torch.full((2, 6), value / 2))
        hashes.add(load_task(spec, device="cpu").hash)
    assert len(hashes) == 2


def test_custom_inputs_get_the_sizes(write):
    write("workload.jsonl", lines(workload(2, {"type": "custom"})))
    assert torch.equal(run(write("definition.json", json.dumps(DEFINITION)))[1], torch.full((2, 6), 0.5))


def test_sorted_keys_do_not_swap_arguments(write):
    write("workload.jsonl", lines(workload(2)))
    definition = DEFINITION | {
        "reference": "def run(x, scale):\n    return x - scale",
        "custom_inputs_entrypoint": None,
    }
    task = load_task(write("definition.json", json.dumps(definition, sort_keys=True)), device="cpu")
    scale, x = task.draw("cpu")
    assert torch.equal(task.build("cpu")(scale, x), x - 0.5)


def test_a_bad_line_costs_one_task(write):
    write("workload.jsonl", lines(workload(1)) + "{cut\n" + lines(workload(3)))
    first, bad, last = expand(write("definition.json", json.dumps(DEFINITION)))
    assert [len(run(spec)[0]) for spec in (first, last)] == [1, 3]
    with pytest.raises(TaskError, match="line 2 is not valid JSON"):
        run(bad)


def with_width(expression):
    return {"axes": DEFINITION["axes"] | {"width": {"type": "expr", "expression": expression}}}


@pytest.mark.parametrize(
    ("change", "workloads", "words"),
    [
        ({}, None, "has no workloads"),
        ({}, [], "workload.jsonl is empty"),
        ({}, [workload(1), workload(2)], "has 2 workloads"),
        ({}, [workload(1) | {"axes": {}}], "no size for the axis rows"),
        ({}, [workload(-1)], "axes.rows"),
        ({}, [workload(1, {"type": "safetensors", "path": "absent.safetensors"})], "found no absent"),
        ({"reference": None}, [workload(1)], "not a definition: reference"),
        ({"reference": "def run(:"}, [workload(1)], "syntax error"),
        ({"reference": "x = 1"}, [workload(1)], r"no run\(\)"),
        (with_width("print(1)"), [workload(1)], "neither an axis nor arithmetic"),
        (with_width("9 ** 9 ** 9"), [workload(1)], "not valid"),
        (with_width("half / 2"), [workload(1)], "1.5"),
    ],
)
def test_bad_definitions_are_refused_with_their_cause(write, change, workloads, words):
    if workloads is not None:
        write("workload.jsonl", lines(*workloads))
    with pytest.raises(TaskError, match=words):
        run(write("definition.json", json.dumps(DEFINITION | change)))
