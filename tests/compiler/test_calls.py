"""A call's arguments are values, and its printed form is that of version 1 of the IR."""

import pytest
import torch

from hotloop.evals.differential.compare import Function
from hotloop.tasks.dims import Dim
from hotloop.tools import compiler
from hotloop.tools.ir.call import Call, Code
from hotloop.tools.ir.canonical import canonical
from hotloop.tools.ir.interpret import interpret
from hotloop.tools.ir.nest import Illegal
from hotloop.tools.ir.text import parse, show

PROGRAM = "hotloop ir 1\ninputs x t\noutputs y\nx: f32[4]\nt: f32[4]\ny: f32[4]\n\ncall y = aten.op.default({})\n"
ARGUMENTS = [
    "",
    "(({x} - 1) * 2), [(1 + 2)], other=(-2 * {t})",
    "{x}, [{t}, None], -1, 1.0, True, float('-inf'), 1j",
    "{x}.as_strided([2], [1], {x}.storage_offset() + 1), {t}.t(), mode='x {{t}} é', other={t}, device=device",
    '[size("n") * 2 + 1, size("x")], dtype=torch.float32',
    "lambda _0: [_1 := torch.ops.aten.add.Tensor(_0, {t}, alpha=2), (*[_1],)][-1], {{}}, {{'x': {x}}}",
]


@pytest.mark.parametrize("arguments", ARGUMENTS)
def test_arguments_print_as_they_were_read_and_only_tensors_are_renamed(arguments):
    text = PROGRAM.format(arguments.format(x="x", t="t"))
    (call,) = parse(text).steps
    assert show(parse(text)) == text
    assert call.reads == {name for name in "xt" if f"{{{name}}}" in arguments.replace("{{t}}", "")}
    assert str(call.renamed({"x": "t", "t": "x", "y": "z"})) == f"z = aten.op.default({arguments.format(x='t', t='x')})"


def test_a_call_is_read_into_the_values_that_build_it():
    (call,) = parse(PROGRAM.format("x, t.t(), [2, -1], alpha=1")).steps
    assert (call.arguments, call.keywords) == (("x", Code("{}.t()", ("t",)), (2, -1)), {"alpha": 1})
    assert call != Call(call.targets, call.op, call.arguments, {"alpha": 1.0})


@pytest.mark.parametrize("arguments", ["x) + (t", "**x", "x,, t", "z"])
def test_what_is_no_list_of_arguments_is_refused(arguments):
    with pytest.raises(Illegal, match="cannot read"):
        parse(PROGRAM.format(arguments))


def test_a_sum_of_sizes_keeps_its_brackets_in_arithmetic_on_the_host():
    def function(x):
        return x * ((x.shape[0] + 1) * x.max().item())

    dims, x = [Dim(name="n", low=2, high=6, size=6, axes=((0, 0),))], torch.rand(4) + 1
    program = compiler.trace(Function(function), [torch.ones(6)], dims).lowered.program
    torch.testing.assert_close(interpret(program, [x])[0], function(x))


def test_nests_are_equal_only_up_to_names():
    def form(body, head="nest i j; warps 4\ni:4 j:4", outputs="c", dtype="f32"):
        tensors = f"a: {dtype}[4, 4]\nb: f32[4, 4]\nc: f32[4, 4]\nd: f32[4, 4]"
        program = parse(f"hotloop ir 1\ninputs a b\noutputs {outputs}\n{tensors}\n\n{head}\n| {body}")
        return canonical(program, program.steps[0])

    body = "c[i, j] = a[i, j] - b[j, i] * 1"
    first, twin = form(body), form("d[j, k] = b[j, k] - a[k, j] * 1", "nest j k; warps 4\nj:4 k:4", "d")
    assert {first} == {twin}
    assert (twin.tensors, twin.axes) == (("b", "a", "d"), ("j", "k"))
    others = [
        *(form(body.replace(old, new)) for old, new in [("b[j, i]", "b[i, j]"), ("b[", "a["), ("* 1", "* 1.0")]),
        *(form(body, head) for head in ["nest j i; warps 4\nj:4 i:4", "nest i j; warps 8\ni:4 j:4"]),
        form(body, outputs=""),
        form(body, dtype="f16"),
    ]
    assert first not in others
