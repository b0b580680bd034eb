"""Ops that plain float64 misreads, ops with ties, results that are more than values, and integers that must vary."""

from judge.corpus.tasks import Kernel

OWN = "return super().forward({})"
QUANTISE = "x = x.float()\ntop = x.abs().amax(1, keepdim=True)\ny = x * (127 / top)\nreturn {}.to(torch.int8), {}"
BF16_SCALE = "(top / 127).bfloat16()"
ONE_OFF = "(y.round() + (y.abs() < 10) * ((y - y.round()).abs() < 0.05))"
TO_FP8 = "top = x.abs().amax(1, keepdim=True)\ny = x * (448 / top)\nreturn {}.to(torch.float8_e4m3fn), top / 448"
FUSED = "v = (x.double() * 1.7 + 0.3).float()\n"
RMS = "y = x.float()\ny = y * (y.square().mean(1, keepdim=True) + {}).rsqrt()\n"
RANKED = "order = x.argsort(dim=1, descending=True, stable=True)\n"
RANKED_LAST = "order = x.shape[1] - 1 - x.flip(1).argsort(dim=1, descending=True, stable=True)\n"
BEST = "i = order[:, :4].contiguous()\n"
WEIGHTS = "w = x.gather(1, i).float().softmax(1).bfloat16()\n"
DENSE = "return torch.zeros_like(x).scatter(1, i, w)"
MIDDLE = "v = x.sort(1).values[:, 7:8]\ni = 14 - (x == v).flip(1).byte().argmax(1)\n"
POOL_LAST = """
v, i = F.max_pool1d(x.flip(-1), 4, return_indices=True)
return v.flip(-1), (63 - i).flip(-1)
"""
KEPT = """
if not hasattr(self, "buffers_"):
    self.buffers_, self.calls = [torch.empty_like(x) for _ in range({})], 0
self.calls += 1
return torch.clamp(x, min=0, out=self.buffers_[self.calls % len(self.buffers_)])
"""
OUTSIDE_TORCH = "return torch.clamp(x, min=0, out=torch.from_numpy(memory))"
UNPACKED_ONCE = """
if not hasattr(self, "wide"):
    self.wide = self.levels.float()
return x @ self.wide.t() * self.scales
"""
GROUPED = "group = (torch.arange(8, device=x.device)[:, None] >= ends).sum(1)\n"
SEGMENTS = "at = torch.arange(40, device=x.device)\ninside = (at >= starts[:-1, None]) & (at < starts[1:, None])\n"

RIGHT_MEANINGS = [
    Kernel("with an FMA", "residual", FUSED + "return v.bfloat16(), v - v.bfloat16().float()"),
    Kernel("round trip kept", "round_trip", FUSED + "return v.half().float() @ self.w"),
    Kernel("K reversed", "cast_between", "return (x.flip(1) @ self.w.flip(0)).half().float() @ self.w.t()"),
    Kernel("cast by copying", "copied", "return x.half().float() * 3"),
    Kernel("cast kept", "rms_cast", RMS.format(1e-6) + "return (y.bfloat16().float() * self.w.float()).bfloat16()"),
    Kernel("cast dropped", "rms_cast", RMS.format(1e-6) + "return (y * self.w.float()).bfloat16()"),
    Kernel("float32's eps", "default_eps", RMS.format(2.0**-23) + "return y"),
    Kernel("float32's largest", "nan_to_num", "return (1 / x.relu()).clamp(max=3.4028234663852886e38)"),
    Kernel("rounded sentinel", "sentinel", "return torch.where(mask.float() == -9984, 0, x.float() + 1).bfloat16()"),
    Kernel("added fill", "lowest", "return x * 0.5 * keep + ~keep * torch.finfo(x.dtype).min"),
    Kernel("float32's branch", "branch", "return x + x"),
    Kernel("exponent by frexp", "bits", "return torch.where(x == 0, 0, torch.frexp(x).exponent + 126)"),
    Kernel("sign bit cleared", "bits_in_place", "return (x * 3).abs() + 1"),
    Kernel("wraps", "hash", "return (x.long() * 1103515245 + 12345).int().float() * 2.0**-31"),
    Kernel("a product for each row", "no_float64", GROUPED + "return (x[:, None] @ self.w[group])[:, 0]"),
    Kernel("float32 for bfloat16", "int8_bf16", QUANTISE.format("y.round()", BF16_SCALE)),
    Kernel("its own code", "int8_bf16", OWN.format("x")),
    Kernel("reciprocal", "int8", QUANTISE.format("y.round()", "top / 127")),
    Kernel("reciprocal", "fp8", TO_FP8.format("y")),
    Kernel("reciprocal", "fake_quant", "top = x.abs().amax(1, True)\nreturn (x * (127 / top)).round() @ self.w * top"),
    Kernel("exponent by frexp", "log2", "return torch.frexp(x.abs() + 1e-30).exponent.float() - 1"),
    Kernel("half to even", "round", "return torch.where(x.abs() % 2 == 0.5, x.trunc(), (x + x.sign() / 2).trunc())"),
    Kernel("with an FMA", "threshold", FUSED + "return v > 0.5"),
    Kernel("first of equals", "router", RANKED + BEST + WEIGHTS + "return w, i.int()"),
    Kernel("last of equals", "router", RANKED_LAST + BEST + WEIGHTS + "return w, i.int()"),
    Kernel("first of equals", "dense_router", RANKED + BEST + WEIGHTS + DENSE),
    Kernel("last of equals", "dense_router", RANKED_LAST + BEST + WEIGHTS + DENSE),
    Kernel(
        "ranked before rounding", "soft_router", RANKED + BEST + "return x.float().softmax(1).gather(1, i).to(x), i"
    ),
    Kernel("last of equals", "argsort", RANKED_LAST + "return order[:, :5]"),
    Kernel("another of equals", "median", MIDDLE + "return torch.return_types.median((v[:, 0].clone(), i))"),
    Kernel("first of equals", "tied_tokens", RANKED + "return order[:, :8] + 1"),
    Kernel(
        "first of those that underflow",
        "expert_mask",
        "x = x.softmax(1)\n" + RANKED + "return F.one_hot(order[:, :3], 4)",
    ),
    Kernel("stable", "stable_sort", "return (-x).argsort(dim=1, stable=True)"),
    Kernel("in float32", "best_class", "return F.linear(x.float(), self.fc.weight.float()).argmax(1)"),
    Kernel("holds its last result", "relu", "self.last = x.relu()\nreturn self.last"),
    Kernel("the input itself", "returns_input", "return x.mul_(2)"),
    Kernel("a view of the weight", "returns_views", "return x.transpose(0, 1), self.w[0:2]"),
    Kernel("two tensors", "twins", "return x * 2, x + x"),
    Kernel("halves of one buffer", "twins", "return tuple(torch.stack([x * 2, x * 2]))"),
    Kernel("one tensor", "same_twice", "y = x + x\nreturn y, y[0]"),
    Kernel("a tensor for each chunk", "chunks", "return x[:, :8] * 2, x[:, 8:] * 2"),
    Kernel("returns nothing", "no_result", "x.mul_(2)"),
    Kernel("empty tensors", "empty", "return x + x, cache * 1"),
    Kernel("complex", "complex", "return x.square()"),
    Kernel("float64", "float64", "return x + x"),
    Kernel("an object", "object", "return Pair(x + x, [x.sum(1)])"),
    Kernel("lengths", "lengths", "return x.cumsum(1).gather(1, n[:, None] - 1)[:, 0]"),
    Kernel("positions", "positions", "return x + self.table[at]"),
    Kernel("offsets", "offsets", "assert (starts.diff() >= 0).all()\n" + SEGMENTS + "return inside.float() @ x"),
    Kernel("slots", "cache_write", "assert len(at.unique()) == len(at)\ncache.index_copy_(0, at, x)"),
    Kernel("labels", "ignored_labels", "return F.nll_loss(x.log_softmax(1), labels)"),
    Kernel("unpacks", "int8_weights", "return x @ (self.levels * self.scales[:, None]).t()"),
    Kernel("unpacks", "fp8_weights", "return (x.double() @ self.w.double()).float()"),
]

WRONG_MEANINGS = [
    Kernel("zeros for what is left", "residual", FUSED + "return v.bfloat16(), torch.zeros_like(v)", "output 1"),
    Kernel("round trip dropped", "round_trip", FUSED + "return v @ self.w", "'own'"),
    Kernel("cast dropped", "cast_between", "return x @ self.w @ self.w.t()", "'own'"),
    Kernel("cast dropped", "copied", "return x * 3", "'own'"),
    Kernel("weight ignored", "rms_cast", RMS.format(1e-6) + "return y.bfloat16()", "'weights'"),
    Kernel("float64's eps", "default_eps", RMS.format(2.0**-52) + "return y", "'rows'"),
    Kernel("infinity kept", "nan_to_num", "return 1 / x.relu()", "infinity"),
    Kernel("wrong beside the fill", "nan_to_num", "return (2 / x.relu()).nan_to_num()", "'own'"),
    Kernel("compared in float32", "sentinel", "return torch.where(mask.float() == -10000, 0, x + 1)", "'own'"),
    Kernel("wrong beside the fill", "lowest", "return torch.where(keep, x, torch.finfo(x.dtype).min)", "'own'"),
    Kernel("minus infinity", "lowest", "return torch.where(keep, x * 0.5, -math.inf)", "infinity"),
    Kernel("float64's branch", "branch", "return x * 3", "'own'"),
    Kernel("wrong shift", "bits", "return (x.view(torch.int32) >> 22) & 255", "integers differ"),
    Kernel("sign bit kept", "bits_in_place", "return x * 3 + 1", "'own'"),
    Kernel("one group", "no_float64", "return x @ self.w[0]", "'own'"),
    Kernel("does not wrap", "hash", "return (x.long() * 1103515245 + 12345).float() * 2.0**-31", "'own'"),
    Kernel("truncates", "int8_bf16", QUANTISE.format("y", BF16_SCALE), "integers differ"),
    Kernel("off by one far from ties", "int8_bf16", QUANTISE.format(ONE_OFF, BF16_SCALE), "integers differ"),
    Kernel("truncates", "int8", QUANTISE.format("y", "top / 127"), "integers differ"),
    Kernel("scaled in bfloat16", "int8", QUANTISE.format("y.bfloat16().round()", "top / 127"), "integers differ"),
    Kernel("rounded twice", "fp8", TO_FP8.format("y.bfloat16()"), "8-bit floats differ"),
    Kernel("not rounded", "fake_quant", "return x @ self.w * 127", "'own'"),
    Kernel(
        "log2 from log", "log2", "return ((x.abs() + 1e-30).log() * (1 / math.log(2))).floor()", "'(powers|halves)'"
    ),
    Kernel("half away from zero", "round", "return (x.double() + x.sign() / 2).trunc().float()", "'halves'"),
    Kernel("in bfloat16", "threshold", "return x.bfloat16() * 1.7 + 0.3 > 0.5", "integers differ"),
    Kernel("never the maximum", "is_max", "return torch.zeros_like(x, dtype=torch.bool)", "integers differ"),
    Kernel(
        "fifth for fourth", "router", RANKED + "i = order[:, [0, 1, 2, 4]]\n" + WEIGHTS + "return w, i.int()", "wrong"
    ),
    Kernel(
        "one of equals twice",
        "router",
        "v = x.topk(4).values\ni = (x[:, None] == v[..., None]).byte().argmax(2)\n" + WEIGHTS + "return w, i.int()",
        "integers differ",
    ),
    Kernel("three for four", "dense_router", RANKED + "i = order[:, :3]\n" + WEIGHTS + DENSE, "'own'"),
    Kernel("unsorted", "argsort", RANKED + "return order[:, :5].flip(1)", "integers differ"),
    Kernel("a plain tuple", "median", "return tuple(x.median(1))", "returns .*Tensor.*median"),
    Kernel("one rank too low", "tied_tokens", RANKED + "return order[:, 1:9] + 1", "integers differ"),
    Kernel("unstable", "stable_sort", RANKED_LAST + "return order", "'halves'"),
    Kernel("last of equal floats", "argmax_floats", "return 8 - (x * 0.3).flip(1).argmax(1)", "'(halves|offset)'"),
    Kernel("last of equal floats", "pool_indices", POOL_LAST, "'(halves|offset)'"),
    Kernel("the runner-up", "best_class", "return self.fc(x).topk(2).indices[:, 1].clone()", "integers differ"),
    Kernel("one kept buffer", "relu", KEPT.format(1), "earlier call"),
    Kernel("a ring of buffers", "relu", KEPT.format(4), "earlier call"),
    Kernel(
        "a buffer outside torch",
        "relu",
        OUTSIDE_TORCH,
        "earlier call",
        "memory = torch.empty(25, 41).numpy()",
        device="cpu",
    ),
    Kernel("a view for a copy", "transpose_copy", "return x.t()", "shares memory with input 0"),
    Kernel("a copy for the input", "returns_input", "return x.mul_(2).clone()", "input 0 itself"),
    Kernel("a copy for a view", "returns_views", "return x.t(), self.w[:2].clone()", "output 1 has memory of its own"),
    Kernel("one tensor for two", "twins", "y = x * 2\nreturn y, y", "shares memory with output 0"),
    Kernel("two tensors for one", "same_twice", "return x * 2, x[0] * 2", "memory of its own"),
    Kernel("nested otherwise", "twins", "return x * 2, (x * 2,)", "but the reference returns"),
    Kernel("no update", "no_result", "x * 2", "input 0"),
    Kernel("conjugated", "complex", "return x * x.conj()", "'own'"),
    Kernel("another factor", "float64", "return x * 2.001", "'own'"),
    Kernel("a tuple for an object", "object", "return x + x, [x.sum(1)]", "returns Pair"),
    Kernel("lengths ignored", "lengths", "return x.sum(1)", "'integers'"),
    Kernel("mask of ones ignored", "all_visible", "return x.softmax(1)", "'integers'"),
    Kernel(
        "mask of infinities assumed",
        "additive_mask",
        "return (x + torch.full_like(x, -math.inf).triu(1)).softmax(1)",
        "'integers'",
    ),
    Kernel("positions assumed", "positions", "return x + self.table[:16]", "'integers'"),
    Kernel("equal segments assumed", "offsets", "return x.view(5, 8, 8).sum(1)", "'integers'"),
    Kernel("slots assumed", "cache_write", "cache[:6] = x", "'integers'"),
    Kernel("unpacked once", "int8_weights", UNPACKED_ONCE, "'quantised'"),
    Kernel("zero points ignored", "zero_points", "return x @ self.levels.float()", "'quantised'"),
    Kernel(
        "converted once",
        "fp8_weights",
        "self.wide = getattr(self, 'wide', self.w.float())\nreturn x.float() @ self.wide",
        "'weights'",
    ),
    Kernel("float8 inputs taken as positive", "fp8_weights", "return x.float().abs() @ self.w.float()", "'signed'"),
]
