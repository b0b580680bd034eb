import random
import re
from collections import Counter
from dataclasses import replace
from functools import cache

import pytest
import torch
import torch.nn.functional as F
from programs import draw, lowered, with_backward
from torch.testing import assert_close

from hotloop.evals.differential.compare import Function
from hotloop.tools.codegen import c, triton
from hotloop.tools.codegen.host import load, run_all
from hotloop.tools.codegen.triton.kernel import TritonWriter
from hotloop.tools.ir.canonical import tensors_of
from hotloop.tools.ir.interpret import interpret
from hotloop.tools.ir.nest import Illegal
from hotloop.tools.ir.text import parse, show
from hotloop.tools.moves import ListTiles, Move, parse_move
from hotloop.tools.schedules.script import Script
from hotloop.tools.target import detect


def decode(x, w, cache, position):
    y = F.rms_norm(x, (6,)) @ w
    torch.where(torch.arange(3)[:, None] == position, torch.cat([-y[:, 2:], y[:, :2]], 1), cache, out=cache)
    return cache.sum(0)


def scattered(x, cache, rows):
    cache[rows[2:6]] = x[:4].softmax(1)
    return cache.sin().index_add(0, rows, x * cache[rows.flip(0)]).exp()


def rotary(x, r):
    y = F.rms_norm(x + r, (6,))
    return torch.cat([-y[:, 3:], y[:, :3]], 1) * y, x + r


def sinks(q, k, v, sink):
    scores = (q @ k.T).masked_fill(torch.arange(7)[:, None] < torch.arange(7), -torch.inf)
    return torch.cat([scores, sink], 1).softmax(1)[:, :-1] @ v


def split_norm(x, r, z):
    total, (first, second) = x + r, z.view(3, 4, 2).split([3, 1], 1)
    return first.softmax(2), second.sin(), total, 2 * total.sin()[:, 3:]


def stepped(weight, mean, other, gradient):
    weight.sub_(mean * 0.5)
    mean.lerp_(gradient, 0.25)
    other.mul_(gradient.sum())
    return weight + 1


def attended(q, packed):
    k, v = packed.chunk(2, -1)
    return (q @ k.mT / 2).softmax(-1) @ v


def grouped_heads(q, k, v, length):
    k, v = (x.repeat_interleave(2, 0) for x in (k, v))
    return (q @ k.mT).masked_fill(torch.arange(7) >= length, -3e38).softmax(-1) @ v


def unpacked(x, packed, table, scales):
    levels = torch.stack([packed & 15, packed >> 4], -1).long()
    return x @ (table[levels].view(4, 2, 16) * scales[..., None]).view(4, 32).T


def averaged(x, w):
    out = [x[:, 0]]
    for t in range(1, 18):
        out.append(0.5 * out[-1] + x[:, t])
    return (torch.stack(out, 1) * w).sum(0)


def gated_experts(x, w, chosen):
    gate, value = (x[:, None] @ w[chosen]).chunk(2, -1)
    return gate.sin() * value


def grown(x):
    first, second = x.sum(0), x.amax(0)
    return torch.cat([first, second, torch.cat([first, second], 1).sum(1, keepdim=True)], 1)


EYE = torch.eye(8)
PROGRAMS = {
    "rotary": (rotary, (5, 6), (5, 6)),
    "depthwise": (lambda x, w: F.conv2d(x, w, padding=1, groups=2).amax(1), (1, 2, 5, 3), (2, 1, 3, 2)),
    "biased_conv": (lambda x, w, b: F.conv2d(x.exp(), w, b).relu(), (2, 2, 3, 4), (3, 2, 2, 2), (3,)),
    "paired": (lambda x: torch.view_as_real(torch.view_as_complex(x.view(3, 5, 2)).exp()).flatten(1), (3, 10)),
    "grown": (grown, (2, 3, 4)),
    "softmax": (lambda x: (x * x + x.sin() + 1).softmax(1), (3, 9)),
    "layer_norm": (lambda x: F.layer_norm(x, (6,)).amax(0), (3, 5, 6)),
    "matmul": (lambda x, w: (x @ w).relu(), (4, 9), (9, 3)),
    "summed_matmul": (lambda x, w, b: (F.linear(x, w, b) / 2).sum(1), (3, 7), (5, 7), (5,)),
    "pooled_conv": (lambda x, w: F.max_pool1d(F.conv1d(x, w, padding=1), 2), (1, 3, 5), (3, 3, 3)),
    "transposed_conv": (lambda x, w: F.conv_transpose1d(x, w, stride=2, padding=1).mean(2), (2, 2, 3), (2, 3, 3)),
    "scan": (lambda x: x.flip(1).cumsum(1).flip(1)[:, 1:].argmax(1), (3, 11)),
    "recurrence": (averaged, (3, 18), (18,)),
    "masked_matmul": (lambda x, w: (x @ w).tril(1).exp(), (5, 9), (9, 6)),
    "attention": (lambda q, k, bias: (q @ k.mT / 2 + bias).softmax(-1) @ k, (2, 3, 4), (2, 5, 4), (3, 5)),
    "decode": (decode, (1, 6), (6, 4), (3, 4), torch.tensor([1])),
    "scattered": (scattered, (9, 3), (5, 3), torch.tensor([0, 0, 0, 1, 3, 4, 4, 4, 4])),
    "stepped": (stepped, (3, 5), (3, 5), (4,), (3, 5)),
    "residual": (lambda x, w: x + F.linear(F.rms_norm(x, (6,)), w), (2, 3, 6), (6, 6)),
    "frozen": (lambda x, w: x @ (w / w.norm(dim=0)), (3, 5), (5, 4)),
    "sinks": (sinks, (7, 4), (7, 4), (7, 3), (7, 1)),
    "grouped_heads": (grouped_heads, (4, 1, 3), (2, 7, 3), (2, 7, 2), torch.tensor([5])),
    "experts": (gated_experts, (5, 3), (3, 3, 4), torch.tensor([2, 0, 2, 2, 0])),
    "picked": (lambda x, w, label: (x @ w).gather(1, label), (4, 9), (9, 3), torch.tensor([[2], [0], [1], [2]])),
    "ordered": (lambda x: (x / 3).topk(2).values.cumsum(1) + x.argsort(0)[:, :2], (3, 19)),
    "unpacked": (unpacked, (3, 32), torch.arange(64, dtype=torch.uint8).view(4, 16) * 3, (16,), (4, 2)),
    "eight_bits": (
        lambda x, w: torch._int_mm(x, w.T),
        *(torch.arange(272).to(torch.int8).view(17, 16)[cut:] for cut in (0, 1)),
    ),
    "rounded": (lambda x, w: (x @ w).float().softmax(1), EYE[:5].bfloat16(), EYE.bfloat16()),
    "gated": (
        lambda x, w, v: F.linear(x, w).float() * F.linear(x, v),
        *(each.bfloat16() for each in (EYE[:5].repeat(1, 4), EYE.repeat(2, 4) / 2, EYE.flip(0).repeat(2, 4))),
    ),
    "halves": (lambda x, w: (x @ w).float().exp(), *(each.bfloat16() for each in (EYE[:5], EYE.repeat(1, 8) / 2))),
}
TRAINED = {"trained": (lambda x, w: ((x @ w).sin() * x.exp()).softmax(1), (4, 5), (5, 5))}  # with a backward pass
TRAINED["loss"] = (lambda x, w, y: F.cross_entropy(x @ w, y), (5, 3), (3, 7), torch.tensor([1, -100, 6, 0, 1]))
TRAINED["called"] = (lambda x, w: x @ w, (2, 3, 4), (4, 5))
TRAINED["split"] = (split_norm, *[(3, 8)] * 3)
TRAINED["soft_loss"] = (lambda x, p: (x.log_softmax(1) * p.detach()).sum(), (3, 7), (3, 7))
TRAINED["attended"] = (attended, (1, 2, 4, 3), (1, 1, 5, 6))
PROGRAMS |= TRAINED
# Chance would seldom get far enough for some moves. A walk starts with a part of its program's opening, or all of it.
OPENINGS = {
    "sinks": "Splice('cat'); Inline('cat'); Inline('mm_in'); Fuse('softmax_sum'); Online('softmax_sum'); "
    "Hoist('mm_dot2', 'k'); Peel('softmax_max', 'k', 7); Chain('softmax_max_top', 'mm_dot'); "
    "Chain('mm_dot2_top', 'mm_dot'); Predicate('mm_dot'); Split('mm_dot', 'm', 2); Split('mm_dot', 'n', 2); "
    "Interchange('mm_dot', ('n.o', 'm.i')); Map('mm_dot', 'm.o', 'grid'); Map('mm_dot', 'm.i', 'lane'); "
    "Map('mm_dot', 'n.i', 'lane'); Map('mm_dot', 'n2', 'lane'); Reverse('mm_dot', 'm.o'); ListTiles('mm_dot', 'n.o')",
    "attended": "Reassociate('softmax_backward_data_sum', 'bmm_dot2'); ReadCopy('y'); LogSumExp('softmax'); "
    "MergeSums('sum_sum'); Inline('view'); Unscale('bmm_dot6'); JoinParts('cat', 'cat:1')",
    "rounded": "CastOperand('mm_dot', 'x'); Narrow('mm_dot'); Fuse('softmax_max'); Round('mm_dot')",
    "ordered": "SplitOrder('topk_key', 4); Fuse('topk_group_key'); Fuse('topk_key'); Fuse('cumsum'); "
    "Map('cumsum', 'g', 'lane'); Map('cumsum', 'u', 'lane'); Hold('cumsum', 'g'); Map('cumsum', 'c', 'lane'); "
    "Map('cumsum', 'j', 'lane'); CompareAsDoubles('topk_key')",
    "grouped_heads": "Inline('softmax_in'); Fuse('softmax_sum'); Online('softmax_sum'); Inline('bmm_in'); "
    "Hoist('bmm_dot2', 'k'); Chain('softmax_max', 'bmm_dot'); Chain('bmm_dot2_top', 'bmm_dot'); "
    "Regroup('bmm_dot', 'b', 2); PredicateFills('bmm_dot'); Guard('bmm_dot'); ShareMaximum('bmm_dot2_top')",
    "unpacked": "Inline('mm_in'); Settle('mm_dot'); Repack('mm_dot', 1); ScaleSums('mm_dot', 16); "
    "Planes('mm_dot_levels', 'ki', 8, 2)",
    "eight_bits": "EightBitLibrary('int_mm_dot')",
    "recurrence": "Delay('state', 1); Fuse('sum_sum')",
    "experts": "Separate('bmm_dot'); Group('bmm_dot_part', 2, ('bmm_dot_part2',))",
    "picked": "Pick('y', 'mm_dot')",
    "gated": "Fuse('y'); Fuse('linear_dot2'); Split('y', 'k', 16); Interchange('y', ('k.o', 'm', 'n')); "
    "Map('y', 'k.o', 'pipeline', 2); Map('y', 'm', 'lane'); Map('y', 'n', 'lane'); Tensorize('y', 'k.i', 'bf16'); "
    "Tma('y', ('x', 'x1', 'x2')); Stack('y')",
    "halves": "Narrow('mm_dot'); Fuse('y'); Split('y', 'n', 32); Interchange('y', ('n.o', 'm')); "
    "Map('y', 'n.o', 'grid'); "
    "Map('y', 'm', 'lane'); Map('y', 'n.i', 'lane'); Tensorize('y', 'k', 'bf16'); Tma('y', ('x', 'x1', 'y')); "
    "GridStride('y', 1); SplitEpilogue('y', 'n.i'); Approximate('y')",
}
SEEDS = range(8)
OUTSIDE_THE_FORM = (
    "accumulates over .* outside|needed after the loop|innermost part of the scan|a (dot|stack) needs|whole lane"
)


@cache
def start(name):
    """The program, its inputs and its cotangents."""
    if name == "frozen":
        program, inputs = lowered(*PROGRAMS[name])
        return replace(program, frozen=program.inputs[1:]), inputs, []
    if name not in TRAINED:
        return *lowered(*PROGRAMS[name], library=name in ("residual", "biased_conv")), []
    function, *shapes = TRAINED[name]
    traced, inputs = with_backward(Function(function), draw(*shapes)).start(name == "called"), draw(*shapes)
    cotangents = draw(7, *(traced.program.buffers[each].shape for each in traced.program.cotangents))[1:]
    return traced.program, [inputs[argument.key] for argument in traced.arguments], cotangents


@cache
def walk(name, seed):
    """A random legal sequence. Moves that need an untiled nest come first, or they would seldom be legal."""
    chance, script = random.Random(f"{name} {seed}"), Script(start(name)[0])
    early = ["Fuse", "Fuse", "Fuse", "Online", "Inline", "Fission", "Recompute", "Pack"]
    late = ["Split", "Split", "Merge", "Interchange", "Map", "Map", "Map", "SplitReduction", "Tensorize", "Launch"]
    first = chance.choices(early, k=8) if seed % 2 else ["Fuse", "Distribute", "Factor"]
    if name == "masked_matmul":
        first = ["Fuse", "Skip"]
    if name in ("summed_matmul", "pooled_conv") and seed % 4 == 3:
        first = ["Library", *first]
    if name == "attention" and seed % 2:
        first = ["Attention", *first]
    if name == "trained":
        first = [*["Rematerialize"] * (1 + seed % 4), *first]
    if name == "loss":
        first = ["Rematerialize", "Precompute", *["Inline"] * (seed % 4), "Chunk", "Inline"]
    if name == "called":
        first = ["Alias", *first]
    if name == "split":
        first = ["Reuse", "Redirect", "Cut", "Join", "Join", *first, "Join"]
    if name == "soft_loss":
        first = ["Advance", "Join", *first]
    if name == "stepped":
        first = ["Inline", "Inline", "Update", "Update", *first]
    if name == "frozen":
        first = ["Prepare", *first]
    if name == "grown":
        first = ["Embed", *first]
    if name == "paired":
        first = ["Unzip", *first]
    if name == "scattered" and seed % 2:
        first = ["SumRuns", *first]
    if name == "residual":
        first = ["Accumulate", *first]
    if name == "rotary":
        first = ["Splice", "ShareLoads", "FuseSibling", *first, "FuseSibling"]
    if name == "depthwise":
        first = [*["Fuse"] * (seed % 2), "Copy", "Layout", "Jam"]
    if name == "biased_conv":
        first = ["SplitBias", "Layout", "Layout", *first]
    if name == "decode":
        first = chance.choices(["Inline", "Inline", "Absorb", "Splice", "InPlace", "Fuse"], k=8)
    if name == "attended" and seed == 1:
        first = ["TrainAttention", *first]
    elif name in OPENINGS:
        opening = [*map(parse_move, OPENINGS[name].split("; "))]
        script, first = script.then(*opening[: chance.randint(1, len(opening)) if seed % 2 else None]), []
    for kind in [
        *first,
        *chance.choices(late, k=12),
        "WriteOut",
        "Interleave",
        "Together" if seed % 3 == 1 else "Persist",
    ]:
        program = script.program
        moves = [move for nest in program.nests for move in Move.kinds[kind].proposals(program, nest)]
        chance.shuffle(moves)
        script = next(filter(None, map(script.attempt, moves)), script)
    return script


def outcome(name, run, program):
    """The results, and what has become of the arguments."""
    _, inputs, cotangents = start(name)
    inputs = [each.clone() for each in inputs]
    return *run(program, inputs, cotangents), *inputs


@cache
def expected(name):
    return outcome(name, interpret, start(name)[0])


@pytest.mark.parametrize("name", PROGRAMS)
def test_random_moves_keep_values_in_the_interpreter_and_in_c(name, tmp_path):
    for seed in SEEDS:
        script = walk(name, seed)
        assert_close(outcome(name, interpret, script.program), expected(name))
        if seed < 3 and not any(isinstance(move, ListTiles) for move in script.moves):
            loaded = load(c.generate(script.program, detect("cpu")).source, tmp_path)
            assert_close(outcome(name, run_all, loaded), expected(name))


@pytest.mark.parametrize("name", PROGRAMS)
def test_random_moves_keep_values_in_triton(name, interpreter):
    """Triton takes one normal form, so each walk is checked as far as it stays in that form."""
    depths, fits = [], {}

    def in_form(program, nest):
        """A move leaves most nests as they were."""
        key = nest, *((program.buffers[each], each in program.stored) for each in tensors_of(nest))
        if key not in fits:
            try:
                fits[key] = bool(TritonWriter(program, nest).launch("kernel"))
            except Illegal as refusal:
                assert re.search(OUTSIDE_THE_FORM, str(refusal)), "any other refusal is a bug"
                fits[key] = False
        return fits[key]

    for seed in SEEDS:
        script = last = Script(start(name)[0])
        for move in walk(name, seed).moves:
            script = script.then(move)
            last = script if all(in_form(script.program, nest) for nest in script.program.nests) else last
        assert_close(outcome(name, interpreter.run, triton.generate(last.program).source), expected(name))
        depths.append(len(last.moves))
    assert sum(depths) > 4 * len(SEEDS)


def test_c_refuses_a_list_of_tiles():
    with pytest.raises(Illegal, match="only for GPUs"):
        c.generate(walk("sinks", 0).program, detect("cpu"))


def test_the_walks_take_every_kind_of_move():
    taken = Counter(type(move).__name__ for name in PROGRAMS for seed in SEEDS for move in walk(name, seed).moves)
    assert set(taken) == set(Move.kinds)


@pytest.mark.parametrize("name", PROGRAMS)
def test_printing_then_parsing_is_the_identity(name):
    for seed in SEEDS:
        script = walk(name, seed)
        assert parse(show(script.program)) == script.program
        assert tuple(parse_move(str(move)) for move in script.moves) == script.moves


def test_sites_are_the_legal_places():
    program = start("matmul")[0]
    assert [str(move) for move in Move.kinds["Fuse"].sites(program)] == ["Fuse('y')"]
    assert "Map('mm_dot', 'k', 'grid', 0)" not in map(str, Move.kinds["Map"].sites(program))


REFUSALS = [
    ("scattered", "SumRuns('x1')", "sums in float32"),
    ("scattered", "SumRuns('index_put:1', 1)", "longest run"),
    ("scan", "Delay('cumsum', 1)", "must be a recurrence"),
    ("frozen", "Prepare('mm_dot')", "frozen weights alone"),
    ("matmul", "Hold('y', 'i')", "must be a lane"),
    ("matmul", "SplitOrder('mm_dot', 2)", "must order one whole axis"),
    ("ordered", "SplitOrder('topk_key', 16)", "over 2 groups"),
    ("ordered", "SplitReduction('topk_key', ('k',))", "SplitOrder shortens"),
    ("ordered", "CompareAsDoubles('topk_key')", "one plain lane"),
    ("matmul", "Unzip('y', 2)", "no aligned run"),
    ("matmul", "Unzip('mm_dot', 2)", "plain assignment"),
    ("matmul", "Group('mm_dot')", "selects by data"),
    ("experts", "Group('bmm_dot', 3)", "power of two"),
    ("experts", "Group('bmm_dot', 2, ('y',))", "only nests for readers"),
    ("experts", "Group('bmm_dot', 2, (), True)", "aligned to 16 bytes"),
    ("matmul", "Separate('mm_dot')", "several parts"),
    ("matmul", "Interleave('y', 'i')", "must be a lane"),
    ("matmul", "FuseSibling('y', 'x')", "must both read x"),
    ("softmax", "FuseSibling('softmax_sum', 'softmax_in')", "use Fuse"),
    ("matmul", "Join('mm_dot', 'y')", "an earlier nest"),
    ("trained", "Join('grad_x', 'mm_dot')", "forward pass|share loops|differ in shape"),
    ("grown", "Embed('cat2', 'cat')", "fits into"),
    ("matmul", "Redirect('y')", "not a plain copy"),
    ("matmul", "Cut('y', 'j', (2, 1))", "rising steps"),
    ("softmax", "Reuse('softmax_sum', 'softmax_in')", "does not compute"),
    ("trained", "Advance('softmax_backward_data_sum')", "need a cotangent"),
    ("matmul", "Layout('x', (1, 0))", "not a temporary"),
    ("matmul", "Layout('mm_dot', (0, 0))", "each of the 2 dimensions"),
    ("residual", "Layout('linear', (2, 1, 0))", "needs linear as it lies"),
    ("matmul", "Copy('y', 'x')", "must read x"),
    ("matmul", "Jam('mm_dot', 'k', 'm', 2)", "must keep k and reduce m"),
    ("matmul", "Jam('y', 'i', 'j', 2)", "plain reduction"),
    ("stepped", "Update('x', ('x2',))", "of one shape"),
    ("stepped", "Update('y')", "not an argument"),
    ("matmul", "Together('y', 'mm_dot')", "a later nest"),
    ("matmul", "Map('mm_dot', 'k', 'lane'); WriteOut('mm_dot', ('k',))", "serial or unrolled"),
    ("matmul", "ShareLoads('y')", "does not choose"),
    ("residual", "SplitBias('linear')", "library's convolution"),
    ("matmul", "Split('mm_dot', 'k', 9)", "below that"),
    ("matmul", "Split('nothing', 'k', 2)", "no statement writes nothing"),
    ("matmul", "Fuse('y'); Merge('y', ('n', 'k'))", "only some"),
    ("scan", "Merge('cumsum', ('i', 'j'))", "scans along"),
    ("scan", "Split('cumsum', 'j', 4); Interchange('cumsum', ('j.i', 'j.o'))", "in order"),
    ("matmul", "Interchange('mm_dot', ('k', 'm')); Map('mm_dot', 'k', 'grid')", "not parallel over k"),
    ("matmul", "Map('mm_dot', 'n', 'grid')", "outermost"),
    ("matmul", "Launch('y', 3)", "power of two"),
    ("matmul", "Split('y', 'i', 2); Fuse('y')", "already split"),
    ("matmul", "Fuse('mm_dot')", "does not follow"),
    ("matmul", "Fission('y')", "already the first"),
    ("matmul", "Inline('mm_dot')", "not a plain assignment"),
    ("matmul", "Inline('y')", "is a result"),
    ("matmul", "Recompute('mm_dot', 'y')", "must read y"),
    ("softmax", "Online('softmax_sum')", "fuse the two passes first"),
    ("matmul", "Fuse('y'); SplitReduction('mm_dot', ('k',))", "read in its own nest"),
    ("matmul", "SplitReduction('mm_dot', ('m',))", "that mm_dot reduces"),
    ("matmul", "Tensorize('mm_dot', 'm', 'f16x3')", "both operands use"),
    ("softmax", "Pack('softmax_max', 'f16', 'f16')", "not a sum of products"),
    ("matmul", "Pack('mm_dot', 'none', 'f16', 8)", "both operands are packed"),
    ("pooled_conv", "Fuse('max_pool1d_max'); Distribute('max_pool1d_max')", "must be a sum"),
    ("matmul", "Factor('mm_dot', 'k')", "exactly one operand"),
    ("matmul", "Persist('y', 'mm_dot')", "by a later nest"),
    ("matmul", "Persist('mm_dot', 'y'); Persist('mm_dot', 'y')", "already in a persistent kernel"),
    ("matmul", "Persist('mm_dot', 'y', schedule='random')", "static or tickets"),
    ("matmul", "Persist('mm_dot', 'y', sms=0)", "1 to 1024"),
    ("matmul", "Launch('y', 32); Persist('mm_dot', 'y', per_sm=4)", "64 warps"),
    ("matmul", "InPlace('mm_dot')", "copies over an argument"),
    ("matmul", "Fuse('y'); Skip('mm_dot')", "under a mask"),
    ("matmul", "Accumulate('y')", "a library's matrix product"),
    ("matmul", "Fuse('y'); Library('mm_dot')", "alone in its nest"),
    ("matmul", "Attention('mm_dot')", "neither operand of mm_dot is a softmax"),
    ("matmul", "Splice('y')", "not written in parts"),
    ("matmul", "Absorb('y', 'mm_dot')", "must be a reduction"),
    ("summed_matmul", "Absorb('sum_sum', 'linear_dot')", "one element of linear_dot"),
    ("matmul", "Chain('mm_dot', 'y')", "must read y"),
    ("matmul", "Hoist('mm_dot', 'k')", "must read a reduction"),
    ("layer_norm", "Hoist('layer_norm_spread', 'k')", "at most one exp"),
    ("matmul", "Peel('mm_dot', 'k', 9)", "from 1 to 8"),
    ("matmul", "Predicate('mm_dot')", "zero or -inf"),
    ("softmax", "PredicateFills('softmax_max')", "huge fill or a bias"),
    ("matmul", "Regroup('mm_dot', 'k', 2)", "must divide"),
    ("matmul", "Fuse('y'); Guard('mm_dot')", "under a condition"),
    ("softmax", "ShareMaximum('softmax_max')", "same maximum"),
    ("matmul", "ListTiles('mm_dot', 'k')", "share a mask"),
    ("matmul", "Pick('y', 'mm_dot')", "must gather"),
    ("matmul", "Settle('mm_dot')", "decide nothing"),
    ("matmul", "Planes('mm_dot', 'k', 1, 2)", "they divide k"),
    ("matmul", "Planes('mm_dot', 'm', 1, 2)", "must reduce it"),
    ("matmul", "ScaleSums('mm_dot', 3)", "the same for 3 terms"),
    ("matmul", "Repack('mm_dot', 1)", "at most 8 bits"),
    ("matmul", "EightBitLibrary('mm_dot')", "8-bit tensors"),
    ("matmul", "Narrow('mm_dot')", "16-bit tensors"),
    ("matmul", "Reverse('y', 'i')", "only a grid loop"),
    ("matmul", "Map('y', 'i', 'lane'); Map('y', 'j', 'lane'); Tma('y', ('y',))", "aligned boxes"),
    ("matmul", "Map('y', 'i', 'grid'); GridStride('y', 4)", "fewer than that"),
    ("halves", "Map('y', 'j', 'lane'); SplitEpilogue('y', 'j')", "only products"),
    ("attended", "Reassociate('sum_sum', 'bmm_dot2')", "does not weigh"),
    ("attended", "ReadCopy('grad_x')", "a forward pass must make"),
    ("trained", "LogSumExp('mm_dot')", "must assign all"),
    ("attended", "MergeSums('bmm_dot6')", "another whole sum"),
    ("attended", "Unscale('bmm_dot6')", "constant factor"),
    ("attended", "JoinParts('cat', 'grad_x')", "parts of one tensor"),
    ("attended", "TrainAttention('bmm_dot2', 'cuda')", "16-bit heads"),
    ("matmul", "CastOperand('mm_dot', 'x')", "16-bit operand"),
    ("softmax", "Round('y')", "stored in 16 bits"),
    ("softmax", "Alias('y')", "not a copy"),
    ("trained", "Precompute('grad_x')", "one number"),
    ("loss", "Chunk('mm_dot', 9)", "2 to 64 chunks"),
    ("layer_norm", "Chunk('y', 2)", "must be whole"),
    ("softmax", "Rematerialize('y')", "its backward must read it"),
    ("matmul", "Stack('mm_dot')", "two products of one operand"),
    ("softmax", "Approximate('y')", "no 16-bit tensor"),
]


@pytest.mark.parametrize(("name", "moves", "reason"), REFUSALS)
def test_a_move_refuses_with_its_reason(name, moves, reason):
    *legal, last = map(parse_move, moves.split("; "))
    script = Script(start(name)[0]).then(*legal)
    with pytest.raises(Illegal, match=reason):
        script.then(last)


def test_every_kind_of_move_has_a_refusal():
    assert {moves.split("; ")[-1].partition("(")[0] for _, moves, _ in REFUSALS} == set(Move.kinds)


@pytest.mark.parametrize(
    ("function", "at"),
    [
        (lambda x: F.max_pool1d(x.cumsum(0), 3, 1), "max_pool1d_max"),  # windows overlap
        (lambda x: F.max_pool1d(x.cumsum(0), 2, 2, 1), "max_pool1d_max"),  # and leave the tensor
        (lambda x: (y := x.cumsum(0)) + y.T, "y"),
    ],
)
def test_fusion_refuses_reads_that_are_not_where_the_writes_are(function, at):
    with pytest.raises(Illegal):
        parse_move(f"Fuse('{at}')").apply(lowered(function, (6, 6))[0])


def test_a_sum_is_not_pushed_through_a_nonlinear_op():
    script = Script(lowered(lambda x, w: torch.tanh(x @ w).sum(1), (3, 4), (4, 5))[0]).then(
        parse_move("Fuse('sum_sum')")
    )
    with pytest.raises(Illegal, match="not linear"):
        script.then(parse_move("Distribute('sum_sum')"))


@pytest.mark.parametrize("text", ["Split('y', 'i')", "Split('y', 'i', 'two')", "print(1)", "Fuse(open('x'))", "Fuse("])
def test_a_malformed_move_is_refused(text):
    with pytest.raises(Illegal, match="cannot read the move"):
        parse_move(text)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("hotloop ir 1", "hotloop ir 2", "starts with"),
        ("x[m, k]", "z[m, k]", "z is not declared"),
        ("max(", "f(", "no operation f"),
    ],
)
def test_a_malformed_program_is_refused(old, new, cause):
    with pytest.raises(Illegal, match=cause):
        parse(show(start("matmul")[0]).replace(old, new))
