import re
from functools import reduce

import pytest
import torch
from programs import draw, lowered, triton_mismatch
from torch import nn

from hotloop.tools import compiler
from hotloop.tools.codegen import scratch
from hotloop.tools.ir.call import Call
from hotloop.tools.ir.expr import Var
from hotloop.tools.ir.nest import Illegal
from hotloop.tools.ir.text import parse
from hotloop.tools.moves import Embed
from hotloop.tools.target import H100


def layer(inputs, outputs, size):
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, padding=size // 2), nn.BatchNorm2d(outputs), nn.ReLU())


class Dense(nn.Module):
    """Its concatenations grow in both of the usual ways."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(layer(3, 8, 3), nn.MaxPool2d(2))
        self.layers = nn.ModuleList(layer(8 * count, 8, size) for count, size in enumerate((3, 1, 3, 1), 1))
        self.head = nn.Linear(40, 8)

    def forward(self, x):
        features = [x := self.stem(x)]
        for each in self.layers[:-1]:
            features.append(each(x))
            x = torch.cat(features, 1)
        return self.head(torch.cat([x, self.layers[-1](x)], 1).mean((2, 3)))


@pytest.fixture(scope="module")
def dense():
    torch.manual_seed(0)
    module, inputs = Dense(), draw((4, 3, 6, 4))
    trace = compiler.trace(module, inputs)
    return module, inputs, trace, {each.name: each.seeds for each in compiler.strategies(trace, H100, 3e-4)}


@pytest.mark.parametrize(("name", "number"), [("network", 0), ("network", 1), ("library", 0)])
def test_a_network_is_right_with_its_memory_reused(dense, name, number, interpreter, monkeypatch):
    module, inputs, trace, seeds = dense
    knobs = {**seeds[name][number], "convolutions": "f16x3", "direct": 28 * (not number)}
    knobs = {**knobs, "channels_last": 1} if name == "library" else knobs
    monkeypatch.setattr(scratch, "LONG", 1)
    built = compiler.build(trace, H100, knobs)

    assert triton_mismatch(interpreter, built, module, inputs) is None
    assert name == "library" or re.search(r"^    \w+ = \w+$", built.module.definitions["run"], re.MULTILINE)
    assert sum(move.startswith("Embed") for move in built.recipe.moves) == 3 * (name == "network")
    assert sum("num_batches_tracked" in "".join(each.tensors) for each in built.module.launches) == 1
    assert ("torch.channels_last" in built.source) == (name == "library")


def test_only_what_cudnn_rounds_is_rounded(dense):
    *_, trace, seeds = dense
    built = compiler.build(trace, H100, {**seeds["network"][0], "direct": 0, "packed": 0})
    formats = [move.split("'")[-2] for move in built.recipe.moves if move.startswith("Tensorize")]
    assert formats == ["f16x3", *["f16"] * 4, "f16x3"]


def test_a_deep_network_starts_from_few_seeds():
    with torch.device("meta"):
        module, inputs = nn.Sequential(*(layer(8, 8, 1) for _ in range(8))), [torch.empty(2, 8, 4, 4)]
    found = compiler.strategies(compiler.trace(module, inputs), H100, 3e-4)
    assert [each.name for each in found] == ["network", "library"] and sum(len(each.seeds) for each in found) == 3


def test_a_tensor_whose_end_is_padded_is_not_embedded():
    def grown(x):
        a, b, c = x.sum(0), x.amax(0), x.amin(0)
        return nn.functional.conv1d(torch.cat([a, b], 2), x[0], padding=1), torch.cat([a, b, c], 2)

    program, _ = lowered(grown, (2, 2, 3, 4))
    first, second = (name for name in program.buffers if len(program.writers([name])) > 1)
    with pytest.raises(Illegal, match="past the end"):
        Embed(first, second).apply(program)


def test_a_recurrent_layer_is_traced_without_running_its_steps():
    with torch.device("meta"):
        module, inputs = nn.LSTM(4, 3, batch_first=True), [torch.empty(2, 10**6, 4)]
    program = compiler.trace(module, inputs).lowered.program
    assert [step.op for step in program.steps if isinstance(step, Call)] == ["aten.lstm.input"]
    assert program.buffers[program.outputs[0]].strides == (3, 6, 1)


def test_expressions_that_share_their_parts_compare_quickly():
    one, other = (reduce(lambda x, _: x // 3 + x % 5, range(80), Var("i")) for _ in range(2))
    assert (one == other) is True


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(layer(3, 32, 3), nn.MaxPool2d(2))
        self.block = nn.Sequential(layer(32, 32, 1), layer(32, 32, 3), nn.Conv2d(32, 64, 1))
        self.shortcut = nn.Conv2d(32, 64, 1)

    def forward(self, x):
        x = self.stem(x)
        return (self.shortcut(x) + self.block(x)).relu()


def test_16_bit_images_stay_channels_last_and_only_the_first_is_copied(interpreter):
    torch.manual_seed(0)
    module, inputs = Residual().bfloat16().eval(), [draw((2, 3, 6, 8))[0].bfloat16()]
    trace = compiler.trace(module, inputs)
    built = compiler.build(trace, H100, compiler.strategies(trace, H100, 3e-3)[0].seeds[0])
    program = parse(built.ir)

    made = [program.buffers[name] for name in program.stored if not name.endswith("packed")]
    images = [each for each in made if each.shape[-2:] == (3, 4) and each.shape[1] != 64]
    assert [each.strides[1] for each in images].count(1) == len(images) == 3
    assert {each.dtype for each in made} == {"bf16"}
    assert sum(move.startswith("Pack") and "'same', 'same'" in move for move in built.recipe.moves) == 1
    assert triton_mismatch(interpreter, built, module, inputs) is None


def test_a_head_of_two_rows_is_not_left_to_one_program():
    with torch.device("meta"):
        module, inputs = nn.Sequential(nn.Linear(512, 2048), nn.GELU(), nn.Linear(2048, 10)), [torch.empty(2, 512)]
    first, *_ = compiler.build(compiler.trace(module, inputs), H100, {}).module.launches
    assert int(first.programs) >= H100.cores
