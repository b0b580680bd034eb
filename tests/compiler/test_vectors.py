"""A block of a decoder at one token."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from programs import Function, draw, gpu_mismatch, triton_mismatch

from hotloop.tools import compiler
from hotloop.tools.target import H100, detect

WIDTH, HEAD, KEYS = 128, 16, 64


def norm(x, weight):
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def mlp(x, weight, gate, up, down):
    normed = norm(x, weight)
    return x + F.linear(F.silu(F.linear(normed, gate)) * F.linear(normed, up), down)


def attention(x, weight, head_weight, wq, wk, wv, wo, keys, values, position, mask):
    q, k, v = (F.linear(norm(x, weight), each).view(1, -1, 1, HEAD) for each in (wq, wk, wv))
    keys.index_copy_(2, position, norm(k, head_weight))
    values.index_copy_(2, position, v)
    found = F.scaled_dot_product_attention(norm(q, head_weight), keys, values, mask, enable_gqa=True)
    return x + F.linear(found.view(1, -1), wo)


def case(function):
    if function is mlp:
        shapes, more = [(203, WIDTH), (203, WIDTH), (WIDTH, 203)], []
    else:
        shapes = [(HEAD,), (WIDTH, WIDTH), *[(2 * HEAD, WIDTH)] * 2, (WIDTH, WIDTH), *[(1, 2, KEYS, HEAD)] * 2]
        more = [torch.tensor([37]), ((torch.arange(KEYS) <= 37) & (torch.arange(KEYS) > 2)).view(1, 1, 1, KEYS)]
    x, *others = draw((1, WIDTH), (WIDTH,), *shapes)
    inputs = [x.bfloat16(), *((each / 4).bfloat16() for each in others), *more]
    return Function(function), inputs, compiler.trace(Function(function), inputs)


def built_for(trace, target=H100, **knobs):
    target = replace(target, cores=8)
    strategy = compiler.strategies(trace, target, 3e-3)[0]
    assert strategy.name == "vectors"
    return compiler.build(trace, target, {**strategy.seeds[0], "tile_kb": 8, "decode_n": 16, **knobs})


@pytest.mark.parametrize(("function", "launches"), [(mlp, 2), (attention, 5), (attention, 1)])
def test_norms_and_sums_share_the_products_launches(function, launches, interpreter):
    module, inputs, trace = case(function)
    built = built_for(trace, apart=int(launches > 1), per_sm=1)
    assert len(built.module.launches) == launches
    assert triton_mismatch(interpreter, built, module, inputs) is None
    assert compiler.rebuild(trace, H100, built.recipe).source == built.source


@pytest.mark.gpu
@pytest.mark.parametrize("function", [mlp, attention])
def test_a_block_on_a_gpu(function, tmp_path):
    module, inputs, trace = case(function)
    assert gpu_mismatch(built_for(trace, detect("cuda")), module, inputs, tmp_path) is None
