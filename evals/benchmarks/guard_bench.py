"""The host's time for one call of a drop-in whose kernel does nothing, and on a GPU also with one real kernel."""

import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from hotloop.evals.benchmarks.coverage import first_choice
from hotloop.tasks import from_live
from hotloop.tools import compiler
from hotloop.tools.codegen.host import load
from hotloop.tools.compiler import Argument, Built, Recipe
from hotloop.tools.export import kernel_source
from hotloop.tools.target import detect

ROUNDS, ROUND_S = 15, 0.02


class _HiddenStates(nn.Module):
    def __init__(self, layers: int) -> None:
        from transformers import LlamaConfig, LlamaModel

        super().__init__()
        sizes = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
        self.model = LlamaModel(LlamaConfig(**sizes, num_hidden_layers=layers, use_cache=False))

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.model(ids).last_hidden_state


def _subjects() -> Iterator[tuple[str, nn.Module, torch.Tensor]]:
    yield "nn.RMSNorm", nn.RMSNorm(8), torch.ones(4, 8)
    for layers in (2, 16):
        yield f"Llama, {layers} layers", _HiddenStates(layers).eval(), torch.arange(8)[None]
    if torch.cuda.is_available():
        yield "nn.RMSNorm on the GPU", nn.RMSNorm(4096).cuda(), torch.ones(16, 4096, device="cuda")


def _idle(module: nn.Module) -> Built:
    state = [Argument("state", name) for name, _ in (*module.named_parameters(), *module.named_buffers())]
    source = "def run(*tensors):\n    return tensors"
    return Built(Recipe(()), "", source, (Argument("input", 0), *state), "out[0]", (), (), False, {})


def _drop_in(module: nn.Module, x: torch.Tensor, folder: Path) -> nn.Module:
    task = from_live(module, [x], folder)
    built = first_choice(compiler.trace_task(task), detect("cuda")) if x.is_cuda else _idle(module)
    fast = load(kernel_source(task, built), folder).ModelNew.from_module(module)
    fast.strict = True
    return fast


def _least_us(call: Callable[[], Any]) -> float:
    def mean_s(count: int) -> float:
        started = time.perf_counter()
        for _ in range(count):
            call()
        return (time.perf_counter() - started) / count

    call()
    count = 1 + int(ROUND_S / mean_s(10))
    return 1e6 * min(mean_s(count) for _ in range(ROUNDS))


@torch.no_grad()
def main() -> None:
    torch.set_num_threads(1)
    for name, module, x in _subjects():
        with tempfile.TemporaryDirectory() as folder:
            ours, eager = (_least_us(partial(each, x)) for each in (_drop_in(module, x, Path(folder)), module))
        print(f"{name}: drop-in {ours:.1f} us, eager {eager:.1f} us")


if __name__ == "__main__":
    main()
