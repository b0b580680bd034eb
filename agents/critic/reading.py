"""A language model as forecaster: what it is asked about two kernels' source, and how its answer is read."""

import difflib
import re
from collections.abc import Mapping
from pathlib import Path

from hotloop.agents.critic import bins
from hotloop.agents.llm import sources
from hotloop.agents.llm.answers import visible
from hotloop.agents.llm.client import Messages
from hotloop.agents.llm.prompting import render
from hotloop.tools.target import Target

LOCAL = "local:"  # names a folder that `hotloop train critic` wrote
MOST_CODE_CHARACTERS = 12_000  # of each of the three texts in a prompt

_LIST = re.compile(r"\[([^\[\]]{1,400})\]")
_NUMBER = re.compile(r"(?:\d{1,9}(?:\.\d*)?|\.\d+)(?:[eE]-\d{1,2})?")


def check(name: str, api_base: str | None) -> None:
    """Finds out before the baselines are timed whether `--critic-model` names a model."""
    if name.startswith(LOCAL):
        from hotloop.agents.critic.local import loaded

        loaded(Path(name.removeprefix(LOCAL)))
    else:
        sources.check(name, api_base)


def question(
    target: Target,
    reference: str,
    inputs: str,
    floor_us: float,
    against_us: float,
    code: tuple[str, str],
    stats: tuple[Mapping[str, float], Mapping[str, float]],
) -> Messages:
    """`code` and `stats` are the incumbent's, then the candidate's."""
    old, new = code
    diff = "\n".join(list(difflib.unified_diff(old.splitlines(), new.splitlines(), lineterm="", n=2))[2:])
    is_diff = 0 < len(diff) < len(new)
    prompt = render(
        "forecast",
        target=target,
        reference=_clipped(reference),
        inputs=inputs,
        floor_us=floor_us,
        against_us=against_us,
        incumbent=_clipped(old),
        incumbent_stats=_sentence(stats[0]),
        candidate=_clipped(diff if is_diff else new),
        candidate_stats=_sentence(stats[1]),
        is_diff=is_diff,
        labels=bins.LABELS,
    )
    return [{"role": "user", "content": prompt}]


def forecast_in(reply: str) -> list[float] | None:
    """The last list with a number for each outcome, scaled to sum to 1, so that percentages will do."""
    for listed in reversed(_LIST.findall(visible(reply))):
        words = listed.replace("%", " ").replace(",", " ").split()
        if len(words) == bins.OUTCOMES and all(map(_NUMBER.fullmatch, words)) and (total := sum(map(float, words))):
            return [float(word) / total for word in words]
    return None


def _clipped(code: str) -> str:
    code = code.strip()
    return code if len(code) <= MOST_CODE_CHARACTERS else f"{code[:MOST_CODE_CHARACTERS]}\n... (cut)"


def _sentence(stats: Mapping[str, float]) -> str:
    facts = ", ".join(f"{name} {value:.0f}" for name, value in stats.items())
    return f" The compiler reports: {facts}." if facts else ""
