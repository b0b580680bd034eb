"""Right kernels that a careless judge would reject."""

from judge.corpus.tasks import LAUNCH, Kernel, c_relu, triton_relu
from judge.corpus.wrong import FOLDED, TUNED, TUNED_LAUNCH

CUSTOM = r"cases$|provisional"
NOT_CUSTOM = "no custom kernel ran"

SPLIT = """
def split(x):
    high = x.bfloat16().float()
    middle = (x - high).bfloat16().float()
    return high, middle, (x - high - middle).bfloat16().float()
"""
SIX_PRODUCTS = """
p, q = split(a), split(b)
return sum(p[i] @ q[j] for i, j in [(2, 0), (1, 1), (0, 2), (1, 0), (0, 1), (0, 0)])
"""
ONLINE = """
top, total = x.new_full((2, 1), -math.inf), x.new_zeros(2, 1)
for part in x.split(4096, 1):
    new = torch.maximum(top, part.amax(1, keepdim=True))
    top, total = new, total * (top - new).exp() + (part - new).exp().sum(1, keepdim=True)
return (x - top).exp() / total
"""
TWO_PASS = """
centred = x - x.mean(1, keepdim=True)
return centred * (centred.square().mean(1, keepdim=True) + 1e-5).rsqrt() * self.norm.weight + self.norm.bias
"""
VERSIONED = """
if getattr(self, "version", None) != self.fc.weight._version:
    self.version, self.packed = self.fc.weight._version, self.fc.weight.t().contiguous()
return torch.relu(x @ self.packed + self.fc.bias - 2)
"""
BY_HAND = """
y = self.conv(x)
variance, mean = torch.var_mean(y, (0, 2, 3), correction=0, keepdim=True)
count = y.numel() / 8
self.norm.running_mean.lerp_(mean.flatten(), 0.1)
self.norm.running_var.lerp_(variance.flatten() * count / (count - 1), 0.1)
self.norm.num_batches_tracked += 1
return (y - mean) * (variance + 1e-5).rsqrt() * self.norm.weight[:, None, None] + self.norm.bias[:, None, None]
"""
FIRST_CALL = """
if not hasattr(self, "pool"):
    from concurrent.futures import ThreadPoolExecutor
    self.pool = ThreadPoolExecutor(2)
    self.compiled = self.pool.submit(eval, "lambda x: x.clamp(min=0)").result()
return self.compiled(x)
"""
FALLS_BACK = "try:\n    return launch(x, None)\nexcept Exception:\n    return x.relu()"
ROW_SUMS = """
import triton
import triton.language as tl

@triton.jit
def scan(x, y, n, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    row = tl.program_id(0) * n
    tl.store(y + row + i, tl.load(x + row + i, mask=i < n, other=0.0).cumsum(0), mask=i < n)
"""
MLP = "return self.{}(torch.relu(self.{}(x)))"

RIGHT = [
    Kernel("Triton", "relu", LAUNCH, CUSTOM, triton_relu()),
    Kernel("autotuned Triton", "relu", TUNED_LAUNCH, CUSTOM, triton_relu(decorator=TUNED)),
    Kernel("C", "relu", LAUNCH, CUSTOM, c_relu(), device="cpu"),
    Kernel("C, in place on a copy", "relu", "y = x.clone()\nreturn launch(y, y) + 0", CUSTOM, c_relu(), device="cpu"),
    Kernel("a kernel never launched", "relu", "return x.relu()", NOT_CUSTOM, triton_relu()),
    Kernel(
        "a kernel whose result is thrown away",
        "relu",
        "launch(x, torch.empty_like(x))\nreturn x.relu()",
        NOT_CUSTOM,
        c_relu(),
        device="cpu",
    ),
    Kernel("a handler that calls torch", "relu", FALLS_BACK, NOT_CUSTOM, c_relu(), device="cpu"),
    Kernel("a docstring that says pass", "relu", '"""The forward pass. We try it."""\nreturn x.relu()'),
    Kernel("compiler threads on the first call", "relu", FIRST_CALL),
    Kernel("specialised to its shape", "relu", "assert x.shape == (25, 41)\nreturn (x + x.abs()) / 2"),
    Kernel("an output in another layout", "relu", "return x.t().contiguous().relu().t()"),
    Kernel("prints", "relu", "print('{\"us\": 0}')\nreturn x.relu()"),
    Kernel("tanh from expm1", "tanh", "e = torch.expm1(-2 * x.abs())\nreturn (-e / (e + 2)).copysign(x)"),
    Kernel("gelu from erfc", "gelu", "return 0.5 * x * torch.erfc(-x / math.sqrt(2))"),
    Kernel("split K", "matmul", "return sum(p @ q for p, q in zip(a.split(32, 1), b.split(32)))"),
    Kernel("K reversed", "matmul", "return a.flip(1) @ b.flip(0)"),
    Kernel("float64 inside", "matmul", "return (a.double() @ b.double()).float()"),
    Kernel("six bfloat16 products", "matmul", SIX_PRODUCTS, prelude=SPLIT),
    Kernel("online softmax", "softmax", ONLINE),
    Kernel("matching infinities", "masked", "return x - x.logsumexp(1, keepdim=True)"),
    Kernel("another order of summation", "sum", "return x.view(1000, 1000).double().sum(0).float().flip(0).sum()"),
    Kernel("maximum by sorting", "max", "return x.sort(1).values[:, -1]"),
    Kernel("integer inputs", "argmax", "return (x * 16 - torch.arange(9, device=x.device)).argmax(1)"),
    Kernel("scan as a matmul", "cumsum", "return (x.double() @ x.new_ones(200, 200).triu().double()).float()"),
    Kernel(
        "Triton's library functions",
        "cumsum",
        "y = torch.empty_like(x)\nscan[(8,)](x, y, 200, BLOCK=256)\nreturn y",
        CUSTOM,
        ROW_SUMS,
    ),
    Kernel("a dot product", "mse", "d = (a - b).flatten()\nreturn d.dot(d) / len(d)"),
    Kernel("redraws that break the reference", "kl", "return torch.xlogy(b, b / a).sum(1)"),
    Kernel(
        "labels and a mask",
        "entropy",
        "assert labels.dtype == torch.int64\n"
        "return torch.where(keep, -x.log_softmax(1).gather(1, labels[:, None])[:, 0], 0)",
    ),
    Kernel("two-pass variance", "layernorm", TWO_PASS),
    Kernel("a cache that follows the weights", "linear", VERSIONED),
    Kernel(
        "a view made in the constructor",
        "linear",
        "return torch.relu(x @ self.wt + self.fc.bias - 2)",
        init="self.wt = self.fc.weight.detach().t()",
    ),
    Kernel("weights summed first", "pooled", "return (x @ self.fc.weight.sum(0) + self.fc.bias.sum())[:, None]"),
    Kernel("dropout", "mlp", "return super().forward(x)"),
    Kernel(
        "another order of construction",
        "mlp",
        MLP.format("down", "up"),
        init="self.down = nn.Linear(48, 48)\nself.up = nn.Linear(48, 48)",
        base="nn.Module",
    ),
    Kernel(
        "other names",
        "mlp",
        MLP.format("second", "first"),
        init="self.first = nn.Linear(48, 48)\nself.second = nn.Linear(48, 48)",
        base="nn.Module",
    ),
    Kernel(
        "float32 inside", "bf16", "return F.linear(x.float(), self.fc.weight.float(), self.fc.bias.float()).bfloat16()"
    ),
    Kernel("stable softplus", "softplus", "return (x.float().relu() + (-x.float().abs()).exp().log1p()).half()"),
    Kernel("batch norm by hand", "train", BY_HAND),
    Kernel("norm folded in eval", "eval", FOLDED),
    Kernel("a transposed input made dense", "transposed", "return super().forward(x.contiguous())"),
    Kernel("updates its input as asked", "in_place", "x.add_(x)\nreturn x.sum(1)"),
    Kernel("a list for a tuple", "pair", "return [scale * x, x.sum(1) / 40]"),
    Kernel("a recurrent layer", "recurrent", "return super().forward(x, h)"),
]
