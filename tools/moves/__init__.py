"""Moves: frozen values that list where they apply, and return a new program or refuse with a reason."""

from hotloop.tools.moves.algebra import Distribute, Factor, Skip
from hotloop.tools.moves.attention import Attention
from hotloop.tools.moves.base import Move, parse_move
from hotloop.tools.moves.choices import ShareLoads
from hotloop.tools.moves.contraction import Pack, Tensorize
from hotloop.tools.moves.fusion import Fission, Fuse, Inline, Recompute
from hotloop.tools.moves.jam import Jam
from hotloop.tools.moves.layout import Copy, Layout
from hotloop.tools.moves.library import Accumulate, Library, SplitBias
from hotloop.tools.moves.loops import Interchange, Launch, Map, Merge, Split
from hotloop.tools.moves.persist import Persist
from hotloop.tools.moves.reduction import Online, SplitReduction
from hotloop.tools.moves.shortcuts import Absorb, InPlace, Splice
from hotloop.tools.moves.siblings import FuseSibling

__all__ = [
    "Absorb",
    "Accumulate",
    "Attention",
    "Copy",
    "Distribute",
    "Factor",
    "Fission",
    "Fuse",
    "FuseSibling",
    "InPlace",
    "Inline",
    "Interchange",
    "Jam",
    "Launch",
    "Layout",
    "Library",
    "Map",
    "Merge",
    "Move",
    "Online",
    "Pack",
    "Persist",
    "Recompute",
    "ShareLoads",
    "Skip",
    "Splice",
    "Split",
    "SplitBias",
    "SplitReduction",
    "Tensorize",
    "parse_move",
]
