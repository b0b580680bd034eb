"""The two Triton kernels: values in the interpreter, code for an H100 with no GPU, and both on a GPU."""

import importlib
import re

import pytest
import torch
from torch.testing import assert_close

from hotloop.agents.overlap.levers import LARGE_TILE, SMALL_TILE, TILES
from hotloop.tools.codegen.triton import build
from hotloop.tools.overlap.messages import STAND_IN_SHARED_BYTES
from hotloop.tools.overlap.runtime.operations import Product
from hotloop.tools.overlap.runtime.strategy import OverlapStrategy
from hotloop.tools.overlap.stand_in import _move
from hotloop.tools.target import H100

H100_SM_BYTES = 228 * 1024
shaped = pytest.importorskip("hotloop.tools.overlap.runtime.shaped")
stand_in = importlib.import_module("hotloop.tools.overlap.stand_in_kernel")


def interpreted(kernel, monkeypatch):
    from triton.runtime.interpreter import InterpretedFunction

    def plain_range(*ends):
        """Triton 3.6 cannot index with its own scalars under NumPy 2.4."""
        return range(*(end if isinstance(end, int) else end.handle.data.item() for end in ends))

    # These two are themselves kernels, compiled ones in this process.
    monkeypatch.setattr("triton.language.cdiv", lambda x, y: (x + y - 1) // y)
    monkeypatch.setattr("triton.language.zeros", lambda shape, dtype: shaped.tl.full(shape, 0, dtype))
    monkeypatch.setitem(kernel.fn.__globals__, "range", plain_range)
    return InterpretedFunction(kernel.fn)


def awkward_products(device, dtype, m, k, n):
    """As the pipelines give them: plain, and with rows or results a batch stride apart. Guards lie around `out`."""
    generator = torch.Generator().manual_seed(0)

    def draw(*shape):
        return torch.randint(-3, 4, shape, generator=generator).to(device, dtype)  # so that every sum is exact

    plain, spread = (torch.full(shape, torch.nan, dtype=dtype, device=device) for shape in [(m + 2, n), (3, m + 2, n)])
    yield Product(draw(k, m).T, draw(k, n), None, plain[1:-1]), plain
    yield Product(draw(3, m + 5, k)[:, 2 : m + 2], draw(n, k).T, draw(n), spread[:, 1:-1]), spread


def assert_product(product, guarded):
    x, w, bias, out = product
    truth = x.double() @ w.double() + (0 if bias is None else bias.double())
    assert torch.equal(out, truth.to(out.dtype))
    assert guarded[..., 0, :].isnan().all() and guarded[..., -1, :].isnan().all()


@pytest.mark.parametrize("programs, depth", [(None, 21), (5, 32)])
def test_matmul_values_in_the_interpreter(monkeypatch, programs, depth):
    kernel = interpreted(shaped.matmul_kernel, monkeypatch)
    for product, guarded in awkward_products("cpu", torch.float16, 37, depth, 19):
        arguments, tiles = shaped.matmul_arguments(product, OverlapStrategy(tile="16x16x16x1x4"))
        kernel[(programs or tiles,)](*arguments)
        assert_product(product, guarded)


KINDS = [(101, 101, 1, 3), (101, 303, 1, 1), (303, 101, 3, 1)]  # all-reduce, all-gather, reduce-scatter


@pytest.mark.parametrize("reads_count, writes_count, reads, scale", KINDS)
def test_stand_in_values_in_the_interpreter(monkeypatch, reads_count, writes_count, reads, scale):
    source, target = torch.randn(reads_count), torch.full((writes_count + 1,), torch.nan)
    *arguments, _ = stand_in.stand_in_arguments(source, target[:-1], reads, scale, 0)
    interpreted(stand_in.stand_in_kernel, monkeypatch)[(3,)](*arguments, 16, False)
    pieces = source.view(reads, 101).sum(0) * scale
    assert_close(target[:-1], pieces.repeat(writes_count // 101))
    assert target[-1].isnan()


def test_kernels_compile_for_an_h100_with_their_padding():
    x, w, out = (torch.empty(8192, 8192, dtype=torch.bfloat16, device="meta") for _ in range(3))
    strategy = OverlapStrategy(tile=SMALL_TILE, resident=1)
    with build._offline(H100):
        arguments, _ = shaped.matmul_arguments(Product(x, w.T, None, out), strategy)
        matmul = shaped.compile_matmul(arguments, strategy, H100_SM_BYTES)
        collective = stand_in.compile_stand_in(stand_in.stand_in_arguments(x, x, 1, 2, 1000))
    for kernel in (shaped.matmul_kernel, stand_in.stand_in_kernel):
        kernel.device_caches.clear()  # a later test may have another GPU
    launched_bytes = matmul.packed_metadata[2] + 1024
    assert 2 * launched_bytes > H100_SM_BYTES >= launched_bytes + collective.packed_metadata[2] + 1024
    assert collective.packed_metadata[2] == STAND_IN_SHARED_BYTES
    assert "wgmma" in matmul.asm["ptx"] and "cp.async" in matmul.asm["ptx"]
    assert len(re.findall("%globaltimer", collective.asm["ptx"])) >= 3  # the start, and a wait that is still a loop
    used = [build.resources(kernel) for kernel in (matmul, collective)]
    assert [each["spills"] for each in used] == [0, 0]
    assert 4 * 32 * used[0]["registers"] + 16 * 32 * used[1]["registers"] <= 65536


@pytest.mark.gpu
@pytest.mark.parametrize("tile", TILES)
@pytest.mark.parametrize("levers", [{}, {"resident": 1, "reserved_sms": 16}])
def test_matmul_values_on_a_gpu(tile, levers):
    for size in [(1301, 75, 1539), (1280, 256, 2048)]:
        for product, guarded in awkward_products("cuda", torch.bfloat16, *size):
            shaped.triton_matmul(product, OverlapStrategy(tile=tile, **levers))
            assert_product(product, guarded)


@pytest.mark.gpu
def test_the_driver_confirms_the_shaping():
    from hotloop.tools.overlap.occupancy import confirm

    x, w, out = (torch.empty(1024, 1024, dtype=torch.bfloat16, device="cuda") for _ in range(3))
    products = [Product(x, w.T, None, out)]
    padded, plain = (confirm(products, OverlapStrategy(tile=SMALL_TILE, resident=n)).occupancy for n in (1, 0))
    assert padded.blocks_per_sm == 1
    if torch.cuda.get_device_capability() == (9, 0):
        assert plain.blocks_per_sm == 2
        assert plain.free_bytes < STAND_IN_SHARED_BYTES <= padded.free_bytes
    assert confirm(products, OverlapStrategy(tile=LARGE_TILE, resident=2)).refusal


@pytest.mark.gpu
@pytest.mark.parametrize("reads_count, writes_count, reads, scale", KINDS)
def test_the_stand_in_keeps_its_pace(reads_count, writes_count, reads, scale):
    source = torch.randn(reads_count * 10_001, device="cuda")
    target, expected = (torch.empty(writes_count * 10_001, device="cuda") for _ in range(2))
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for _ in range(2):
        start.record()
        stand_in.launch_stand_in(source, target, reads, scale, duration_ns=20_000_000)
        end.record()
        end.synchronize()
    _move(source, expected, reads, scale)
    assert_close(target, expected)
    assert 19.9 < start.elapsed_time(end) < 200
