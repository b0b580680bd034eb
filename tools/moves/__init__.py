"""Moves: frozen values that list where they apply, and return a new program or refuse with a reason."""

from hotloop.tools.moves.algebra import Distribute, Factor, Skip
from hotloop.tools.moves.attention import Attention
from hotloop.tools.moves.attention_backward import TrainAttention
from hotloop.tools.moves.base import Move, parse_move
from hotloop.tools.moves.choices import ShareLoads
from hotloop.tools.moves.chunks import Chunk
from hotloop.tools.moves.contraction import Narrow, Pack, Tensorize
from hotloop.tools.moves.decoding import Guard, Regroup, ShareMaximum
from hotloop.tools.moves.eight_bit_library import EightBitLibrary
from hotloop.tools.moves.embedding import Embed
from hotloop.tools.moves.fusion import Chain, Fission, Fuse, Inline, Pick, Recompute
from hotloop.tools.moves.grouping import Group, Separate
from hotloop.tools.moves.hardware import Approximate, GridStride, SplitEpilogue, Stack, Tma
from hotloop.tools.moves.hoisting import Hoist, Peel
from hotloop.tools.moves.jam import Jam, WriteOut
from hotloop.tools.moves.layout import Copy, Hold, Interleave, Layout
from hotloop.tools.moves.library import Accumulate, Library, SplitBias
from hotloop.tools.moves.loops import Interchange, Launch, Map, Merge, Reverse, Split
from hotloop.tools.moves.masks import Predicate, PredicateFills
from hotloop.tools.moves.ordering import CompareAsDoubles, SplitOrder
from hotloop.tools.moves.parts import Cut, JoinParts, ReadCopy, Redirect
from hotloop.tools.moves.persist import Persist, Together
from hotloop.tools.moves.preparing import Prepare
from hotloop.tools.moves.quantised import Planes, ScaleSums, Settle
from hotloop.tools.moves.recurrences import Delay
from hotloop.tools.moves.reduction import Online, SplitReduction
from hotloop.tools.moves.repacking import Repack
from hotloop.tools.moves.reusing import Advance, Reuse
from hotloop.tools.moves.runs import SumRuns
from hotloop.tools.moves.saving import Precompute, Rematerialize, Round
from hotloop.tools.moves.shortcuts import Absorb, InPlace, Splice
from hotloop.tools.moves.siblings import FuseSibling, Join
from hotloop.tools.moves.sums import CastOperand, MergeSums, Reassociate, Unscale
from hotloop.tools.moves.tile_lists import ListTiles
from hotloop.tools.moves.unzip import Unzip
from hotloop.tools.moves.update import Update
from hotloop.tools.moves.views import Alias
from hotloop.tools.moves.weights import LogSumExp

__all__ = [
    "Absorb",
    "Accumulate",
    "Advance",
    "Alias",
    "Approximate",
    "Attention",
    "CastOperand",
    "Chain",
    "Chunk",
    "CompareAsDoubles",
    "Copy",
    "Cut",
    "Delay",
    "Distribute",
    "EightBitLibrary",
    "Embed",
    "Factor",
    "Fission",
    "Fuse",
    "FuseSibling",
    "GridStride",
    "Group",
    "Guard",
    "Hoist",
    "Hold",
    "InPlace",
    "Inline",
    "Interchange",
    "Interleave",
    "Jam",
    "Join",
    "JoinParts",
    "Launch",
    "Layout",
    "Library",
    "ListTiles",
    "LogSumExp",
    "Map",
    "Merge",
    "MergeSums",
    "Move",
    "Narrow",
    "Online",
    "Pack",
    "Peel",
    "Persist",
    "Pick",
    "Planes",
    "Precompute",
    "Predicate",
    "PredicateFills",
    "Prepare",
    "ReadCopy",
    "Reassociate",
    "Recompute",
    "Redirect",
    "Regroup",
    "Rematerialize",
    "Repack",
    "Reuse",
    "Reverse",
    "Round",
    "ScaleSums",
    "Separate",
    "Settle",
    "ShareLoads",
    "ShareMaximum",
    "Skip",
    "Splice",
    "Split",
    "SplitBias",
    "SplitEpilogue",
    "SplitOrder",
    "SplitReduction",
    "Stack",
    "SumRuns",
    "Tensorize",
    "Tma",
    "Together",
    "TrainAttention",
    "Unscale",
    "Unzip",
    "Update",
    "WriteOut",
    "parse_move",
]
