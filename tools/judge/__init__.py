"""Decides whether a kernel is right, and whether it is faster. The rules are in docs/contracts.md."""

from hotloop.tools.judge.certificate import Certificate
from hotloop.tools.judge.judge import Judge
from hotloop.tools.judge.results import Baselines, JudgeError, NotEnoughMemory, Timing, Verdict
from hotloop.tools.judge.trial import Trial

__all__ = ["Baselines", "Certificate", "Judge", "JudgeError", "NotEnoughMemory", "Timing", "Trial", "Verdict"]
