"""The compiler as the agents see it: trace a module once, list strategies, build candidates."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

Knobs = Mapping[str, int | str]


@dataclass(frozen=True)
class Argument:
    """Where one argument of the generated `run` comes from."""

    kind: Literal["input", "state"]
    key: int | str  # position among forward's flattened arguments, or the dotted name of a tensor of the module


@dataclass(frozen=True)
class Strategy:
    """A family of schedules. Its knobs are what the tuner searches."""

    name: str
    why: str
    space: Mapping[str, tuple[int | str, ...]]
    seeds: tuple[Knobs, ...]  # settings to try first, the likeliest in front


@dataclass(frozen=True)
class Recipe:
    """All it takes to rebuild a kernel from a trace."""

    moves: tuple[str, ...]
    library: bool = False  # contractions stay calls to the BLAS and convolutions that torch ships


@dataclass(frozen=True)
class Built:
    recipe: Recipe
    ir: str  # the printed program after the moves
    source: str  # a module whose `run(*tensors)` returns the tuple of flattened outputs
    arguments: tuple[Argument, ...]
    returns: str  # a Python expression over the tuple `out` that gives what forward returns, such as "out[0]"
    fallback_ops: tuple[str, ...]  # PyTorch calls that we could not lower
    library_ops: tuple[str, ...]  # PyTorch calls kept by choice
    algebraic: bool
    features: Mapping[str, float]  # flops, bytes, kernels and the like, for the critic
