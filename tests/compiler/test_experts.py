"""Loops over experts as one expression, and products whose rows are grouped by the weight that they select."""

import pytest
import torch
import torch.nn.functional as F
from programs import SMALL_GPU, Function, draw, gpu_mismatch, triton_mismatch

from hotloop.evals.benchmarks.coverage import mismatch
from hotloop.tasks.capture.live import from_live
from hotloop.tasks.dims import Dim
from hotloop.tools import compiler
from hotloop.tools.codegen.host import load
from hotloop.tools.ir.interpret import interpret
from hotloop.tools.ir.text import parse
from hotloop.tools.target import H100, detect

TOKENS, WIDTH, HIDDEN, EXPERTS = 19, 24, 16, 4


def inputs_for(tokens=TOKENS, dtype=torch.float32, experts=EXPERTS):
    """Expert 1 has no rows, and many tokens pick one expert twice."""
    chosen = torch.randint(experts, (tokens, 2), generator=torch.Generator().manual_seed(1))
    shapes = (tokens, WIDTH), (tokens, 2), (experts, 2 * HIDDEN, WIDTH), (experts, WIDTH, HIDDEN)
    x, *others = ((each / 2).to(dtype) for each in draw(*shapes))
    return [x, chosen.masked_fill(chosen == 1, 0), *others]


def expert(x, up, down):
    gate, value = F.linear(x, up).chunk(2, -1)
    return F.linear(F.silu(gate) * value, down)


def by_where(x, chosen, weights, up, down):
    total = torch.zeros_like(x)
    for c in range(len(up)):
        token, slot = torch.where(chosen == c)
        total.index_add_(0, token, expert(x[token], up[c], down[c]) * weights[token, slot, None])
    return total


def by_those_hit(x, chosen, weights, up, down):
    total, masks = torch.zeros_like(x), F.one_hot(chosen, EXPERTS + 1).permute(2, 1, 0)
    for c in torch.greater(masks.sum(dim=(-1, -2)), 0).nonzero():
        if c[0] == EXPERTS:
            continue
        slot, token = torch.where(masks[c[0]])
        rows = expert(x[None, token].reshape(-1, WIDTH), up[c[0]], down[c.item()])
        rows *= weights[token, slot, None]
        total.index_add_(0, token, rows.to(total.dtype))
    return total


def by_update(x, chosen, weights, up, down):
    """It holds only some of the experts, and a token that picks one twice gets it once."""
    total, counts = x.clone(), torch.bincount(chosen.flatten(), minlength=EXPERTS).tolist()
    for c in range(1, EXPERTS):
        if counts[c] == 0:
            continue
        token, slot = torch.where(chosen == c)
        total[token] += (
            expert(x[token], up[c - 1], down.flatten(0, 1)[c * WIDTH : (c + 1) * WIDTH]) * weights[token, slot, None]
        )
    return total


def by_any(x, chosen, weights, up, down):
    total = torch.zeros_like(x)
    for c, (one, other) in enumerate(zip(up, down.mT, strict=True)):
        if (mask := (chosen == c).any(-1)).any():
            total[mask] += F.gelu(x[mask] @ one[:HIDDEN].T) @ other * x[mask, c].unsqueeze(1)
    return total


def by_assignment(x, chosen, weights, up, down):
    y = x.clone()
    for c in range(EXPERTS - 1):
        mask = chosen[:, 0] == c
        y[mask] = F.layer_norm(expert(y[mask], up[c], down[c]), (WIDTH,), up[c, 0])
    return y


def by_flat_positions(x, chosen, weights, up, down):
    total = torch.zeros_like(x)
    for c in range(EXPERTS):
        at = (chosen.flatten() == c).nonzero().squeeze(1)
        if len(at):
            total = total.index_add(0, at // 2, expert(x[at // 2], up[c], down[c]) * weights.flatten()[at, None])
    return total


def batched(x, chosen, weights, up, down):
    gate, value = torch.einsum("tk,tsnk->tsn", x, up[chosen]).chunk(2, -1)
    rows = torch.bmm(down[chosen.flatten()], (F.silu(gate) * value).reshape(-1, HIDDEN, 1))
    return (rows.view(*chosen.shape, -1) * weights[..., None]).sum(1)


def adapters(x, chosen, weights, up, down):
    low = torch.einsum("tk,trk->tr", x, up[chosen[:, 0], :HIDDEN])
    return x @ up[0, :WIDTH] + torch.einsum("tr,tnr->tn", low, down[chosen[:, 0]])


def in_order(x, chosen, weights, up, down):
    keys, order = chosen.flatten().sort(stable=True)
    ends = (keys[:, None] <= torch.arange(len(up))).sum(0, dtype=torch.int32)
    dtype = torch.float32 if x.dtype == torch.float64 else x.dtype
    gate, value = torch._grouped_mm(x[order // 2].to(dtype), up.mT.to(dtype), ends).chunk(2, -1)
    rows = torch._grouped_mm(F.silu(gate) * value, down.mT.to(dtype), ends)
    return (rows[order.argsort().view_as(chosen)] * weights[..., None]).sum(1)


def seeds(trace):
    return compiler.strategies(trace, H100, 0.0)[0].seeds


def interpreted(built, module, inputs):
    return mismatch(built, module, inputs, lambda *tensors: interpret(parse(built.ir), tensors))


def kinds(built):
    return [move.partition("(")[0] for move in built.recipe.moves]


@pytest.mark.parametrize("function", [by_those_hit, by_update, by_any, by_assignment, by_flat_positions])
def test_a_loop_is_one_product_for_each_weight(function):
    module, inputs = Function(function), inputs_for()
    trace = compiler.trace(module, inputs)
    built = compiler.build(trace, SMALL_GPU, {"group": 16})
    assert trace.ir.count("] += ") <= 5 and kinds(built).count("Group") == 1
    assert interpreted(built, module, inputs) is None


def test_a_row_that_no_step_picks_may_name_any_token():
    def padded(x, chosen, tokens, up):
        total = torch.zeros_like(x)
        for c in range(EXPERTS):
            token = tokens[chosen == c]
            total.index_add_(0, token, x[token] @ up[c, :WIDTH])
        return total

    x, _, _, up, _ = inputs_for()
    module, inputs = Function(padded), [x, torch.tensor([0, -1, 2, -1, 3, 2]), torch.tensor([3, -1, 3, 99, 18, 0]), up]
    built = compiler.build(compiler.trace(module, inputs), SMALL_GPU, {"group": 16})
    assert "Group" in kinds(built) and interpreted(built, module, inputs) is None


def test_a_loop_in_a_live_function(tmp_path):
    def updated(x, chosen, weights, up, down):
        total = torch.zeros_like(x)
        for c in range(2, EXPERTS):
            mask = chosen[:, 0] == c
            total[mask] += expert(x[mask], up[c], down[c])
        return total

    built = compiler.build(compiler.trace_task(from_live(updated, inputs_for(), tmp_path)), SMALL_GPU, {"group": 16})
    assert "Group" in kinds(built) and interpreted(built, Function(updated), inputs_for()) is None


def test_listed_experts_are_stacked():
    class Listed(torch.nn.ModuleList):
        def forward(self, x, chosen):
            y = x.new_empty(*chosen.shape, 8)
            for c, layer in enumerate(self):
                y[chosen == c] = layer(x[:, None].expand(-1, 2, -1)[chosen == c])
            return y

    module, inputs = Listed(torch.nn.Linear(WIDTH, 8) for _ in range(EXPERTS)), inputs_for()[:2]
    assert interpreted(compiler.build(compiler.trace(module, inputs), SMALL_GPU, {"group": 16}), module, inputs) is None


@pytest.mark.parametrize(
    ("function", "tokens", "dtype", "knobs"),
    [
        (by_where, TOKENS, torch.bfloat16, {"group": 16, "resident": 1, "tma": 2}),
        (batched, 1, torch.float16, {}),
        (adapters, TOKENS, torch.float32, {}),
        (in_order, TOKENS, torch.bfloat16, {}),
    ],
)
def test_grouped_kernels(function, tokens, dtype, knobs, interpreter):
    module, inputs = Function(function), inputs_for(tokens, dtype)
    trace = compiler.trace(module, inputs)
    built = compiler.build(trace, SMALL_GPU, {**seeds(trace)[0], **knobs})
    assert kinds(built).count("Group") == 1 and not built.library_ops
    assert triton_mismatch(interpreter, built, module, inputs) is None


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [3, 700])
def test_every_seed_on_a_gpu(tokens, tmp_path):
    module, inputs = Function(by_where), inputs_for(tokens, torch.bfloat16)
    trace = compiler.trace(module, inputs)
    for number, knobs in enumerate(seeds(trace)):
        (folder := tmp_path / str(number)).mkdir()
        assert gpu_mismatch(compiler.build(trace, H100, knobs), module, inputs, folder) is None


def test_the_activation_is_an_epilogue_and_spare_tiles_are_never_walked():
    shapes = (2048, 2048), (2048, 8), (2048, 8), (8, 1536, 2048), (8, 2048, 768)
    inputs = [torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in shapes]
    inputs[1] = inputs[1].long()
    trace = compiler.trace(Function(by_where), inputs)
    ours, *others = (compiler.build(trace, H100, knobs) for knobs in seeds(trace)[:3])
    products = [nest for nest in parse(ours.ir).nests if any(loop.kind == "dot" for loop in nest.loops)]
    assert ours.features["kernels"] == 6 and [{"x3", "x4"} & {*nest.tma} for nest in products] == [{"x3"}, {"x4"}]
    assert ours.source.count("_live_ptr)") == 2
    assert ("aten._grouped_mm.default",) in [built.library_ops for built in others]


def test_a_number_of_tokens_that_varies(interpreter, tmp_path):
    dim = Dim(name="tokens", low=2, high=70, size=70, axes=((0, 0), (1, 0), (2, 0)))
    module = Function(by_where)
    trace = compiler.trace(module, inputs_for(70, torch.bfloat16), [dim])
    built, inputs = compiler.build(trace, SMALL_GPU, seeds(trace)[0]), inputs_for(5, torch.bfloat16)
    assert "Group" in kinds(built) and "atomic" not in built.source
    assert triton_mismatch(interpreter, built, module, inputs) is None

    built = compiler.build(trace, detect("cpu"), {})
    assert built.library_ops == ("aten._grouped_mm.default",)
    assert mismatch(built, module, inputs, load(built.source, tmp_path).run) is None


def centred(rows, c, count):
    return rows - rows.mean(0)


def unlike(rows, c, count):
    return rows * (c + 1)


def by_count(rows, c, count):
    return rows if count() > 2 else -rows


def by_even_count(rows, c, count):
    return rows if count() % 2 else -rows


@pytest.mark.parametrize(
    ("after", "reason"),
    [
        (centred, "may mix the picked rows"),
        (unlike, "differ in more"),
        (by_count, "how many rows"),
        (by_even_count, "how many rows"),
    ],
)
def test_a_loop_that_is_no_one_expression_ends_soon_with_advice(after, reason):
    def loop(x, chosen, weights, up, down):
        total, masks = torch.zeros_like(x), F.one_hot(chosen, len(up)).permute(2, 0, 1)
        for c in masks.sum((1, 2)).nonzero().flatten().tolist():
            token, _ = torch.where(masks[c])
            total.index_add_(0, token, after(x[token] @ down[c] @ down[c].T, c, token.numel))
        return total

    with pytest.raises(compiler.Untraceable, match=f"{reason}.*torch._grouped_mm"):
        compiler.trace(Function(loop), [each.to("meta") for each in inputs_for()])


def test_a_short_loop_that_the_rule_refuses_stays_calls_and_a_long_one_ends(monkeypatch):
    def loop(x, chosen, weights, up, down):
        total = torch.zeros_like(x)
        for c in range(2):
            token, _ = torch.where(chosen == c)
            total.index_add_(0, token, (x[token] @ up[c, :WIDTH]).cumsum(0))
        return total

    assert "aten.nonzero.default" in compiler.trace(Function(loop), inputs_for()).lowered.fallback_ops
    monkeypatch.setattr("hotloop.tools.lower.experts.MOST_PRODUCTS", 1)
    with pytest.raises(compiler.Untraceable, match=r"cumsum may mix.*sorted form"):
        compiler.trace(Function(loop), inputs_for())
