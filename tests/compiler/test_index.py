import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hotloop.tools.ir.expr import Const, Var
from hotloop.tools.ir.index import bounds, digits, flatten, simplify, value_at
from hotloop.tools.ir.text import show_expr

a, b, c = Var("a"), Var("b"), Var("c")
DIVISORS = st.sampled_from([1, 2, 3, 4, 6, 8, 12])
INDICES = st.recursive(
    st.sampled_from([a, b, c]) | st.integers(-5, 9).map(Const),
    lambda inner: st.one_of(
        st.builds(lambda x, y: x + y, inner, inner),
        st.builds(lambda x, y: x - y, inner, inner),
        st.builds(lambda x, n: x * n, inner, DIVISORS),
        st.builds(lambda x, n: x // n, inner, DIVISORS),
        st.builds(lambda x, n: x % n, inner, DIVISORS),
        st.builds(lambda x, n, m: x // n % m * n + x % n, inner, DIVISORS, DIVISORS),
    ),
    max_leaves=7,
)


@settings(derandomize=True, max_examples=600, deadline=None, database=None)
@given(INDICES, st.tuples(st.integers(1, 14), st.integers(1, 4), st.integers(1, 3)))
def test_simplifying_keeps_every_value_within_its_bounds(index, sizes):
    extents = dict(zip("abc", sizes, strict=True))
    simpler = simplify(index, extents)
    low, high = bounds(simpler, extents)
    for point in itertools.product(*map(range, sizes)):
        at = dict(zip("abc", point, strict=True))
        assert low <= value_at(simpler, at) == value_at(index, at) <= high


@pytest.mark.parametrize(
    ("index", "simplest"),
    [
        (flatten(digits(a, (3, 5, 7)), (3, 5, 7)), "a"),
        ((a * 4 + b) // 8, "a // 2"),
        ((a * 4 + b) % 4, "b"),
        ((a - 1) // 2, "(a + 1) // 2 - 1"),
    ],
)
def test_reshapes_cancel(index, simplest):
    assert show_expr(simplify(index, {"a": 105, "b": 4})) == simplest
