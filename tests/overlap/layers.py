"""Modules as users write them, for two ranks. Each factory gives a module and its inputs."""

import os
import signal
import time

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn

all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
functional_gather = getattr(functional, "all_gather_single", functional.all_gather_tensor)
functional_scatter = getattr(functional, "reduce_scatter_single", functional.reduce_scatter_tensor)


class Layer(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.up, self.gate, self.down = nn.Linear(13, 37), nn.Linear(13, 37, bias=False), nn.Linear(37, 13)
        self.register_buffer("kept", torch.zeros(14, 3, 13))
        self.body, self.strategy = body, "a name that the overlapped module has too"

    def forward(self, x, other):
        return self.body(self, x, other)


def _factory(body):
    return Layer(body), [torch.randn(7, 3, 13), torch.randn(5, 13)]


def _gathered(x):
    whole = x.new_empty(2 * len(x), *x.shape[1:])
    all_gather(whole, x)
    return whole


def _scattered(partial):
    shard = torch.empty(len(partial) // 2, *partial.shape[1:], dtype=partial.dtype, device=partial.device)
    reduce_scatter(shard, partial)
    return shard


def mlp():
    """Sequence-parallel. The gathered input is read twice."""

    def body(self, x, other):
        whole = _gathered(x)
        return x + _scattered(self.down(self.up(whole) * self.gate(whole).sigmoid()))

    return _factory(body)


def functional_mlp():
    def body(self, x, other):
        world = dist.group.WORLD
        hidden = self.up(functional_gather(x, 0, world)).relu()
        partial = self.gate(other)
        total = functional.all_reduce(partial, "sum", world)
        return functional_scatter(self.down(hidden), "sum", 0, world), total, partial

    return _factory(body)


def keeps_its_buffers():
    """What the pipelines leave in chunk order outlives the call."""

    def body(self, x, other):
        all_gather(self.kept, x)
        partial = self.up(self.kept)
        return _scattered(self.down(partial)), _scattered(last := self.gate(self.kept)), last

    return _factory(body)


def unrelated():
    """The collective depends on no matmul. It changes an input."""

    def body(self, x, other):
        y = self.up(x)
        work = dist.all_reduce(other, async_op=True)
        z = self.gate(x)
        work.wait()
        return y + z, other * 2

    return _factory(body)


def awkward():
    """Each pair looks like a pipeline, and is none."""

    def body(self, x, other):
        rows = x.flatten(0, 1).clone()
        early = self.gate(rows)
        rows.mul_(3)  # after a matmul that is held back
        dist.all_reduce(early[:10], dist.ReduceOp.MAX)  # part of a product
        odd = _scattered(self.gate(other[:1].expand(3, -1))[:, :36].contiguous().view(2, -1))
        weight = _gathered(other)  # the right operand
        square = _gathered(torch.cat([other, other[:1]])[:, :12].contiguous())
        return early, odd, rows @ weight.T, square @ square  # the left operand, and the right too

    return _factory(body)


def reads_raw_memory():
    def body(self, x, other):
        y = self.gate(other)
        first = y.tolist()[0][0]
        dist.all_reduce(y)
        return y * y.tolist()[-1][-1] + first

    return _factory(body)


def rank_zero_adds():
    def body(self, x, other):
        y = self.gate(x)
        if dist.get_rank() == 0:
            y += self.up.bias * x.abs().max().item()  # and it alone cannot run on meta tensors
        dist.all_reduce(y)
        return y

    return _factory(body)


def broadcasts():
    def body(self, x, other):
        y = self.up(x)
        dist.broadcast(y, 0)
        return y

    return _factory(body)


def random():
    def body(self, x, other):
        y = self.up(x + torch.rand_like(x))
        dist.all_reduce(y)
        return y

    return _factory(body)


def unlucky():
    """Rank 1 does what a file in the current folder says."""

    def body(self, x, other):
        y = self.gate(x)
        if dist.get_rank() == 1:
            if os.path.exists("die"):
                os.kill(os.getpid(), signal.SIGSEGV)
            if os.path.exists("hang"):
                time.sleep(600)
            if os.path.exists("raise"):
                raise ValueError("bad luck")
        dist.all_reduce(y)
        with open(f"pid-{dist.get_rank()}", "w") as file:
            file.write(str(os.getpid()))
        return y

    return _factory(body)


def blind_to_the_scheduler():
    """Stands for a C++ extension, which reads a result with no operator and no Python call."""

    def body(self, x, other):
        y = self.gate(other)
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            seen = y * 2
        dist.all_reduce(y)
        return y + seen

    return _factory(body)
