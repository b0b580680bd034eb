import sys
from contextlib import nullcontext

import pytest
import torch

from hotloop.agents.search.options import Options
from hotloop.agents.search.workbench import Workbench
from hotloop.evals.benchmarks import products
from hotloop.evals.benchmarks.workloads import rivals
from hotloop.evals.benchmarks.workloads.__main__ import main
from hotloop.evals.benchmarks.workloads.rows import Row, keep, read_rows, summary
from hotloop.tasks import gradients, load_task
from hotloop.tasks.results import leaves
from hotloop.tasks.suites import suite_source
from hotloop.tools.judge import Judge, Rival

WRITTEN = [(name, rival) for name, written in rivals.RIVALS.items() for rival in written]


def block_scaled_mm(x, weight, x_scales, scales, out_dtype):
    """With the layouts that cuBLAS asks for."""
    assert len(x) % 4 == 0 and x.is_contiguous() and weight.T.is_contiguous()
    assert x_scales.stride() == (1, len(x)) and scales.T.is_contiguous()
    weight = weight.float() * scales.repeat_interleave(128, 0).repeat_interleave(128, 1)
    return (x.float() * x_scales.repeat_interleave(128, 1) @ weight).to(out_dtype)


def packed_for_cpu(packed, tiles):
    """On CUDA, the high half of a byte is the first of its two values."""
    return torch._convert_weight_to_int4pack_for_cpu(
        torch.stack([packed >> 4, packed & 15], -1).flatten(1).int(), tiles
    )


def step(task, module, device):
    inputs = gradients.tracked(task.draw(device, 3), task.gradients)
    with torch.set_grad_enabled(bool(task.gradients)):
        result = module(*inputs)
    wanted = list(gradients.named(module, inputs, task.gradients).values())
    return [*leaves(result), *(gradients.of_call(task.name, result, wanted) if wanted else ())]


def check_rival(name, rival, device, size, backward=False):
    task = load_task(name, device=device, size=size, backward=backward)
    module = next(each for each in rivals.rivals_of(task, 3) if each.name == rival).task.build(device, 3)
    results = [step(task, each, device) for each in (module, task.build(device, 3))]
    for got, wanted in zip(*results, strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        assert (got.float() - wanted.float()).norm() < 0.015 * wanted.float().norm()


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize(("name", "rival"), [each for each in WRITTEN if each[1] != "liger"])
def test_each_rival_computes_its_task(name, rival, monkeypatch):
    monkeypatch.setattr(rivals, "sdpa_kernel", lambda backend: nullcontext())
    monkeypatch.setattr(torch, "_scaled_mm", block_scaled_mm)
    monkeypatch.setattr(torch, "_convert_weight_to_int4pack", packed_for_cpu)
    monkeypatch.setattr(torch, "_weight_int4pack_mm", torch._weight_int4pack_mm_for_cpu)
    # Which refuses to give the log-sum-exp on a CPU.
    monkeypatch.setattr("torch.nn.attention.flex_attention._apply_kernel_options", lambda *given: {"BACKEND": "AUTO"})
    check_rival(f"workloads-odd/{name}", rival, "cpu", "cpu" if "documents" in name else "tiny")


@pytest.mark.parametrize("name", ["pair_bias", "swin_window"])
def test_a_rival_gives_the_gradient_of_a_learned_bias(name, monkeypatch):
    monkeypatch.setattr(rivals, "sdpa_kernel", lambda backend: nullcontext())
    check_rival(f"workloads-odd/attention/{name}", "sdpa-efficient", "cpu", "tiny", backward=True)


def test_rivals_race_with_their_backward_and_may_reuse_a_cotangent():
    task = load_task("silu", device="cpu", size="tiny", backward=True)

    def rival(name, backward):
        added = f"""
class Own(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: (ctx.save_for_backward(x), torch.nn.functional.silu(x))[1])
    backward = staticmethod(lambda ctx, g: {backward})
class Other(Model):
    forward = staticmethod(Own.apply)
"""
        return Rival(name, task.model_copy(update={"source": task.source + added, "constructor": "Other"}), ("eager",))

    right = "torch.ops.aten.silu_backward(g, *ctx.saved_tensors)"
    backwards = {"in place": f"g.copy_({right})", "right": right, "wrong": "g", "missing": "None"}
    invited = [rival(*each) for each in backwards.items()]
    with Judge("cpu") as judge, judge.open(task, compiled=False, rivals=invited) as trial:
        raced = trial.race_beside(None, trial.invited)
    assert [name for name, each in raced.items() if each.counts and each.peak_bytes] == ["eager", "in place", "right"]
    assert all("the gradient of input 0" in raced[name].reason for name in ("wrong", "missing"))


def test_a_row_of_the_first_version_still_opens(tmp_path):
    (path := tmp_path / "rows.jsonl").write_text('{"version": 1, "task": "a/x", "status": "improved", "ratio": 2}\n')
    assert [(row.backward, row.ratio) for row in read_rows(path)] == [(False, 2)]


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "rival"), WRITTEN)
def test_each_rival_computes_its_task_on_the_gpu(name, rival):
    if rival == "liger":
        pytest.importorskip("liger_kernel")
    check_rival(f"workloads/{name}", rival, "cuda", "cpu")


def test_a_rival_that_fails_or_is_off_is_reported_and_the_others_still_race():
    task = load_task("silu", device="cpu", size="tiny")

    def rival(name, result):
        added = f"\nclass Other(Model):\n    def forward(self, x):\n        return {result}\n"
        return Rival(name, task.model_copy(update={"source": task.source + added, "constructor": "Other"}), ("eager",))

    results = {
        "right": "torch.nn.functional.silu(x)",
        "inaccurate": "torch.nn.functional.silu(x.bfloat16()).float()",
        "wrong": "x.relu()",
        "raises": "x @ x",
        "dies": "__import__('os')._exit(3)",
    }
    unbuilt = Rival("unbuilt", task.model_copy(update={"source": "import no_such_library"}), ("eager",))
    with Judge("cpu") as judge, judge.open(task, compiled=False) as trial:
        raced = trial.race_beside(None, trial.invite([*(rival(*each) for each in results.items()), unbuilt]))
    assert {name: (each.outcome, each.counts, bool(each.us)) for name, each in raced.items()} == {
        "eager": ("right", True, True),
        "right": ("right", True, True),
        "inaccurate": ("inaccurate", True, True),
        "wrong": ("wrong", False, True),
        **dict.fromkeys(("raises", "dies", "unbuilt"), ("failed", False, False)),
    }
    assert "no_such_library" in raced["unbuilt"].reason and "cannot be multiplied" in raced["raises"].reason


def test_the_benchmark_gives_every_task_a_row_and_resumes(tmp_path, monkeypatch, capsys):
    (tasks := tmp_path / "mine").mkdir()
    (tasks / "gelu.py").write_text(suite_source("gelu", "tiny"))
    (tasks / "broken.py").write_text("def get_inputs(:")
    monkeypatch.setattr(sys, "argv", ["workloads", str(tasks), "--device", "cpu", "--out", str(tmp_path / "out")])
    main()
    broken, gelu = rows = read_rows(tmp_path / "out/rows.jsonl")
    assert (broken.task, broken.status, broken.ratio) == ("mine/broken", "failed", None)
    times = {name: each.us for name, each in gelu.raced.items()}
    user_us = times["ours"] if gelu.status == "improved" else gelu.user_us
    assert user_us in times.values() and gelu.ratio == min(times["eager"], times["compile"]) / user_us
    assert gelu.ours.kernels == 1 and gelu.ours.id in [each.id for each in gelu.candidates if each.time_us]
    assert "mine: no figure for broken" in capsys.readouterr().out
    main()
    assert read_rows(tmp_path / "out/rows.jsonl") == rows


def test_groups_get_their_geometric_mean_and_their_least(tmp_path):
    for task, ratio in [("a/x", 9.0), ("b/z", 1.5), ("a/y", 0.5), ("a/x", 8.0)]:
        keep(tmp_path / "rows.jsonl", Row(task=task, status="improved", ratio=ratio))
    assert list(summary(read_rows(tmp_path / "rows.jsonl"))) == [
        "a: 2.000x the best free on 2 tasks, least 0.500x (y)",
        "b: 1.500x the best free on 1 tasks, least 1.500x (z)",
    ]


def test_the_product_that_races_the_library_calls_no_library(tmp_path):
    options = Options(device="cpu", effort="quick", memory="off", compile_baseline=False)
    with Workbench(options) as bench:
        row = products.race_product("48x40x8", "linear", options, bench, tmp_path)
    assert all(each.time_us is None for each in row.candidates if each.calls)
    assert (row.ours.kernels, row.ours.calls) == (1, 0)
    assert f"{row.raced['eager'].us / row.raced['ours'].us:.3f}x the library" in products.verdict(row)
