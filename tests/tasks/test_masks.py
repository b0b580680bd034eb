"""Dropout's masks look random, are the documented ones, and stand in for each of torch's ways to drop."""

import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from hotloop.tasks import TaskError, from_live, load_task, masks

COUNT = 1 << 18
KEYS = (0, 1, 2**61 + 12345)


def centred(key, index, rate):
    kept = masks.survives(torch.as_tensor(key), index, masks.threshold_of(rate))
    return (kept.float() - (1 - rate)) / (rate * (1 - rate)) ** 0.5


def sigmas(terms):
    return abs(float(terms.sum())) / terms.numel() ** 0.5


@pytest.mark.parametrize("rate", [0.01, 0.1, 0.5, 0.9])
def test_the_rate_holds_at_any_stride_and_along_seeds(rate):
    steps = torch.arange(COUNT)
    found = [sigmas(centred(key, steps << shift, rate)) for key in KEYS for shift in (0, 7, 14, 32)]
    assert max(*found, sigmas(centred(steps, torch.tensor(5), rate))) < 4.5


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_neighbours_rows_sites_and_seeds_are_independent(rate):
    index, key = torch.arange(COUNT), KEYS[2]
    own = centred(key, index, rate)
    lags = (2, 3, 5, 768, 3072, 50257, *(1 << bit for bit in range(0, 40)))
    others = [centred(key, index + lag, rate) for lag in lags]
    others += [centred(key + step, index, rate) for step in (1, 2, 3, 1 << 16, 1 << 32, 1 << 60)]
    assert max(sigmas(own * other) for other in others) < 4.5
    square = own.view(512, 512)
    assert sigmas(square[::2, ::2] * square[1::2, ::2] * square[::2, 1::2] * square[1::2, 1::2]) < 4.5
    for lines in (square, square.T):  # their sums vary as much as chance says, and no less
        assert 0.75 < float(lines.sum(1).var()) / 512 < 1.3


@pytest.mark.parametrize("page", ["docs/contracts.md", "agents/llm/prompts/masks.jinja"])
def test_the_documented_function_is_the_one_in_use(page):
    text = (Path(__file__).parents[2] / page).read_text()
    names = {}
    exec(re.search(r"^def level.*?>= threshold$", text, re.DOTALL | re.MULTILINE)[0], names)
    index = torch.arange(300) ** 5
    for key in KEYS:
        expected = [names["survives"](key, at, 2**23) for at in index.tolist()]
        assert masks.survives(torch.tensor(key), index, 2**23).tolist() == expected


def test_a_large_mask_is_made_in_parts(monkeypatch):
    whole = masks.mask(7, (5, 9), 0.5, torch.device("cpu"))
    monkeypatch.setattr(masks, "_AT_ONCE", 8)
    assert torch.equal(masks.mask(7, (5, 9), 0.5, torch.device("cpu")), whole)


def test_only_what_drops_gets_a_number_and_an_index_is_logical():
    x, before = torch.ones(6, 4, 5).permute(1, 0, 2), torch.get_rng_state()
    with masks.Masked(10) as seen:
        assert F.dropout(x, 0.0) is x and F.dropout(x, 0.5, training=False) is x
        results = [nn.Dropout(0.5)(x), F.dropout(x.clone(), 0.5, inplace=True), F.dropout1d(x, 0.5), F.dropout(x, 1.0)]
    shapes = (x.shape, x.shape, (4, 6, 1))
    for site, shape in enumerate(shapes):
        assert torch.equal(results[site], x * 2 * masks.mask(10 + site, shape, 0.5, x.device))
    assert seen.count == 4 and not results[3].any() and torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize("fused", [False, True])
def test_attention_is_torchs_but_for_the_mask(fused, monkeypatch):
    torch.manual_seed(0)
    q, (k, v), bias = torch.randn(2, 4, 5, 8), torch.randn(2, 2, 2, 5, 8), torch.rand(5, 5) > 0.3
    layer = nn.MultiheadAttention(8, 2, dropout=1e-9)

    def calls(rate):
        return [
            F.scaled_dot_product_attention(q, k, v, bias, rate, enable_gqa=True, scale=0.3),
            F.scaled_dot_product_attention(query=q, key=q[0], value=q[1], dropout_p=rate, is_causal=True),
            *(layer(q[0], q[1], q[1], need_weights=weights)[0] for weights in (False, True)),
        ]

    with masks.Masked(0, fused) as seen:
        nearly_none = calls(1e-9)
    assert seen.count == 4
    assert_close(nearly_none, calls(0.0))
    whole = masks.with_masks(calls, 3, fused)(0.5)
    monkeypatch.setattr("hotloop.tasks.attention._MOST_SCORES", 30)
    assert_close(masks.with_masks(calls, 3, fused)(0.5), whole)


MIXED = """
import torch
from torch import nn

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.plain, self.alpha = nn.Dropout(0.5), nn.AlphaDropout(0.5)

    def forward(self, x):
        return self.plain(x), nn.functional.dropout(x), self.alpha(x), nn.functional.alpha_dropout(x, training=True)

def get_inputs():
    return [torch.ones(64)]
"""


def test_dropout_stays_on_only_with_a_backward_and_only_where_it_has_a_seed(tmp_path):
    (tmp_path / "task.py").write_text(MIXED)
    for backward in (True, False):
        task = load_task(tmp_path / "task.py", device="cpu", backward=backward)
        changed = [bool((each != 1).any()) for each in task.build("cpu")(*task.draw("cpu"))]
        assert changed == [backward, backward, False, False]
        assert (task.seeded, task.dropout, task.assumes.drops) == (backward, True, True)


def test_dropout_inside_a_checkpoint_is_refused(tmp_path):
    with pytest.raises(TaskError, match="dropout inside a checkpoint"):
        from_live(lambda x: checkpoint(F.dropout, x, use_reentrant=False), [torch.ones(4)], tmp_path, backward=True)


@pytest.mark.parametrize(
    ("sample", "below"),
    [
        (torch.rand_like, lambda x: x),
        (lambda x: x.uniform_(-1, 3), lambda x: (x + 1) / 4),
        (lambda x: x.exponential_(2.0), lambda x: 1 - (-2 * x).exp()),
    ],
    ids=["rand_like", "uniform_", "exponential_"],
)
def test_samplers_have_their_distributions(sample, below):
    """By Kolmogorov and Smirnov, at a level of one in a thousand."""
    for key in KEYS:
        found = masks.with_masks(sample, key)(torch.empty(COUNT)).sort().values
        assert (below(found.double()) - torch.arange(COUNT) / COUNT).abs().max() < 1.95 / COUNT**0.5


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_rounding_leaves_uniform_numbers_below_one_and_exponential_ones_above_zero(dtype):
    with masks.Masked(0):
        assert torch.rand(COUNT, dtype=dtype).max() < 1
        assert torch.empty(COUNT, dtype=dtype).exponential_().min() > 0


def test_a_sampler_with_its_own_generator_or_several_samples_is_left_alone():
    with torch.random.fork_rng(), masks.Masked(0) as masked:
        torch.rand(4, generator=torch.Generator())
        torch.multinomial(torch.ones(4), 2)
    assert masked.count == 0
