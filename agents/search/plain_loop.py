"""The control for language models: generate, judge, and retry with the verdict. No compiler, plan, tuner or memory."""

from pathlib import Path

from hotloop.agents.llm.answers import answer_in
from hotloop.agents.llm.client import NoReply
from hotloop.agents.llm.prompting import render
from hotloop.agents.search import external_code
from hotloop.agents.search.budget import Stopped
from hotloop.agents.search.options import Effort, Options
from hotloop.agents.search.result import Result
from hotloop.agents.search.submission import Solo, solo
from hotloop.agents.search.workbench import Workbench
from hotloop.tasks import Task
from hotloop.tools.compiler import Illegal

MOST_FEEDBACK_CHARACTERS = 4000


def plain_loop(task: Task, options: Options, bench: Workbench, folder: Path, started: float) -> Result:
    with solo(task, options, bench, folder, started, "model") as entry:
        try:
            if not entry.run.trial.baselines.degenerate:
                _retry(entry)
        except Stopped as stop:
            return entry.conclude(str(stop))
        return entry.conclude("finished")


def most_answers(effort: Effort) -> int:
    """As many as the search's writers can give at this effort."""
    return effort.model_rounds * effort.model_width * (1 + effort.repairs)


def _retry(entry: Solo) -> None:
    run, model = entry.run, entry.run.models["writer"]
    kernel, feedback = "", ""
    for number in range(1, most_answers(run.effort) + 1):
        name = f"try-{number}"
        prompt = render(
            "plain",
            task=run.task,
            target=run.bench.target,
            options=run.options,
            baselines=run.trial.baselines,
            kernel=kernel,
            feedback=feedback[-MOST_FEEDBACK_CHARACTERS:],
        )
        try:
            with run.phase("write"):
                answer = _kernel_in(model.ask(name, [{"role": "user", "content": prompt}]))
        except NoReply as silence:
            if model.stop_reason:
                raise Stopped(model.stop_reason) from None
            entry.refuse(name, str(silence), answered=False)
        except Illegal as refusal:
            feedback = f"Your last answer was not judged: {refusal}"
            entry.refuse(name, str(refusal))
        else:
            kernel, verdict = answer, entry.submit(name, answer)
            if verdict.speedup:
                feedback = f"It is right, and takes {verdict.time_us:.1f} us: {verdict.speedup:.2f}x the baseline."
            else:
                feedback = f"It was rejected ({verdict.outcome}): {verdict.reason}"


def _kernel_in(reply: str) -> str:
    try:
        code = answer_in(reply, None).text
    except Illegal:
        code = ""
    if "ModelNew" not in code:
        raise Illegal("it has no closed ```python block that defines ModelNew")
    external_code.check_syntax(code)
    return code
