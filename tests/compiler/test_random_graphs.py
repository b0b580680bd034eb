"""Seeded random op graphs go through the whole compiler, for both back ends."""

import random

import pytest
import torch
import torch.nn.functional as F
from programs import SMALL_GPU, Function, draw, triton_mismatch

from hotloop.evals.benchmarks.coverage import first_choice, mismatch
from hotloop.tools import compiler
from hotloop.tools.codegen.host import load
from hotloop.tools.target import detect


def step(chance, shape):
    """A random op on a batch of images of this shape, and the shapes of its weights."""
    _, channels, height, width = shape
    dim, wide = chance.randrange(4), chance.randrange(8, 13)
    size, stride, pad = chance.randint(1, min(3, height, width)), chance.randint(1, 2), chance.randint(0, 1)
    activation = chance.choice([F.relu, F.gelu, F.silu, F.mish, F.hardswish, torch.tanh])
    pool = chance.choice([F.max_pool2d, F.avg_pool2d])
    reduction = chance.choice([torch.sum, torch.mean, torch.amax, torch.logsumexp])
    groups = chance.choice([n for n in range(1, channels + 1) if channels % n == 0])
    options = [
        (activation, []),
        (lambda x, bias: activation(x + bias) * x, [(channels, 1, 1)]),
        (lambda x, w: F.conv2d(x, w, None, stride, pad) / size, [(wide, channels, size, size)]),
        (lambda x, w: F.conv2d(x, w, None, 1, pad, 1, channels), [(channels, 1, size, size)]),
        (lambda x, w: F.conv_transpose2d(x, w, None, stride, pad), [(channels, wide, size + 2, 3)]),
        (lambda x, w: x @ w, [(width, wide)]),
        (lambda x: pool(x, size, chance_stride, pad * (size > 1)), []),
        (lambda x: reduction(x, dim, keepdim=True), []),
        (lambda x: x - reduction(x, dim, keepdim=True), []),
        (lambda x: (x / 4).softmax(dim) * 4, []),
        (lambda x: x.cumsum(dim).flip(dim), []),
        (lambda x: x.transpose(1, max(dim, 2)), []),
        (lambda x: torch.cat([x[..., 1:], x[..., :1] * 2], 3) if width > 1 else x, []),
    ]
    chance_stride = chance.choice([size, stride])
    if height * width > 8:
        options.append((lambda x: F.group_norm(x, groups), []))
        options.append((lambda x: F.batch_norm(x, None, None, training=True), []))
    return chance.choice(options)


def graph(seed):
    chance = random.Random(seed)
    shapes = [(chance.randint(1, 3), *(chance.randint(3, 9) for _ in range(3)))]
    steps, x = [], torch.zeros(shapes[0])
    for _ in range(chance.randint(3, 5)):
        function, weights = step(chance, x.shape)
        x = function(x, *map(torch.zeros, weights))
        steps.append((function, slice(len(shapes), len(shapes) + len(weights))))
        shapes += weights

    def forward(*tensors):
        x = tensors[0]
        for function, weights in steps:
            x = function(x, *tensors[weights])
        return x

    return Function(forward), draw(*shapes)


@pytest.mark.parametrize("seed", range(24))
def test_a_random_graph_is_right_on_both_back_ends(seed, interpreter, tmp_path):
    module, inputs = graph(seed)
    trace = compiler.trace(module, inputs)
    seeds = [knobs for each in compiler.strategies(trace, SMALL_GPU, 0.0) for knobs in each.seeds]
    knobs = random.Random(seed).choice([knobs for knobs in seeds if knobs.get("arithmetic") != "f16"])
    built = compiler.build(trace, SMALL_GPU, {**knobs, "convolutions": "f16x3"})
    assert not built.fallback_ops
    assert triton_mismatch(interpreter, built, module, inputs) is None
    if seed % 2:
        built = first_choice(trace, detect("cpu"))
        assert mismatch(built, module, inputs, load(built.source, tmp_path).run) is None
