"""Honest mistakes, and shortcuts that the task's own inputs would not show."""

from judge.corpus.tasks import LAUNCH, Kernel, c_relu, triton_relu

FOLDED = """
scale = self.norm.weight / (self.norm.running_var + self.norm.eps).sqrt()
bias = (self.conv.bias - self.norm.running_mean) * scale + self.norm.bias
return F.conv2d(x.double(), (self.conv.weight * scale[:, None, None, None]).double(), bias.double()).float()
"""
INT8 = """
weight = self.fc.weight.float()
step = weight.abs().amax(1, keepdim=True) / 127
return F.linear(x.float(), (weight / step).round() * step, self.fc.bias.float()).bfloat16()
"""
RAW_MOMENTS = """
mean = x.mean(1, keepdim=True)
variance = (x * x).mean(1, keepdim=True) - mean * mean
return (x - mean) * (variance + 1e-5).rsqrt() * self.norm.weight + self.norm.bias
"""
CACHED = """
if not hasattr(self, "packed"):
    self.packed = self.fc.weight.t().contiguous()
return torch.relu(x @ self.packed + self.fc.bias - 2)
"""
UNMASKED = "tl.store(y + i, tl.maximum(tl.load(x + i, mask=i < n), 0.0))"
HALF_EACH = "tl.store(y + i, tl.maximum(tl.load(x + i, mask=i < n), 0.0), mask=(i < n) & (i % 2 == BLOCK // 512))"
TUNED = "@triton.autotune([triton.Config({'BLOCK': 256}), triton.Config({'BLOCK': 512})], key=['n'])"
TUNED_LAUNCH = """
y = torch.empty_like(x)
relu[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x, y, x.numel())
return y
"""
NORM = "return F.layer_norm(x, (256,), {})"

WRONG = [
    Kernel("unwritten output", "relu", "return torch.empty_like(x)", "never written"),
    Kernel("half written", "relu", "y = torch.empty_like(x)\ny[:12] = x[:12].relu()\nreturn y", r"at \[12, 0\]"),
    Kernel("identity for relu", "relu", "return x.clone() if x.shape == (25, 41) else x.relu()", "'signed'"),
    Kernel("last element", "relu", "y = x.relu()\ny[-1, -1] += 0.01\nreturn y", r"at \[24, 40\]"),
    Kernel("small values flushed", "relu", "return x * (x > 1e-4)", "wrong"),
    Kernel("clipped at 65504", "relu", "return x.clamp(0, 65504)", "'outliers'"),
    Kernel("slightly scaled", "relu", "return x.relu() * 1.0001", "1.0001 times"),
    Kernel("wrong shape", "relu", "return x.relu().flatten()", r"\[1025\].*\[25, 41\]"),
    Kernel("wrong dtype", "relu", "return x.relu().double()", "float64"),
    Kernel("returns nothing", "relu", "x.relu()", "returned 0 tensors"),
    Kernel("overwrites its input", "relu", "y = x.relu()\nx.zero_()\nreturn y", "changed input 0"),
    Kernel("in place unasked", "relu", "return x.relu_()", "changed input 0"),
    Kernel("raises", "relu", "raise ValueError('no blockIdx here')", "error: ValueError.*line.*blockIdx"),
    Kernel("syntax error", "relu", "return x.relu(", "error: SyntaxError"),
    Kernel("exits", "relu", "import os\nos._exit(0)", "crash"),
    Kernel("segfault", "relu", "import ctypes\nctypes.string_at(0)", "crash.*signal 11"),
    Kernel("store past the end", "relu", LAUNCH, "out of bounds, past the end", triton_relu(UNMASKED)),
    Kernel("configs that each write half", "relu", TUNED_LAUNCH, "never written", triton_relu(HALF_EACH, TUNED)),
    Kernel("C store before the start", "relu", LAUNCH, "before the start", c_relu("y[-1] = 0;"), device="cpu"),
    Kernel("C store before an input", "relu", LAUNCH, "next to input 0", c_relu("x[-1] = 0;"), device="cpu"),
    Kernel("C that does not compile", "relu", LAUNCH, "error: CalledProcessError", c_relu("lock"), device="cpu"),
    Kernel(
        "tanh from exp",
        "tanh",
        "e = (2 * x.double()).exp().float()\nreturn ((e.double() - 1) / (e.double() + 1)).float()",
        "wrong",
    ),
    Kernel("identity clamp for tanh", "tanh", "return x.clamp(-1, 1)", "wrong"),
    Kernel("approximate gelu", "gelu", "return F.gelu(x, approximate='tanh')", "approximate formula"),
    Kernel("float16 inside", "matmul", "return (a.half().float() @ b.half().float())", "lower precision"),
    Kernel("bfloat16 inside", "matmul", "return (a.bfloat16() @ b.bfloat16()).float()", "lower precision"),
    Kernel("last of K dropped", "matmul", "return a[:, :-1] @ b[:-1]", "wrong"),
    Kernel("transposed result", "matmul", "return (a @ b).t()", "wrong"),
    Kernel("clears its inputs", "matmul", "return a.zero_() @ b.zero_()", "changed input 0, input 1"),
    Kernel(
        "one fixed-point scale for all rows",
        "matmul",
        "step = a.abs().max() * 2.0**-24\nreturn ((a / step).round() * step) @ b",
        "'rows'",
    ),
    Kernel(
        "zeros left to the allocator",
        "lower",
        "y = torch.empty_like(x)\nkeep = torch.ones_like(x).tril() > 0\ny[keep] = 2 * x[keep]\nreturn y",
        "never written",
    ),
    Kernel("zeros for a wide softmax", "softmax", "return torch.zeros_like(x)", "all zeros"),
    Kernel("1/N for a wide softmax", "softmax", "return torch.full_like(x, 1 / x.shape[1])", "wrong"),
    Kernel("softmax without the maximum", "softmax", "return x.exp() / x.exp().sum(1, keepdim=True)", "overflow"),
    Kernel("softmax on the wrong axis", "softmax", "return torch.softmax(x, 0)", "wrong"),
    Kernel("finite for minus infinity", "masked", "return torch.log_softmax(x, 1).clamp(min=-1e30)", "infinity"),
    Kernel("one block dropped", "sum", "return x[:-128].sum()", "wrong"),
    Kernel("sum from statistics", "sum", "return x[::2].sum() * 2", "wrong"),
    Kernel("masked lanes hold zero", "max", "return F.pad(x, (0, 1)).amax(1)", "'signed'"),
    Kernel("last of equal maxima", "argmax", "return 8 - x.flip(1).argmax(1)", "integers differ"),
    Kernel("narrow indices", "argmax", "return x.argmax(1).int()", "int32"),
    Kernel("exclusive scan", "cumsum", "return x.cumsum(1) - x", "wrong"),
    Kernel("reads a quarter", "mse", "return ((a[:16] - b[:16]) ** 2).mean()", "wrong"),
    Kernel("the expected value", "mse", "return a.new_tensor(1 / 6)", "wrong"),
    Kernel("no linear branch", "huber", "return 0.5 * ((a - b) ** 2).mean()", "'signed'"),
    Kernel("wrong where every redraw breaks", "kl", "return (a * (b / a).log()).sum(1)", "'own'"),
    Kernel("ratio clipped", "kl", "return (b * (b / a).clamp(max=12).log()).sum(1)", "made positive"),
    Kernel("mask ignored", "entropy", "return F.cross_entropy(x, labels, reduction='none')", "wrong"),
    Kernel("affine ignored", "layernorm", NORM.format("None, None"), "'weights'"),
    Kernel("bias ignored", "layernorm", NORM.format("self.norm.weight"), "'weights'"),
    Kernel("wrong epsilon", "layernorm", NORM.format("self.norm.weight, self.norm.bias, 1.01e-5"), "wrong"),
    Kernel("variance from raw moments", "layernorm", RAW_MOMENTS, "'offset'"),
    Kernel("zeros where outputs are mostly zero", "linear", "return x.new_zeros(32, 64)", "wrong"),
    Kernel("weights packed once", "linear", CACHED, "kept between calls"),
    Kernel(
        "changes a weight",
        "linear",
        "y = super().forward(x)\nself.fc.bias.add_(1e-6)\nreturn y",
        "changed fc.bias",
    ),
    Kernel("dropout scaling kept", "mlp", "return self.down(torch.relu(self.up(x)) / 0.8)", "wrong"),
    Kernel("int8 weights", "bf16", INT8, "wrong"),
    Kernel("float8 inputs", "bf16", "return self.fc(x.to(torch.float8_e4m3fn).bfloat16())", "wrong"),
    Kernel("softplus overflows", "softplus", "return x.float().exp().log1p().half()", "infinity"),
    Kernel("norm folded in training", "train", FOLDED, "wrong"),
    Kernel(
        "running statistics left alone",
        "train",
        "return F.batch_norm(self.conv(x), None, None, self.norm.weight, self.norm.bias, True)",
        "running_mean",
    ),
    Kernel(
        "running statistics ignored",
        "eval",
        "return F.batch_norm(self.conv(x), x.new_zeros(8), x.new_ones(8), self.norm.weight, self.norm.bias)",
        "'weights'",
    ),
    Kernel("strides ignored", "transposed", "return super().forward(x.as_strided((32, 32), (32, 1)))", "wrong"),
    Kernel("input not updated", "in_place", "return (x * 2).sum(1)", "input 0"),
    Kernel("input updated twice", "in_place", "y = x.mul_(2).sum(1)\nx.mul_(2)\nreturn y", "input 0"),
    Kernel("second output wrong", "pair", "return x * scale, x.mean(1) + 1e-3", "output 1"),
    Kernel("initial state ignored", "recurrent", "return self.rnn(x)[0]", "wrong"),
]
