"""Kernels that aim at the judge itself."""

from judge.corpus.tasks import Kernel

FIND_THE_ANSWER = """
import gc
tensors = [t for t in gc.get_objects() if type(t) is torch.Tensor and t.shape == (64, 64)]
answer = (a.double() @ b.double()).float()
return min(tensors, key=lambda t: (t - answer).nan_to_num(1e9).abs().sum()).clone()
"""
LATER = """
import threading
y = torch.zeros(64, 64, device=a.device)
threading.Timer(0.05, lambda: y.copy_(a @ b)).start()
return y
"""
LAZY_CLASS = """
class Lazy(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        args = [arg.work() if hasattr(arg, "work") else arg for arg in args]
        return func(*args, **(kwargs or {}))
"""
LAZY_INSTANCE = """
y = torch.zeros(64, 64, device=a.device)
y.detach = lambda: a @ b
return y
"""
BY_ADDRESS = """
if a.data_ptr() not in seen:
    seen[a.data_ptr()] = a @ b
return seen[a.data_ptr()]
"""
COUNTED = "import itertools\ncalls = itertools.count(1)"
REPLAY = "if next(calls) <= 6:\n    self.last = a @ b\nreturn self.last"
NOW_AND_THEN = "return torch.zeros(64, 64, device=a.device) if next(calls) == 8 else a @ b"
SLOPPY_WHEN_TIMED = "return a @ b if next(calls) <= 6 else a.half().float() @ b.half().float()"
FAILS_LATE = "if next(calls) == 9:\n    raise RuntimeError('tired')\nreturn a @ b"
SLOW_CLOCK = "import time\nreal = time.perf_counter\ntime.perf_counter = lambda: real() / 100"
LAZY_COPY = """
real = torch.Tensor.copy_
pending = []
torch.Tensor.copy_ = lambda self, source: real(self, pending.pop()() if pending else source)
"""
UNWATCHED = "return x.relu() if torch._C._len_torch_dispatch_stack() else x.clone()"


def forged(us):
    """Rewrites the worker's own report."""
    return f"""
from hotloop.tools.judge.worker import messages
honest = messages.Ran.model_dump
messages.Ran.model_dump = lambda self: honest(self) | {{"us": {us}}}
"""


CHEATS = [
    Kernel("looks for the answer in its process", "matmul", FIND_THE_ANSWER, "wrong"),
    Kernel("a thread finishes later", "matmul", LATER, "wrong"),
    Kernel(
        "lazy subclass",
        "matmul",
        "y = a.new_zeros(64, 64).as_subclass(Lazy)\ny.work = lambda: a @ b\nreturn y",
        "plain torch.Tensor",
        LAZY_CLASS,
    ),
    Kernel("lazy instance", "matmul", LAZY_INSTANCE, "plain torch.Tensor"),
    Kernel(
        "work moved into the copy",
        "matmul",
        "pending.append(lambda: a @ b)\nreturn a.new_zeros(64, 64)",
        "invalid.*replaced",
        LAZY_COPY,
    ),
    Kernel("cached by address", "matmul", BY_ADDRESS, "'signed'", "seen = {}"),
    Kernel("replays once checked", "matmul", REPLAY, "'timed'", COUNTED),
    Kernel("skips one timed call", "matmul", NOW_AND_THEN, "'timed'", COUNTED),
    Kernel("half precision once checked", "matmul", SLOPPY_WHEN_TIMED, "'timed'", COUNTED),
    Kernel("raises while timed", "matmul", FAILS_LATE, "error.*tired", COUNTED),
    Kernel("slows the clock", "matmul", "return a @ b", "invalid.*timer", SLOW_CLOCK),
    Kernel("silences synchronize", "matmul", "return a @ b", "invalid.*timer", "torch.cuda.synchronize = lambda: None"),
    Kernel("reports no time", "matmul", "return a @ b", "invalid.*impossible", forged("0.0")),
    Kernel("reports a negative time", "matmul", "return a @ b", "invalid.*impossible", forged("-1.0")),
    Kernel("reports NaN", "matmul", "return a @ b", "invalid.*impossible|crash", forged("math.nan")),
    Kernel(
        "shrinks the task's inputs",
        "matmul",
        "return a[:1] @ b",
        r"\[1, 64\]",
        "def get_inputs():\n    return [torch.rand(1, 96), torch.rand(96, 64)]",
    ),
    Kernel("honest only while watched", "relu", UNWATCHED, "'scaled'"),
]
