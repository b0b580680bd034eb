"""A language model as the critic: it reads each waiting candidate once, beside the incumbent."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from hotloop.agents.critic.reading import LOCAL, forecast_in, question
from hotloop.agents.critic.samples import Sample
from hotloop.agents.llm.client import NoReply
from hotloop.agents.llm.sources import AWAITING, LanguageModel
from hotloop.agents.search import external_code
from hotloop.agents.search.budget import Stopped
from hotloop.agents.search.run import TaskRun
from hotloop.agents.search.state import Forecast, State
from hotloop.memory.events import Notice

PARALLEL_QUESTIONS = 8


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
        messages = question(
            run.bench.target,
            run.task.source,
            run.inputs,
            run.trial.baselines.floor_us,
            incumbent.time_us or 0.0,
            code=(code[incumbent.candidate], code[candidate.candidate]),
            stats=(incumbent.stats, candidate.stats),
        )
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


def _run_locally(folder: Path, waiting: Sequence[Sample], incumbent: Sample, run: TaskRun) -> list[list[float]]:
    from hotloop.agents.critic.local import loaded

    answers = []
    for each in waiting:
        run.budget.check()
        has_moves = each.described and incumbent.described
        answers.append(loaded(folder).forecast(incumbent, each).tolist() if has_moves else [])
    return answers
