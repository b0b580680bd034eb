"""Layers made of liger-kernel's Triton kernels. On the CPU they run in Triton's interpreter."""

import argparse
import os

import torch
from torch import Tensor


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rows", type=int, default=64)
    parser.add_argument("--width", type=int, default=96)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--compile", action="store_true", help="use torch.compile, for comparison")
    args = parser.parse_args()
    if args.device == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"

    from liger_kernel.ops.relu_squared import LigerReLUSquaredFunction
    from liger_kernel.ops.softmax import LigerSoftmaxFunction

    def layer(x: Tensor, bias: Tensor) -> Tensor:
        return LigerSoftmaxFunction.apply(LigerReLUSquaredFunction.apply(x + bias))

    torch.manual_seed(0)
    x = torch.randn(args.rows, args.width, device=args.device)
    bias = torch.randn(args.width, device=args.device) / 2
    run = torch.compile(layer) if args.compile else layer
    with torch.no_grad():
        for _ in range(args.steps):
            x = run(x, bias)
    print(f"size {x.norm().item():.5f}, mean of the rows' largest {x.amax(1).mean().item():.4e}")


if __name__ == "__main__":
    main()
