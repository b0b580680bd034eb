import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest
import torch

from hotloop.tasks import Task, TaskError, expand, load_task

CLEAN = """import torch
import torch.nn as nn

class Model(nn.Module):
    def __init__(self, width):
        super(Model, self).__init__()
        self.linear = nn.Linear(width, 3)  # größe

    def forward(self, x):
        return torch.relu(self.linear(x)) * 2

def get_inputs():
    return [torch.rand(4, 5)]

def get_init_inputs():
    return [5]
"""


def answer(task, seed=1):
    with torch.no_grad():
        return task.build("cpu", seed)(*task.draw("cpu", seed))


def expected(seed=1):
    torch.manual_seed(seed)
    linear = torch.nn.Linear(5, 3)
    torch.manual_seed(seed)
    return torch.relu(linear(torch.rand(4, 5))) * 2


def task_with(forward, init="", inputs="torch.rand(4, 5)"):
    return f"""
    import torch
    import torch.nn.functional as F
    from torch import nn

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            {init}

        def forward(self, x, *rest):
            return {forward}

    def get_inputs():
        return [{inputs}]
    """


VARIANTS = {
    "clean": CLEAN.encode(),
    "bom": CLEAN.encode("utf-8-sig"),
    "crlf": CLEAN.replace("\n", "\r\n").encode(),
    "cr": CLEAN.replace("\n", "\r").encode(),
    "tabs": CLEAN.replace("    ", "\t").encode(),
    "latin-1": f"# coding: latin-1\n{CLEAN}".encode("latin-1"),
    "no final newline": CLEAN.rstrip().encode(),
    "main block": f"{CLEAN}\nif __name__ == '__main__':\n    import absent\n    raise SystemExit(1)\n".encode(),
    "prints": f"{CLEAN}\nprint('loaded'); x = 1\n".encode(),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_variants_of_a_file_give_the_same_values(write, variant, capsys):
    task = load_task(write("my task.py", VARIANTS[variant]), device="cpu")
    assert torch.equal(answer(task), expected())
    assert capsys.readouterr().out == ""


def test_the_hash_follows_the_content_and_the_options_only(write):
    def hash_of(name, content, **options):
        return load_task(write(name, content), device="cpu", **options).hash

    clean = hash_of("a.py", CLEAN)
    assert {hash_of(f"{name}.py", VARIANTS[name]) for name in ("bom", "crlf", "main block")} == {clean}
    others = [hash_of("a.py", CLEAN, dtype="bf16"), hash_of("a.py", CLEAN, mode="eval")]
    assert len({clean, hash_of("a.py", CLEAN.replace("* 2", "* 3")), *others}) == 4


@pytest.mark.parametrize(
    ("statement", "call"),
    [
        ("from helpers import twice", "twice"),
        ("from helpers import twice as Model2", "Model2"),
        ("from helpers import *", "twice"),
        ("import helpers", "helpers.twice"),
        ("import math, helpers as h", "h.twice"),
        ("from .helpers import twice", "twice"),
        ("from . import helpers", "helpers.twice"),
        ("import package.inner", "package.inner.twice"),
        ("from package import inner", "inner.twice"),
        ("from package import twice", "twice"),
    ],
)
def test_a_task_carries_the_neighbours_that_it_imports(write, tmp_path, statement, call):
    helper = """
    from __future__ import annotations
    from constants import FACTOR

    nn = Model = "clashes with the task's"

    if FACTOR < 0:
        never_defined = 1

    class Scale:
        FACTOR = FACTOR

    def twice(x, nn=None):
        return x * Scale.FACTOR if nn is None and Model.startswith("clash") else None
    """
    files = [write("helpers.py", helper), write("package/inner.py", helper), write("constants.py", "FACTOR = 2")]
    write("package/__init__.py", "from .inner import twice")
    source = CLEAN.replace("torch.relu(self.linear(x)) * 2", f"{call}(torch.relu(self.linear(x))) + FACTOR")
    path = write("task.py", f"{statement}\n{source}\nFACTOR = 0\n")
    task = load_task(path, device="cpu")
    write("constants.py", "FACTOR = 3")
    assert load_task(path, device="cpu").hash != task.hash
    for file in files:
        Path(file).unlink()
    assert torch.equal(answer(Task.model_validate_json(task.model_dump_json())), expected())
    assert "helpers" not in sys.modules


def test_a_bare_folder_does_not_hide_an_installed_package(write):
    write("safetensors/setup.py", "")
    path = write("task.py", f"from safetensors import safe_open\n{CLEAN}")
    assert torch.equal(answer(load_task(path, device="cpu")), expected())


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (CLEAN.replace("x):", "x)"), "line 9: syntax error"),
        (CLEAN.replace("Model", "Net"), "defines no Model"),
        ("", "defines no Model"),
        (CLEAN.replace("get_inputs", "inputs"), "defines no get_inputs"),
        (CLEAN.replace("rand(4, 5)", "rand(4, five)"), r"get_inputs\(\) raised NameError.*five"),
        (CLEAN.replace("[torch.rand(4, 5)]", "torch.rand(4, 5)"), "must return a list"),
        (CLEAN.replace("rand(4, 5)", "rand(4, 6)"), r"reference raised RuntimeError.*4x6.*self.linear\(x\)"),
        (CLEAN.replace("[5]", "[]"), "building Model raised TypeError"),
        (CLEAN.replace("return torch.relu", "torch.relu"), "returns no tensor"),
        (f"import not_installed\n{CLEAN}", "No module named 'not_installed'"),
        (f"{CLEAN}\nraise SystemExit(0)", "SystemExit"),
        (f"import loop\n{CLEAN}", "circular import"),
        (f"from constants import absent\n{CLEAN}", "cannot import absent"),
        (CLEAN.encode("utf-16"), "encoding|UTF-8"),
        (CLEAN.encode("latin-1"), "UTF-8"),
        (b"\0" * 10, "null bytes"),
        ("x = " + "(" * 500 + ")" * 500, "nested"),
    ],
    ids=range(17),
)
def test_a_bad_file_is_refused_with_its_cause(write, content, words):
    write("loop.py", "import task")
    write("constants.py", "FACTOR = 2")
    with pytest.raises(TaskError, match=words):
        load_task(write("task.py", content), device="cpu")


def test_bad_names_and_options_are_refused(tmp_path):
    for spec, options, words in [
        (tmp_path / "absent.py", {}, "no such file"),
        (tmp_path, {}, "is a folder"),
        ("rms_norm", {}, "did you mean rmsnorm"),
        ("x" * 5000, {}, "no such file"),
        ("softmax", {"dtype": "int8"}, "no floating-point dtype"),
        ("softmax", {"mode": "test"}, "choose train or eval"),
        ("softmax", {"size": "huge"}, "no size"),
        ("softmax", {"inputs": ["x=f32[2]"]}, "has its own inputs"),
        ("ops:swish", {"inputs": ["x=f32[2]"]}, "no such Python file"),
    ]:
        with pytest.raises(TaskError, match=words):
            load_task(spec, device="cpu", **options)


def test_dtype_casts_floats_only(write):
    init = "self.w = nn.Parameter(torch.ones(5)); self.register_buffer('n', torch.arange(5)); self.c = torch.ones(5)"
    inputs = "torch.rand(4, 5), torch.arange(4), torch.rand(4) < 0.5, [torch.rand(2)], 0.5"
    task = load_task(write("t.py", task_with("x * self.w * self.c", init, inputs)), device="cpu", dtype="bf16")
    x, labels, mask, (nested,), scalar = task.draw("cpu")
    module = task.build("cpu")
    assert {x.dtype, nested.dtype, module.w.dtype, answer(task).dtype} == {torch.bfloat16}
    assert (labels.dtype, mask.dtype, module.n.dtype, scalar) == (torch.int64, torch.bool, torch.int64, 0.5)


def test_mode_decides_what_a_batch_norm_changes(write):
    path = write("t.py", task_with("self.norm(x)", "self.norm = nn.BatchNorm1d(5)"))
    built, evaluated = load_task(path, device="cpu"), load_task(path, device="cpu", mode="eval")
    assert built.mutates == ("norm.running_mean", "norm.running_var", "norm.num_batches_tracked")
    assert (evaluated.mutates, evaluated.reads_mode) == ((), True)
    torch.testing.assert_close(answer(evaluated), evaluated.draw("cpu", 1)[0])


def test_an_input_written_in_place_is_declared(write):
    path = write("t.py", task_with("rest[0].add_(x)", inputs="torch.rand(3), torch.rand(3)"))
    assert load_task(path, device="cpu").mutates == (1,)


@pytest.mark.parametrize(
    "forward", ["self.drop(x)", "F.dropout(x)", "F.dropout(x, 0.3, self.training)", "nn.functional.dropout(x, p=0.3)"]
)
def test_dropout_is_switched_off(write, forward):
    init = "self.drop = nn.Dropout(0.5)" if "self.drop" in forward else ""
    task = load_task(write("t.py", task_with(forward, init)), device="cpu")
    assert task.dropout
    assert torch.equal(answer(task), task.draw("cpu", 1)[0])


def test_attention_dropout_is_switched_off(write):
    forward = "F.scaled_dot_product_attention(x, x, self.attention(x, x, x)[0], dropout_p=0.5)"
    task = load_task(
        write("t.py", task_with(forward, "self.attention = nn.MultiheadAttention(5, 1, 0.5)")), device="cpu"
    )
    module, inputs = task.build("cpu"), task.draw("cpu")
    assert torch.equal(module(*inputs), module(*inputs))


def test_a_long_recurrence_is_rehearsed_in_one_step(write):
    init = "self.rnn = nn.LSTM(5, 3, 2, batch_first=True, bidirectional=True)"
    forward = "self.rnn(x)[0].view(2, 100_000, 6) + self.rnn(x)[1][1].view(4, 2, 3).sum()"
    started = time.process_time()
    load_task(write("t.py", task_with(forward, init, "torch.rand(2, 100_000, 5)")), device="cpu")
    assert time.process_time() - started < 20


def test_a_reference_that_needs_values_still_loads(write):
    task = load_task(write("t.py", task_with("x * x.max().item()")), device="cpu")
    (x,) = task.draw("cpu", 1)
    assert torch.equal(answer(task), x * x.max())


def test_a_reference_that_takes_pointers_is_never_given_a_null_one(write):
    source = textwrap.dedent(task_with("pointers.append(x.data_ptr()) or x")) + "pointers = []"
    task = load_task(write("t.py", source), device="cpu")
    assert task.namespace().pointers
    assert all(task.namespace().pointers)


def test_a_task_may_take_all_from_a_neighbour(write):
    write("base.py", CLEAN)
    assert torch.equal(answer(load_task(write("t.py", "from base import *"), device="cpu")), expected())


def test_seeds_repeat_and_leave_the_callers_generator_alone(write):
    task = load_task(write("t.py", CLEAN), device="cpu")
    before = torch.get_rng_state()
    assert torch.equal(answer(task, 3), answer(task, 3))
    assert not torch.equal(answer(task, 3), answer(task, 4))
    assert torch.equal(torch.get_rng_state(), before)


def test_a_folder_expands_in_natural_order_with_broken_tasks_and_without_helpers(write, tmp_path):
    names = ["2_b.py", "10_a.py", "broken.py", "level/1_c.py"]
    paths = [write(name, "def (" if name == "broken.py" else f"import helpers\n{CLEAN}") for name in names]
    for name in ("helpers.py", "__init__.py", ".hidden/t.py", "notes.txt", "results.json"):
        write(name, "")
    assert expand(tmp_path) == paths
    with pytest.raises(TaskError, match="no such folder"):
        expand(tmp_path / "absent")


def test_importing_tasks_and_the_sandbox_is_cheap():
    code = "import sys, hotloop.tasks, hotloop.sandbox; assert not {'torch', 'docker'} & set(sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
