"""Moves: frozen values that list where they apply, and return a new program or refuse with a reason."""

from hotloop.tools.moves.algebra import Distribute, Factor, Skip
from hotloop.tools.moves.attention import Attention
from hotloop.tools.moves.base import Move, parse_move
from hotloop.tools.moves.contraction import Pack, Tensorize
from hotloop.tools.moves.fusion import Fission, Fuse, Inline, Recompute
from hotloop.tools.moves.library import Accumulate, Library
from hotloop.tools.moves.loops import Interchange, Launch, Map, Merge, Split
from hotloop.tools.moves.persist import Persist
from hotloop.tools.moves.reduction import Online, SplitReduction
from hotloop.tools.moves.shortcuts import Absorb, InPlace, Splice

__all__ = [
    "Absorb",
    "Accumulate",
    "Attention",
    "Distribute",
    "Factor",
    "Fission",
    "Fuse",
    "InPlace",
    "Inline",
    "Interchange",
    "Launch",
    "Library",
    "Map",
    "Merge",
    "Move",
    "Online",
    "Pack",
    "Persist",
    "Recompute",
    "Skip",
    "Splice",
    "Split",
    "SplitReduction",
    "Tensorize",
    "parse_move",
]
