"""A MAP-Elites archive: the fastest right kernel of each kind. It is a view of the state, so a resume loses nothing."""

from typing import NamedTuple

from hotloop.agents.search.state import Elite, State
from hotloop.memory.records import Candidate

MANY_LAUNCHES = 3


class Niche(NamedTuple):
    author: str
    launches: int
    uses_library: bool
    algebraic: bool


def niche(candidate: Candidate) -> Niche:
    author = "compiler" if candidate.trusted else "user" if candidate.origin == "user" else "model"
    launches = min(int(candidate.features.get("kernels", 0)), MANY_LAUNCHES)
    return Niche(author, launches, bool(candidate.features.get("calls")), candidate.algebraic)


def elites(state: State) -> list[Elite]:
    """Fastest first. The tuner has finished before the planner looks, so each stands at its tuned time."""
    cells: dict[Niche, Elite] = {}
    for timing in state.standings():
        candidate = state.candidates[timing.candidate]
        cells.setdefault(niche(candidate), Elite(candidate=candidate, timing=timing))
    return list(cells.values())


def inspiration(archive: list[Elite], parent: Elite | None, turn: int) -> Elite | None:
    """Another niche's elite, and a different one for each writer of a round."""
    others = [elite for elite in archive if elite != parent]
    return others[turn % len(others)] if others else None
