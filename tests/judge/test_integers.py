import pytest
import torch
import torch.nn.functional as F

from hotloop.tools.judge.accuracy.bounds import Bounds
from hotloop.tools.judge.accuracy.cases import vary_integers

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def varied(x, way="drawn", is_weight=False):
    x = x.clone()
    return x if vary_integers(x, way, is_weight, torch.Generator().manual_seed(0)) else None


def test_full_lengths_become_any_length_but_zero():
    assert set(varied(torch.full((200,), 5)).tolist()) == {1, 2, 3, 4, 5}


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64])
@pytest.mark.parametrize("value", [0, 1])
def test_a_mask_gets_both_values_and_hides_no_whole_row(dtype, value):
    mask = varied(torch.full((50, 3), value, dtype=dtype))

    assert set(mask.flatten().tolist()) == {0, 1}
    assert (mask == value).any(1).all()


@pytest.mark.parametrize("way", ["drawn", "distinct"])
def test_offsets_keep_their_order_and_their_ends(way):
    offsets = varied(torch.arange(0, 101, 10), way)

    assert (offsets[0], offsets[-1]) == (0, 100)
    assert (offsets.diff() >= 0).all()
    assert varied(torch.arange(0, 101, 10), "shuffled") is None


def test_weights_keep_their_range_unless_they_were_never_loaded():
    nibbles = varied(torch.tensor([[-8, 7]], dtype=torch.int8).repeat(99, 1), is_weight=True)
    blank = varied(torch.zeros(64, 64, dtype=torch.uint8), is_weight=True)

    assert (nibbles.aminmax(), blank.aminmax()) == ((-8, 7), (0, 255))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "use",
    [
        lambda x, i: x[i],
        lambda x, i: x[:, i],
        lambda x, i: x.clone().index_put_((i,), x[:2]),
        lambda x, i: x.gather(1, i[None]),
        lambda x, i: x.scatter_add(1, i[None], x),
        lambda x, i: x.index_select(0, i),
        lambda x, i: x.index_add(0, i, x[:2]),
        lambda x, i: x[0].take(i),
        lambda x, i: F.embedding(i, x),
        lambda x, i: F.embedding_bag(i[None], x),
        lambda x, i: F.cross_entropy(x[:2], i),
        lambda x, i: x[0, :2].repeat_interleave(i, output_size=3),
    ],
)
def test_an_index_out_of_range_never_reaches_the_op(use, device):
    x, good = torch.rand(4, 4, device=device), torch.tensor([0, 3], device=device)

    with Bounds(strict=True):
        result = use(x, good)
        with pytest.raises(IndexError, match="is given a value outside"):
            use(x, good + 1)

    assert torch.equal(result, use(x, good))


@pytest.mark.parametrize(
    ("use", "says"),
    [
        (lambda x, i: x.clone().index_put_((i,), x[:2]), "one place twice"),
        (lambda x, i: x.scatter(1, i[None], x), "one place twice"),
        (lambda x, i: i // (i - 1), "divides by zero"),
        (lambda x, i: torch.bucketize(i, i - torch.arange(2)), "sorted boundaries"),
        (lambda x, i: F.max_unpool1d(x[None, :1, :2], i[None, None], 2), "cannot check"),
    ],
)
def test_integers_with_no_defined_result_are_not_offered(use, says):
    with Bounds(strict=True), pytest.raises(ValueError, match=says):
        use(torch.rand(4, 4), torch.tensor([1, 1]))
