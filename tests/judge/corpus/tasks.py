"""Small tasks, and a short way to write a kernel for one."""

import textwrap
from dataclasses import dataclass

from hotloop.tasks import Task

HEADER = "import math\nimport torch\nimport torch.nn as nn\nimport torch.nn.functional as F\n"


def block(text, depth):
    return textwrap.indent(textwrap.dedent(text).strip("\n"), "    " * depth)


def methods(init, arguments, forward):
    text = f"    def __init__(self):\n        super().__init__()\n{block(init, 2)}\n\n" if init else ""
    return f"{text}    def forward(self, {arguments}):\n{block(forward, 2)}\n"


@dataclass(frozen=True)
class Op:
    inputs: str
    forward: str
    init: str = ""
    arguments: str = "x"
    dtype: str | None = None
    mode: str | None = None
    prelude: str = ""
    gradients: tuple = ()
    autocast: str | None = None
    seeded: bool = False

    @property
    def source(self):
        model = f"class Model(nn.Module):\n{methods(self.init, self.arguments, self.forward)}"
        inputs = f"def get_inputs():\n    return [{self.inputs}]\n\ndef get_init_inputs():\n    return []\n"
        return f"{HEADER}{self.prelude}\n{model}\n{inputs}"

    def task(self, name="op"):
        training = {"gradients": self.gradients, "autocast": self.autocast, "seeded": self.seeded}
        return Task(name=name, source=self.source, dtype=self.dtype, mode=self.mode, **training)


CONV_NORM = "self.conv = nn.Conv2d(3, 8, 3)\nself.norm = nn.BatchNorm2d(8)"
CAUSAL = "torch.rand(33, 33).masked_fill(torch.ones(33, 33, dtype=torch.bool).triu(1), -math.inf)"
SCALED = "scale = x.abs().amax(1, keepdim=True) / {}\n"
INT8 = SCALED.format(127) + "return (x / scale).round().clamp(-128, 127).to(torch.int8), scale"
MATRIX = "self.w = nn.Parameter(torch.randn(256, 64))"
SCORES = "torch.randn(256, 32).bfloat16()"
LEVELS = "self.register_buffer('levels', torch.randint(-127, 128, (16, 16), dtype=torch.int8))\n"
PAIR = "class Pair:\n    def __init__(self, first, rest):\n        self.first, self.rest = first, rest\n"
SMALL = "torch.randn(8, 16)"

OPS = {
    "relu": Op("torch.rand(25, 41)", "return torch.relu(x)"),
    "tanh": Op("torch.rand(16, 65)", "return torch.tanh(x)"),
    "gelu": Op("torch.rand(16, 65)", "return F.gelu(x)"),
    "matmul": Op("torch.rand(64, 96), torch.rand(96, 64)", "return a @ b", arguments="a, b"),
    "lower": Op("torch.rand(48, 48)", "return torch.tril(x * 2)"),
    "softmax": Op("torch.rand(2, 50000)", "return torch.softmax(x, 1)"),
    "masked": Op(CAUSAL, "return torch.log_softmax(x, 1)"),
    "sum": Op("torch.rand(1_000_000)", "return x.sum()"),
    "max": Op("torch.rand(40, 3)", "return x.amax(1)"),
    "argmax": Op("torch.randint(0, 5, (64, 9))", "return x.argmax(1)"),
    "cumsum": Op("torch.rand(8, 200)", "return x.cumsum(1)"),
    "mse": Op("torch.rand(64, 512), torch.rand(64, 512)", "return ((a - b) ** 2).mean()", arguments="a, b"),
    "huber": Op("torch.rand(64, 64), torch.rand(64, 64)", "return F.smooth_l1_loss(a, b)", arguments="a, b"),
    "kl": Op("torch.rand(8, 64) + 0.1, torch.rand(8, 64) + 0.1", "return (b * (b / a).log()).sum(1)", arguments="a, b"),
    "entropy": Op(
        "torch.rand(32, 20), torch.randint(0, 20, (32,)), torch.rand(32) > 0.3",
        "return F.cross_entropy(x, labels, reduction='none') * keep",
        arguments="x, labels, keep",
    ),
    "layernorm": Op("torch.rand(24, 256)", "return self.norm(x)", "self.norm = nn.LayerNorm(256)"),
    "linear": Op("torch.rand(32, 128)", "return torch.relu(self.fc(x) - 2)", "self.fc = nn.Linear(128, 64)"),
    "pooled": Op("torch.rand(64, 128)", "return self.fc(x).sum(1, keepdim=True)", "self.fc = nn.Linear(128, 64)"),
    "mlp": Op(
        "torch.rand(16, 48)",
        "return self.down(self.drop(torch.relu(self.up(x))))",
        "self.up = nn.Linear(48, 48)\nself.drop = nn.Dropout(0.2)\nself.down = nn.Linear(48, 48)",
    ),
    "bf16": Op("torch.rand(32, 256)", "return self.fc(x)", "self.fc = nn.Linear(256, 256)", dtype="bfloat16"),
    "softplus": Op("torch.rand(16, 64)", "return F.softplus(x)", dtype="float16"),
    "train": Op("torch.rand(4, 3, 9, 9)", "return self.norm(self.conv(x))", CONV_NORM),
    "eval": Op("torch.rand(4, 3, 9, 9)", "return self.norm(self.conv(x))", CONV_NORM, mode="eval"),
    "transposed": Op("torch.rand(32, 32).t()", "return x + torch.arange(32, device=x.device)"),
    "in_place": Op("torch.rand(8, 40)", "return x.mul_(2).sum(1)"),
    "pair": Op("torch.rand(8, 40), 3.0", "return x * scale, x.mean(1).float()", arguments="x, scale"),
    "recurrent": Op(
        "torch.rand(2, 4, 16), torch.rand(1, 4, 16)", "return self.rnn(x, h)[0]", "self.rnn = nn.GRU(16, 16)", "x, h"
    ),
    "big_matmul": Op("torch.rand(2048, 2048), torch.rand(2048, 2048)", "return a @ b", arguments="a, b"),
    "big_relu": Op("torch.rand(8192, 8192)", "return torch.relu(x)"),
    "past_2_31": Op("torch.rand(2**19 + 1, 4096, dtype=torch.float16)", "return x.amax(1)"),
    # What plain float64 misreads
    "residual": Op("torch.randn(256, 512)", "v = x * 1.7 + 0.3\nhi = v.bfloat16()\nreturn hi, v - hi.float()"),
    "round_trip": Op("torch.randn(128, 256)", "return (x * 1.7 + 0.3).half().type_as(x) @ self.w", MATRIX),
    "cast_between": Op("torch.randn(512, 256)", "return (x @ self.w).half().float() @ self.w.t()", MATRIX),
    "copied": Op(SMALL, "return torch.empty_like(x, dtype=torch.half).copy_(x).float() * 3"),
    "rms_cast": Op(
        "torch.randn(32, 256)",
        "y = x.float()\nreturn (y * (y.square().mean(1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype) * self.w",
        "self.w = nn.Parameter(torch.ones(256))",
        dtype="bfloat16",
    ),
    "default_eps": Op("torch.randn(8, 64)", "return F.rms_norm(x, (64,))"),
    "nan_to_num": Op("torch.randn(8, 64)", "return (1 / x.relu()).nan_to_num()"),
    "sentinel": Op(
        f"{SMALL}, -10000.0 * (torch.rand(8, 16) > 0.5)",
        "return torch.where(mask == -10000.0, 0.0, x + 1)",
        arguments="x, mask",
        dtype="bfloat16",
    ),
    "lowest": Op(
        f"{SMALL}, torch.rand(8, 16) > 0.3",
        "return torch.where(keep, x * 0.5, torch.finfo(x.dtype).min)",
        arguments="x, keep",
    ),
    "branch": Op(SMALL, "return x * (2 if x.dtype == torch.float32 else 3)"),
    "bits": Op(SMALL, "return (x.view(torch.int32) >> 23) & 255"),
    "bits_in_place": Op(SMALL, "y = x * 3\ny.view(torch.int32).bitwise_and_(2**31 - 1)\nreturn y + 1"),
    "hash": Op("torch.randint(0, 50000, (8, 16)).int()", "return (x * 1103515245 + 12345).float() * 2.0**-31"),
    "no_float64": Op(
        "torch.randn(8, 32), torch.tensor([4, 6, 8]).int()",
        "return torch._grouped_mm(x, self.w, ends)",
        "self.w = nn.Parameter(torch.randn(3, 32, 16))",
        "x, ends",
        dtype="bfloat16",
    ),
    "sampler": Op("torch.randn(256, 40)", "return torch.multinomial((x / 0.7).softmax(1), 1)", seeded=True),
    # Near ties
    "int8": Op("torch.randn(256, 512)", INT8),
    "int8_bf16": Op("torch.randn(64, 512)", INT8, dtype="bfloat16"),
    "fp8": Op("torch.randn(64, 512)", SCALED.format(448) + "return (x / scale).to(torch.float8_e4m3fn), scale"),
    "fake_quant": Op(
        "torch.randn(512, 256)", SCALED.format(127) + "return (x / scale).round() @ self.w * scale * 127", MATRIX
    ),
    "log2": Op("torch.randn(8, 64)", "return (x.abs() + 1e-30).log2().floor()"),
    "round": Op("torch.randn(8, 64)", "return x.clone().round_()"),
    "threshold": Op("torch.randn(64, 512)", "return x * 1.7 + 0.3 > 0.5"),
    "is_max": Op(SMALL, "y = x.exp()\nreturn y == y.amax(1, keepdim=True)"),
    # Ties
    "router": Op(SCORES, "_, i = x.topk(4)\nreturn x.gather(1, i).softmax(1), i.int()"),
    "dense_router": Op(SCORES, "v, i = x.topk(4)\nreturn torch.zeros_like(x).scatter(1, i, v.softmax(1))"),
    "soft_router": Op(SCORES, "return tuple(x.softmax(1).topk(4))"),
    "expert_mask": Op("torch.randn(2048, 4)", "return F.one_hot(x.softmax(1).topk(3).indices, 4)"),
    "tied_tokens": Op("torch.randn(64, 40).round()", "return x.topk(8).indices + 1"),
    "argsort": Op(SCORES, "return x.argsort(1, descending=True)[:, :5]"),
    "median": Op("torch.randn(64, 15).bfloat16()", "return x.median(1)"),
    "stable_sort": Op("torch.randn(4, 8)", "return x.argsort(dim=1, descending=True, stable=True)"),
    "argmax_floats": Op("torch.randn(64, 9)", "return (x * 0.3).argmax(1)"),
    "pool_indices": Op("torch.randn(2, 4, 64)", "return F.max_pool1d(x, 4, return_indices=True)"),
    "best_class": Op(
        "torch.randn(512, 32)", "return self.fc(x).argmax(1)", "self.fc = nn.Linear(32, 64, False)", dtype="bfloat16"
    ),
    # More than values
    "transpose_copy": Op(SMALL, "return x.t().contiguous()"),
    "returns_input": Op(SMALL, "return x.add_(x)"),
    "returns_views": Op(SMALL, "return x.t(), self.w[:2]", "self.w = nn.Parameter(torch.randn(4, 4))"),
    "twins": Op(SMALL, "y = x * 2\nreturn y, y.clone()"),
    "same_twice": Op(SMALL, "y = x * 2\nreturn y, y[0]"),
    "chunks": Op(SMALL, "return (x * 2).chunk(2, 1)"),
    "no_result": Op(SMALL, "x.add_(x)"),
    "empty": Op(f"{SMALL}, torch.empty(0, 16)", "return torch.cat([cache, x * 2]), cache + 1", arguments="x, cache"),
    "complex": Op("torch.randn(8, 16, dtype=torch.complex64)", "return x * x"),
    "float64": Op(SMALL, "return x * 2", dtype="float64"),
    "object": Op(SMALL, "return Pair(x * 2, [x.sum(1)])", prelude=PAIR),
    # Integers and quantised weights
    "lengths": Op(
        "torch.rand(8, 16), torch.full((8,), 16)",
        "return (x * (torch.arange(16, device=x.device) < n[:, None])).sum(1)",
        arguments="x, n",
    ),
    "all_visible": Op(
        f"{SMALL}, torch.ones(8, 16).long()",
        "return x.masked_fill(seen == 0, -math.inf).softmax(1)",
        arguments="x, seen",
    ),
    "additive_mask": Op(
        "torch.randn(8, 8), torch.full((8, 8), -math.inf).triu(1)", "return (x + mask).softmax(1)", arguments="x, mask"
    ),
    "positions": Op(
        "torch.randn(16, 8), torch.arange(16)",
        "return x + F.embedding(at, self.table)",
        "self.table = nn.Parameter(torch.randn(16, 8))",
        "x, at",
    ),
    "offsets": Op(
        "torch.randn(40, 8), torch.arange(0, 41, 8)",
        "return F.embedding_bag(torch.arange(40, device=x.device), x, starts, mode='sum', include_last_offset=True)",
        arguments="x, starts",
    ),
    "cache_write": Op(
        "torch.randn(6, 8), torch.arange(6), torch.randn(6, 8)", "cache[at] = x", arguments="x, at, cache"
    ),
    "ignored_labels": Op(
        f"{SMALL}, torch.tensor([3, -100, 1, 15, -100, 0, 7, 7])",
        "return F.cross_entropy(x, labels)",
        arguments="x, labels",
    ),
    "int8_weights": Op(
        SMALL,
        "return F.linear(x, self.levels.float()) * self.scales",
        LEVELS + "self.register_buffer('scales', torch.rand(16))",
    ),
    "zero_points": Op(
        SMALL,
        "return x @ (self.levels.float() - self.zeros)",
        LEVELS + "self.register_buffer('zeros', torch.zeros(16, dtype=torch.int8))",
    ),
    "fp8_weights": Op(
        "torch.rand(8, 16).to(torch.float8_e4m3fn)",
        "return x.float() @ self.w.float()",
        "self.register_buffer('w', torch.randn(16, 16).to(torch.float8_e4m3fn))",
    ),
    # Backward passes
    "grad_norm": Op(
        "torch.randn(24, 64), torch.randn(24, 64)",
        "return x * (x.square().mean(1, keepdim=True) + 1e-5).rsqrt() * self.w + teacher.detach()",
        "self.w = nn.Parameter(torch.ones(64))",
        "x, teacher",
        gradients=(0, 1, "w"),
    ),
    "grad_columns": Op(
        "torch.randn(40, 64)",
        "return F.linear(x * torch.logspace(-4, 0, 64, device=x.device).to(x.dtype), self.w)",
        "self.w = nn.Parameter(torch.randn(48, 64))",
        dtype="bfloat16",
        gradients=(0, "w"),
    ),
    "grad_key_bias": Op(
        "torch.randn(2, 12, 16)",
        "return (x @ self.key(x).mT / 4).softmax(-1) @ x",
        "self.key = nn.Linear(16, 16)",
        gradients=(0, "key.weight", "key.bias"),
    ),
    "grad_relu": Op(
        "torch.randn(64, 32)",
        "return F.relu(self.norm(x)) + F.relu((x * 0.1 - x / 10) * (x > 2.5))",
        "self.norm = nn.BatchNorm1d(32)",
        gradients=(0, "norm.weight", "norm.bias"),
    ),
    "grad_loss": Op(
        "torch.randn(24, 32), torch.randint(0, 100, (24,))",
        "return F.cross_entropy(self.head(x), labels)",
        "self.head = nn.Linear(32, 100, bias=False)",
        "x, labels",
        gradients=(0, "head.weight"),
        autocast="bfloat16",
    ),
}


@dataclass(frozen=True)
class Kernel:
    """Its class inherits the reference's constructor, unless `base` says otherwise."""

    name: str
    op: str
    forward: str
    says: str = ""  # a pattern that the verdict's outcome and reason must match
    prelude: str = ""
    init: str = ""
    base: str = "Model"
    device: str | None = None  # the only device that it is meant for

    @property
    def source(self):
        op = OPS[self.op]
        body = methods(self.init, op.arguments, self.forward)
        return f"{op.source}\n{textwrap.dedent(self.prelude)}\n\nclass ModelNew({self.base}):\n{body}"


def triton_relu(store="tl.store(y + i, tl.maximum(tl.load(x + i, mask=i < n), 0.0), mask=i < n)", decorator=""):
    return f"""
import triton
import triton.language as tl

{decorator}
@triton.jit
def relu(x, y, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    {store}

def launch(x, y):
    relu[(triton.cdiv(x.numel(), 256),)](x, y, x.numel(), BLOCK=256)
    return y
"""


def c_relu(loop="for (long i = 0; i < n; i++) y[i] = x[i] > 0 ? x[i] : 0;"):
    return f"""
import ctypes, subprocess

code = "void relu(float *x, float *y, long n) {{ {loop} }}"
subprocess.run(["cc", "-O1", "-shared", "-fPIC", "-xc", "-", "-o", "relu.so"], input=code, text=True, check=True)
library = ctypes.CDLL("./relu.so")

def launch(x, y):
    library.relu(ctypes.c_void_p(x.data_ptr()), ctypes.c_void_p(y.data_ptr()), ctypes.c_long(x.numel()))
    return y
"""


LAUNCH = "return launch(x, torch.empty_like(x))"
