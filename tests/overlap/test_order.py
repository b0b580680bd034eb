"""The CUDA schedule, with no GPU: the real stream code drives model streams, and a race detector watches every access.

Each stream has a vector clock. Two accesses to one element, one of them a write, must be ordered by events, and so
must a tensor's last use and its release on the caller's stream.
"""

import importlib.util
import weakref
from collections import Counter
from contextlib import closing
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from hotloop.tools.overlap.export import module_source
from hotloop.tools.overlap.load import PATTERNS, load
from hotloop.tools.overlap.messages import Setup
from hotloop.tools.overlap.runtime import streams
from hotloop.tools.overlap.runtime.operations import library_matmul
from hotloop.tools.overlap.runtime.scheduler import Scheduler
from hotloop.tools.overlap.runtime.strategy import OverlapStrategy
from hotloop.tools.overlap.stand_in import StandIn

LAYERS = ("mlp", "functional_mlp", "keeps_its_buffers", "unrelated", "awkward", "reads_raw_memory")


@pytest.fixture(scope="module", autouse=True)
def two_emulated_ranks():
    with closing(StandIn("cpu", 2)), torch.no_grad():
        yield


class Stream:
    def __init__(self, gpu, priority=0):
        self.gpu, self.priority, self.clock = gpu, priority, Counter()

    @property
    def cuda_stream(self):
        return id(self)


class Event:
    def record(self, stream):
        self.clock = stream.clock.copy()

    def wait(self, stream):
        stream.clock |= self.clock


class Gpu(TorchDispatchMode):
    """Stands in for torch.cuda."""

    Event = Event

    def __init__(self):
        super().__init__()
        self.main = self.current = Stream(self)
        self.accesses = weakref.WeakKeyDictionary()
        self.faults, self.launches = [], []

    def current_device(self):
        return 0

    def current_stream(self, device):
        return self.current

    def set_stream(self, stream):
        self.current = stream

    def install(self, monkeypatch):
        private = SimpleNamespace(_cuda_getCurrentRawStream=lambda device: self.current.cuda_stream)
        monkeypatch.setattr(streams, "torch", SimpleNamespace(cuda=self, _C=private))
        monkeypatch.setattr(streams, "_side_stream", lambda device, role, priority: Stream(self, priority))
        monkeypatch.setattr(streams, "_spare_events", lambda device: [])

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(kind is not torch.Tensor for kind in types):
            return NotImplemented
        result, name = func(*args, **(kwargs or {})), func.name()
        if func.is_view or any(word in name for word in ("empty", "_unsafe_view", "set_", "_c10d_functional")):
            return result
        self.current.clock[self.current] += 1
        self.launches.append(SimpleNamespace(name=name, stream=self.current, clock=self.current.clock.copy()))
        for tensor in tree_leaves((args, kwargs)):
            self.access(name, tensor, writes=False)
        for tensor in tree_leaves(result):
            self.access(name, tensor, writes=True)
        return result

    def access(self, name, tensor, writes):
        if not isinstance(tensor, torch.Tensor):
            return
        storage = tensor.untyped_storage()
        if storage not in self.accesses:
            self.accesses[storage] = []
            weakref.finalize(storage, self.require_finished, self.accesses[storage], "freed").atexit = False
        places = torch.arange(storage.nbytes() // tensor.element_size())
        places = set(places.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).flatten().tolist())
        for earlier in self.accesses[storage]:
            if (
                (writes or earlier.writes)
                and self.current.clock[earlier.stream] < earlier.at
                and places & earlier.places
            ):
                self.faults.append(f"{name} races {earlier.name}")
        at = self.current.clock[self.current]
        self.accesses[storage].append(
            SimpleNamespace(name=name, stream=self.current, at=at, places=places, writes=writes)
        )

    def require_finished(self, accesses, when):
        self.faults += [f"{when} during {each.name}" for each in accesses if self.main.clock[each.stream] < each.at]

    def beside(self, collective):
        """The matmuls that no event orders against it."""
        return [
            each
            for each in self.launches
            if "mm" in each.name and not (each.clock <= collective.clock or collective.clock <= each.clock)
        ]


@pytest.fixture
def run(monkeypatch):
    def run(setup, strategy, context=torch.no_grad):
        gpu, task = Gpu(), load(setup, "cpu", 2)
        gpu.install(monkeypatch)
        scheduler = Scheduler(strategy, library_matmul, "cpu")
        scheduler.streams = streams.CudaStreams(strategy)
        module, inputs = task.build("cpu"), task.draw("cpu")
        with context(), gpu:
            inputs = [each.clone() for each in inputs]  # as if an earlier layer had only just made them
            with scheduler.running():
                result = module(*inputs)
        for accesses in gpu.accesses.values():
            gpu.require_finished(accesses, "returned")
        reference, theirs = task.build("cpu"), task.draw("cpu")
        assert_close((result, inputs, module.state_dict()), (reference(*theirs), theirs, reference.state_dict()))
        gpu.collectives = [each for each in gpu.launches if each.name.startswith("c10d::")]
        return gpu

    return run


def pattern(name):
    return Setup(task=name, size=(22, 5, 3))


@pytest.mark.parametrize("strategy", [OverlapStrategy(), OverlapStrategy(streams=3, chunks=4, priority=True, taper=60)])
def test_no_race_and_no_early_release(run, layer, strategy):
    for setup in [*map(pattern, PATTERNS), *map(layer, LAYERS)]:
        gpu = run(setup, strategy)
        assert gpu.faults == [] and gpu.current is gpu.main, setup.task
        assert {(each.stream is gpu.main, each.stream.priority) for each in gpu.collectives} == {
            (False, -strategy.priority)
        }


def test_inference_mode_hides_no_matmul_and_no_copy(run, layer):
    gpu = run(layer("mlp"), OverlapStrategy(chunks=3), torch.inference_mode)
    assert (gpu.faults, len(gpu.collectives)) == ([], 6)


@pytest.mark.parametrize("name", PATTERNS)
def test_each_chunk_but_one_hides_behind_a_matmul_and_nothing_is_copied(run, name):
    gpu = run(pattern(name), OverlapStrategy(chunks=4))
    assert sorted(len(gpu.beside(each)) for each in gpu.collectives) == [0, 1, 2, 3]
    assert gpu.faults == []
    assert len(gpu.launches) == 1 + 4 + 4  # the input, matmuls and collectives


def test_an_unrelated_collective_runs_beside_the_matmuls_before_and_after_it(run, layer):
    gpu = run(layer("unrelated"), OverlapStrategy())
    assert [len(gpu.beside(each)) for each in gpu.collectives] == [2]


@pytest.mark.parametrize(
    "owner, method, name, fault",
    [
        (streams.CudaStreams, "fork", "matmul_all_reduce", "aten::mm.out races aten::clone"),
        (streams.CudaStreams, "join", "all_gather_matmul", "freed during aten::bmm.out"),
        (Event, "wait", "matmul_reduce_scatter", "c10d::_reduce_scatter_base_ races aten::bmm.out"),
        (Scheduler, "_land", "matmul_all_reduce", "returned during c10d::allreduce_"),
    ],
)
def test_the_detector_sees_a_missing_wait(run, monkeypatch, owner, method, name, fault):
    monkeypatch.setattr(owner, method, lambda *arguments: None)
    assert fault in run(pattern(name), OverlapStrategy(streams=3, chunks=4)).faults


def test_an_error_in_a_chunk_leaves_the_callers_stream_current(monkeypatch):
    def fails_on_the_second_stream(product, strategy):
        if gpu.current is not gpu.main:
            raise MemoryError

    gpu, strategy, task = Gpu(), OverlapStrategy(streams=3, chunks=4), load(pattern("matmul_all_reduce"), "cpu", 2)
    gpu.install(monkeypatch)
    scheduler = Scheduler(strategy, fails_on_the_second_stream, "cpu")
    scheduler.streams = streams.CudaStreams(strategy)
    module, inputs = task.build("cpu"), task.draw("cpu")
    with pytest.raises(MemoryError), scheduler.running():
        module(*inputs)
    assert gpu.current is gpu.main


@pytest.mark.parametrize("name, reserved", [("matmul_all_reduce", [0, 16, 16]), ("all_gather_matmul", [16, 16, 0])])
def test_sms_are_reserved_only_beside_a_collective(name, reserved):
    task, seen = load(pattern(name), "cpu", 2), []
    module, inputs = task.build("cpu"), task.draw("cpu")
    strategy = OverlapStrategy(chunks=3, reserved_sms=16)
    with Scheduler(strategy, lambda product, used: seen.append(used.reserved_sms), "cpu").running():
        module(*inputs)
    assert seen == reserved


def test_tapered_blocks_are_whole_tiles_that_cover_the_rows():
    def heights(rows, gathered=False, **levers):
        blocks = OverlapStrategy(**levers).row_blocks(rows, gathered)
        assert [0, *(each.stop for each in blocks)] == [*(each.start for each in blocks), rows]
        return [each.stop - each.start for each in blocks]

    assert heights(1920, chunks=4, taper=50) == [1024, 512, 256, 128]
    assert heights(1920, chunks=4, taper=200) == heights(1920, True, chunks=4, taper=50) == [128, 256, 512, 1024]
    assert heights(8192, chunks=10) == [896] * 9 + [128]
    for rows, chunks, taper in product([1, 7, 130, 1038, 8192], [1, 3, 32], [50, 85, 200]):
        found = heights(rows, chunks=chunks, taper=taper)
        assert len(found) <= chunks and min(found) > 0
        assert rows <= 128 * chunks or not any(height % 128 for height in found[:-1])


def test_a_module_with_its_own_streams_is_refused(monkeypatch):
    gpu = Gpu()
    gpu.install(monkeypatch)
    ours = streams.CudaStreams(OverlapStrategy())
    ours.require_main()
    gpu.set_stream(Stream(gpu))
    with pytest.raises(RuntimeError, match="stream of its own"):
        ours.require_main()


def test_the_exported_module_stands_alone_and_guards_its_calls(tmp_path):
    task = load(pattern("all_gather_matmul"), "cpu", 2)
    clashes = "from __future__ import annotations\nfrom typing import *\n_share = Scheduler = len([])\n"
    task = task.model_copy(update={"source": clashes + task.source})
    source = module_source(task, OverlapStrategy(chunks=2), calls=["cpu float32[11, 5]"], measured_on='"""')
    assert "hotloop." not in source.partition("\nimport")[2] and "import triton" not in source
    Path(path := tmp_path / "kernel.py").write_text(source)
    spec = importlib.util.spec_from_file_location("kernel", path)
    spec.loader.exec_module(kernel := importlib.util.module_from_spec(spec))

    original, fast, x = task.build("cpu", seed=1), kernel.ModelNew(5, 3), torch.randn(11, 5)
    fast.load_state_dict(original.state_dict())
    with Gpu() as gpu:
        assert_close(fast(x), original(x))
    assert sum(each.name.startswith("c10d") for each in gpu.launches) == 2 + 1
    assert (fast.eval().training, fast.train().training, list(fast.state_dict())) == (
        False,
        True,
        [*original.state_dict()],
    )
    with pytest.warns(RuntimeWarning, match=r"its inputs are cpu float32\[4, 5\]"):
        assert_close(fast(x[:4]), original(x[:4]))
    with torch.enable_grad():
        assert fast(x).requires_grad
        fast.strict = True
        with pytest.raises(RuntimeError, match="needs a gradient"):
            fast(x)
