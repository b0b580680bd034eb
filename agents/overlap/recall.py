"""Keeps the finalists of a search by hardware, world size and sizes."""

from collections.abc import Mapping
from typing import Any

from hotloop.agents.overlap.space import Space, is_baseline
from hotloop.memory.records import Overlap
from hotloop.memory.store import Memory
from hotloop.tools.overlap.judge import OverlapJudge, name
from hotloop.tools.overlap.runtime.strategy import SERIAL, Strategy


def recall(memory: Memory, judge: OverlapJudge) -> tuple[list[Strategy], list[Strategy]]:
    """The finalists of this very problem, and hints: the best at the nearest sizes, or by a stranger's word."""
    key, space = _key(judge), Space.of(judge)
    rows = [(row, space.read(row.knobs)) for row in memory.overlaps(**key) if row.time_us]
    usable = [(row, strategy) for row, strategy in rows if strategy]
    exact = [strategy for row, strategy in usable if row.sizes == key["sizes"] and not row.imported]
    return exact, [strategy for _, strategy in usable if not is_baseline(strategy)][:1]


def remember(memory: Memory, judge: OverlapJudge, outcomes: Mapping[Strategy, float | str]) -> None:
    """Each outcome is a time, or what was wrong."""
    memory.remember_overlaps(
        Overlap(
            **_key(judge),
            strategy=name(strategy),
            knobs={
                lever: value if isinstance(value, str) else int(value) for lever, value in strategy._asdict().items()
            },
            time_us=None if isinstance(outcome, str) else outcome,
            baseline_us=float(outcomes[SERIAL]),
            reason=outcome if isinstance(outcome, str) else "",
        )
        for strategy, outcome in outcomes.items()
    )


def _key(judge: OverlapJudge) -> dict[str, Any]:
    """By what the module does and not by its text, so a user's layer finds what was learnt on our pattern."""
    survey = judge.survey
    kinds = sorted({kind for kind, _ in survey.collectives})
    piped = sorted({site.kind for site in judge.sites})
    m, k, n = survey.matmuls[0] if survey.matmuls else (1, 1, 1)
    return {
        "pattern": " + ".join(f"{kind} pipeline" if kind in piped else kind for kind in kinds),
        "hardware": judge.hardware,
        "world_size": judge.team.world_size,
        "dtype": survey.dtype,
        "sizes": {
            "m": m,
            "k": k,
            "n": n,
            "flops": max(1, sum(2 * m * k * n for m, k, n in survey.matmuls)),
            "bytes": sum(size for _, size in survey.collectives),
            "collectives": len(survey.collectives),
        },
    }
