import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hotloop.tools.judge.accuracy.rule import Errors, Expected, errors, passes
from hotloop.tools.judge.buffers.shared import Arena, Slot

ULP = 2.0**-23


def verdict(actual, truth, noise=None, precision="match"):
    expected = Expected.of("y", truth, actual.dtype)
    return passes(errors(actual, truth), expected.allowed(noise, precision))


def noise_of(size, slices):
    return Errors(torch.full((slices,), size, dtype=torch.float64), torch.full((slices,), size, dtype=torch.float64))


@settings(derandomize=True, max_examples=60, deadline=None)
@given(rows=st.integers(1, 70), width=st.integers(1, 70), where=st.floats(0, 1, exclude_max=True))
def test_one_wrong_element_is_found_wherever_it_lies(rows, width, where):
    truth = torch.ones(rows, width)
    actual = truth.clone()
    actual.view(-1)[int(where * rows * width)] += 0.5

    assert verdict(truth.clone(), truth)
    assert not verdict(actual, truth)
    assert errors(actual, truth).worst.max() == 0.5


@pytest.mark.parametrize("scale", [1e-30, 1.0, 1e30])
@pytest.mark.parametrize(("ulps", "accepted"), [(30, True), (34, False)])
def test_the_floor_is_32_ulps_at_any_scale(scale, ulps, accepted):
    truth = torch.full((4, 64), scale)

    assert verdict(truth * (1 + ulps * ULP), truth) == accepted


def test_a_small_row_is_not_hidden_by_a_large_one():
    truth = torch.tensor([[1e3], [1e-3]]).repeat(1, 64)

    assert not verdict(truth + 1e-6, truth)


@pytest.mark.parametrize(
    ("dtype", "times_noise", "accepted"),
    [(torch.float32, 3.9, True), (torch.float32, 4.1, False), (torch.float16, 1.4, True), (torch.float16, 1.6, False)],
)
def test_noise_allows_four_times_itself_and_less_in_16_bits(dtype, times_noise, accepted):
    actual = torch.full((2, 64), 1 + times_noise / 8, dtype=dtype)

    assert verdict(actual, torch.ones(2, 64), noise_of(1 / 8, 2)) == accepted


@pytest.mark.parametrize(
    ("got", "true", "accepted"),
    [
        (math.nan, math.nan, True),
        (-math.inf, -math.inf, True),
        (math.inf, -math.inf, False),
        (math.nan, math.inf, False),
        (math.nan, 1.0, False),
        (1.0, math.nan, False),
    ],
)
def test_nan_and_infinity_must_match(got, true, accepted):
    assert verdict(torch.tensor([got, 2.0]), torch.tensor([true, 2.0]), noise_of(1e30, 1)) == accepted


def test_integers_past_float64s_reach_are_exact():
    assert not verdict(torch.tensor([2**60 + 1]), torch.tensor([2**60]))


def test_a_region_keeps_layouts_and_names_what_changed():
    tensors = [torch.zeros(5, 7).t(), torch.zeros(1001)[1:], torch.zeros(3, dtype=torch.int64).expand(4, 3)]
    region = Arena("cpu", [Slot.like("x", tensor) for tensor in tensors])
    assert [t.stride() for t in region.tensors] == [t.stride() for t in tensors]
    assert region.tensors[1].data_ptr() % 16 == 4
    before = region.fingerprint()

    region.tensors[1][999] = 1.0
    region.bytes[-1] = 0

    assert region.changed(before) == ([1], [2])
    region.close()


@pytest.mark.parametrize(("error", "right"), [(0.003, True), (0.005, False)])
def test_a_whole_gradient_may_err_as_much_as_an_output_and_no_more(error, right):
    truth = torch.randn(256, 256, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    noise, found = errors(truth.bfloat16(), truth), errors(truth * (1 + error), truth)
    for gradient in (False, True):
        expected = replace(Expected.of("it", truth, torch.bfloat16), gradient=gradient)
        assert passes(found, expected.allowed(noise, "match")) == right
