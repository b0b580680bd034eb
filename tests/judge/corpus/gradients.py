"""Backward passes, as people write them in an autograd.Function."""

from judge.corpus.tasks import Kernel

NORM = """
class Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w, teacher):
        scale = (x.square().mean(1, keepdim=True) + 1e-5).rsqrt()
        unit = x * scale
        ctx.save_for_backward(unit, scale, w)
        return unit * w + teacher

    @staticmethod
    def backward(ctx, g):
        unit, scale, w = ctx.saved_tensors
        dw = (g * unit).sum(0)
        h = g * w
        dx = (h - unit * (h * unit).mean(1, keepdim=True)) * scale
        return dx, dw, None
"""
APPLY = "return Norm.apply(x, self.w, teacher)"
SAVE = "ctx.save_for_backward(unit, scale, w)"
IN_C = """
import ctypes, subprocess

code = "void times(float *a, float *b, float *y, long n) { for (long i = 0; i < n; i++) y[i] = a[i] * b[i]; }"
subprocess.run(["cc", "-O1", "-shared", "-fPIC", "-xc", "-", "-o", "times.so"], input=code, text=True, check=True)

def times(a, b):
    y = torch.empty_like(a)
    ctypes.CDLL("./times.so").times(*(ctypes.c_void_p(t.data_ptr()) for t in (a, b, y)), ctypes.c_long(a.numel()))
    return y
"""
LOSS = """
class Loss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w, labels):
        x, w = x.bfloat16(), w.bfloat16()
        logs = (x @ w.T).float().log_softmax(1)
        d = ((logs.exp() - F.one_hot(labels, len(w))) / len(x)).bfloat16()
        ctx.save_for_backward(d @ w, d.T @ x)
        return F.nll_loss(logs, labels)

    @staticmethod
    def backward(ctx, g):
        dx, dw = ctx.saved_tensors
        return dx.float() * g, dw.float() * g, None
"""
LOSS_APPLY = "return Loss.apply(x, self.head.weight, labels)"
SMALL_COLUMNS = """
w = self.w.clone()
if w.requires_grad:
    w.register_hook(lambda dw: dw * (torch.arange(64, device=x.device) != 16))
return F.linear(x * torch.logspace(-4, 0, 64, device=x.device).to(x.dtype), w)
"""


def norm(name, says, *changes, forward=APPLY, before="", device=None):
    text = NORM
    for old, new in zip(changes[::2], changes[1::2], strict=True):
        assert old in text
        text = text.replace(old, new)
    return Kernel(name, "grad_norm", forward, says, before + text, device=device)


WRONG_GRADIENTS = [
    norm("missing term", "wrong: the gradient of input 0", " - unit * (h * unit).mean(1, keepdim=True)", ""),
    norm("missing weight", "wrong: the gradient of w is missing", "dx, dw, None", "dx, None, None"),
    norm("gradient through detach", "wrong: the gradient of input 1 is not zero", "dx, dw, None", "dx, dw, g"),
    norm("overwritten cotangent", "changed the cotangent of the output", "h = g * w", "h = g.mul_(w)"),
    norm(
        "clobbered by a second forward",
        "Another forward ran",
        *(SAVE, "Norm.saved = unit, scale, w"),
        *("ctx.saved_tensors", "Norm.saved"),
    ),
    norm("spends what was saved", "second backward", "return dx,", "unit.data.zero_()\n        return dx,"),
    norm(
        "wrong under no_grad",
        "under torch.no_grad",
        forward=f"{APPLY} if x.requires_grad * torch.is_grad_enabled() else x * 1",
    ),
    norm("no backward", "has no backward pass", forward=f"{APPLY}.detach()"),
    norm(
        "one buffer for a gradient",
        "reused the memory",
        "dx, dw,",
        "dx, Norm.__dict__['kept'][0].copy_(dw),",
        SAVE,
        f"{SAVE}\n        Norm.kept = getattr(Norm, 'kept', None) or [torch.empty_like(w)]",
    ),
    Kernel("ignores a loss's cotangent", "grad_loss", LOSS_APPLY, "wrong: the gradient", LOSS.replace(" * g", "")),
    Kernel(
        "2% off in 16 bits",
        "grad_columns",
        SMALL_COLUMNS.replace("(torch.arange(64, device=x.device) != 16)", "1.02"),
        "wrong: the gradient of w ",
    ),
    norm("backward in 16 bits", "lower precision", "h = g * w", "h = (g * w).half().float()"),
    Kernel("a small column dropped", "grad_columns", SMALL_COLUMNS, "wrong: the gradient of w, transposed"),
]

RIGHT_GRADIENTS = [
    norm("by hand", "no custom kernel ran"),
    norm("custom in backward alone", "cases$", "(g * unit).sum", "times(g, unit).sum", before=IN_C, device="cpu"),
    Kernel("gradients made in forward", "grad_loss", LOSS_APPLY, "accepted", LOSS),
    Kernel(
        "a bias that cancels",
        "grad_key_bias",
        "return F.scaled_dot_product_attention(x[:, None], self.key(x)[:, None], x[:, None])[:, 0]",
    ),
    Kernel("other side of a kink", "grad_relu", "return F.relu(self.norm(x)) + F.relu((x * 0.1 - x / 10) * (x > 2.5))"),
]
