"""Helper functions for generated kernels. All but the quick ones have a form in core Triton, for any back end."""

from collections.abc import Set

_SOURCE = '''
def maximum(a, b):
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)

def minimum(a, b):
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)

def multiply(a, b):
    return a * b

def compose(a1, b1, a2, b2):
    """The step h -> a1 * h + b1, and then h -> a2 * h + b2."""
    return a1 * a2, a2 * b1 + b2

def floor_mod(a, b):
    # Triton's own % and // round towards zero.
    return (a % b + b) % b

def floor_div(a, b):
    return tl.where(a % b < 0, a // b - 1, a // b)

def signed_nan(x, negative: tl.constexpr):
    # An atomic max or min compares bits, so a NaN wins only if it has the right sign.
    nan = tl.full([], -1 if negative else 0x7FFFFFFF, tl.int32).to(tl.float32, bitcast=True)
    return tl.where(x != x, nan, x)

def truncated_div(a, b):
    return a // tl.where(b == 0, 1, b)

def int_pow(a, count):
    a, count = tl.broadcast(tl.cast(a, tl.int64), tl.cast(count, tl.int64))
    result = ((count >= 0) | (a == 1) | (a == -1)).to(tl.int64)
    left = tl.where(count < 0, count & 1, count)
    for _ in range(63):
        result, a, left = tl.where(left & 1 == 1, result * a, result), a * a, left >> 1
    return result

def power(x, y):
    x, y = tl.broadcast(tl.cast(x, tl.float32), tl.cast(y, tl.float32))
    if tl.target_info.cuda_capability_geq(8):
        return tl.extra.cuda.libdevice.pow(x, y)
    else:
        size = tl.exp2(y.to(tl.float64) * tl.log2(tl.abs(x).to(tl.float64))).to(tl.float32)
        size = tl.where((y == 0.0) | (x == 1.0) | ((x == -1.0) & (y == y)), 1.0, size)
        whole = tl.floor(y) == y
        negative = whole & (tl.floor(y * 0.5) != y * 0.5) & (x.to(tl.int32, bitcast=True) < 0)
        undefined = (x < 0.0) & (x > float("-inf")) & (whole == 0)
        return tl.where(undefined, float("nan"), tl.where(negative, size * -1.0, size))

def sigmoid(x):
    return 1.0 / (1.0 + tl.exp(-x))

def expm1(x):
    # exp(x) - 1 cancels near zero, where the series is exact to float32.
    tail = 1 / 24 + x * (1 / 120 + x * (1 / 720 + x * (1 / 5040 + x * (1 / 40320))))
    return tl.where(tl.abs(x) < 0.5, x + x * x * (0.5 + x * (1 / 6 + x * tail)), tl.exp(x) - 1.0)

def log1p(x):
    # The second term puts back what rounding 1 + x lost.
    u = 1.0 + x
    return tl.log(u) + tl.where((u > 0.0) & (u < 4.0), (x - (u - 1.0)) / u, 0.0)

def tanh(x):
    # The exponential form cancels near zero, where the series is exact to float32.
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
    return tl.where(square < 0.09, series, 1.0 - 2.0 / (tl.exp(2.0 * x) + 1.0))

def quick_tanh(x):
    return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1)

def quick_reciprocal(x):
    return tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1)

def mish(x):
    # tanh(log(1 + e)) is n / (n + 2) for n = e * (e + 2), and rounds to 1 past x = 20.
    e = tl.exp(tl.minimum(x, 20.0))
    n = e * (e + 2.0)
    return x * (n / (n + 2.0))

def binade(x):
    """The largest power of two not above |x|."""
    return (x.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)

def div_shared(x, divisor):
    """x / divisor, rounded correctly, from one reciprocal for all that share the divisor."""
    # A power of two brings the divisor near 1, so that neither its reciprocal nor the remainder leaves the range.
    wide = tl.cast(divisor, tl.float32)
    exponent = tl.minimum(tl.maximum(wide.to(tl.int32, bitcast=True) & 0x7F800000, 1 << 23), 252 << 23)
    scale = ((253 << 23) - exponent).to(tl.float32, bitcast=True)
    above, below = x * scale, wide * scale
    reciprocal = tl.div_rn(1.0, below)
    rough = above * reciprocal
    above, below = tl.broadcast(above, -below)
    quotient = tl.fma(tl.fma(rough, below, above), tl.broadcast(reciprocal, rough)[0], rough)
    return tl.where(tl.abs(quotient) > 0.0, quotient, rough)

def nearest_even(x):
    if tl.target_info.cuda_capability_geq(8):
        return tl.inline_asm_elementwise("cvt.rni.f32.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1)
    else:
        # Floats from 2 ** 23 on are whole, so the sum rounds.
        size = ((tl.abs(x) + 8388608.0) - 8388608.0).to(tl.int32, bitcast=True)
        signed = (size | (x.to(tl.int32, bitcast=True) & -0x80000000)).to(tl.float32, bitcast=True)
        return tl.where(tl.abs(x) < 8388608.0, signed, x)

def nearest_bfloat(x):
    if tl.target_info.cuda_capability_geq(8):
        # A pair with a zero in its lower half is a float32 already. A single conversion runs at a quarter of the rate.
        text: tl.constexpr = "cvt.rn.bf16x2.f32 $0, $1, 0f00000000;"
        return tl.inline_asm_elementwise(text, "=r,f", [x], tl.float32, is_pure=True, pack=1)
    else:
        return x.to(tl.bfloat16).to(tl.float32)

def to_e4m3(x, most: tl.constexpr):
    """NaN for what is larger than `most`. The GPU's instruction stops at 448, one code short, and drops NaN's sign."""
    if tl.target_info.cuda_capability_geq(8, 9) and x.numel >= 4:
        text: tl.constexpr = """{
            .reg .b16 low, high; .reg .b32 a, b; .reg .f32 size; .reg .pred over;
            cvt.rn.satfinite.e4m3x2.f32 low, $2, $1; cvt.rn.satfinite.e4m3x2.f32 high, $4, $3; mov.b32 a, {low, high};
            abs.f32 size, $1; setp.gt.f32 over, size, $5; @over add.u32 a, a, 0x1;
            abs.f32 size, $2; setp.gt.f32 over, size, $6; @over add.u32 a, a, 0x100;
            abs.f32 size, $3; setp.gt.f32 over, size, $7; @over add.u32 a, a, 0x10000;
            abs.f32 size, $4; setp.gt.f32 over, size, $8; @over add.u32 a, a, 0x1000000;
            prmt.b32 b, $1, $2, 0x73; prmt.b32 b, b, $3, 0x710; prmt.b32 b, b, $4, 0x7210;
            lop3.b32 $0, a, b, 0x80808080, 0xF8;
        }"""
        limit = tl.full(x.shape, most, tl.float32)
        bits = tl.inline_asm_elementwise(text, "=r,r,r,r,r,r,r,r,r", [x, limit], tl.int8, is_pure=True, pack=4)
    else:
        nan = ((x.to(tl.int32, bitcast=True) >> 24) | 0x7F).to(tl.int8)
        bits = tl.where(tl.abs(x) <= most, x.to(tl.float8e4nv).to(tl.int8, bitcast=True), nan)
    return bits.to(tl.float8e4nv, bitcast=True)

def to_e5m2(x):
    # The GPU's instruction stops short of infinity, and drops a NaN's sign.
    if x.dtype != tl.float8e5:
        wide = x.to(tl.float32)
        beyond = (((wide.to(tl.int32, bitcast=True) >> 24) & -0x80) | tl.where(wide == wide, 0x7C, 0x7F)).to(tl.int8)
        bits = tl.where(tl.abs(wide) < 61440.0, wide.to(tl.float8e5).to(tl.int8, bitcast=True), beyond)
        return bits.to(tl.float8e5, bitcast=True)
    else:
        return x

def random_level(key, index):
    """24 random bits. What depends on the key alone is a scalar, and leaves the loop."""
    z = key.to(tl.uint64) * 0x9E3779B97F4A7C15
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB
    z = z ^ (z >> 31)
    high = tl.full([], 0, tl.uint32)
    place = index + tl.full([], 0, tl.int32)
    if place.dtype == tl.int64:
        high = (place >> 32).to(tl.uint32) * 0x85EBCA6B
    x = place.to(tl.uint32) * 0x9E3779B1 + (high + z.to(tl.uint32))
    x = (x ^ (x >> 16)) * 0x21F0AAAD
    x = (x ^ (x >> 15) ^ (high ^ (z >> 32).to(tl.uint32))) * 0x735A2D97
    return x >> 8

def survives(key, index, threshold: tl.constexpr):
    return tl.where(random_level(key, index) >= threshold, 1.0, 0.0)

def uniform(key, index):
    return random_level(key, index).to(tl.float32) * 2.0**-24

def is_second(bit: tl.constexpr, rank: tl.constexpr):
    """In a tile whose last dimensions have two elements each, 1 in the second half of one, counted from the back."""
    return tl.reshape(tl.arange(0, 2), [1] * (rank - 1 - bit) + [2] + [1] * bit)

def partner(x, bit: tl.constexpr):
    """The compiler cancels the sum, which leaves another register or one shuffle."""
    return tl.sum(x, len(x.shape) - 1 - bit, keep_dims=True) - x

def greater_double(a, b):
    return tl.where(a.to(tl.float64, bitcast=True) < b.to(tl.float64, bitcast=True), b, a)

def merge_keys(x, bits: tl.constexpr, last: tl.constexpr, doubles: tl.constexpr):
    """Sorts bitonic runs of 2**bits. Until the last merge, every other run rises."""
    rising = 0 if last else is_second(bits, len(x.shape))
    for bit in tl.static_range(bits - 1, -1, -1):
        y, lesser = partner(x, bit), is_second(bit, len(x.shape)) != rising
        if x.dtype == tl.int32:
            x = tl.where(lesser, tl.minimum(x, y), tl.maximum(x, y))
        elif doubles:
            x = tl.where((x.to(tl.float64, bitcast=True) < y.to(tl.float64, bitcast=True)) != lesser, y, x)
        else:
            x = tl.where((x < y) != lesser, y, x)
    return x

def top_keys(x, row: tl.constexpr, kept: tl.constexpr, doubles: tl.constexpr):
    """The greatest 2**kept of the last `row` dimensions, in falling order."""
    for bits in tl.static_range(1, row + 1):
        if bits > kept:
            x = tl.reduce(x, len(x.shape) - 1 - kept, greater_double) if doubles else tl.max(x, len(x.shape) - 1 - kept)
        x = merge_keys(x, kept if bits > kept else bits, bits == row, doubles)
    return x

def top_by_sums(x, row: tl.constexpr, kept: tl.constexpr):
    """The same below 2**52, with no choices: x + y and |x - y| give twice the greater and twice the lesser, exactly."""
    x = (x | 0x4330000000000000).to(tl.float64, bitcast=True) - 2.0**52
    for bits in tl.static_range(1, row + 1):
        if bits > kept:
            x = tl.reduce(x.to(tl.int64, bitcast=True), len(x.shape) - 1 - kept, greater_double)
            x = x.to(tl.float64, bitcast=True)
        rising = 0 if bits == row else is_second(kept if bits > kept else bits, len(x.shape))
        for bit in tl.static_range((kept if bits > kept else bits) - 1, -1, -1):
            y = partner(x.to(tl.int64, bitcast=True), bit).to(tl.float64, bitcast=True)
            x = x + y + tl.abs(x - y) * tl.where(is_second(bit, len(x.shape)) != rising, -1.0, 1.0).to(tl.float64)
    x = x * 0.5 ** (kept * (kept + 1) // 2 + (row - kept) * kept)
    return (x + 2.0**52).to(tl.int64, bitcast=True) & 0xFFFFFFFFFFFFF

def exchange_pairs(x, at, bit: tl.constexpr, lesser):
    y, other = partner(x, bit), partner(at, bit)
    swap = ((x < y) | ((x == y) & (at > other))) != lesser
    return tl.where(swap, y, x), tl.where(swap, other, at)

def top_pairs(x, at, row: tl.constexpr, kept: tl.constexpr):
    """As top_keys, for keys that leave no room for their positions."""
    for bits in tl.static_range(1, row + 1):
        if bits > kept:
            x, at = exchange_pairs(x, at, kept, False)
            x, at = tl.max(x, len(x.shape) - 1 - kept), tl.max(at, len(x.shape) - 1 - kept)
        rising = 0 if bits == row else is_second(kept if bits > kept else bits, len(x.shape))
        for bit in tl.static_range((kept if bits > kept else bits) - 1, -1, -1):
            x, at = exchange_pairs(x, at, bit, is_second(bit, len(x.shape)) != rising)
    return x, at

def bit_field(words, shift: tl.constexpr, mask: tl.constexpr, flip: tl.constexpr, dtype: tl.constexpr):
    """The 16-bit floats that some bits of each word spell. NVIDIA's instructions take two words at once."""
    if tl.target_info.cuda_capability_geq(8) and words.numel >= 2:
        return tl.inline_asm_elementwise(
            f"shr.u32 $0, $1, {shift}; lop3.b32 $0, $0, {mask * 0x10001}, {flip * 0x10001}, 0x6A;",
            "=r,r", [words], dtype.scalar, is_pure=True, pack=2,
        )
    else:
        return (((words >> shift) & mask) ^ flip).to(dtype, bitcast=True)

def table_entry(unused):
    """The entries of a table of 32 that a thread works out. On NVIDIA's GPUs each thread of a warp has one."""
    if tl.target_info.cuda_capability_geq(8):
        return tl.inline_asm_elementwise("mov.u32 $0, %laneid;", "=r", [], tl.int32, is_pure=True, pack=1)
    else:
        return tl.arange(0, 32)

def look_up(table, index):
    if tl.target_info.cuda_capability_geq(8):
        code: tl.constexpr = "shfl.sync.idx.b32 $0, $1, $2, 31, -1;"
        return tl.inline_asm_elementwise(code, "=f,f,r", [table, index], tl.float32, is_pure=True, pack=1)
    else:
        return tl.reshape(tl.gather(table, tl.ravel(index), 0), index.shape)

def split_halves(x, axis: tl.constexpr, both: tl.constexpr = True):
    """x = (high + low) * unit, where unit is a power of two that suits each line along the axis to float16."""
    unit = tl.clamp(binade(tl.max(tl.abs(x), axis, keep_dims=True)), 2.0**-110, 2.0**127) * 2.0**-14
    scaled = x * (1.0 / unit)
    # An infinity goes in the low part, which meets only the other operand's high part and so keeps its sign.
    high = (tl.clamp(scaled, -32768.0, 32768.0) if both else scaled).to(tl.float16)
    return high, (scaled - high.to(tl.float32)).to(tl.float16), unit
'''
_CALLS = {
    **dict.fromkeys(("survives", "uniform"), ("random_level",)),
    "split_halves": ("binade",),
    "top_keys": ("is_second", "partner", "greater_double", "merge_keys"),
    "top_by_sums": ("is_second", "partner", "greater_double"),
    "top_pairs": ("is_second", "partner", "exchange_pairs"),
}


def jit_functions(source: str) -> dict[str, str]:
    """Each paragraph as a Triton function, by its name."""
    texts = source.strip().split("\n\n")
    return {text.removeprefix("def ").partition("(")[0]: f"@triton.jit\n{text}\n" for text in texts}


HELPERS = jit_functions(_SOURCE)


def helpers(names: Set[str]) -> dict[str, str]:
    """The text of these, and of those that they call."""
    wanted = set(names).union(*(_CALLS.get(name, ()) for name in names))
    return {name: text for name, text in HELPERS.items() if name in wanted}
