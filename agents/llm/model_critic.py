"""A language model as the critic: it reads each waiting candidate once, beside the incumbent."""

import difflib
import re
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from hotloop.agents.critic import bins
from hotloop.agents.critic.samples import Sample
from hotloop.agents.llm.answers import visible
from hotloop.agents.llm.client import NoReply
from hotloop.agents.llm.prompting import render
from hotloop.agents.llm.sources import AWAITING, LOCAL, LanguageModel
from hotloop.agents.search import external_code
from hotloop.agents.search.budget import Stopped
from hotloop.agents.search.run import TaskRun
from hotloop.agents.search.state import Forecast, State
from hotloop.memory.events import Notice

PARALLEL_QUESTIONS = 8
MOST_CODE_CHARACTERS = 12_000  # of each of the three texts in a prompt

_LIST = re.compile(r"\[([^\[\]]{1,400})\]")
_NUMBER = re.compile(r"(?:\d{1,9}(?:\.\d*)?|\.\d+)(?:[eE]-\d{1,2})?")


def read(waiting: Sequence[Sample], incumbent: Sample, state: State, run: TaskRun) -> dict[str, Forecast]:
    """A candidate that the model says nothing usable about gets an empty forecast, and the search goes on."""
    assert incumbent.time_us and run.options.critic_model
    run.say("critic", f"asking the model about {len(waiting)} candidates")
    if run.critic_model:
        answers = _ask(run.critic_model, waiting, incumbent, state, run)
    else:
        answers = _run_locally(Path(run.options.critic_model.removeprefix(LOCAL)), waiting, incumbent, run)
    return {
        each.candidate: Forecast(against_us=incumbent.time_us, probabilities=answer)
        for each, answer in zip(waiting, answers, strict=True)
    }


def _ask(
    model: LanguageModel, waiting: Sequence[Sample], incumbent: Sample, state: State, run: TaskRun
) -> list[list[float]]:
    code = {
        each.candidate: external_code.code_of(state.candidates[each.candidate], run) for each in (incumbent, *waiting)
    }
    problems: list[str] = []

    def ask(candidate: Sample) -> list[float]:
        messages = [{"role": "user", "content": _prompt(incumbent, candidate, code, run)}]
        try:
            if forecast := forecast_in(model.ask(f"forecast-{candidate.candidate}-{incumbent.candidate}", messages)):
                return forecast
            problems.append("the reply holds no list with a probability for each outcome")
        except NoReply as silence:
            problems.append(str(silence))
        return []

    with ThreadPoolExecutor(PARALLEL_QUESTIONS) as threads:
        answers = list(threads.map(ask, waiting))
    if model.stop_reason == AWAITING:
        raise Stopped(AWAITING)
    if problems:
        run.log.append(Notice(text=f"The critic's model gave no forecast for {len(problems)} kernels: {problems[0]}"))
    return answers


def _prompt(incumbent: Sample, candidate: Sample, code: Mapping[str, str], run: TaskRun) -> str:
    old, new = code[incumbent.candidate], code[candidate.candidate]
    diff = "\n".join(list(difflib.unified_diff(old.splitlines(), new.splitlines(), lineterm="", n=2))[2:])
    is_diff = 0 < len(diff) < len(new)
    return render(
        "forecast",
        target=run.bench.target,
        reference=_clipped(run.task.source),
        inputs=run.inputs,
        floor_us=run.trial.baselines.floor_us,
        against_us=incumbent.time_us,
        incumbent=_clipped(old),
        incumbent_stats=_sentence(incumbent.stats),
        candidate=_clipped(diff if is_diff else new),
        candidate_stats=_sentence(candidate.stats),
        is_diff=is_diff,
        labels=bins.LABELS,
    )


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


def _run_locally(folder: Path, waiting: Sequence[Sample], incumbent: Sample, run: TaskRun) -> list[list[float]]:
    from hotloop.agents.critic.local import loaded

    answers = []
    for each in waiting:
        run.budget.check()
        has_moves = each.described and incumbent.described
        answers.append(loaded(folder).forecast(incumbent, each).tolist() if has_moves else [])
    return answers
