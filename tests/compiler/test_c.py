import ast
import math
import os
import random
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from hotloop.tasks import load_task, suite_names
from hotloop.tools import compiler
from hotloop.tools.codegen import c
from hotloop.tools.ir.expr import Load, Var, op
from hotloop.tools.ir.interpret import interpret
from hotloop.tools.ir.nest import TORCH_DTYPES, Buffer, Illegal, Loop, Nest, Stmt
from hotloop.tools.ir.program import Program
from hotloop.tools.ir.text import show
from hotloop.tools.moves import Map, Move
from hotloop.tools.schedules import cpu
from hotloop.tools.target import detect

TARGET = replace(detect("cpu"), cores=4)
EDGES = [0.0, -0.0, math.inf, -math.inf, math.nan, 1.0, -1.0, 1e-45, -1e-45, 3.4028234e38, 88.7, -103.0, -14.0, 100.0]


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def runner(source):
    namespace = {}
    exec(source, namespace)
    return namespace["run"]


def build(function, *inputs, **knobs):
    return compiler.build(compiler.trace(Function(function), inputs), TARGET, knobs)


def run(function, *inputs, **knobs):
    built = build(function, *inputs, **knobs)
    return runner(built.source)(*(inputs[argument.key] for argument in built.arguments))


def elementwise(value, size, source="f32", result="f32"):
    i = Var("i")
    nest = Nest((Loop("i", size, "lane"),), (Stmt(("y",), (i,), (value(Load("x", (i,))),), frozenset("i")),))
    return Program({"x": Buffer.dense(source, [size]), "y": Buffer.dense(result, [size])}, ("x",), ("y",), (nest,))


def draw(program, seed=0):
    generator = torch.Generator().manual_seed(seed)
    for name in program.inputs:
        buffer = program.buffers[name]
        values = torch.randn(buffer.shape, generator=generator)
        values = values if buffer.floating else values > 0 if buffer.dtype == "bool" else values * 4
        if buffer.dtype == "i64" and any(stmt.checks for nest in program.nests for stmt in nest.stmts):
            values = values.abs() % 4  # they are indices
        dtype = getattr(torch, TORCH_DTYPES[buffer.dtype])
        yield torch.empty_strided(buffer.shape, buffer.strides, dtype=dtype).copy_(values)


def assert_means(program, original):
    ours, theirs = list(draw(program)), list(draw(program))
    got = runner(c.generate(program, TARGET).source)(*ours)
    for actual, expected in zip([*got, *ours], [*interpret(original, theirs), *theirs], strict=True):
        tolerance = 1e-4 if actual.dtype == torch.float32 else 2e-2 if actual.is_floating_point() else 0
        assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True, msg=lambda m: m + show(program))


@pytest.fixture(autouse=True)
def one_thread():
    """Threads that spin while they wait make tests crawl on a busy machine."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@cache
def suite_trace(name):
    return compiler.trace(*load_task(name, device="cpu", size="tiny").sketch())


@pytest.mark.parametrize("name", suite_names())
def test_the_suite_is_right_and_compiles_for_aarch64(name):
    trace = suite_trace(name)
    knobs = cpu.strategies(trace.with_library.program, TARGET)[0].seeds[0]
    original = trace.start(bool(knobs.get("library", 1))).program
    program = cpu.schedule(original, TARGET, knobs).program
    assert_means(program, original)
    if not shutil.which("aarch64-linux-gnu-gcc"):
        pytest.skip("needs aarch64-linux-gnu-gcc")
    stats = c.precompile(c.generate(program, TARGET).unit(), replace(TARGET, arch="aarch64"))
    assert bool(stats) == any(program.nests)


def _convolve_and_pool(x, w):
    return F.max_pool1d(F.conv1d(x, w, padding=1), 3, 2, 1)


SHAPES = {
    "softmax": (lambda x: (x * 0.3).softmax(1) + x.logsumexp(0), [torch.ones(7, 21)]),
    "norm": (lambda x: (F.layer_norm(x, (5, 9)), x.var(1)), [torch.ones(3, 5, 9)]),
    "scans": (lambda x: (x.cumsum(1).relu().flip(1), x.sigmoid().cumprod(0) * x), [torch.ones(6, 37)]),
    "argmax": (lambda x: (*x.log().max(1), x.argmin(), x.prod(0)), [torch.ones(9, 5).T]),
    "convolution": (_convolve_and_pool, [torch.ones(2, 3, 21), torch.ones(4, 3, 3)]),
    "transposed": (
        lambda x, w: F.conv_transpose1d(x, w, None, 2, 1).tanh(),
        [torch.ones(2, 3, 9), torch.ones(3, 2, 3)],
    ),
    "halves": (lambda x, w: (x @ w).relu().sum(0), [torch.ones(5, 19).half(), torch.ones(19, 7).half()]),
    "gather": (
        lambda x, at, keep: (torch.cat([x.gather(1, at).exp(), x * keep], 1), (at * at).sum(1), at.cumsum(0) > 1),
        [torch.ones(5, 6).bfloat16(), torch.ones(5, 9).long(), torch.ones(6).bool()],
    ),
}


@cache
def lowered(name):
    function, inputs = SHAPES[name]
    return compiler.trace(Function(function), inputs).lowered.program


def wander(program, seed):
    chance = random.Random(seed)
    fusing = [Move.kinds[name] for name in ("Fuse", "Fuse", "Fuse", "Online", "Inline", "Pack")]
    for kinds in [fusing] * chance.randrange(16) + [[*Move.kinds.values(), Map, Map]] * 40:
        proposals = list(chance.choice(kinds).proposals(program, chance.choice(list(program.nests))))
        with suppress(Illegal):
            program = chance.choice(proposals).apply(program) if proposals else program
    return program


@pytest.mark.parametrize("name", SHAPES)
def test_random_moves_keep_the_values(name):
    program = wander(lowered(name), seed=0)
    assert_means(program, program)


@pytest.mark.parametrize(
    "name", ["exp", "exp2", "expm1", "log", "log1p", "tanh", "erf", "sigmoid", "mish", "sin", "cos"]
)
def test_functions_are_within_a_few_ulps_everywhere(name):
    everywhere = torch.arange(-(2**31), 2**31, 8191).int().view(torch.float32)
    x = torch.cat(
        [everywhere, torch.linspace(-20, 20, 100_001), torch.arange(999) * (math.pi / 2), torch.tensor(EDGES)]
    )
    source = c.generate(elementwise(lambda x: op(name, x), len(x)), TARGET).source
    (got,), truth = runner(source)(x), getattr(torch, name, F.mish)(x.double())
    # Where e^x is subnormal, sigmoid and mish have only its absolute accuracy, as in torch.
    floor = {"sigmoid": 1e-38, "mish": 1e-42}.get(name, 2.0**-149)
    finite = truth.float().isfinite()
    assert_close(got[~finite], truth.float()[~finite], equal_nan=True)
    assert_close(got[finite].double(), truth[finite], rtol=3 * 2.0**-23, atol=floor)
    assert ("hl_log" in source) == name.startswith("log")


@pytest.mark.parametrize("dtype", ["f16", "bf16"])
def test_16_bit_floats_convert_exactly(dtype):
    kind = getattr(torch, TORCH_DTYPES[dtype])
    every = torch.arange(-(2**15), 2**15).short().view(kind)
    (wide,) = runner(c.generate(elementwise(lambda x: x, len(every), source=dtype), TARGET).source)(every)
    assert_close(wide, every.float(), rtol=0, atol=0, equal_nan=True)
    ties = wide[:-1] / 2 + wide[1:] / 2
    x = torch.cat([wide, ties, ties * (1 + 2**-22), torch.tensor([*EDGES, 65519.0, 65520.0])])
    (narrow,) = runner(c.generate(elementwise(lambda x: x, len(x), result=dtype), TARGET).source)(x)
    assert_close(narrow, x.to(kind), rtol=0, atol=0, equal_nan=True)


def test_nan_and_infinity_go_through_reductions():
    def extremes(x):
        return x.amax(1), x.amin(1), x.argmax(1), x.relu(), (x * 0.3).softmax(1)

    x = -torch.rand(5, 203) - 1
    x[0, 7] = x[1, 202] = x[1, 64] = math.nan
    x[2] = -math.inf
    x[3] *= -1e30
    assert_close(run(extremes, x), extremes(x), equal_nan=True)


def test_long_sums_are_as_accurate_as_torchs():
    def sums(x):
        return x.sum(), x.sum(0), x.flatten().cumsum(0), x.var()

    x = torch.rand(50_001, 21) + 100
    for got, truth in zip(run(sums, x), sums(x.double()), strict=True):
        assert_close(got.double(), truth, rtol=2e-6 if got.dim() == 0 else 2e-7, atol=0)


def test_threads_keep_their_long_rows_apart():
    torch.set_num_threads(3)
    x = torch.randn(37, 9001)
    assert "scratch_bytes" in build(lambda x: x.softmax(1), x).source.split("def run")[1]
    assert_close(run(lambda x: x.softmax(1), x)[0], x.softmax(1))


def test_a_total_is_shared_among_threads():
    x = torch.randn(300, 301)
    assert "omp parallel" in build(lambda x: x.square().mean(), x).source
    assert_close(run(lambda x: x.square().mean(), x)[0], x.square().mean())


def test_division_by_a_constant_rounds_as_division_does():
    x = torch.cat([torch.arange(3000.0), torch.randn(100_000) * 1e3, torch.tensor([math.inf, -math.inf, math.nan])])
    for divisor in (3.0, -0.7):
        (got,) = runner(c.generate(elementwise(lambda x, by=divisor: x / by, len(x)), TARGET).source)(x)
        assert_close(got, x / torch.full_like(x, divisor), rtol=0, atol=0, equal_nan=True)


def test_offsets_past_32_bits(tmp_path):
    rows, width, stride = 3, 40, 2**31 - 8
    path = tmp_path / "sparse"
    x = torch.from_file(str(path), shared=True, size=rows * stride, dtype=torch.int8).as_strided(
        (rows, width), (stride, 1)
    )
    x.copy_(torch.arange(rows * width).view(rows, width))
    assert_close(run(lambda x: x.sum(1), x)[0], x.sum(1))
    path.unlink()


def test_an_epilogue_overwrites_the_librarys_result_only_when_it_may():
    x, w = torch.randn(40, 50), torch.randn(50, 40)
    cases = {
        lambda x, w: ((x @ w).softmax(1),): True,
        lambda x, w: ((y := (z := x @ w) / 9 / z.sigmoid().sum(1, True)), y.sigmoid()): True,
        lambda x, w: ((x @ w).T.contiguous().relu(),): False,
        lambda x, w: ((y := x @ w), y.relu()): False,
        lambda x, w: ((y := x @ w) - y[0],): False,
    }
    for function, overwrites in cases.items():
        source = build(function, x, w).source
        assert bool(re.search(r"^ +\w+ = mm$", source, re.MULTILINE)) == overwrites
        assert_close(runner(source)(x, w), function(x, w))


def test_tensors_may_be_named_like_words_of_c():
    program = elementwise(lambda x: op("exp", x), 5)
    for name in ("int", "threads", "hl_exp", "INT8_MAX", "i", "t"):
        stmt = replace(program.steps[0].stmts[0], values=(op("exp", Load(name, (Var("i"),))),))
        steps = (replace(program.steps[0], stmts=(stmt,)),)
        renamed = Program({name: program.buffers["x"], "y": program.buffers["y"]}, (name,), ("y",), steps)
        assert_means(renamed, renamed)


@pytest.fixture
def doubler(tmp_path, monkeypatch):
    monkeypatch.setenv("HOTLOOP_HOME", str(tmp_path / "a home"))
    monkeypatch.delenv("CC", raising=False)
    return c.generate(elementwise(lambda x: x * 2.0, 3), TARGET)


def test_parallel_builds_leave_one_library_that_needs_no_compiler(doubler, tmp_path, monkeypatch):
    with ThreadPoolExecutor(3) as pool:
        assert all(stats["code_bytes"] for stats in pool.map(c.precompile, [doubler.unit()] * 3, [TARGET] * 3))
    assert [path.suffix for path in (tmp_path / "a home/cache/c").iterdir()] == [".so"]
    monkeypatch.setenv("PATH", "")
    assert runner(doubler.source)(torch.ones(3))[0].tolist() == [2, 2, 2]


def test_a_home_that_cannot_be_written(doubler, tmp_path):
    (tmp_path / "a home").write_text("a file, not a folder")
    assert runner(doubler.source)(torch.ones(3))[0].tolist() == [2, 2, 2]


def test_failures_name_their_cause(doubler, monkeypatch):
    with pytest.raises(Illegal, match="undeclared"):
        c.precompile(replace(doubler.unit(), code=doubler.unit().code.replace("2.0f", "two")), TARGET)
    monkeypatch.setenv("CC", "no-such-cc -O1")
    with pytest.raises(RuntimeError, match="needs a C compiler, and no-such-cc was not found"):
        runner(doubler.source)(torch.ones(3))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_module_stands_alone_and_leaves_the_process_as_it_was(tmp_path):
    source = build(lambda x: x.exp(), torch.ones(300, 300)).source
    assert "hotloop" not in {name.split(".")[0] for node in ast.walk(ast.parse(source)) for name in imported(node)}
    assert not any(isinstance(node, ast.Try | ast.Pass) for node in ast.walk(ast.parse(source)))
    check = """
assert run(torch.zeros(300, 300))[0].sum() == 90000
assert torch.tensor(1e-40) * 0.5 > 0, "subnormals are flushed"
assert len({line.split()[-1] for line in open("/proc/self/maps") if "omp" in line.split("/")[-1][:7]}) == 1
"""
    Path(tmp_path, "alone.py").write_text(source + check)
    done = subprocess.run([sys.executable, "alone.py"], cwd=tmp_path, env=os.environ, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def imported(node):
    if isinstance(node, ast.ImportFrom):
        return [node.module]
    return [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
