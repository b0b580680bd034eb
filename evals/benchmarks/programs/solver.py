"""Heat flow through a plate of varying conductivity: implicit time steps, each solved by conjugate gradients."""

import argparse

import torch
from torch import Tensor
from torch.nn.functional import pad


def apply_operator(u: Tensor, k: Tensor) -> Tensor:
    """u - div(k grad u) on a five-point stencil, with the edges held at zero. `k` has a border of one cell."""
    padded, here = pad(u, (1, 1, 1, 1)), k[1:-1, 1:-1]
    flow = (here + k[:-2, 1:-1]) * (padded[:-2, 1:-1] - u) + (here + k[2:, 1:-1]) * (padded[2:, 1:-1] - u)
    flow += (here + k[1:-1, :-2]) * (padded[1:-1, :-2] - u) + (here + k[1:-1, 2:]) * (padded[1:-1, 2:] - u)
    return u - 0.5 * flow


def iterate(x: Tensor, r: Tensor, p: Tensor, k: Tensor, norm: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    product = apply_operator(p, k)
    step = norm / (p * product).sum()
    x, r = x + step * p, r - step * product
    new_norm = (r * r).sum()
    return x, r, r + (new_norm / norm) * p, new_norm


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--size", type=int, default=1024)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--iterations", type=int, default=50)
    parser.add_argument("--compile", action="store_true", help="use torch.compile, for comparison")
    args = parser.parse_args()
    advance = torch.compile(iterate) if args.compile else iterate

    torch.manual_seed(0)
    k = (5 + 20 * torch.rand(args.size + 2, args.size + 2)).to(args.device)
    source = torch.rand(args.size, args.size).to(args.device)
    u = torch.zeros_like(source)
    for _ in range(args.steps):
        r = u + source - apply_operator(u, k)
        p, norm = r.clone(), (r * r).sum()
        for _ in range(args.iterations):
            u, r, p, norm = advance(u, r, p, k, norm)
    print(f"mean temperature {u.mean().item():.5f}, hottest {u.max().item():.4f}")


if __name__ == "__main__":
    main()
