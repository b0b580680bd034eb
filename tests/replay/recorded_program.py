"""A program with a little of everything. It is copied, recorded and replayed by the tests."""

import os
import sys

import torch

os.environ["TRITON_INTERPRET"] = "1"  # after torch's import, and before Triton's

import triton
import triton.language as tl

SCALE = tl.constexpr(3.0)


@triton.jit
def scaled(x):
    return x * SCALE


@triton.jit
def accumulate(total, x, count, decay, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = offsets < count
    old = decay * tl.load(total + offsets, inside)
    tl.store(total + offsets, old + scaled(tl.load(x + offsets, inside)), inside)


def relax(u, left, right, *, rate=0.25):
    u += rate * (left + right - 2 * u).clamp(-1, 1) * (1 + left * right).abs().sqrt() / (2 + u * u)
    return u


def wary(x):
    return x.abs() if torch.compiler.is_compiling() or x.sum() < 0 else x


def long(x):
    for _ in range(100):
        x = (x * 0.5).cos() + 1
    return x


def learn(layer, x):
    with torch.autocast("cpu"):
        return torch.nn.functional.dropout(layer(x), 0.5).float().square().sum()


def main():
    torch.manual_seed(0)
    u, wide = torch.rand(500, 512), torch.rand(500, 520)
    frozen, learning = torch.nn.Sequential(torch.nn.Linear(8, 8), *[torch.nn.Tanh()] * 3), torch.nn.Linear(8, 1)
    frozen.requires_grad_(False)
    pair = torch.rand(2, 101)
    total, x = pair
    for _ in range(7):
        assert relax(u, wide[:, :512], wide[:, 8:]) is u
        accumulate[(triton.cdiv(101, 16),)](total, x, 101, 1.0, BLOCK=16)
        learn(learning, frozen(long(wary(torch.ones(4, 8))))).backward()
    print(f"{u.double().sum():.2f} {total.sum():.2f} {learning.weight.grad.sum():.4f}")
    assert "lean" not in sys.argv or not {"torch._dynamo", "hotloop.agents"} & {*sys.modules}
    if "crash" in sys.argv:
        raise RuntimeError("out of luck")


main()
