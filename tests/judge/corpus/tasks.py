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

    @property
    def source(self):
        model = f"class Model(nn.Module):\n{methods(self.init, self.arguments, self.forward)}"
        inputs = f"def get_inputs():\n    return [{self.inputs}]\n\ndef get_init_inputs():\n    return []\n"
        return f"{HEADER}\n{model}\n{inputs}"

    def task(self, name="op"):
        return Task(name=name, source=self.source, dtype=self.dtype, mode=self.mode)


CONV_NORM = "self.conv = nn.Conv2d(3, 8, 3)\nself.norm = nn.BatchNorm2d(8)"
CAUSAL = "torch.rand(33, 33).masked_fill(torch.ones(33, 33, dtype=torch.bool).triu(1), -math.inf)"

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
