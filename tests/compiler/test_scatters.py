"""Writes and sums by index: their values on each back end, and that a write in place touches only its own elements."""

import pytest
import torch
import torch.nn.functional as F
from programs import SMALL_GPU, Function, check_gradients, draw, with_backward

from hotloop.evals.benchmarks.coverage import call, first_choice
from hotloop.evals.differential.compare import difference, run_here
from hotloop.tasks import load_task
from hotloop.tasks.dims import Dim
from hotloop.tools import compiler
from hotloop.tools.ir.interpret import interpret
from hotloop.tools.ir.nest import Illegal
from hotloop.tools.ir.text import parse, show
from hotloop.tools.target import H100, detect

CACHE, NEW = draw((2, 14, 3, 5), (11, 3, 5))
DISTINCT = torch.tensor([13, 0, 4, 7, 1, 9, 2, 12, 5, 6, 10])
REPEATED = torch.tensor([3, 3, 3, 0, 13, 13, 3, 7, 7, 7, 7])


def runs_of(trace, interpreter):
    on_cpu, on_gpu = (first_choice(trace, target) for target in (detect("cpu"), SMALL_GPU))
    assert on_gpu.fallback_ops == () and show(parse(on_gpu.ir)) == on_gpu.ir
    return [(on_cpu, run_here), (on_gpu, interpreter.run), (on_gpu, lambda _, x: interpret(parse(on_gpu.ir), x))]


def check(function, inputs, interpreter):
    module = Function(function)
    trace = compiler.trace(module, inputs)
    for built, run in runs_of(trace, interpreter):
        assert difference(built, module, inputs, run) is None
    return trace.lowered.program


def through_views(cache, at, new):
    keys, values = cache.unbind(0)
    keys.view(14, 15)[at - 14] = new.flatten(1)
    values.transpose(0, 1).index_copy_(1, at, new.transpose(0, 1) * 2)
    cache.view(2, 7, 2, 3, 5)[0, at // 2, at % 2, 1] = 0.5
    return cache[1].sum(0)


def by_slices(cache, at, new):
    cache[0, 2:13] = new
    cache[1, 3, :, 1::2] += 1
    cache.flatten(1)[1, 20:31] = at
    cache[0, 1:3] = cache[0, :2].clone()


def old_values(cache, at, new):
    before = cache[0, at]
    cache[0, at] = new
    cache[1, at] = cache[1, at.flip(0)] + before
    return before + cache[0, at]


def sums_in_place(cache, at, new):
    cache[0].index_add_(0, at // 3, new, alpha=2)
    cache[1].scatter_add_(0, at[:1, None, None].expand(1, 3, 5), new)
    cache.index_fill_(2, at[1:2] - 1, 3.0)


@pytest.mark.parametrize(
    ("function", "dtype"),
    [
        (through_views, torch.float32),
        (by_slices, torch.bfloat16),
        (old_values, torch.float32),
        (sums_in_place, torch.float32),
        (sums_in_place, torch.bfloat16),
    ],
)
def test_a_write_in_place_never_walks_the_whole_argument(function, dtype, interpreter):
    program = check(function, [CACHE.to(dtype), DISTINCT, NEW.to(dtype)], interpreter)
    assert all(nest.points <= CACHE.numel() // 2 for nest in program.nests)


def test_a_write_that_stays_a_call_is_still_made_in_place(interpreter):
    def without_padding(cache, at, new):
        cache[1, at[at > 4]] = new[at > 4]
        cache[0].index_copy_(0, at[:0], new[:0])
        cache[0, 0] = 1.0
        return cache[1, 3] * 2

    module, inputs = Function(without_padding), [CACHE, DISTINCT, NEW]
    built = first_choice(compiler.trace(module, inputs), SMALL_GPU)
    assert all(nest.points < NEW.numel() for nest in parse(built.ir).nests)
    for run in (interpreter.run, lambda _, x: interpret(parse(built.ir), x)):
        assert difference(built, module, inputs, run) is None


def not_the_last_word(cache, at, new):
    other = cache[1].index_copy(0, at, new)
    cache[0, at] = new
    return other, cache[0].index_add(0, at, new)


def test_a_new_tensor_is_not_written_into_an_argument_that_changes_too(interpreter):
    program = check(not_the_last_word, [CACHE, DISTINCT, NEW], interpreter)
    assert len(program.writers(program.inputs)) == 1


def sums(x, at, new):
    wide = at[:, None, None].expand_as(new)
    twice = x[0].index_add(0, at, new).index_put((at, at % 3), new[:, 0], accumulate=True)
    counted = torch.zeros(14, dtype=torch.int64).scatter_add(0, at, at)
    return twice, counted, x[1].bfloat16().scatter_add(0, wide, new.bfloat16()), x[1].scatter(2, wide[:9] % 5, 1.0)


def reductions(x, at, new):
    wide, new = at[:, None, None].expand_as(new), torch.where(new > 1.8, torch.nan, new)
    ways = [("amax", False), ("amin", True), ("mean", False)]
    return *(x[0].scatter_reduce(0, wide, new, how, include_self=own) for how, own in ways), x[1].index_reduce(
        0, at, new, "mean"
    )


def bags(x, at, new):
    table, offsets = x[0].flatten(1), torch.cat([at[3:4], at[:2], at[7:8], at[7:8] + 4])  # two are empty
    return (
        F.embedding_bag(at, table, offsets, mode="sum", per_sample_weights=new[:, 0, 0]),
        F.embedding_bag(at, table, offsets, mode="mean", include_last_offset=True, padding_idx=-1),
        F.embedding_bag(at, table, offsets, mode="max", padding_idx=7),
        F.embedding_bag(at[:10].view(2, 5), table),
    )


@pytest.mark.filterwarnings("ignore:index_reduce")
@pytest.mark.parametrize("function", [sums, reductions, bags])
def test_repeated_positions_all_count(function, interpreter):
    check(function, [CACHE, REPEATED, NEW], interpreter)


def test_the_last_write_wins_on_a_cpu_and_a_gpu_gives_way_to_deterministic_algorithms():
    module, inputs = Function(lambda x, at, new: x[0].index_copy_(0, at, new).sum(0)), [CACHE, REPEATED, NEW]
    trace = compiler.trace(module, inputs)
    assert difference(first_choice(trace, detect("cpu")), module, inputs, run_here) is None
    assert first_choice(trace, H100).features["atomic_sums"] == 1
    single = compiler.trace(module, [CACHE, REPEATED[:1], NEW[:1]])
    assert "atomic_sums" not in first_choice(single, H100).features


@pytest.mark.parametrize("bad", [-1, 7])
def test_a_position_out_of_range_fails_and_leaves_the_rest_of_the_argument(bad, interpreter):
    module = Function(lambda x, at, new: x.view(4, 7, 3, 5)[1].index_copy_(0, at, new).sum())
    for built, run in runs_of(compiler.trace(module, [CACHE, REPEATED % 7, NEW]), interpreter):
        inputs = [CACHE.clone(), torch.full((11,), bad), NEW]
        with pytest.raises(Exception, match="index out of range"):
            call(built, module, inputs, lambda *tensors, built=built, run=run: run(built.source, tensors))
        assert torch.equal(inputs[0], CACHE)


def test_one_kernel_writes_any_number_of_tokens(interpreter):
    def write(cache, at, new):
        cache[0, at] = new
        cache[1, : at.shape[0]] = new
        return cache[0].index_add(0, at // 2, new)

    module, tokens = Function(write), Dim(name="tokens", low=2, high=11, size=11, axes=((1, 0), (2, 0)))
    for built, run in runs_of(compiler.trace(module, [CACHE, DISTINCT, NEW], [tokens]), interpreter):
        assert difference(built, module, [CACHE, DISTINCT[:4], NEW[:4]], run) is None


def test_sums_in_runs_and_in_registers_are_right_for_any_order_and_number_of_edges(interpreter):
    module = Function(lambda x, source, target: (x * 2).index_add(0, target, x[source]).relu())
    rising, edges = REPEATED.sort().values, Dim(name="edges", low=2, high=11, size=11, axes=((1, 0), (2, 0)))
    trace = compiler.trace(module, [x := CACHE[0].flatten(1), DISTINCT, rising], [edges])
    moves = [
        "SumRuns('index_put:1', 4)",
        "Split('index_put_scattered:1', 'i', 4)",
        "Map('index_put_scattered:1', 'j', 'lane')",
    ]
    for built in (
        compiler.build(trace, SMALL_GPU, {"runs": 1}),
        compiler.rebuild(trace, H100, compiler.Recipe((*moves,))),
    ):
        for target in (rising[:9], REPEATED, torch.full((6,), 2)):
            assert difference(built, module, [x, DISTINCT[: len(target)], target], interpreter.run) is None
    assert "_pending" in built.source


def test_a_graphs_messages_are_never_stored():
    task = load_task("workloads/serve/graph_messages", device="cpu", size="cuda")
    program = parse(first_choice(compiler.trace(*task.sketch()), H100).ir)
    assert max(program.buffers[name].numel for name in program.stored) == 200_000 * 128
    assert "y" in program.find("index_put_own")[0].writes


def test_the_gradient_of_a_gather_is_a_scatter(interpreter):
    module, inputs = Function(lambda x, at: x.gather(1, at.expand(2, -1)).sin()), draw((2, 14), REPEATED)
    built = first_choice(with_backward(module, inputs), SMALL_GPU)
    assert built.fallback_ops == ()
    check_gradients(built, module, inputs, lambda *given: interpreter.run(built.source, *given))


def test_a_decode_steps_rotation_and_both_its_writes_are_one_kernel():
    task = load_task("workloads/serve/rope_cache_write", device="cpu", size="cuda")
    built = first_choice(compiler.trace(*task.sketch()), H100)
    assert (built.features["kernels"], built.features["calls"]) == (1, 0)


def test_a_nest_cannot_read_what_it_scatters_into():
    text = (
        "hotloop ir 1\ninputs x at\noutputs\nx: f32[4]\nat: i64[4]\n\nnest i; warps 4\ni:4\n| scatter x[at[i]] = x[i]"
    )
    with pytest.raises(Illegal, match="scatters into"):
        parse(text)
