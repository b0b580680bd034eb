"""Single questions to the model outside a search, under the same caps and in the same log."""

import hashlib
import json
import threading
import time
from pathlib import Path

from hotloop.agents.llm import sources
from hotloop.agents.llm.client import Messages, NoReply
from hotloop.agents.llm.prompting import render
from hotloop.agents.search.budget import Budget, Stopped
from hotloop.agents.search.folders import candidate_path, own_folder
from hotloop.agents.search.options import Options
from hotloop.agents.search.result import read_result
from hotloop.memory.events import CandidateJudged, CandidateWritten, EventLog, Notice, last_run
from hotloop.tasks import TaskError

MOST_VERDICTS = 40


def ask_about(folder: Path, question: str, options: Options, stop: threading.Event | None = None) -> str:
    """The model sees the result, the verdicts and the best kernel of the run that last ended in `folder`."""
    if (result := read_result(folder)) is None:
        raise TaskError(f"{folder} holds no finished run")
    events = last_run(folder)
    names = {event.candidate: event.strategy for event in events if isinstance(event, CandidateWritten)}
    latest = {event.candidate: event for event in events if isinstance(event, CandidateJudged)}
    ranked = sorted(latest.values(), key=lambda event: (event.stage != "certified", -(event.speedup or 0.0)))
    best = next((candidate_path(folder, event.candidate) for event in ranked if event.time_us), None)
    prompt = render(
        "explain",
        result=result.model_dump_json(exclude_defaults=True, exclude={"phases", "folder", "kernel", "certificate"}),
        verdicts=[f"{names.get(event.candidate)}: {_verdict(event)}" for event in ranked[:MOST_VERDICTS]],
        kernel=best.read_text(encoding="utf-8") if best and best.exists() else None,
        question=question,
    )
    return ask(folder, [{"role": "user", "content": prompt}], options, stop)


def ask(folder: Path, messages: Messages, options: Options, stop: threading.Event | None = None) -> str:
    """What the folder's last run has spent counts against the caps. No answer raises TaskError, with the cause."""
    if not options.model:
        raise TaskError("a question needs a model: name one with --model")
    sources.check(options.model, options.api_base)
    with own_folder(folder):
        earlier = last_run(folder)
        log = EventLog(folder / "events.jsonl", earlier[-1].run if earlier else "questions")
        budget = Budget(
            options.model_copy(update={"max_gpu_time": None}), log, stop or threading.Event(), time.monotonic()
        )
        question = hashlib.sha256(json.dumps([options.model, messages]).encode()).hexdigest()[:12]
        try:
            return sources.connect(options.model, options.api_base, budget, log, folder).ask(question, messages)
        except (NoReply, Stopped) as silence:
            fixes = (event.text for event in log.events[len(earlier) :] if isinstance(event, Notice))
            raise TaskError(next(fixes, f"the model gave no answer: {silence}")) from None


def _verdict(event: CandidateJudged) -> str:
    return f"{event.time_us:.1f} us" if event.time_us else f"{event.outcome}, {event.reason[:200]}"
