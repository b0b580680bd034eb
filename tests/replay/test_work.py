"""What a region could gain, on a made-up machine that moves a byte a microsecond."""

import pytest
import torch
from torch.nn import functional

from hotloop.tools.judge.timing import clock, roofline
from hotloop.tools.partition.work import INDUCTOR_AT_BEST, LAUNCH_US, work_of

CALL_US = 5000.0
ROWS = 4 * 8 * 8  # the bytes of each tensor


@pytest.fixture(autouse=True)
def machine(monkeypatch):
    monkeypatch.setattr(roofline, "measure", lambda device: roofline.Roofline(0, 1e6, 1e6, 1e9))
    monkeypatch.setattr(clock, "time_call", lambda call, device, drain: clock.Timed(call(), CALL_US, 0.0))


def square():
    return torch.randn(8, 8)


def test_a_chain_of_passes_could_be_one():
    work = work_of(lambda x, y: ((x * y).t().exp() + 1,), [square(), square()])
    assert (work.floor_us, work.eager_us) == pytest.approx((3 * ROWS, 7 * ROWS + 3 * LAUNCH_US))
    assert work.inductor_us == pytest.approx(3 * ROWS / INDUCTOR_AT_BEST + LAUNCH_US)
    assert work.possible_gain_us(10 * ROWS) == pytest.approx(7 * ROWS)
    assert work.possible_gain_us(ROWS) > ROWS / 2  # under the floor, as in a cache


def test_a_bare_product_has_nothing_to_gain_and_an_epilogue_has_its_pass():
    bare = work_of(functional.linear, [square(), square()])
    assert bare.bare and bare.possible_gain_us(2 * CALL_US) == 0
    work = work_of(lambda x, w: functional.linear(x, w).relu(), [square(), square()])
    assert work.possible_gain_us(work.eager_us) == pytest.approx(2 * ROWS + LAUNCH_US)
    assert work.inductor_us == pytest.approx(CALL_US + 2 * ROWS / INDUCTOR_AT_BEST + LAUNCH_US)


def test_a_convolution_far_from_its_floor_is_not_bare():
    work = work_of(functional.conv1d, [torch.randn(1, 2, 8), torch.randn(2, 2, 3)])
    assert not work.bare and work.floor_us < work.inductor_us < work.eager_us


def test_a_backward_pass_counts():
    assert work_of(functional.linear, [square(), square()], trained=(0, 1)).eager_us == 3 * CALL_US


def test_tables_and_caches_count_by_the_rows_that_are_touched():
    table, places = torch.randn(1000, 8), torch.arange(8)
    assert work_of(functional.embedding, [places, table]).floor_us == pytest.approx(2 * ROWS + 64)
    assert work_of(lambda t, i, x: t.index_copy_(0, i, x), [table, places, square()]).floor_us < 4 * ROWS
