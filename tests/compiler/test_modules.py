"""Generated code is a value, in which equal nests share a kernel."""

import ast
from unittest.mock import Mock

import pytest
import torch
from programs import SMALL_GPU, triton_mismatch
from torch import nn

from hotloop.agents.search import compile_pool
from hotloop.evals.benchmarks.coverage import first_choice, mismatch
from hotloop.tasks import from_live
from hotloop.tools import compiler
from hotloop.tools.codegen.host import load
from hotloop.tools.export import kernel_source
from hotloop.tools.target import H100, detect


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(24), nn.Linear(24, 24)

    def forward(self, x):
        return (x + self.linear(self.norm(x))).softmax(1).cumsum(1)


def blocks(count, target):
    module, inputs = nn.Sequential(*(Block() for _ in range(count))), [torch.randn(5, 24)]
    return first_choice(compiler.trace(module, inputs), target), module, inputs


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_more_equal_blocks_add_launches_and_no_kernels(device, interpreter, tmp_path):
    target = SMALL_GPU if device == "cuda" else detect("cpu")
    few, (built, module, inputs) = blocks(4, target)[0].module, blocks(6, target)
    assert len(built.module.kernels) == len(few.kernels) < len(few.launches) < len(built.module.launches)
    if device == "cuda":
        assert triton_mismatch(interpreter, built, module, inputs) is None
    else:
        assert mismatch(built, module, inputs, load(built.source, tmp_path).run) is None


def kernels_of(source):
    nodes = (node for node in ast.parse(source).body if isinstance(node, ast.FunctionDef))
    jitted = (node for node in nodes if [*map(ast.unparse, node.decorator_list)] == ["triton.jit"])
    return {node.name: (node.lineno, ast.dump(node)) for node in jitted}


def exported(module, folder):
    task = from_live(module, [torch.randn(5, 24)], folder)
    built = first_choice(compiler.trace(*task.sketch()), H100)
    return built, kernel_source(task.model_copy(update={"device": "cuda"}), built)


def test_what_is_compiled_is_the_kernels_alone_at_their_lines_in_the_exported_file(tmp_path):
    built, file = exported(Block(), tmp_path)
    unit = built.unit(file)
    assert kernels_of(unit.code) == kernels_of(file) != kernels_of(built.source)
    assert len(ast.parse(unit.code).body) == 2 + len(kernels_of(file))
    assert built.unit(file.replace("_kernel(", "_renamed(")) == built.unit()


def test_each_kernel_is_compiled_apart_at_its_line_and_only_once(tmp_path, monkeypatch):
    built, file = exported(Block(), tmp_path)
    unit, asked = built.unit(file), []
    parts = unit.parts()
    assert sorted(part.kernels for part in parts) == [[each] for each in sorted(unit.kernels)]
    for part in parts:
        found = kernels_of(part.code)
        assert found.items() <= kernels_of(file).items()
        assert found.keys() & {name for name, *_ in unit.kernels} == {part.kernels[0][0]}

    def compile_one(_, fields):
        asked.append(name := fields["kernels"][0][0])
        return compiler.Compiled({"registers": float(len(name))})

    monkeypatch.setattr(compile_pool, "Pool", Mock())
    monkeypatch.setattr(compile_pool.CompilePool, "_compile", compile_one)
    pool = compile_pool.CompilePool(H100, 2)
    first, whole = pool.submit(parts[0]), pool.submit(unit)
    assert whole.result().stats == {"registers": max(len(name) for name, *_ in unit.kernels)}
    assert first.done() and len(asked) == len(parts) > 1
    pool.close()


@pytest.mark.gpu
@torch.no_grad()
def test_a_launch_finds_what_was_precompiled(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(cache := tmp_path / "triton"))
    monkeypatch.setattr(compiler, "cache_environment", dict)
    module, x = nn.Sequential(Block(), Block(), Block()).cuda(), torch.randn(5, 24, device="cuda")
    task, target = from_live(module, [x], tmp_path), detect("cuda")
    built = first_choice(compiler.trace(*task.sketch()), target)
    file = kernel_source(task, built)
    assert compiler.precompile(built.unit(file), target).error is None
    binaries = set(cache.glob("*/*.cubin"))
    assert len(binaries) == len(built.module.kernels) < len(built.module.launches)
    fast = load(file, tmp_path).ModelNew.from_module(module)
    fast.strict = True
    torch.testing.assert_close(fast(x), module(x), rtol=1e-4, atol=1e-5)
    assert set(cache.glob("*/*.cubin")) == binaries
