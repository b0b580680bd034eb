"""Kernels mean what eager means: casts, integers, aliases, strides, empty tensors, indices, and what stays a call."""

import collections
import copy
import math
import random

import pytest
import torch
import torch.nn.functional as F
from programs import SMALL_GPU, Function, draw
from torch import nn

from hotloop.evals.benchmarks.coverage import call, first_choice
from hotloop.evals.differential.compare import difference, run_here
from hotloop.tools import compiler
from hotloop.tools.ir.interpret import interpret
from hotloop.tools.ir.text import parse
from hotloop.tools.target import H100, detect

X, Y = draw((6, 40), (6, 40))
IDS = torch.randint(0, 50_000, (6, 40), dtype=torch.int32, generator=torch.Generator().manual_seed(0))
POWERS = 2.0 ** torch.arange(-40, 41)
ROWS = torch.tensor([5, 1, 3, 1, 2])
Pair = collections.namedtuple("Pair", "low high")


@torch.library.custom_op("as_in_eager::strides", mutates_args=())
def strides_of(x: torch.Tensor) -> torch.Tensor:
    return torch.tensor([float(step) for step in x.stride()], device=x.device)


@torch.library.custom_op("as_in_eager::bump", mutates_args=["x"])
def bump(x: torch.Tensor) -> None:
    x.add_(1)


strides_of.register_fake(lambda x: x.new_empty(x.dim()))


def residual(x):
    value = x * 1.5 + 0.25
    return value.bfloat16(), value - value.bfloat16().float(), x - x.half().float()


def after_dropout(x):
    hidden = x * 2 + 1
    return F.dropout(hidden, 0.1, training=False).relu_() + hidden, F.dropout(x, 0.0)


def shared_results(x, y):
    z = F.silu(x) * y
    return z, z.clone(), z, z.t(), *z.chunk(2, 1), (z + 1)[:, -1], (z - 1)[0].expand(3, 40), x.t().contiguous()


def updated(x, y):
    bits = x.view(torch.int32)
    before = bits + 0
    x[1:].mul_(y[1:])
    return x, x[2:, ::3], bits, before, bits.clone()


def bumped(x):
    y = x * 2
    bump(y[1:, ::2])
    return y.sigmoid()


def other_dtypes(x, wide):
    wide.t().add_(x.t().double())
    return (x * 100).clamp(-448, 448).to(torch.float8_e4m3fn), wide.t() * 2, torch.fft.rfft(x).conj().imag * 2


def filled_in_a_loop(x):
    out, kept = x.new_zeros(6, 40), []
    for step in range(30):
        out[:, step] = x[:, step].tanh() + (out[:, 3] if step == 20 else step)
        kept += [out * 1] if step == 12 else []
    out[1:, 30::3] = x[1:, :4]
    return out, *kept


def quotients(*numbers):
    return [
        result
        for n in numbers
        for result in (n // 7, n % 7, n.div(7, rounding_mode="trunc"), n.fmod(7), n // 1, n % torch.tensor(4))
    ]


def quotients_of_positions(x):
    behind = torch.arange(6, device=x.device)[:, None] - torch.arange(40, device=x.device)
    return *quotients(behind, 3 - behind.abs()), behind.abs() // 3 * 2**30, x.masked_fill(behind % 3 == 1, 0.0)


CASES = {
    "filled_in_a_loop": (filled_in_a_loop, X),
    "rolled_then_gathered": (lambda x, at: x.roll(2, 1)[:, at], X, torch.tensor([0, 1, 2, -1])),
    "bags_of_strided_indices": (lambda x, at: F.embedding_bag((at % 6)[:, ::2], x, mode="max") * 2, X, IDS.long()),
    "positions_that_are_0_or_1": (
        lambda x, flags, u: (
            flags.index_select(0, flags[:9].long() % 40),
            x[0].half()[(x[1] > 0).long()],
            u[u.clamp(max=1).long()],
            x[:, (x[2] > 0).long() % 40] * 2,
        ),
        X,
        X[3] > 0,
        (IDS[0] % 3).byte(),
    ),
    "casts": (residual, X),
    "sentinels": (
        lambda x, m: (torch.where(m == -10000.0, 0.0, x), m.clamp(min=-0.1).float(), m.masked_fill(x > 0, 0.1).float()),
        X.bfloat16(),
        torch.where(Y > 0, -10000.0, 0.0).bfloat16(),
    ),
    "steps_of_16_bits": (
        lambda x: (
            (x * 10 + 1).floor(),
            (x * 3 / 7).long(),
            x * 3 == (x * 3).amax(1, keepdim=True),
            (x * 0.1).argmax(),
        ),
        (X * 40).round().bfloat16() / 10,
    ),
    "wrap_around": (
        lambda n: (
            (n * 1103515245 + 12345).float(),
            n * n > 0,
            n.cumprod(1, dtype=torch.int32) * 0.5,
            n.long() ** 5 < 0,
        ),
        IDS,
    ),
    "wide_counters": (lambda x: (torch.arange(40).clamp(min=3) * 2**30 + x.long(), torch.arange(40) * 2**61 > 0), X),
    "powers": (
        lambda x, n: (x.log2().floor(), (10.0**n).log10().floor(), (n * n).sqrt().long(), (n * 49 / (n + 0)).floor()),
        POWERS,
        torch.arange(1.0, 11.0),
    ),
    "quotients": (quotients, torch.tensor([-(2**63), 1 - 2**63, -9, -7, -1, 0, 6, 7, 2**63 - 1]), IDS - 25_000),
    "quotients_of_positions": (quotients_of_positions, X),
    "powers_of_two": (
        lambda x, n: (
            2.0 ** (x * 9),
            x.bfloat16().exp2(),
            torch.tensor(2.0) ** x,
            (2.0**n * 2.0**-n).long(),
            n.exp2() > 0,
        ),
        X,
        torch.arange(-127, 128),
    ),
    "decays": (
        lambda x, n: (x[:, None] ** n, 0.9**n, (-1.1) ** n.float(), x.bfloat16()[:, None] ** n, torch.tensor(0.0) ** n),
        torch.tensor([0.9, 0.999, 1.0, 1.01, 7.3, 1e-5, 0.0, -1.0, -0.97, math.inf, math.nan]),
        torch.cat([torch.arange(-9, 10), torch.arange(-800, 4000, 37)]),
    ),
    "signs": (lambda x, n: (x.sign(), x.log().sign(), (x.bfloat16() * 3 - 1).sign(), (n - 25_000).sign()), X, IDS),
    "arithmetic_on_bools": (
        lambda x, y: (
            (x > 0) ^ (y > 0) ^ (x > y),
            torch.logical_xor(x.relu(), y.relu()),
            (x > 0) * (y > 0) + (x > y),
            torch.maximum(x > 0, torch.minimum(y > 0, x > y)),
            x.log().isfinite(),
            x.masked_fill(torch.ones(6, 40).tril(2) == 0, 3.0),
            x.masked_fill(~torch.ones(6, 40, dtype=torch.bool).triu(), 3.0),
        ),
        X,
        Y,
    ),
    "extreme_deviations": (lambda x: ((x * 1e30).std(1) * 1e-30, (x * 1e-30).std(0) * 1e30, *torch.std_mean(x, 1)), X),
    "constant_scans": (
        lambda x: (
            torch.ones_like(x, dtype=torch.bool).cumsum(1, dtype=torch.float16),
            torch.full_like(x, 1.1).cumprod(0),
        ),
        X,
    ),
    "dropout_that_is_off": (after_dropout, X),
    "shared_results": (shared_results, X, Y),
    "updates": (updated, X, Y),
    "no_result": (lambda p, g: None if p.sub_(0.1 * g) is p else p, X, Y),
    "typed_results": (lambda x: {"both": Pair(x.min(1), x.sum().item()), "size": x.shape[0]}, X),
    "empty_tensors": (
        lambda none, x: (torch.cat([none, F.silu(x)], -2), x[:0] + 1, x[:, :0].sum(1) + x[:, 0], x[:, :0] @ x[:0]),
        torch.empty(0),
        X,
    ),
    "layouts_for_calls": (
        lambda x: (
            torch.view_as_complex(x.view(6, 2, 20).transpose(1, 2).contiguous()) * 1j,
            (x.t() * 2)[1:].unfold(0, 3, 2) + 1,
            (x.t() * 2)[:, 1:].diagonal() + 1,
            strides_of((x.t() + 1)[::2]),
        ),
        X,
    ),
    "an_op_that_writes": (bumped, X),
    "other_dtypes": (other_dtypes, X, Y.double()),
    "sizes_from_data": (
        lambda x: (x.tanh()[x > 0].sum() * x, x * x.max().item(), x.round().unique().sum() + x, x.split(6)[0].exp()),
        X,
    ),
    "branches": (lambda x: torch.cond(x.sum() > 0, lambda y: y.sin() * 2, lambda y: y.cos(), [x.exp()]) + 1, X),
    "constants": (lambda x: x * torch.tensor([n / 7 for n in range(40)]) + torch.tensor([1j]).abs(), X),
    "indices_that_are_left_out": (
        lambda x, n: F.pad(x[n[1:].abs() - 1].relu(), (0, 0, 2, 3)) + F.pad(F.embedding(n[1:] - 1, x), (0, 0, 1, 4)),
        X,
        torch.tensor([-100, 6, 1, 2, 4, 3]),
    ),
}


@pytest.fixture(params=["c", "triton", pytest.param("cuda", marks=pytest.mark.gpu)])
def back_end(request):
    """Its target, its device, and how to run its source."""
    if request.param == "triton":
        return SMALL_GPU, "cpu", request.getfixturevalue("interpreter").run
    return (detect("cpu"), "cpu", run_here) if request.param == "c" else (H100, "cuda", run_here)


@pytest.mark.parametrize("name", CASES)
def test_the_kernel_is_the_op(name, back_end):
    (function, *inputs), (target, device, run) = CASES[name], back_end
    if "as_in_eager" in "".join(trace_of(name).lowered.fallback_ops) or name == "an_op_that_writes":
        target, run = (detect("cpu"), run_here) if device == "cpu" else (target, run)  # ops are known in this process
    if name == "extreme_deviations" and device == "cuda":
        pytest.skip("eager itself overflows on a GPU")
    with torch.device(device):
        inputs = [x.to(device) for x in inputs]
        built = first_choice(trace_of(name) if device == "cpu" else compiler.trace(Function(function), inputs), target)
        assert difference(built, Function(function), inputs, run) is None
    assert parse(built.ir).steps and any(parse(built.ir).nests)
    if target is SMALL_GPU and name in (
        "constant_scans",
        "casts",
        "powers",
        "indices_that_are_left_out",
        "quotients_of_positions",
    ):
        assert compiler.precompile(built.unit(), H100).error is None


def trace_of(name, traces={}):  # noqa: B006
    function, *inputs = CASES[name]
    return traces.get(name) or traces.setdefault(name, compiler.trace(Function(function), inputs))


def run_case(name, *inputs):
    built, inputs = first_choice(trace_of(name), detect("cpu")), inputs or copy.deepcopy(CASES[name][1:])
    return call(built, nn.Module(), inputs, lambda *tensors: run_here(built.source, tensors))


def test_a_cast_leaves_a_remainder_that_gives_the_value_back():
    high, low, _ = run_case("casts", torch.full((6, 40), 1.002))
    assert high.unique().item() == 1.75 and low.unique().item() == pytest.approx(0.003, rel=1e-4)


@pytest.mark.parametrize(
    "name", ["quotients", "quotients_of_positions", "powers_of_two", "decays", "signs", "arithmetic_on_bools"]
)
def test_the_ops_of_masks_and_scores_are_all_lowered(name):
    assert not trace_of(name).lowered.fallback_ops


def test_remainders_of_floats_stay_calls():
    trace = compiler.trace(Function(lambda x: (x % 3, x.fmod(2))), [X])
    assert len(trace.lowered.fallback_ops) == 2


def test_each_power_of_a_decay_is_within_a_few_ulps():
    x, n = CASES["decays"][1:]
    for found, exact in zip(run_case("decays"), (x.double()[:, None] ** n, x[0].double() ** n), strict=False):
        torch.testing.assert_close(found, exact.float(), rtol=4 * 2.0**-23, atol=2.0**-126, equal_nan=True)


def test_exp2_is_exact_at_whole_numbers():
    assert run_case("powers_of_two")[3].tolist() == [1] * 255


def test_mending_the_nans_of_a_softmax_rounds_no_scores():
    trace = compiler.trace(Function(lambda x: (x / 3).softmax(-1).nan_to_num()), [X.bfloat16()])
    assert "div_rn" not in trace.ir and "bfloat" not in trace.ir


def test_log2_is_exact_at_powers_of_two():
    assert run_case("powers")[0].tolist() == list(range(-40, 41))


def test_an_int32_product_wraps():
    assert run_case("wrap_around", torch.full_like(IDS, 2))[0].unique().item() == torch.tensor(-2087924461.0).item()


def test_an_update_returns_the_very_input_and_a_clone_shares_nothing():
    x = X.clone()
    assert run_case("updates", x, Y)[0] is x
    first, clone, again, *_ = run_case("shared_results")
    first.zero_()
    assert again is first and torch.allclose(clone, F.silu(X) * Y, atol=1e-6)


def test_a_loop_that_fills_a_tensor_writes_only_its_parts():
    def fill(x):
        out = torch.empty_like(x)
        for step in range(40):
            out[:, step] = x[:, step] + step
        return out

    trace = compiler.trace(Function(fill), [X])
    assert sum(nest.volume(nest.extents) for nest in trace.lowered.program.nests) < 12 * X.numel()
    assert torch.equal(run_here(first_choice(trace, detect("cpu")).source, [X])[0], X + torch.arange(40))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.float16])
def test_other_bytes_than_0_and_1_in_a_bool_argument_are_refused(dtype):
    with pytest.raises(compiler.Untraceable, match="bool tensor through a view"):
        compiler.trace(Function(lambda flags: flags.view(dtype).add_(1)), [X > 0])


def test_eager_s_own_strides_replace_those_of_the_trace():
    trace = compiler.trace(Function(lambda x: x * 2), [X]).with_strides([(1, 6)])
    (y,) = run_here(first_choice(trace, detect("cpu")).source, [X])
    assert y.stride() == (1, 6) and torch.equal(y, X * 2)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_a_recurrent_layer_is_one_library_call(kind, back_end):
    target, device, run = back_end
    module = Function(lambda layer, x: layer(x.tanh())[0][:, -1] * 2, kind(8, 5, 2, batch_first=True)).to(device)
    inputs = [x.to(device) for x in draw((3, 50, 8))]
    built = first_choice(compiler.trace(module, inputs), target)
    assert (len(built.library_ops), built.fallback_ops, built.features["calls"]) == (1, (), 1)
    with torch.backends.cudnn.flags(allow_tf32=False):
        assert difference(built, module, inputs, run) is None


GATHERS = {
    "embedding": lambda x, n: F.embedding(n, x) * 2,
    "index": lambda x, n: x[1:][n - 1].sum(1),
    "index_select": lambda x, n: x.t().index_select(1, n).softmax(1),
    "gather": lambda x, n: torch.where(x[:5, :1] > 9, x.gather(0, n[:, None]), 0.0),
    "cross_entropy": lambda x, n: F.cross_entropy(x[:5, :6], n),
    "product": lambda x, n: x[n].repeat(4, 1) @ x.repeat(3, 1).t(),
    "index_put": lambda x, n: x.index_put([n[:1]], x[:1] * 2),
    "one_hot": lambda x, n: F.one_hot(n, 6) * x[:5, :6],
}


@pytest.mark.parametrize("name", GATHERS)
def test_an_index_out_of_range_fails(name, interpreter):
    module = Function(GATHERS[name])
    trace = compiler.trace(module, [X, ROWS])
    on_cpu, on_gpu = (first_choice(trace, target) for target in (detect("cpu"), SMALL_GPU))
    runs = [
        (on_cpu, run_here),
        (on_gpu, interpreter.run),
        (on_gpu, lambda _, tensors: interpret(parse(on_gpu.ir), tensors)),
    ]
    for built, run in runs:
        assert difference(built, module, [X, ROWS], run) is None
        for bad in (6, -7, 2**32):
            rows = ROWS.index_fill(0, torch.tensor(0 if name == "index_put" else random.Random(bad).randrange(5)), bad)
            with pytest.raises((IndexError, RuntimeError)):
                module(X, rows)
            with pytest.raises(Exception, match=r"index out of range|Class values"):
                call(built, module, [X, rows], lambda *tensors, built=built, run=run: run(built.source, tensors))


def branching(x, steps):
    assert (x > -100).all()
    y = x.add_(1) * 2
    if x.isnan().any() or torch.equal(x, y):
        y = y.nan_to_num()
    for _ in range(int(steps.sum())):
        y = y.tanh()
    return y


def test_a_branch_on_values_is_followed_and_another_path_is_declined_with_nothing_changed(back_end):
    target, device, run = back_end
    x, steps = X.to(device, copy=True), torch.tensor([1, 1], device=device)
    built = first_choice(compiler.trace(Function(branching), [x, steps]), target)
    assert torch.equal(x.cpu(), X)
    (y,) = run(built.source, [x, steps])
    assert torch.allclose(y.cpu(), ((X + 1) * 2).tanh().tanh(), atol=1e-6) and torch.equal(x.cpu(), X + 1)
    for other, count in ((x.clone(), steps + 1), (x - 500, steps), (x * 0 - 1, steps)):
        before = other.clone()
        assert run(built.source, [other, count]) is None and torch.equal(other, before)


@pytest.mark.parametrize(
    "asks",
    [
        lambda x: x.max() > 30,
        lambda x: (x > 30).any().item(),
        lambda x: x.max().item() > 30,
        lambda x: (x > 30).sum().item(),
        lambda x: 0 < (x > 30).sum().item() < 500,
        lambda x: (x[0, :2] > 30).tolist()[1],
        lambda x: not torch.allclose(x, x.clamp(max=30)),
        lambda x: {0: False}.get(int(x.amax() // 30), True),
        lambda x: x.min().item() >= x[0, 0].clamp(min=30, max=31).item(),
    ],
)
def test_every_way_to_ask_a_tensor_is_asserted(asks):
    trace = compiler.trace(Function(lambda x: -x if asks(x) else x * 2), [X])
    source = first_choice(trace, detect("cpu")).source
    assert torch.equal(run_here(source, [Y])[0], Y * 2)
    assert run_here(source, [Y + 50]) is None


def test_an_assertion_on_data_stays():
    def invert(x):
        return torch.linalg.inv(x[:, :6] * 2) + 1

    source = first_choice(compiler.trace(Function(invert), [X]), detect("cpu")).source
    assert torch.allclose(run_here(source, [X])[0], invert(X), atol=1e-4)
    with pytest.raises(torch.linalg.LinAlgError):
        run_here(source, [torch.zeros_like(X)])


def test_a_small_sum_down_columns_keeps_its_small_terms(interpreter):
    x = torch.full((128, 128), 5e-8)
    x[0] = 1
    (y,) = interpreter.run(first_choice(compiler.trace(Function(lambda x: x.sum(0)), [x]), H100).source, [x])
    assert (y.double() - x.double().sum(0)).abs().max() < 1e-6
