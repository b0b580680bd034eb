"""Trains a small transformer under autocast, and says how far each loss curve is from eager's.

Our blocks use exported kernels from the first seed that compiles, with no search. Float32 shows what rounding does.
"""

import argparse
import copy
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hotloop.tasks import Task, from_live
from hotloop.tools import compiler
from hotloop.tools.codegen.host import load
from hotloop.tools.export import kernel_source
from hotloop.tools.target import Target, detect

STEPS = 200


@dataclass(frozen=True)
class Setup:
    device: str
    width: int
    heads: int
    layers: int
    batch: int
    length: int
    vocabulary: int
    rate: float = 3e-3
    autocast: bool = True  # to bfloat16


SETUPS = {
    "cpu": Setup("cpu", width=64, heads=2, layers=2, batch=8, length=32, vocabulary=128),
    "cuda": Setup("cuda", width=256, heads=4, layers=4, batch=16, length=256, vocabulary=1024, rate=1e-3),
}


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.norm = heads, nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        return x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))


class Mlp(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.down(F.gelu(self.up(self.norm(x))))


class Transformer(nn.Module):
    def __init__(self, setup: Setup) -> None:
        super().__init__()
        width = setup.width
        self.tokens, self.places = nn.Embedding(setup.vocabulary, width), nn.Parameter(torch.randn(setup.length, width))
        halves = [half for _ in range(setup.layers) for half in (Attention(width, setup.heads), Mlp(width))]
        self.blocks = nn.Sequential(*halves)
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, setup.vocabulary))

    def forward(self, ids: Tensor) -> Tensor:
        return self.head(self.blocks(self.tokens(ids) + self.places))


def new_model(setup: Setup) -> Transformer:
    torch.manual_seed(0)
    return Transformer(setup).to(setup.device)


def first_kernel(task: Task, target: Target) -> str:
    """A seed may need more shared memory than the GPU has."""
    trace = compiler.trace_task(task)
    for seed in (seed for strategy in compiler.strategies(trace, target, tolerance=0.0) for seed in strategy.seeds):
        with suppress(compiler.Illegal):
            built = compiler.build(trace, target, seed)
            text = kernel_source(task, built)
            if not compiler.precompile(built.unit(text), target).error:
                return text
    raise SystemExit(f"no seed for {task.name} compiles for {target.name}")


def with_kernels(model: Transformer, setup: Setup, folder: Path) -> Transformer:
    """One kernel for each kind of block. They are strict, so no step can run the original."""
    x = torch.randn(setup.batch, setup.length, setup.width, device=setup.device)
    files = {}
    for kind, block in {type(block): block for block in model.blocks}.items():
        (home := folder / kind.__name__).mkdir()
        task = from_live(block, [x], home, backward=True, autocast="bf16" if setup.autocast else None)
        files[kind] = load(first_kernel(task, detect(task.device)), home)
        files[kind].ModelNew.strict = True
    model.blocks = nn.Sequential(*(files[type(block)].ModelNew.from_module(block) for block in model.blocks))
    return model


def with_compile(model: Transformer) -> Transformer:
    for block in model.blocks:
        block.compile(fullgraph=True)
    return model


def batches(setup: Setup) -> Tensor:
    """Nine tokens in ten follow from the one before, or from the one before that, which takes attention to see."""
    generator = torch.Generator().manual_seed(0)
    following = torch.randperm(setup.vocabulary, generator=generator)
    ids = torch.randint(setup.vocabulary, (setup.length + 1, STEPS, setup.batch), generator=generator)
    for place, chance in enumerate(torch.rand(ids[2:].shape, generator=generator), 2):
        copied = following[torch.where(chance < 0.7, ids[place - 1], ids[place - 2])]
        ids[place] = torch.where(chance < 0.9, copied, ids[place])
    return ids.permute(1, 2, 0).contiguous().to(setup.device)


def losses(model: Transformer, setup: Setup) -> Tensor:
    optimizer, curve = torch.optim.AdamW(model.parameters(), setup.rate, fused=True), []
    for ids in batches(setup):
        with torch.autocast(setup.device, torch.bfloat16, enabled=setup.autocast):
            loss = F.cross_entropy(model(ids[:, :-1]).flatten(0, 1).float(), ids[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        curve.append(loss.detach())
    return torch.stack(curve).cpu()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=list(SETUPS), default="cpu")
    setup = SETUPS[parser.parse_args().device]
    if setup.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no GPU")
    model = new_model(setup)
    eager = losses(copy.deepcopy(model), setup)
    print(f"eager: the loss goes from {eager[0]:.4f} to {eager[-1]:.4f} in {STEPS} steps", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        runs = {
            "eager in float32": lambda own: losses(own, replace(setup, autocast=False)),
            "hotloop": lambda own: losses(with_kernels(own, setup, Path(folder)), setup),
            "torch.compile": lambda own: losses(with_compile(own), setup),
        }
        for name, run in runs.items():
            started = time.perf_counter()
            curve = run(copy.deepcopy(model))
            distance = (curve - eager).abs()
            figures = f"from eager by {distance.mean():.2e} on average and {distance.max():.2e} at most"
            print(f"{name}: ends at {curve[-1]:.4f}, {figures} ({time.perf_counter() - started:.0f} s)", flush=True)


if __name__ == "__main__":
    main()
