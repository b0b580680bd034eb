"""What the chat does with each message. It knows no Textual, and runs on the screen's thread."""

import hashlib
import os
import threading
import time
import traceback
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from rich.console import Group, RenderableType
from rich.text import Text

from hotloop.agents.search.budget import Spent, spent
from hotloop.agents.search.control import Control
from hotloop.agents.search.folders import RUNS
from hotloop.agents.search.options import Options
from hotloop.agents.search.result import Result
from hotloop.chat import kernels, reading, work
from hotloop.chat.choices import Choices
from hotloop.chat.progress import ChatBoard
from hotloop.chat.reading import Request
from hotloop.display.run import result_view
from hotloop.display.terminal import plain
from hotloop.memory.events import Event, ModelAsked, ModelReplied, read_events
from hotloop.memory.files import write_whole
from hotloop.sandbox import SandboxError
from hotloop.tasks import TaskError


class Screen(Protocol):
    def show(self, content: RenderableType) -> None: ...

    def soon(self, action: Callable[[], object]) -> None:
        """From any thread: has the screen's thread take the action."""

    def exit(self) -> None: ...


@dataclass
class SearchCall:
    """One call of the search."""

    request: Request
    options: Options
    progress: ChatBoard
    folder: Path | None = None
    result: Result | None = None


@dataclass(frozen=True)
class BackgroundJob:
    doing: str
    control: Control
    thread: threading.Thread
    attempt: SearchCall | None  # None for a question to the model


class Conversation:
    def __init__(self, screen: Screen, choices: Choices) -> None:
        self.screen = screen
        self.choices = choices
        self.job: BackgroundJob | None = None
        self.attempt: SearchCall | None = None  # the last one that got as far as a folder
        self.draft: work.Turns = []  # ends with a reference that waits for the user's yes
        self._since = time.time()
        self._folder = RUNS / f"chat-{uuid.uuid4().hex[:6]}"
        self._calls: dict[str, Event] = {}
        self._questions: list[str] = []  # asked in mid-run

    @property
    def cost(self) -> Spent:
        return spent(self._calls.values())

    def say(self, text: str, style: str = "") -> None:
        self.screen.show(Text(plain(text), style))

    def complain(self, error: BaseException) -> None:
        if isinstance(error, TaskError | SandboxError | OSError):
            self.say(str(error), "red")
        else:
            self.say("A bug in hotloop:\n" + "".join(traceback.format_exception(error, limit=-3)).rstrip(), "red")

    def hear(self, text: str) -> None:
        """Anything but a command."""
        if self.job:
            self._hear_while_busy(self.job, text)
        elif self.draft:
            self._hear_about_draft(text)
        elif code := reading.code_in(text):
            self.start(self._save(code))
        elif self.attempt and (reading.is_question(text) or text.endswith("?")):
            self.ask(text)
        elif request := reading.task_in(text):
            self.start(request)
        else:
            self._describe(text)

    def start(self, request: Request) -> None:
        options, control = self.choices.options, Control()
        attempt = SearchCall(request, options, ChatBoard(options))

        def listen(event: Event) -> None:
            self.screen.soon(partial(self._note, attempt, event))

        def settle_in(folder: Path) -> None:
            attempt.folder, self.attempt = folder, attempt

        def search() -> None:
            attempt.result = work.optimize(request, options, control, listen, settle_in)

        self._begin(f"optimising {request.spec}", control, search, lambda _: self._finish(attempt), attempt)
        self.draft = []

    def stop(self) -> None:
        if self.job is None:
            raise TaskError("nothing is running")
        self.job.control.stop()
        self._questions.clear()
        self.say("Stopping after this step, then certifying the best kernel." if self.job.attempt else "Stopping.")

    def ask(self, question: str) -> None:
        if self.job:
            self._questions.append(question)
            self.say("I will answer that as soon as I am done.")
            return
        result, options, control = self.result(), self.choices.options, Control()
        if not options.model:
            self.say(kernels.explanation(result))
            return
        folder = Path(result.folder or "")
        answer = partial(work.answer, folder, question, options, control.stopped)
        self._begin("asking the model", control, partial(self._paying, folder, answer), self.say)

    def result(self) -> Result:
        if self.job and self.job.attempt:
            raise TaskError("the run has not ended: wait, or /stop it to certify the best kernel so far")
        if not (self.attempt and self.attempt.result):
            raise TaskError("there is no result yet: " + ("/resume the run" if self.attempt else "name a task first"))
        return self.attempt.result

    def _hear_while_busy(self, job: BackgroundJob, text: str) -> None:
        if text.lower().rstrip(".!") == "stop":
            self.stop()
        elif not job.attempt or job.control.stopped.is_set():
            raise TaskError(f"still {job.doing}. Send that again when it has ended")
        elif text.lower().startswith(("why", "explain")):
            self.ask(text)
        elif job.attempt.options.model:
            job.control.steer(text)
            self.say("The planner reads that in its next round.")
        else:
            raise TaskError("a run is going, and has no model to steer. /stop it, then name a /model or another task")

    def _hear_about_draft(self, text: str) -> None:
        match text.lower().rstrip(".!"):
            case "y" | "yes" | "ok" | "run it":
                self.start(self._save(self.draft[-1]["content"]))
            case "n" | "no":
                self.draft = []
                self.say("Dropped. It never ran.")
            case _:
                self._describe(text)

    def _describe(self, text: str) -> None:
        options, control = self.choices.options, Control()
        if not options.model:
            self.say("Without a model I take a file, pasted code, or an op of ours (/ops).")
            self.say(self.choices.about_model())
            return
        turns = [*self.draft, {"role": "user", "content": text}]

        def offer(code: str) -> None:
            self.draft = [*turns, {"role": "assistant", "content": code}]
            warning = "Read this reference: it would run unconfined, as your own code."
            self.screen.show(Group(Text(warning, "yellow"), kernels.highlighted(code), Text("Run it?", "yellow")))

        draft = partial(work.draft, self._folder, turns, options, control.stopped)
        self._begin("drafting a reference", control, partial(self._paying, self._folder, draft), offer)

    def _save(self, code: str) -> Request:
        """The name follows from the text, so that the same code resumes its run in any chat."""
        path = RUNS / f"op_{hashlib.sha256(code.encode()).hexdigest()[:6]}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        write_whole(path, code.rstrip() + "\n")
        self.say(f"Saved as {path}")
        return Request(os.fspath(path))

    def _begin(
        self,
        doing: str,
        control: Control,
        slow: Callable[[], Any],
        done: Callable[[Any], None],
        attempt: SearchCall | None = None,
    ) -> None:
        if self.job:
            raise TaskError(f"still {self.job.doing}: wait, or /stop")

        def toil() -> None:
            try:
                ending = partial(done, slow())
            except BaseException as error:  # whatever ends the thread, the chat must hear of it
                ending = partial(self._fail, attempt, error)
            self.screen.soon(partial(self._end, ending))

        self.job = BackgroundJob(doing, control, threading.Thread(target=toil, daemon=True), attempt)
        self.job.thread.start()

    def _end(self, ending: Callable[[], None]) -> None:
        self.job = None
        questions, self._questions = self._questions, []
        ending()
        if questions:
            self.say("\n> ".join(["", *questions]), "bold")
            self.ask("\n".join(questions))

    def _fail(self, attempt: SearchCall | None, error: BaseException) -> None:
        self.complain(error)
        if attempt and attempt.folder:
            self.say(f"All so far is kept in {os.path.relpath(attempt.folder)}. /resume goes on from there.")

    def _finish(self, attempt: SearchCall) -> None:
        result = attempt.result
        assert result is not None
        parts: list[RenderableType] = [result_view(result)]
        if attempt.progress.unread_advice and result.stop_reason == "finished":
            parts.append(Text("Your advice came after the planner's last round.", "yellow"))
        steps = ["/resume"] * (result.stop_reason != "finished") + ["/export FOLDER"] * bool(result.kernel)
        self.screen.show(Group(*parts, Text("  ".join(["Next:", *steps, "/why", "/code", "/kernels"]), "cyan")))

    def _note(self, attempt: SearchCall, event: Event) -> None:
        self._count(event)
        if line := attempt.progress.hear(event):
            self.say(line, "dim")

    def _paying(self, folder: Path, question: Callable[[], str]) -> str:
        """A question that fails may have cost something too."""
        try:
            return question()
        finally:
            for event in read_events(folder / "events.jsonl"):
                self.screen.soon(partial(self._count, event))

    def _count(self, event: Event) -> None:
        if isinstance(event, ModelAsked | ModelReplied) and event.at >= self._since:
            self._calls[event.call] = event
