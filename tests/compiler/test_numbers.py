"""8-bit floats, small integers and bits give what eager gives, bit for bit, with no call left."""

import copy
import math

import pytest
import torch
from programs import Function
from torch.testing import assert_close

from hotloop.evals.benchmarks.coverage import call, first_choice
from hotloop.evals.differential.compare import run_here
from hotloop.tools import compiler
from hotloop.tools.codegen.triton.build import compile_kernels
from hotloop.tools.ir.interpret import interpret
from hotloop.tools.ir.text import parse
from hotloop.tools.target import H100, detect

E4M3, E5M2, E8M0 = torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu
RANDOM = torch.Generator().manual_seed(0)
BYTES = torch.arange(256).to(torch.uint8)
WORDS = torch.randint(-(2**31), 2**31, (256,), generator=RANDOM).int()
LONGS = torch.randint(-(2**63), 2**63 - 1, (256,), generator=RANDOM)
COUNTS = torch.arange(256) % 73 - 3
SPECIAL = torch.tensor([0.0, -0.0, 1, -1, 2, -2, 0.5, -0.5, 3, -3, 10, 1e-42, 3e38, math.inf, -math.inf, math.nan])
FLOATS = torch.cat([WORDS[:112].view(torch.float32), SPECIAL])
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


def roundings(x):
    near = x.clamp(-1e6, 1e6).nan_to_num()
    return x.round(), x.bfloat16().round(), x.trunc(), near.round(decimals=2), near.round(decimals=-1)


def divisions(n, d):
    pairs = [(n.to(dtype), d.to(dtype)) for dtype in (torch.uint8, torch.int8, torch.int32, torch.int64)]
    return [r for a, b in pairs for r in (a // b, a % b, a.div(b, rounding_mode="trunc"), a.fmod(b))] + [n // -3]


def whole_powers(n, count):
    return n**count, (n % 3 - 1) ** count, 2**count, n.int() ** 11, n.byte() ** count.byte(), n**0


def shared_divisors(x, divisor):
    """Its bits show if the quotient is not rounded correctly."""
    quotient = x / divisor[:, None]
    return (quotient.where((quotient.abs() > 1e-30) | (x == 0) & (quotient == 0), 1.0).view(torch.int32),)


def scales(x, codes):
    return (
        x.to(E8M0),
        codes.float(),
        codes[::2].bfloat16(),
        x.view(torch.uint32).long(),
        x.view(torch.uint16)[1:].int(),
    )


def quantised(x):
    groups = x.float().view(6, -1, 32)
    low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    levels = ((groups - low) / ((high - low) / 15)).round().clamp(0, 15).to(torch.uint8).view(6, -1)
    return levels[:, ::2] | (levels[:, 1::2] << 4), low


def packed_words(levels):
    words = torch.zeros_like(levels[:, ::8])
    for place in range(8):
        words |= (levels[:, place::8] & 15) << (4 * place)
    return (words,)


CASES = {
    "roundings": (roundings, EDGES),
    "divisions": (divisions, LONGS, torch.cat([LONGS[:128].flip(0), COUNTS[:128] - 30]) | 1),
    "whole_powers": (whole_powers, LONGS, COUNTS),
    "shared_divisors": (shared_divisors, FLOATS, FLOATS.flip(0)),
    "scales": (scales, torch.cat([EDGES, FLOATS]), BYTES.view(E8M0)),
    "quantised": (quantised, torch.randn(6, 96, generator=RANDOM).bfloat16()),
    "packed_words": (packed_words, WORDS[:240].view(5, 48)),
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


def results(function, inputs, interpreter):
    """By the way in which the program is run."""
    module = Function(function)
    trace = compiler.trace(module, inputs)
    assert not trace.lowered.fallback_ops
    c, triton = (first_choice(trace, target) for target in (detect("cpu"), H100))
    runs = {
        "ir": (c, lambda *tensors: interpret(parse(trace.ir), tensors)),
        "c": (c, lambda *tensors: run_here(c.source, tensors)),
        "triton": (triton, lambda *tensors: interpreter.run(triton.source, tensors)),
    }
    return {way: call(built, module, copy.deepcopy(inputs), run) for way, (built, run) in runs.items()}


def assert_same_bits(way, found, wanted):
    for place, (one, right) in enumerate(zip(found, wanted, strict=True)):
        wrong = bits(one) != bits(right)
        assert one.dtype == right.dtype and not wrong.any(), f"{way}, result {place}, at {wrong.nonzero()[:4].tolist()}"


@pytest.mark.parametrize("name", CASES)
def test_results_have_the_bits_of_eager(name, interpreter):
    function, *inputs = CASES[name]
    for way, found in results(function, inputs, interpreter).items():
        assert_same_bits(way, found, function(*inputs))


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_a_gpu_gives_the_same_bits(name):
    function, *inputs = CASES[name]
    module, moved = Function(function), [x.cuda() for x in inputs]
    built = first_choice(compiler.trace(module, moved), H100)
    found = call(built, module, moved, lambda *tensors: run_here(built.source, tensors))
    assert_same_bits("cuda", [x.cpu() for x in found], function(*inputs))


def rotary(x, turns):
    """As Meta's Llama writes it."""
    z = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
    return torch.view_as_real(z * turns[: x.shape[1]].view(1, -1, 1, z.shape[-1])).flatten(3).type_as(x)


def grouped_rotary(queries, keys, turns):
    return rotary(queries, turns), rotary(keys, turns)


def complex_arithmetic(z, x):
    w = torch.polar(x.abs(), x * 3)
    joined = torch.cat([z.t(), torch.complex(x, -x).t()])[1:]
    return z * w.conj() + 2j, (z - x).abs(), z.conj().imag * w.real, joined / 3, (z * 1e25).abs(), (x * 1j).exp()


def any_powers(x, y):
    return x[:, None] ** y, x.abs() ** 1.7, 10.0**y, x**-13, x.bfloat16() ** 0.3, torch.ldexp(x, torch.arange(-64, 64))


TURNS = torch.randn(7, 8, generator=RANDOM, dtype=torch.complex64)
CLOSE = {
    "rotary": (grouped_rotary, *(torch.randn(2, 5, heads, 16, generator=RANDOM).bfloat16() for heads in (6, 3)), TURNS),
    "complex_arithmetic": (complex_arithmetic, TURNS, torch.randn(7, 8, generator=RANDOM)),
    "any_powers": (any_powers, FLOATS, torch.cat([SPECIAL, torch.randn(48, generator=RANDOM) * 3])),
}


@pytest.mark.parametrize("name", CLOSE)
def test_complex_numbers_and_powers_are_within_a_few_ulps(name, interpreter):
    function, *inputs = CLOSE[name]
    for way, found in results(function, inputs, interpreter).items():
        tolerance = {"rtol": 3e-7, "atol": 1e-37} if name == "any_powers" else {}
        assert_close(found, function(*inputs), equal_nan=True, msg=lambda text, way=way: f"{way}: {text}", **tolerance)


@pytest.mark.parametrize("case", [CLOSE["rotary"], CASES["quantised"]], ids=["rotary", "quantised"])
def test_pairs_take_one_kernel_that_loads_whole_rows(case):
    function, *inputs = case
    built = first_choice(compiler.trace(Function(function), inputs), H100)
    assert len(built.module.launches) == 1 and "tl.reshape(tl.load(x_ptr" in built.source
    assert compiler.precompile(built.unit(), H100).error is None


def test_a_tile_too_small_for_packed_assembly_compiles():
    trace = compiler.trace(Function(lambda x: x.to(torch.float8_e4m3fn)), [torch.randn(2)])
    assert compiler.precompile(first_choice(trace, H100).unit(), H100).error is None


@pytest.mark.parametrize("rounding", [torch.round, torch.clone])
def test_a_gpu_rounds_a_product_before_it_adds_a_zero_point(rounding):
    inputs = [torch.randn(128).half() for _ in range(3)]
    trace = compiler.trace(Function(lambda x, scale, zero: rounding(x * scale + zero).to(torch.int8)), inputs)
    (kernel,) = compile_kernels(first_choice(trace, H100).unit(), H100).values()
    assert "mul.rn" in kernel.asm["ptx"] and "fma" not in kernel.asm["ptx"]
