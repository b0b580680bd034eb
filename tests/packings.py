"""Linear layers on quantised operands, as different libraries spell them. Each gives a function and its inputs."""

import torch
import torch.nn.functional as F

BF16, F8 = torch.bfloat16, torch.float8_e4m3fn
NF4 = [-1.0, -0.6962, -0.5251, -0.3949, -0.2844, -0.1848, -0.0911, 0.0]
NF4 += [0.0796, 0.1609, 0.2461, 0.3379, 0.4407, 0.5626, 0.723, 1.0]
E2M1 = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0]


def levels(*shape, dtype=torch.uint8):
    return torch.randint(torch.iinfo(dtype).min, torch.iinfo(dtype).max + 1, shape).to(dtype)


def scales(*shape, dtype=BF16):
    return (0.01 + 0.02 * torch.rand(shape)).to(dtype)


def stacked(m, n, k, group=128):
    def linear(x, packed, s):
        q = torch.stack([packed & 15, packed >> 4], -1).view(n, -1, group)
        return F.linear(x, ((q.to(x.dtype) - 8) * s[..., None]).view(n, k))

    return linear, [torch.randn(m, k, dtype=BF16), levels(n, k // 2), scales(n, k // group)]


def halves(m, n, k, group=64):
    def linear(x, packed, s, zero, bias):
        q = torch.cat([packed >> 4, packed & 15], 1).to(x.dtype).view(n, -1, group)
        return F.silu(F.linear(x, ((q - zero[..., None]) * s[..., None]).view(n, k), bias))

    zero = (torch.rand(n, k // group) * 15).to(BF16)
    return linear, [torch.randn(m, k, dtype=BF16), levels(n, k // 2), scales(n, k // group), zero, scales(n)]


def q4_1(m, n, k):
    """As GGUF: the halves of each block of 32, with a scale and a minimum."""

    def linear(x, blocks, s, low):
        return x @ (torch.cat([blocks & 15, blocks >> 4], -1) * s + low).view(n, k).T

    s, low = scales(2, n, k // 32, 1, dtype=torch.float16)
    return linear, [torch.randn(m, k).half(), levels(n, k // 32, 16), s.clone(), low * -7]


def signed(m, n, k, group=96):
    def linear(x, packed, s):
        q = torch.stack([(packed << 4) >> 4, packed >> 4], -1).flatten(1)
        return F.linear(x, (q.float() * s.repeat_interleave(group, 1)[:, :k]).to(x.dtype))

    s = scales(n, -(-k // group), dtype=torch.float32)
    return linear, [torch.randn(m, k, dtype=BF16), levels(n, k // 2, dtype=torch.int8), s]


def two_bits(m, n, k, group=64):
    def linear(x, packed, s):
        q = torch.stack([(packed >> shift) & 3 for shift in (0, 2, 4, 6)], -1).view(n, -1, group)
        return F.linear(x, ((q.to(x.dtype) - 1.5) * s[..., None]).view(n, k))

    return linear, [torch.randn(m, k, dtype=BF16), levels(n, k // 4), scales(n, k // group)]


def gptq(m, n, k, group=128, reordered=False):
    def linear(x, qweight, qzeros, s, *g_idx):
        shifts = torch.arange(0, 32, 4, dtype=torch.int32, device=x.device)
        q = ((qweight[:, None] >> shifts[:, None]).to(torch.int8) & 15).view(k, n)
        zeros = ((qzeros[..., None] >> shifts).to(torch.int8) & 15).view(-1, n) + 1
        if g_idx:
            return x @ (s[g_idx[0].long()] * (q - zeros[g_idx[0].long()]))
        return x @ (s[:, None] * (q.view(-1, group, n) - zeros[:, None])).view(k, n)

    words = [levels(k // 8, n, dtype=torch.int32), levels(k // group, n // 8, dtype=torch.int32)]
    g_idx = [torch.randperm(k, dtype=torch.int32) // group] * reordered
    return linear, [torch.randn(m, k).half(), *words, scales(k // group, n, dtype=torch.float16), *g_idx]


def awq(m, n, k, group=128):
    def unpacked(words):
        shifts = torch.arange(0, 32, 4, device=words.device)
        order = torch.arange(n, device=words.device).view(-1, 8)[:, [0, 4, 1, 5, 2, 6, 3, 7]].view(-1)
        return (words[..., None] >> shifts).to(torch.int8).flatten(1)[:, order] & 15

    def linear(x, qweight, qzeros, s):
        return x @ ((unpacked(qweight) - unpacked(qzeros).repeat_interleave(group, 0)) * s.repeat_interleave(group, 0))

    words = [levels(k, n // 8, dtype=torch.int32), levels(k // group, n // 8, dtype=torch.int32)]
    return linear, [torch.randn(m, k).half(), *words, scales(k // group, n, dtype=torch.float16)]


def strided(m, n, k, group=128):
    """As compressed-tensors: a loop fills every eighth column."""

    def linear(x, words, s):
        q = torch.zeros(n, k, dtype=torch.int32, device=x.device)
        for place in range(8):
            q[:, place::8] = (words >> 4 * place) & 15
        return F.linear(x, ((q - 8).to(torch.int8).to(x.dtype).view(n, -1, group) * s[..., None]).view(n, k))

    return linear, [torch.randn(m, k, dtype=BF16), levels(n, k // 8, dtype=torch.int32), scales(n, k // group)]


def nf4(m, n, k):
    def linear(x, packed, absmax, table):
        q = torch.stack([packed >> 4, packed & 15], -1).long()
        return F.linear(x, (table[q].view(-1, 64) * absmax[:, None]).view(n, k).to(x.dtype))

    absmax = scales(n * k // 64, dtype=torch.float32)
    return linear, [torch.randn(m, k, dtype=BF16), levels(n * k // 2), absmax, torch.tensor(NF4)]


def mxfp4(m, n, k):
    def linear(x, blocks, exponents):
        table = torch.tensor(E2M1, dtype=x.dtype, device=x.device)
        values = torch.empty(n, k // 32, 32, dtype=x.dtype, device=x.device)
        values[..., 0::2], values[..., 1::2] = table[(blocks & 15).int()], table[(blocks >> 4).int()]
        return F.linear(x, (values * torch.exp2(exponents.float() - 127)[..., None]).to(x.dtype).view(n, k))

    exponents = torch.randint(120, 126, (n, k // 32), dtype=torch.uint8)
    return linear, [torch.randn(m, k, dtype=BF16), levels(n, k // 32, 16), exponents]


def hqq(m, n, k, group=64):
    """The two halves of a byte are far apart among the rows."""

    def linear(x, packed, s, zero):
        q = torch.cat([(packed & 0xF0) >> 4, packed % 16]).to(x.dtype)
        return x @ ((q - zero) * s).view(n, k).T

    s = scales(n * k // group, 1)
    return linear, [torch.randn(m, k, dtype=BF16), levels(n * k // group // 2, group), s, s * 300]


def across(m, n, k, group=32):
    """A byte holds two outputs."""

    def linear(x, packed, s):
        q = torch.stack([packed & 15, packed >> 4], -1).view(-1, group, n)
        return x @ ((q.to(x.dtype) - 8) * s[:, None]).view(k, n)

    return linear, [torch.randn(m, k, dtype=BF16), levels(k, n // 2), scales(k // group, n)]


def int8_weights(m, n, k):
    def linear(x, q, s):
        return F.linear(x, q.to(x.dtype) * s[:, None])

    return linear, [torch.randn(m, k, dtype=BF16), levels(n, k, dtype=torch.int8), scales(n)]


def uint8_weights(m, n, k):
    def linear(x, q, zero, s):
        return x @ ((q.to(x.dtype) - zero.to(x.dtype)) * s)

    return linear, [torch.randn(m, k, dtype=BF16), levels(k, n), levels(n), scales(n)]


def fp8_weights(m, n, k):
    def linear(x, w, s):
        return F.linear(x, (w.float() * s.repeat_interleave(128, 0)[:n].repeat_interleave(128, 1)).to(x.dtype))

    s = scales(-(-n // 128), k // 128, dtype=torch.float32)
    return linear, [torch.randn(m, k, dtype=BF16), torch.randn(n, k).to(F8), s]


def fp8_blocks(m, n, k):
    def linear(x, x_scales, w, s):
        w = w.float() * s.repeat_interleave(128, 0)[:n].repeat_interleave(128, 1)
        return (x.float() * x_scales.repeat_interleave(128, 1)).to(BF16) @ w.to(BF16).T

    own, s = (scales(rows, k // 128, dtype=torch.float32) for rows in (m, -(-n // 128)))
    return linear, [torch.randn(m, k).to(F8), own, torch.randn(n, k).to(F8), s]


def scaled_mm(m, n, k):
    def linear(x, x_scales, w, s, bias):
        return torch._scaled_mm(x, w.T, x_scales, s.T, bias, out_dtype=BF16)

    own, s = (scales(rows, 1, dtype=torch.float32) for rows in (m, n))
    return linear, [torch.randn(m, k).to(F8), own, torch.randn(n, k).to(F8), s, scales(n) / 100]


def int_mm(m, n, k):
    def linear(x, q, s):
        own = x.float().abs().amax(1, keepdim=True) / 127
        return (torch._int_mm((x.float() / own).round().to(torch.int8), q.T) * own * s).to(x.dtype)

    return linear, [torch.randn(m, k, dtype=BF16), levels(n, k, dtype=torch.int8), scales(n, dtype=torch.float32)]


def w4a8(m, n, k, group=128):
    def linear(x, x_scales, packed, s):
        q = torch.stack([packed & 15, packed >> 4], -1).view(n, -1, group).float() - 8
        return ((x.float() * x_scales) @ (q * s[..., None]).view(n, k).T).to(BF16)

    own = scales(m, 1, dtype=torch.float32)
    return linear, [levels(m, k, dtype=torch.int8), own, levels(n, k // 2), scales(n, k // group)]


def reordered_gptq(m, n, k):
    return gptq(m, n, k, reordered=True)


PACKINGS = [stacked, halves, q4_1, signed, two_bits, gptq, reordered_gptq, awq, strided, nf4, mxfp4, hqq, across]
PACKINGS += [int8_weights, uint8_weights, fp8_weights, fp8_blocks, scaled_mm, int_mm, w4a8]
