"""Decides whether a kernel is right, and whether it is faster. The rules are in docs/contracts.md."""

from hotloop.tools.judge.certificate import Certificate
from hotloop.tools.judge.judge import Judge
from hotloop.tools.judge.results import (
    Baseline,
    Baselines,
    CaseResult,
    JudgeError,
    NotEnoughMemory,
    Raced,
    Strength,
    Timing,
    Verdict,
)
from hotloop.tools.judge.timing.rivals import Rival
from hotloop.tools.judge.trial import Trial

__all__ = [
    "Baseline",
    "Baselines",
    "CaseResult",
    "Certificate",
    "Judge",
    "JudgeError",
    "NotEnoughMemory",
    "Raced",
    "Rival",
    "Strength",
    "Timing",
    "Trial",
    "Verdict",
]
