"""Attention for a few rows, checked in Triton's interpreter at sizes that no tile divides."""

import math
from functools import cache

import pytest
import torch
from decoders import BATCH, DECODERS, KEYS, LENGTHS, attend, case
from programs import Function, gpu_mismatch, triton_mismatch

from hotloop.evals.benchmarks.coverage import first_choice
from hotloop.tasks import load_task
from hotloop.tasks.dims import Dim
from hotloop.tools import compiler
from hotloop.tools.ir.text import parse
from hotloop.tools.target import H100, detect


@cache
def traced(name, dtype=torch.bfloat16):
    function, inputs = case(name, dtype)
    return Function(function), inputs, compiler.trace(Function(function), inputs)


def built_for(trace, target=H100, **knobs):
    strategy = compiler.strategies(trace, target, 3e-3)[0]
    assert strategy.name == "decode"
    return compiler.build(trace, target, {**strategy.seeds[0], "decode_n": 16, **knobs})


@pytest.mark.parametrize("name", DECODERS)
def test_keys_are_split_among_programs_and_one_kernel_merges_the_parts(name, interpreter):
    module, inputs, trace = traced(name)
    built = built_for(trace)
    program = parse(built.ir)
    assert len(built.module.launches) == len(program.steps) == 2
    assert not any(KEYS in program.buffers[each].shape for each in program.stored - {*program.inputs})
    assert ("tl.dot" in built.source) == (name != "one row"), "heads that share their keys are the rows of a product"
    assert triton_mismatch(interpreter, built, module, inputs) is None
    assert compiler.rebuild(trace, H100, built.recipe).source == built.source


@pytest.mark.parametrize(("name", "dtype"), [("paged", torch.float32), ("einsum", torch.float16)])
def test_enough_sequences_take_one_kernel(name, dtype, interpreter):
    module, inputs, trace = traced(name, dtype)
    built = built_for(trace, decode_programs=0)
    assert len(built.module.launches) == 1
    assert triton_mismatch(interpreter, built, module, inputs) is None


@pytest.mark.parametrize("name", ["paged", "speculative", "sinks", "lowest fill"])
def test_an_empty_sequence_gives_what_eager_gives(name, interpreter):
    module, (*inputs, lengths), trace = traced(name)
    assert triton_mismatch(interpreter, built_for(trace), module, [*inputs, lengths.new_tensor([0, 2, 37])]) is None


def test_unused_pages_are_not_read_and_only_used_entries_are_checked(interpreter):
    _, (q, keys, values, table, lengths), trace = traced("paged")
    source = built_for(trace).source
    (expected,) = interpreter.run(source, [q, keys, values, table, lengths])
    slots = (table[:, :, None] * 6 + torch.arange(6)).view(BATCH, KEYS)[torch.arange(KEYS) < LENGTHS[:, None]]
    poisoned = [torch.full_like(cache, math.nan) for cache in (keys, values)]
    for new, old in zip(poisoned, (keys, values), strict=True):
        new.flatten(0, 1)[slots] = old.flatten(0, 1)[slots]
    wild = table.masked_fill(table < 0, 1 << 40)
    assert interpreter.run(source, [q, *poisoned, wild, lengths])[0].equal(expected)
    with pytest.raises(Exception, match="index out of range"):
        interpreter.run(source, [q, keys, values, wild, lengths + 6])


def test_the_number_of_pages_may_be_known_only_at_run_time(interpreter):
    def attention(q, keys, values, table, lengths):
        k, v = (cache[table].flatten(1, 2).transpose(1, 2) for cache in (keys, values))
        return attend(q, k, v, torch.arange(k.shape[2]) >= lengths[:, None, None, None])

    (*tensors, table, lengths), module = traced("paged")[1], Function(attention)
    pages = Dim(name="pages", low=2, high=15, size=15, axes=((3, 1),))
    built = built_for(compiler.trace(module, [*tensors, table, lengths], [pages]))
    assert triton_mismatch(interpreter, built, module, [*tensors, table[:, :7].contiguous(), lengths]) is None


def test_the_paged_workload_compiles_to_a_pipelined_loop():
    task = load_task("workloads/serve/paged_decode", device="cpu", size="cuda")
    built = first_choice(compiler.trace(*task.sketch()), H100)
    compiled = compiler.precompile(built.unit(), H100)
    assert (compiled.error, compiled.stats["spills"]) == (None, 0)
    assert compiled.stats["shared_bytes"] > 1 << 15


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("name", DECODERS)
def test_decoding_on_a_gpu(name, dtype, tmp_path):
    module, inputs, trace = traced(name, dtype)
    assert gpu_mismatch(built_for(trace, detect("cuda")), module, inputs, tmp_path) is None
