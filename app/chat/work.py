"""The chat's slow work. It runs on a thread of its own, and imports torch and litellm only there."""

import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from hotloop.agents.search.control import Control
from hotloop.agents.search.loading import in_time, load_guarded
from hotloop.agents.search.options import Options
from hotloop.agents.search.result import Result
from hotloop.chat.reading import Request, code_in
from hotloop.memory.events import Listener
from hotloop.tasks import TaskError

Turns = list[dict[str, str]]


def optimize(
    request: Request, options: Options, control: Control, listener: Listener, on_folder: Callable[[Path], None]
) -> Result:
    started = time.monotonic()
    from hotloop.agents.search.machine import choose_device

    device = choose_device(options.device)
    how = {"device": device, "inputs": request.inputs, **options.of_task()}
    task = in_time(partial(load_guarded, request.spec, **how), request.spec, options, started)
    if isinstance(task, Result):
        raise TaskError(task.reason)
    if control.stopped.is_set():
        raise TaskError("stopped before the run began")

    from hotloop.agents.search.workbench import Workbench

    with Workbench(options) as bench:
        from hotloop.agents.search.optimize import run_folder, search

        folder = run_folder(task, options, bench)
        on_folder(folder)
        return search(task, options, bench, folder, listener, started, control=control)


def answer(folder: Path, question: str, options: Options, stop: threading.Event) -> str:
    from hotloop.agents.llm.questions import ask_about

    return ask_about(folder, question, options, stop)


def draft(folder: Path, turns: Turns, options: Options, stop: threading.Event) -> str:
    """A reference for the op that the turns describe. Nothing here runs it."""
    from hotloop.agents.llm.prompting import render
    from hotloop.agents.llm.questions import ask

    reply = ask(folder, [{"role": "system", "content": render("draft")}, *turns], options, stop)
    if code := code_in(reply):
        return code
    raise TaskError(f"the model drafted no code. It said: {reply}")
