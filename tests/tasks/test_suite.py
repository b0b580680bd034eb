import hashlib

import pytest
import torch
import torch.nn.functional as F

from hotloop.tasks import TaskError, expand, load_task, suite_names
from hotloop.tasks.results import leaves
from hotloop.tasks.suites import suite_source


def test_the_suite_expands_to_its_names():
    assert {"gelu", "bias_gelu", "rmsnorm", "softmax"} <= set(expand("suite"))


@pytest.mark.parametrize("name", suite_names())
def test_each_op_is_finite_varies_with_its_inputs_and_grows_with_its_size(name):
    tasks = [load_task(name, device="cpu", size=size) for size in ("tiny", "cpu", "cuda")]
    tiny, cpu, cuda = (sum(tensor.numel() for tensor in task.draw("meta")) for task in tasks)
    assert tiny < 10_000 < cpu < cuda
    first, second = (tasks[0].build("cpu")(*tasks[0].draw("cpu", seed)) for seed in (0, 1))
    assert first.isfinite().all()
    assert not torch.equal(first, second)


@pytest.mark.parametrize(
    ("name", "known"),
    [
        ("gelu", lambda module, x: F.gelu(x, approximate="tanh")),
        ("bias_gelu", lambda module, x: F.gelu(x + module.bias, approximate="tanh")),
        ("mish", lambda module, x: F.mish(x)),
        ("rmsnorm", lambda module, x: F.rms_norm(x, x.shape[-1:], eps=1e-6)),
        ("attention", lambda module, *qkv: F.scaled_dot_product_attention(*qkv)),
    ],
)
def test_ops_that_are_written_out_match_torchs_own(name, known):
    task = load_task(name, device="cpu", size="tiny")
    module, inputs = task.build("cpu"), task.draw("cpu")
    torch.testing.assert_close(module(*inputs), known(module, *inputs))


def test_the_workloads_expand_by_group():
    groups = [expand(f"workloads/{group}") for group in ("attention", "serve/", "train")]
    assert [len(group) for group in groups] == [8, 10, 12]
    assert expand("workloads") == [name for group in groups for name in group]
    assert expand("workloads-odd/train/layernorm") == ["workloads-odd/train/layernorm"]
    assert not set(expand("suite")) & set(expand("workloads"))


def test_a_folder_called_workloads_keeps_its_name(tmp_path, monkeypatch):
    (tmp_path / "workloads").mkdir()
    (tmp_path / "workloads/mine.py").write_text(suite_source("gelu", "tiny"))
    monkeypatch.chdir(tmp_path)
    assert expand("workloads") == ["workloads/mine.py"]


@pytest.mark.parametrize(
    ("spec", "words"),
    [("workloads/attention", "holds 8 tasks"), ("workloads/attention/sink", "did you mean workloads/attention/sinks")],
)
def test_a_near_miss_of_a_workload_is_refused_with_advice(spec, words):
    with pytest.raises(TaskError, match=words):
        load_task(spec, device="cpu")


@pytest.mark.parametrize("name", suite_names("workloads"))
def test_each_workload_runs_at_even_and_odd_lengths(name):
    for spec in (name, name.replace("workloads", "workloads-odd")):
        task = load_task(spec, device="cpu", size="tiny")
        first, second = (leaves(task.build("cpu")(*task.draw("cpu", seed)))[0].float() for seed in (0, 1))
        assert first.isfinite().all()
        assert not torch.equal(first, second)
        for size in ("cpu", "cuda"):
            assert "SIZES" not in suite_source(spec, size) and "LENGTHS" not in suite_source(spec, size)
    assert suite_source(name, "cuda") != suite_source(spec, "cuda")


def test_only_lengths_become_odd():
    even, odd = (suite_source(f"{top}/attention/softcap_window", "cuda") for top in ("workloads", "workloads-odd"))
    assert "BATCH, HEADS, SEQ, DIM, WINDOW = 2, 16, 4096, 128, 1024\n" in even
    assert odd == even.replace("4096, 128, 1024", "4097, 128, 1025")


def test_the_ops_keep_the_text_that_stored_hashes_stand_for():
    text = "".join(suite_source(name, size) for name in suite_names() for size in ("tiny", "cpu", "cuda"))
    assert hashlib.sha256(text.encode()).hexdigest()[:12] == "6ab17d004689"


@pytest.mark.gpu
def test_inputs_are_drawn_on_the_gpu_from_the_seed():
    task = load_task("cross_entropy", device="cuda", size="tiny")
    logits, labels = task.draw("cuda", 5)
    assert logits.is_cuda and labels.is_cuda
    assert torch.equal(logits, task.draw("cuda", 5)[0])
    assert not torch.equal(logits, task.draw("cuda", 6)[0])
