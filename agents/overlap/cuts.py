"""Row blocks of uneven heights. A height is a number of shares, and a share is whole tiles of rows.

A block is fast when its tiles fill whole waves of the SMs that the collective leaves, and only the device knows which
heights do. Every list starts at the block that runs with no collective beside it, and so has all SMs.
"""

from collections.abc import Iterator, Sequence

Heights = tuple[int, ...]

MOST_SHARES = 64
FEWEST_SHARES = 8  # with fewer, the even and the tapered blocks are all that there is
MOST_BLOCKS = 12  # the host launches no more in the time of a large matmul


def regular(shares: int) -> Iterator[Heights]:
    """Blocks of one height after a first that may be taller, and what is left over at the end."""
    for body in range(-(-shares // MOST_BLOCKS), shares // 3 + 1):
        for first in dict.fromkeys([body, round(body * 1.15)]):
            count, rest = divmod(shares - first, body)
            yield _tidy([first, *[body] * count, rest])


def neighbours(heights: Heights) -> Iterator[Heights]:
    """One share goes between a block and either end, or an end is cut in two. The ends are what overlap cannot hide."""
    last = len(heights) - 1
    for end, others in ((last, range(last)), (0, {1, last} - {0} if last else ())):
        for other in others:
            for step in (1, -1):
                moved = list(heights)
                moved[end] += step
                moved[other] -= step
                yield _tidy(moved)
    head, tail = heights[0] // 3, heights[-1] // 3
    yield _tidy([head, heights[0] - head, *heights[1:]])
    yield _tidy([*heights[:-1], heights[-1] - tail, tail])


def _tidy(heights: Sequence[int]) -> Heights:
    return tuple(filter(None, heights))
