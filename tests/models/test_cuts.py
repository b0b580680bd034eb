from collections import Counter
from functools import partial

import pytest
import torch
from torch import nn
from whole_models import Stack, llama

from hotloop.tools.models.example import Example
from hotloop.tools.models.survey import survey
from hotloop.tools.partition import cuts, tape


def pieces_of(call):
    return cuts.partition(tape.record(call, "cpu")).pieces


def names(piece):
    return [getattr(node.target, "__name__", node.target) for node in piece.nodes]


def test_the_number_of_distinct_regions_does_not_grow_with_depth():
    ids = torch.arange(12).view(2, 6)
    shallow, deep = (Counter(each.key for each in pieces_of(partial(llama(depth), ids))) for depth in (2, 5))
    assert set(shallow) <= set(deep) and max(deep.values()) == 5 and len(deep) == len(shallow)


def test_an_mlp_stays_whole_and_takes_the_residual_and_the_next_norm():
    model, x = Stack(), torch.randn(4, 8)
    assert ["linear", "gelu", "linear", "dropout", "add", "layer_norm"] in map(names, pieces_of(lambda: model(x)))


def test_logits_that_are_returned_end_their_region():
    ids = torch.arange(12).view(2, 6)
    head, loss = map(names, pieces_of(partial(llama(), input_ids=ids, labels=ids))[-2:])
    assert head[-1] == "linear" and loss[-1] == "cross_entropy"


class Peeking(nn.Module):
    def __init__(self, peek):
        super().__init__()
        self.layer, self.peek = nn.Linear(8, 8), peek

    def forward(self, x):
        y = self.layer(x).tanh()
        return (self.peek(y) * 2).sum()


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)
    backward = staticmethod(lambda ctx, gradient: gradient * 2)


@pytest.mark.parametrize(
    ("peek", "cause"),
    [
        (lambda y: y * y.max().item(), "item takes a tensor's values to Python"),
        (lambda y: y[y > 0], "a shape that depends on them"),
        (lambda y: Doubled.apply(y), "Doubled, an autograd.Function"),
    ],
)
def test_a_call_that_no_region_can_hold_is_named_with_its_line(peek, cause, tmp_path):
    (rest,) = survey(Example("model", Peeking(peek), (torch.randn(4, 8),)), tmp_path).recording.rest
    assert cause in rest.why
    assert (rest.site.path, rest.site.line) == (__file__, peek.__code__.co_firstlineno)


def test_convolutions_are_cut_where_a_stage_ends_and_one_tensor_crosses():
    transformers = pytest.importorskip("transformers")
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8, 16], depths=[2, 2])
    model, x = transformers.ResNetModel(config).eval(), torch.randn(1, 3, 16, 16)
    first, second = pieces_of(lambda: model(x))
    assert [names(each).count("conv2d") for each in (first, second)] == [8, 7] and len(first.outputs) == 1


def test_a_constant_goes_with_the_next_product_only_if_that_needs_it():
    first, second, x = nn.Linear(4, 4), nn.Linear(4, 4), torch.randn(2, 4)
    later = pieces_of(lambda: (lambda y, mask: second(y) + mask)(first(x), torch.ones(4)))
    now = pieces_of(lambda: torch.addmm(*(first(x), torch.ones(4))[::-1], second.weight))
    assert [names(later[0]), names(now[0])] == [["linear", "ones"], ["linear"]]


def test_a_head_chooses_its_tokens_so_the_last_layer_is_like_the_others():
    pieces = pieces_of(partial(llama(3), torch.arange(12).view(2, 6)))
    assert [*Counter(each.key for each in pieces if "silu" in names(each)).values()] == [3]


def test_a_classifier_of_the_first_token_is_not_taken_for_an_adapter():
    layer, classifier, x = nn.Linear(8, 8), nn.Linear(8, 2), torch.randn(2, 16, 8)
    pieces = pieces_of(lambda: classifier(layer(x).tanh()[:, 0]))
    assert [*map(names, pieces)] == [["linear", "tanh"], ["__getitem__", "linear"]]
