"""An exported file asks Triton for a binary once for each kind of launch."""

import contextlib
import functools
import types

import pytest
import torch
from torch import nn

from hotloop.evals.benchmarks.coverage import first_choice
from hotloop.tasks import from_live
from hotloop.tasks.dims import buckets
from hotloop.tools import compiler
from hotloop.tools.export import combine, kernel_source
from hotloop.tools.target import H100, detect


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.RMSNorm(64), nn.Linear(64, 2112, False), nn.Linear(2112, 64, False)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).relu())


class Jitted:
    """Stands in for a Triton kernel and its binary, and notes the way that each launch takes."""

    arg_names = ("x_ptr", "size")

    def __init__(self):
        self.ways = []

    def run(self, *args, grid, warmup):
        self.ways.append("chosen")
        return Binary(self.ways)


class Binary:
    function = packed_metadata = None

    def __init__(self, ways):
        self.ways = ways

    def run(self, *args):
        self.ways.append((args[:3], args[-1]))

    def __getitem__(self, grid):
        return lambda *args: self.ways.append("with hooks")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    task = from_live(nn.Softmax(1), [torch.randn(5, 12)], tmp_path_factory.mktemp("softmax"))
    built = first_choice(compiler.trace(*task.sketch()), H100)
    return kernel_source(task.model_copy(update={"device": "cuda"}), built)


@pytest.fixture
def exported(source, tmp_path, import_file, monkeypatch):
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda device: 0, raising=False)
    (tmp_path / "kernel.py").write_text(source)
    return import_file(tmp_path / "kernel.py")


def test_each_kernel_of_the_file_remembers(exported):
    assert "run" in vars(exported.y_kernel)


def test_a_binary_serves_only_its_own_grid_sizes_and_alignment(exported):
    kernel, x = Jitted(), torch.zeros(8)
    exported.remember_launches(kernel)
    calls = [(x, 16, 2), (x, 17, 2), (x[1:], 16, 2), (x, 16, 3)]
    for tensor, size, programs in calls * 2:
        kernel.run(tensor, size, grid=(programs,), warmup=False)
    kernel.run(torch.float32, 16, grid=(2,), warmup=True)
    assert kernel.ways == ["chosen"] * 4 + [((programs, 1, 1), size) for _, size, programs in calls] + ["chosen"]


def test_a_tool_that_wraps_tritons_launcher_sees_every_launch(exported, monkeypatch):
    monkeypatch.setattr(Jitted, "run", functools.singledispatch(Jitted.run))
    kernel = Jitted()
    exported.remember_launches(kernel)
    for _ in range(3):
        kernel.run(torch.zeros(8), 16, grid=(2,), warmup=False)
    assert kernel.ways == ["chosen"] * 3


def test_tritons_launch_hooks_still_run(exported, monkeypatch):
    kernel = Jitted()
    exported.remember_launches(kernel)
    monkeypatch.setattr(exported.knobs.runtime.launch_exit_hook, "calls", [print])
    for _ in range(2):
        kernel.run(torch.zeros(8), 16, grid=(2,), warmup=False)
    assert kernel.ways == ["chosen", "with hooks"]


@pytest.fixture
def with_descriptor(tmp_path, import_file, monkeypatch):
    """A kernel with Triton's own launcher, all that reaches C, and the address of each descriptor that is encoded."""
    from triton.backends.nvidia import driver

    task = from_live(torch.mm, [torch.randn(64, 64).bfloat16() for _ in range(2)], tmp_path)
    built = compiler.build(compiler.trace(*task.sketch()), H100, {"tma": 3})
    (tmp_path / "kernel.py").write_text(kernel_source(task.model_copy(update={"device": "cuda"}), built))
    exported, launches, encoded = import_file(tmp_path / "kernel.py"), [], []

    def encode(descriptor, *_):
        encoded.append(descriptor.base.data_ptr())
        return [f"map of {encoded[-1]}", *descriptor.shape]

    monkeypatch.setattr(driver, "make_tensordesc_arg", encode)
    monkeypatch.setattr(driver.triton.runtime.driver, "_active", object())
    launcher = object.__new__(driver.CudaLauncher)
    unused = ("launch_cooperative_grid", "launch_pdl", "arg_annotations", "kernel_signature", "gsan_enabled")
    scratch = (f"{kind}_scratch_{part}" for kind in ("global", "profile") for part in ("size", "align"))
    vars(launcher).update(dict.fromkeys((*unused, *scratch), 0))
    signature = {"y_ptr": "*bf16", "size": "i32", "x_tma": "tensordesc<bf16[8, 8]>"}
    launcher.launch = driver.wrap_handle_tensordesc(functools.partial(note_in, launches), signature, [{}])
    monkeypatch.setattr(Binary, "run", launcher)
    monkeypatch.setattr(Jitted, "arg_names", tuple(signature))
    exported.remember_launches(kernel := Jitted())

    def launch(x, rows=8, stream=0, y=None):
        monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda device: stream, raising=False)
        kernel.run(
            x if y is None else y, 3, exported.descriptor_of(x, [rows, 8], [8, 1], [8, 8]), grid=(1,), warmup=False
        )
        return launches.pop() if launches else ()

    return launch, launcher, encoded


def note_in(calls, *args):
    calls.append(args)


def test_a_launch_is_repeated_only_for_its_own_addresses_shapes_and_stream(with_descriptor):
    launch, _, encoded = with_descriptor
    x, y = torch.zeros(2, 8, 8).bfloat16()
    launch(x)
    for tensor, rows, stream in [(x, 8, 0), (y, 8, 0), (x, 7, 0), (x, 8, 5)] * 4:
        last = torch.utils._pytree.tree_leaves(launch(tensor, rows, stream, y=(other := torch.zeros(8))))
        assert last[3] == stream and last[-5:] == [other.data_ptr(), 3, f"map of {tensor.data_ptr()}", rows, 8]
    assert len(encoded) == 4 * 2
    assert [launch(x, 6) for _ in range(2)] == [launch(x, 6)] * 2  # as through Triton's launcher


def test_a_launch_without_descriptors_is_repeated_as_triton_makes_it(with_descriptor, exported, monkeypatch):
    _, launcher, _ = with_descriptor
    launcher.launch, x = functools.partial(note_in, launches := []), torch.zeros(8)
    monkeypatch.setattr(Jitted, "arg_names", ("x_ptr", "size"))
    exported.remember_launches(kernel := Jitted())
    for turn in range(4):
        if turn == 3:
            monkeypatch.setattr(type(launcher), "__call__", None)
        kernel.run(x, 16, grid=(2,), warmup=False)
    assert launches == launches[:1] * 3


def test_a_launch_with_scratch_memory_is_not_repeated(with_descriptor, monkeypatch):
    from triton.runtime import _allocation

    launch, launcher, encoded = with_descriptor
    launcher.global_scratch_size = launcher.num_ctas = 1
    monkeypatch.setattr(_allocation, "_allocator", types.SimpleNamespace(get=lambda: lambda *_: "scratch"))
    x = torch.zeros(8, 8).bfloat16()
    assert ["scratch" in launch(x) for _ in range(5)] == [False] + [True] * 4 and len(encoded) == 4


class Accumulating(nn.Module):
    def forward(self, x, w, total):
        return total.add_(x @ w) * 2


def test_a_traced_graph_may_give_unaligned_views_to_a_kernel_with_tma(tmp_path, import_file, monkeypatch):
    x, w, total = (torch.randn(64 * 64 + 1).bfloat16()[1:].view(64, 64) for _ in range(3))
    task = from_live(Accumulating(), [x.clone(), w.clone(), total.clone()], tmp_path)
    built = compiler.build(compiler.trace(*task.sketch()), H100, {"tma": 3})
    (tmp_path / "kernel.py").write_text(kernel_source(task.model_copy(update={"device": "cuda"}), built))
    exported, expected = import_file(tmp_path / "kernel.py"), total + x @ w

    def run(*tensors):
        for each in tensors:
            exported.TensorDescriptor.from_tensor(each, [64, 64])
        return (Accumulating()(*tensors),)

    monkeypatch.setattr(exported, "run", run)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    assert torch.equal(exported.run_as_op([x, w], [total]), expected * 2)
    assert torch.equal(total, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("library", [0, 1])
@torch.no_grad()
def test_remembered_launches_are_right_at_each_size_and_on_any_stream(library, tmp_path, import_file, monkeypatch):
    import triton

    original, sizes = Block().cuda(), (70, 16, 17, 1, 2, 33)
    inputs = [torch.randn(1, size, 64, device="cuda") for size in sizes]
    task = from_live(original, inputs[:1], tmp_path, dims={"seq": (1, 70)}, axes=[{1: "seq"}])
    parts = {each: task.sized(each) for each in buckets(task.dims)}
    traces = {each: compiler.trace(*part.sketch(), part.dims) for each, part in parts.items()}
    built = combine({each: compiler.build(traces[each], detect("cuda"), {"library": library}) for each in parts})
    (tmp_path / "kernel.py").write_text(kernel_source(task, built))
    fast = import_file(tmp_path / "kernel.py").ModelNew.from_module(original)
    fast.strict = True
    for x in inputs:
        torch.testing.assert_close(fast(x), original(x))

    monkeypatch.setattr(triton.JITFunction, "run", None)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for x in inputs:
            torch.cuda._sleep(1_000_000)
            torch.testing.assert_close(fast(x.normal_()), original(x))
