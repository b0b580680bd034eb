"""The real compiler and exporter, before a judge whose verdict at each size is scripted."""

import json
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from hotloop.agents.search import size_range, writer
from hotloop.agents.search.options import Options
from hotloop.agents.search.size_range import search_any
from hotloop.display.run import show_result
from hotloop.tasks import TaskError, load_task
from hotloop.tools import compiler
from hotloop.tools.compiler import Compiled
from hotloop.tools.judge import Certificate
from hotloop.tools.judge.certificate import text_hash
from hotloop.tools.judge.results import Baseline, Baselines, Timing, Verdict
from hotloop.tools.target import Target

BASELINES = Baselines(
    entries=(Baseline(name="eager", median_us=200.0), Baseline(name="compile", median_us=100.0)),
    **{"fastest": "compile", "fastest_us": 100.0, "eager_us": 200.0, "compile_us": 100.0},
    **{"tolerance": 1e-7, "degenerate": False, "bytes": 1, "flops": 1, "floor_us": 1, "limit_us": 1},
)


class Bench:
    """`times_us` gives the kernel's time at a size, or None where it is wrong. It is 25 elsewhere, and the
    original code takes 250 behind the checks of the exported file."""

    target, memory, gpu_seconds, baselines = Target("cpu", "Test CPU", "x86_64", 2), None, 0.0, BASELINES
    strides = ()

    def __init__(self, times_us):
        self.judge = self.compilers = self
        self.times_us, self.searched = times_us, []

    def submit(self, source):
        job = Future()
        job.set_result(Compiled({}))
        return job

    def forget(self):
        return None

    cancel_waiting = forget

    @contextmanager
    def open(self, task, meanwhile, **rules):
        self.task, self.rules = task, rules
        if meanwhile:
            self.searched.append(task.dims[0].size)
            meanwhile()
        yield self

    def measure(self, source, trusted):
        return self.verdict(self.times_us.get(self.task.dims[0].size, 25.0))

    def verdict(self, time_us):
        if time_us is None:
            return Verdict(outcome="wrong", reason="row 3 is off by 7")
        ratio = 100 / time_us
        timing = Timing(method="", baseline="compile", candidate_us=(), interval=(0.9 * ratio, 1.1 * ratio))
        ratios = {"speedup": ratio, "speedup_eager": 2 * ratio, "speedup_compile": ratio}
        return Verdict(outcome="accepted", reason="", median_us=time_us, timing=timing, **ratios)

    verify = measure

    def certify(self, path, trusted):
        gap = "NO_GAIN = (((3, 16),),)" in path.read_text() and self.task.dims[0].size <= 16
        verdict = self.verdict(250.0) if gap else self.measure("", trusted)
        found = {"verdict": verdict, "kernel": str(path), "kernel_hash": text_hash(path.read_text())}
        return Certificate.model_construct(task=self.task, baselines=BASELINES, **found)


@pytest.fixture
def optimize(tmp_path):
    def optimize(bench, own_kernel=None, **options):
        task = load_task("silu", device="cpu", size="tiny", dims=["rows=3:128"])
        return search_any(task, Options(effort="quick", **options), bench, tmp_path, None, 0.0, own_kernel)

    return optimize


def test_every_edge_and_an_odd_size_is_certified_for_the_exported_file(optimize, capsys):
    bench = Bench({3: 200.0})
    result = optimize(bench, precision="tf32", seed=7, frozen_weights=True, compile_baseline=False)

    terms = {"precision": "tf32", "effort": "quick", "seed": 7, "frozen_weights": True, "compiled": False}
    assert bench.rules == terms | {"own_kernel": None, "cuda_graphs": False, "rivals": (), "compiled_by": float("inf")}
    assert [[size.sizes["rows"] for size in bucket.judged] for bucket in result.buckets] == [[3, 7, 16], [17, 47, 128]]
    assert [bucket.speedup for bucket in result.buckets] == pytest.approx([2.0, 4.0])
    assert (result.status, result.speedup) == ("improved", pytest.approx(8**0.5))
    assert result.speedup_interval == pytest.approx((0.9 * 8**0.5, 1.1 * 8**0.5))
    paths = [result.certificate, *(size.certificate for bucket in result.buckets for size in bucket.judged)]
    hashes = {json.loads(Path(path).read_text())["kernel_hash"] for path in paths}
    assert hashes == {text_hash(Path(result.kernel).read_text())}
    show_result(result)
    assert ["at", "3", "200.0", "us", "0.50x"] in [line.split()[:5] for line in capsys.readouterr().out.splitlines()]


@pytest.mark.parametrize(("times_us", "cause"), [({7: None}, "rejected at rows-7"), ({3: 9000.0, 7: 900.0}, "x eager")])
def test_a_bucket_that_is_wrong_or_slow_somewhere_keeps_the_original_and_is_raced_as_that(optimize, times_us, cause):
    result = optimize(Bench(times_us))

    assert cause in result.buckets[0].reason
    assert (result.buckets[0].strategy, result.buckets[0].speedup) == (None, pytest.approx(0.4))
    assert [size.time_us for size in result.buckets[0].judged] == [250] * 3
    assert result.speedup == pytest.approx(1.6**0.5)
    source = Path(result.kernel).read_text()
    assert "NO_GAIN = (((3, 16),),)" in source
    assert json.loads(Path(result.certificate).read_text())["kernel_hash"] == text_hash(source)


def test_the_result_names_the_torch_calls_of_exported_buckets_only(optimize, monkeypatch):
    rebuild = size_range._rebuild

    def with_a_call(task, *rest):
        return replace(rebuild(task, *rest), fallback_ops=(f"op{task.dims[0].size}",))

    monkeypatch.setattr(size_range, "_rebuild", with_a_call)
    assert optimize(Bench({7: None})).fallback_ops == ["op128"]


def test_no_gain_over_the_range_exports_nothing(optimize, tmp_path):
    result = optimize(Bench(dict.fromkeys(range(129), 100.0)))
    assert (result.status, result.speedup, result.kernel) == ("kept_baseline", 1.0, None)
    assert result.time_us == 100.0  # by which a leaderboard knows that a kernel was right
    assert not (tmp_path / "kernel.py").exists()


def test_a_killed_run_keeps_the_buckets_that_it_finished(optimize):
    bench = Bench({128: "a time that cannot be divided by"})
    with pytest.raises(TypeError):
        optimize(bench)
    bench.times_us = {}
    assert optimize(bench).status == "improved"
    assert bench.searched == [16, 128, 128]


def test_a_finished_bucket_whose_moves_no_longer_fit_keeps_the_original(optimize, tmp_path):
    bench = Bench({128: "a time that cannot be divided by"})
    with pytest.raises(TypeError):
        optimize(bench)
    (path,) = tmp_path.glob("buckets/*/result.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"moves": ["Inline('gone')"]}))
    bench.times_us = {}
    optimize(bench)
    assert "no longer fit" in (tmp_path / "result.json").read_text()


def test_a_resumed_candidate_whose_moves_no_longer_fit_fails_to_compile():
    trace = compiler.trace_task(load_task("silu", device="cpu", size="tiny"))
    run = SimpleNamespace(units={}, trace=trace, bench=Bench({}))
    candidate = SimpleNamespace(id="old", moves=["Inline('gone')"], library=False)
    assert "no statement writes gone" in writer.start_compiling(candidate, run).result().error


def test_written_kernels_are_refused(optimize):
    with pytest.raises(TaskError, match="neither --model nor --from"):
        optimize(Bench({}), own_kernel="class ModelNew: ...")
