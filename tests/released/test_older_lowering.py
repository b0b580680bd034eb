"""Recipes of 3df9ab6 name tensors that lowering no longer makes."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from hotloop.tools import compiler
from hotloop.tools.ir import measures
from hotloop.tools.ir.text import show
from hotloop.tools.schedules import gpu_strategies
from hotloop.tools.target import H100


class Table(nn.Module):
    def forward(self, table, rows):
        return table[rows] * 2


class Pooled(nn.Module):
    def forward(self, x, weight):
        return F.conv2d(F.max_pool2d(x, 2), weight, padding=1)


@pytest.mark.parametrize(
    ("module", "inputs", "gradients", "gone"),
    [
        (Table(), [torch.empty(169, 4), torch.zeros(49, 49).long()], [0], "index_put_keys"),
        (Pooled(), [torch.empty(8, 32, 32, 32).bfloat16(), torch.empty(64, 32, 3, 3).bfloat16()], [], "max_unit"),
    ],
    ids=["table", "pooled"],
)
def test_a_recipe_replays_on_the_program_that_it_was_made_for(module, inputs, gradients, gone):
    trace = compiler.trace(module, inputs, (), gradients)
    (older,) = (start.program for start in trace.older_starts(library=False))
    stored = gpu_strategies.schedule(older, H100, gpu_strategies.strategies(older, H100, 3e-3)[0].seeds[0])
    recipe = compiler.Recipe(tuple(map(str, stored.moves)))
    assert gone in "".join(recipe.moves) and show(older) != trace.ir

    assert compiler.rebuild(trace, H100, recipe).ir == show(stored.program)
    assert trace.structure == measures.structure(older)
