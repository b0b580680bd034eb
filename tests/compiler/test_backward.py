from functools import cache, partial

import pytest
import torch
import torch.nn.functional as F
from programs import SMALL_GPU, check_gradients, draw, with_backward
from torch import nn

from hotloop.evals.benchmarks.coverage import first_choice
from hotloop.evals.differential.compare import Function
from hotloop.tasks.dims import Dim
from hotloop.tools import compiler
from hotloop.tools.codegen.host import load, run_all
from hotloop.tools.ir.donation import inherited
from hotloop.tools.ir.expr import Load, Var
from hotloop.tools.ir.interpret import interpret
from hotloop.tools.ir.nest import Buffer, Loop, Nest, Stmt
from hotloop.tools.ir.passes import saved
from hotloop.tools.ir.program import Program
from hotloop.tools.ir.text import parse
from hotloop.tools.schedules.tensor_core import product_of
from hotloop.tools.target import detect

CPU = detect("cpu")
LABELS = torch.tensor([3, -100, 0, 8, 8, 1])


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.floor()

    @staticmethod
    def backward(ctx, gradient):
        return -2 * gradient


def without_gradient(x, w):
    with torch.no_grad():
        scale = x.abs().amax(-1, keepdim=True)
    return x / scale * w + w.detach().sin() * x, x.argmax(-1)


def redrawn(module):
    for weight in module.parameters():
        weight.data.copy_(*draw(weight.shape)).div_(2)
    return module


PROGRAMS = {
    "sum": (lambda x, y: x + y, (3, 5), (3, 5)),
    "activations": (
        lambda x, b: F.gelu(x + b) * F.silu(x).tanh() + F.gelu(x, approximate="tanh").sigmoid(),
        (5, 9),
        (9,),
    ),
    "own_backward": (lambda x, w: Reversed.apply(x * w).exp(), (4, 6), (6,)),
    "detached": (without_gradient, (4, 6), (6,)),
    "unused": (lambda x, y: x.relu() * y.detach(), (4, 6), (4, 6)),
    "two_outputs": (lambda x, r, w: (F.rms_norm(total := x + r, (7,), w), total), (2, 5, 7), (2, 5, 7), (7,)),
    "layer_norm": (nn.LayerNorm(10), (3, 4, 10)),
    "group_norm": (nn.GroupNorm(2, 6), (3, 6, 4, 5)),
    "batch_norm": (nn.BatchNorm2d(3), (4, 3, 2, 5)),
    "frozen_batch_norm": (nn.BatchNorm1d(3).eval(), (4, 3, 5)),
    "mlp": (nn.Sequential(nn.Linear(16, 24), nn.GELU(), nn.Linear(24, 16)), (2, 9, 16)),
    "loss": (lambda x, y, w: F.cross_entropy(x, y, w.detach().abs()), (6, 9), LABELS, (9,)),
    "smoothed_loss": (partial(F.cross_entropy, reduction="none", label_smoothing=0.1), (6, 9), LABELS),
    "slices": (lambda x: torch.cat([-x[:, 3:], x[:, :3]], 1).t() * x[0].sum(), (4, 8)),
    "attention": (
        partial(F.scaled_dot_product_attention, is_causal=True, enable_gqa=True),
        (1, 4, 17, 16),
        *[(1, 2, 17, 16)] * 2,
    ),
}


@cache
def traced(name):
    module, *shapes = PROGRAMS[name]
    torch.manual_seed(0)
    module, inputs = redrawn(module if isinstance(module, nn.Module) else Function(module)), draw(*shapes)
    return with_backward(module, inputs), module, inputs


@pytest.mark.parametrize("name", PROGRAMS)
def test_gradients_are_autograds(name, interpreter, tmp_path):
    trace, module, inputs = traced(name)
    assert trace.lowered.fallback_ops == ()
    in_c, in_triton = first_choice(trace, CPU), first_choice(trace, SMALL_GPU)
    check_gradients(in_c, module, inputs, partial(run_all, load(in_c.source, tmp_path)))
    check_gradients(in_triton, module, inputs, partial(interpret, parse(in_triton.ir)))
    check_gradients(in_triton, module, inputs, partial(interpreter.run, in_triton.source))


def test_ops_without_a_rule_stay_calls_in_either_pass(tmp_path):
    module, inputs = Function(lambda x: F.max_pool2d(x.unfold(1, 4, 2), 2).sort(-1).values.exp()), draw((3, 8, 6))
    built = first_choice(with_backward(module, inputs), CPU)
    assert built.fallback_ops
    check_gradients(built, module, inputs, partial(run_all, load(built.source, tmp_path)))


def test_a_gradient_that_is_a_cotangent_or_anothers_is_not_computed():
    assert set(traced("sum")[0].exported.backward.gradients.values()) == {0}
    assert [*traced("two_outputs")[0].exported.backward.gradients.values()] == [2, 2, 3]


def saved_bytes(name, **knobs):
    trace = traced(name)[0]
    program = parse(compiler.build(trace, SMALL_GPU, {"narrow": 1, **knobs}).ir)
    return sum(program.buffers[each].nbytes for each in saved(program) if each not in program.inputs + program.outputs)


def test_what_is_cheap_to_compute_again_is_not_saved():
    assert saved_bytes("activations") == 0
    assert saved_bytes("slices") == 4
    assert saved_bytes("mlp", save="least") == 18 * 24 * 4 < saved_bytes("mlp")


@pytest.mark.parametrize("save", ["all", "least"])
def test_the_backward_leaves_what_it_is_given_unchanged(save, tmp_path):
    trace, module, inputs = traced("mlp")
    built = compiler.build(trace, CPU, {"save": save})
    loaded = load(built.source, tmp_path)

    def twice(tensors, cotangents):
        outputs, kept = loaded.run_forward(*tensors)
        assert torch.equal(*outputs, *loaded.run(*tensors))
        likes = [x for part in loaded.forward_like(*tensors) for x in part]
        assert [(x.shape, x.stride()) for x in likes] == [(x.shape, x.stride()) for x in (*outputs, *kept)]
        loaded.run_backward(kept, cotangents)
        return *outputs, *cotangents, *loaded.run_backward(kept, cotangents)

    check_gradients(built, module, inputs, twice)


def test_a_buffer_that_forward_changes_reaches_the_backward_as_it_was(tmp_path):
    class Decaying(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("scale", torch.linspace(1, 2, 6))

        def forward(self, x):
            y = x * self.scale.clone()
            self.scale.mul_(0.5)
            return y

    module, inputs = Decaying(), draw((4, 6))
    built = first_choice(with_backward(module, inputs), CPU)
    check_gradients(built, module, inputs, partial(run_all, load(built.source, tmp_path)))


def test_one_backward_serves_a_range_of_sizes(interpreter, tmp_path):
    module = redrawn(nn.TransformerEncoderLayer(16, 2, 24, dropout=0.0, batch_first=True))
    trace = with_backward(module, draw((2, 20, 16)), [Dim(name="seq", low=2, high=20, size=20, axes=((0, 1),))])
    in_c, in_triton = first_choice(trace, CPU), first_choice(trace, SMALL_GPU)
    for length in (3, 20):
        check_gradients(in_c, module, draw((2, length, 16)), partial(run_all, load(in_c.source, tmp_path)))
    check_gradients(in_triton, module, draw((2, 7, 16)), partial(interpreter.run, in_triton.source))


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: x.detach() * 2, "no result that forward computes depends"),
        (lambda x: x * 2 if x.sum() > 0 else x.exp(), "branches on a tensor's values"),
        (lambda x: x * 2 if x.shape[0] > 5 else x.exp(), "same path for every rows"),
    ],
)
def test_what_has_no_backward_says_why(function, cause):
    with pytest.raises(compiler.Untraceable, match=cause):
        with_backward(Function(function), draw((9, 4)), [Dim(name="rows", low=2, high=9, size=9, axes=((0, 0),))])


@pytest.mark.parametrize("gradients", [(), (0, "0.weight", "0.bias", "2.weight", "2.bias")])
def test_under_autocast_each_operand_is_narrowed_once(gradients):
    _, module, inputs = traced("mlp")
    trace = compiler.trace(module, inputs, (), gradients, ("cpu", torch.bfloat16))
    program = parse(compiler.build(trace, SMALL_GPU, {"narrow": 1}).ir)
    products = [parts for nest in program.nests if (parts := product_of(nest))]
    assert {program.buffers[name].dtype for parts in products for name in parts.stmt.reads} == {"bf16"}
    assert len(program.readers(["p0_weight"])) == 1


@pytest.mark.parametrize(("rows", "users", "expected"), [(256, 1, {"y": "t"}), (8, 1, {}), (8, 0, {"y": "t"})])
def test_a_result_takes_no_memory_that_another_warp_may_still_read(rows, users, expected):
    t, y, z = (Load(name, (Var("m"),)) for name in "tyz")
    made, *stmts = (
        Stmt((new.name,), new.index, (old * old,), new.variables)
        for new, old in ((t, Load("x", t.index)), (y, t), (z, y))
    )
    first, second = (Nest((Loop("m", rows, "lane"),), part) for part in ((made,), tuple(stmts[: 1 + users])))
    buffers = dict.fromkeys("xtyz", Buffer.dense("f32", [rows]))
    assert inherited(Program(buffers, ("x",), ("y", "z")[: 1 + users], (first, second)), second) == expected


def test_a_private_op_gets_its_arguments_as_its_caller_laid_them_out(tmp_path):
    rows = torch.tensor([[1, 9], [4, 9], [0, 9], [4, 9]])
    module = Function(lambda table, rows: F.embedding_bag(rows[:, 0], table, torch.tensor([0, 2])))
    inputs = draw((5, 3), rows)
    built = first_choice(with_backward(module, inputs), CPU)
    check_gradients(built, module, inputs, partial(run_all, load(built.source, tmp_path)))
