"""The strategies that make sense for one task on one kind of device.

Cuts are row blocks of uneven heights. A height is a number of shares, and a share is whole tiles of rows. A block is
fast when its tiles fill whole waves of the SMs that the collective leaves, and only the device knows which heights do.
Every list of heights starts at the block that runs with no collective beside it, and so has all SMs.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from hotloop.tools.overlap.judge import OverlapJudge
from hotloop.tools.overlap.messages import STAND_IN_BLOCKS
from hotloop.tools.overlap.runtime.strategy import EVEN, SERIAL, TILE_ROWS, OverlapStrategy

# Few chunks leave much exposed, and many pay a launch each. In between, the best count fills whole waves of tiles.
CHUNKS = {"cuda": (*range(1, 17), 22, 32), "cpu": (1, 2, 3, 4, 6, 8, 16)}
QUICK_CHUNKS = {"cuda": (1, 2, 4, 5, 6, 7, 8, 10), "cpu": (1, 2, 4, 8, 16)}
# The shorter half's block at one end is exposed. It is least when blocks shrink or grow by the ratio of the halves.
TAPERS = (50, 65, 80, 90, EVEN, 125, 160)
RESERVED_SMS = (0, 8, 16, 20, 24, 32)

# On an H100, two blocks of the first leave no room for a collective, and one leaves enough. One of the second is all
# that fits, and is the fastest with an SM to itself.
SMALL_TILE, LARGE_TILE = "128x128x64x3x4", "128x256x64x3x8"
TILES = (SMALL_TILE, LARGE_TILE, "128x128x64x4x8", "128x256x64x4x8", "64x128x64x4x4")
_CUTS = re.compile(r"[1-9][0-9]?(\+[1-9][0-9]?)+")

BASELINE = "two streams"
SEEDS = {
    BASELINE: [OverlapStrategy()],
    "priority": [OverlapStrategy(priority=True)],
    "shaping": [OverlapStrategy(tile=SMALL_TILE, resident=1)],
    "priority and shaping": [OverlapStrategy(priority=True, tile=SMALL_TILE, resident=1)],
    "reserved SMs": [
        OverlapStrategy(priority=True, reserved_sms=STAND_IN_BLOCKS),
        OverlapStrategy(priority=True, reserved_sms=STAND_IN_BLOCKS, tile=LARGE_TILE, resident=1),
    ],
    "three streams": [
        OverlapStrategy(streams=3, priority=True),
        OverlapStrategy(streams=3, priority=True, tile=LARGE_TILE),
    ],
}

Heights = tuple[int, ...]

MOST_SHARES = 64
FEWEST_SHARES = 8  # with fewer, the even and the tapered blocks are all that there is
MOST_BLOCKS = 12  # the host launches no more in the time of a large matmul


def is_baseline(strategy: OverlapStrategy) -> bool:
    """Serial, or two plain streams with PyTorch's matmul in any number of even chunks."""
    return strategy == SERIAL or strategy._replace(chunks=1) == OverlapStrategy()


@dataclass(frozen=True)
class Levers:
    choices: Mapping[str, Sequence[Any]]  # of each field of a strategy but its cuts
    shares: int  # that cuts divide the rows into; 0 if they do not apply

    @classmethod
    def of(cls, judge: OverlapJudge, quick: bool = False) -> Self:
        device, sms = judge.team.device, min(each.sms for each in judge.team.joined)
        # Counts that give the same blocks go by the least of them at every effort, or memory would not know a winner.
        blocks = {
            n: str([OverlapStrategy(chunks=n).row_blocks(site.rows) for site in judge.sites]) for n in CHUNKS[device]
        }
        least = {blocks[n]: n for n in reversed(blocks)}
        gpu, triton = device == "cuda", judge.survey.suits_triton
        levers = {
            "chunks": sorted({least[blocks[n]] for n in (QUICK_CHUNKS if quick else CHUNKS)[device]}),
            "taper": TAPERS if gpu else [EVEN],
            "streams": [2, 3] if gpu else [2],
            "priority": [False, True] if gpu else [False],
            "reserved_sms": [count for count in RESERVED_SMS if count <= sms // 4],
            "tile": ["", *TILES] if triton else [""],
            "resident": [0, 1, 2] if triton else [0],
        }
        tiles = max((site.rows for site in judge.sites), default=0) // TILE_ROWS
        return cls(levers, min(tiles, MOST_SHARES) if gpu and tiles >= FEWEST_SHARES else 0)

    def __contains__(self, strategy: OverlapStrategy) -> bool:
        levers = {**self.choices, "chunks": range(self.shares + 1)} if strategy.cuts else self.choices
        return strategy == _canonical(strategy) and all(getattr(strategy, each) in levers[each] for each in levers)

    def sweep(self, strategy: OverlapStrategy, lever: str) -> list[OverlapStrategy]:
        """The strategy with each value of one lever."""
        changed = (_canonical(strategy._replace(**{lever: value})) for value in self.choices[lever])
        return [each for each in dict.fromkeys(changed) if each in self]

    def heights(self, strategy: OverlapStrategy) -> Heights:
        blocks = strategy.row_blocks(self.shares * TILE_ROWS)
        return tuple(filter(None, (each.stop // TILE_ROWS - each.start // TILE_ROWS for each in blocks)))

    def recut(self, strategy: OverlapStrategy, cuts: Iterable[Heights]) -> list[OverlapStrategy]:
        """The strategy with each of these in place of its own blocks."""
        changed = (_canonical(strategy._replace(cuts="+".join(map(str, each)))) for each in cuts)
        return [each for each in dict.fromkeys(changed) if each in self and not is_baseline(each)]

    def read(self, knobs: Mapping[str, int | str]) -> OverlapStrategy | None:
        """What memory holds may be imported, or from another space."""
        knobs = {"taper": EVEN, "cuts": "", **knobs}  # which older memories lack
        if knobs == SERIAL._asdict():
            return SERIAL
        levers = {**self.choices, "cuts": [""]}
        if _CUTS.fullmatch(cuts := str(knobs["cuts"])):
            levers |= {"cuts": [cuts], "chunks": [cuts.count("+") + 1]}
        if knobs.keys() != levers.keys() or any(knobs[lever] not in levers[lever] for lever in knobs):
            return None
        strategy = OverlapStrategy(**{lever: values[values.index(knobs[lever])] for lever, values in levers.items()})
        return strategy if strategy in self else None


def _canonical(strategy: OverlapStrategy) -> OverlapStrategy:
    """One name for each thing that runs."""
    if strategy.cuts:
        chunks = strategy.cuts.count("+") + 1
        strategy = strategy._replace(chunks=chunks, taper=EVEN, cuts=strategy.cuts if chunks > 1 else "")
    if strategy.chunks == 1 or strategy.reserved_sms:  # a second matmul stream would be idle, or take the free SMs
        strategy = strategy._replace(streams=2)
    if strategy.chunks == 1:
        strategy = strategy._replace(taper=EVEN)
    if not strategy.tile:
        return strategy._replace(resident=0)
    # A small grid leaves whole SMs free only if no SM can take two of its blocks.
    return strategy._replace(resident=1) if strategy.reserved_sms else strategy


def regular_cuts(shares: int) -> Iterator[Heights]:
    """Blocks of one height after a first that may be taller, and what is left over at the end."""
    for body in range(-(-shares // MOST_BLOCKS), shares // 3 + 1):
        for first in dict.fromkeys([body, round(body * 1.15)]):
            count, rest = divmod(shares - first, body)
            yield _tidy([first, *[body] * count, rest])


def nearby_cuts(heights: Heights) -> Iterator[Heights]:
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
