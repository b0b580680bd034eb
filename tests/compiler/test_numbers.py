"""8-bit floats, small integers and bits give what eager gives, bit for bit, with no call left."""

import copy
import math

import pytest
import torch
from programs import Function

from hotloop.evals.benchmarks.coverage import call, first_choice
from hotloop.evals.differential.compare import run_here
from hotloop.tools import compiler
from hotloop.tools.ir.interpret import interpret
from hotloop.tools.ir.text import parse
from hotloop.tools.target import H100, detect

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
RANDOM = torch.Generator().manual_seed(0)
BYTES = torch.arange(256).to(torch.uint8)
WORDS = torch.randint(-(2**31), 2**31, (256,), generator=RANDOM).int()
LONGS = torch.randint(-(2**63), 2**63 - 1, (256,), generator=RANDOM)
COUNTS = torch.arange(256) % 73 - 3
HALVES = torch.arange(-(2**15), 2**15, 16).short().view(torch.float16).float()  # each 8-bit float, and each tie
EDGES = torch.cat([HALVES, HALVES.nextafter(HALVES * 2), HALVES.nextafter(HALVES * 0), torch.tensor([1e9, -math.inf])])


def to_float8(x):
    x = x.where(x == x, math.nan)
    return x.to(E4M3), x.to(E5M2), x.to(E4M3).float() * 2, x.to(E5M2).float() * 2, x.to(E4M3).view(torch.uint8)


def from_float8(a, b):
    return a.float(), b.half(), a[1::2].clone(), b.clone(), a.view(torch.int8), torch.cat([a, a]).view(torch.int32)


def wrapping(u, i, s):
    return (
        u + 200,
        u - i,
        u * u,
        -u,
        i.abs(),
        i * 3 > 5,
        (s * s).float(),
        (u - 8).float(),
        u.char(),
        (s + u).byte() // 3,
    )


def bit_operations(u, w, n, count):
    return [
        result
        for x in (u, u.char(), w, n)
        for result in (x & 15, x >> 4, x << 5, ~x, x ^ (x >> 1) | 64, x << count.to(x.dtype), x >> count.to(x.dtype))
    ] + [1 << count, ((w[:, None] >> torch.arange(0, 32, 4, device=w.device)) & 15).float() - 8]


def views_of_bits(u, w, n, x):
    wider = u.view(torch.int16), u.view(torch.int64), w.view(torch.int64), u.char().view(torch.int32)
    narrower = w.view(torch.uint8), n.view(torch.int16), x.view(torch.int8), (x * 3).bfloat16().view(torch.int16)
    floats = (
        w.view(torch.bfloat16),
        w.view(torch.float16),
        u.view(E4M3).float(),
        (w & 0x4FFFFFFF).view(torch.float32) * 2,
    )
    return [each.flip(0) for each in (*wider, *narrower, *floats, x.view(torch.int32) >> 23)]


CASES = {
    "to_float8": (to_float8, EDGES),
    "from_float8": (from_float8, BYTES.view(E4M3), BYTES.view(E5M2).clone()),
    "wrapping": (wrapping, BYTES, BYTES.char().flip(0), WORDS.short()),
    "bit_operations": (bit_operations, BYTES, WORDS, LONGS, COUNTS),
    "views_of_bits": (views_of_bits, BYTES, WORDS, LONGS, torch.randn(256, generator=RANDOM)),
}


def bits(tensor):
    """Any NaN of 16 bits or more is as good as another."""
    if tensor.is_floating_point() and tensor.itemsize > 1:
        tensor = tensor.where(tensor == tensor, math.nan)
    return tensor.contiguous().view(getattr(torch, f"int{8 * tensor.itemsize}"))


@pytest.mark.parametrize("name", CASES)
def test_results_have_the_bits_of_eager(name, interpreter):
    function, *inputs = CASES[name]
    module, wanted = Function(function), function(*inputs)
    trace = compiler.trace(module, inputs)
    assert not trace.lowered.fallback_ops
    c, triton = (first_choice(trace, target) for target in (detect("cpu"), H100))
    runs = {
        "ir": (c, lambda *tensors: interpret(parse(trace.ir), tensors)),
        "c": (c, lambda *tensors: run_here(c.source, tensors)),
        "triton": (triton, lambda *tensors: interpreter.run(triton.source, tensors)),
    }
    for way, (built, run) in runs.items():
        for place, (found, right) in enumerate(
            zip(call(built, module, copy.deepcopy(inputs), run), wanted, strict=True)
        ):
            assert found.dtype == right.dtype
            wrong = bits(found) != bits(right)
            assert not wrong.any(), (
                f"{way}, result {place}: {found[wrong].tolist()[:4]} for {right[wrong].tolist()[:4]}"
            )
