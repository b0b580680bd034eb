"""The chat on the terminal, by Textual: a status line, the transcript, the live panel and the prompt."""

import glob
import os
import sys
import tempfile
import textwrap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

from rich.console import RenderableType
from rich.table import Column, Table
from rich.text import Text
from textual import events
from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import VerticalScroll
from textual.message import Message
from textual.widgets import Static, TextArea

from hotloop.chat.choices import Choices
from hotloop.chat.commands import COMMANDS, respond
from hotloop.chat.conversation import Conversation
from hotloop.display import terminal
from hotloop.display.run import show_result
from hotloop.display.terminal import plain
from hotloop.tasks import suite_names

GREETING = "Name a PyTorch file, paste its code, or try a built-in op: bias_gelu"
REDRAW_S = 0.5
ECHOED_LINES = 3


class Prompt(TextArea):
    """Enter sends. Pasted code keeps its lines."""

    @dataclass
    class Sent(Message):
        text: str

    def __init__(self) -> None:
        super().__init__(compact=True, highlight_cursor_line=False)
        self.cursor_blink = False  # each redraw takes a core from a kernel that is being timed
        self._sent: list[str] = []
        self._place = 0

    def on_key(self, event: events.Key) -> None:
        """Not bindings: those overtake letters that are still in the queue, so Enter would send half a line."""
        match event.key:
            case "enter":
                self._send()
            case "ctrl+j" | "shift+enter":
                self.insert("\n")
            case "tab":
                self._complete()
            case "up" | "down":
                self._recall(-1 if event.key == "up" else 1)
            case _:
                return
        event.stop().prevent_default()

    def on_paste(self, event: events.Paste) -> None:
        event.text = plain(event.text.replace("\r\n", "\n").replace("\r", "\n")).removeprefix("\ufeff")

    def _send(self) -> None:
        if self.text.strip():
            self._sent.append(self.text)
            self._place = len(self._sent)
            self.post_message(self.Sent(self.text))
        self.clear()

    def _recall(self, step: int) -> None:
        """Never over something new that the user has typed."""
        entries = [*self._sent, ""]
        at_edge = self.cursor_at_first_line if step < 0 else self.cursor_at_last_line
        if at_edge and self.text in ("", entries[self._place]) and 0 <= self._place + step < len(entries):
            self._place += step
            self.clear()
            self.insert(entries[self._place])
        elif step < 0:
            self.action_cursor_up()
        else:
            self.action_cursor_down()

    def _complete(self) -> None:
        row, column = self.cursor_location
        word = self.document[row][:column].rpartition(" ")[2]
        names = [name for name in (*(f"/{name}" for name in COMMANDS), *suite_names()) if name.startswith(word)]
        paths = [path + os.sep * os.path.isdir(path) for path in glob.glob(f"{glob.escape(word)}*")]
        shared = os.path.commonprefix(names or paths)  # noqa: RUF071
        self.insert(plain(shared[len(word) :]) if word else "    ")


class Transcript(VerticalScroll, can_focus=False):
    """Shows the end of the newest entry, or its start if it is longer than the screen, until the user scrolls."""

    def __init__(self) -> None:
        super().__init__()
        self._following = True
        self._aim = 0

    def add(self, content: RenderableType, classes: str = "") -> None:
        self._following = self.scroll_y >= min(self._aim, self.max_scroll_y)
        self.mount(Static(content, markup=False, classes=classes))

    def rejoin(self) -> None:
        """Follows again, wherever the user has scrolled to."""
        self._following, self._aim = True, 0

    def turn_page(self, direction: int) -> None:
        self.scroll_relative(y=direction * (self.size.height - 1), animate=False)

    def watch_virtual_size(self) -> None:
        self.call_after_refresh(self._follow)

    def on_resize(self) -> None:
        self.call_after_refresh(self._follow)

    def _follow(self) -> None:
        if self._following and self.children and (region := self.children[-1].virtual_region).area:
            self.scroll_to(y=region.y, animate=False, immediate=True)
            self._aim = round(self.scroll_y)


class Chat(App[None]):
    ENABLE_COMMAND_PALETTE = False
    CSS = """
    #status { height: 1; text-style: reverse; }
    Transcript { height: 1fr; scrollbar-size-vertical: 1; }
    Transcript > .sent { margin-top: 1; }
    #panel { height: auto; border-top: solid ansi_bright_black; }
    Prompt, Prompt:focus { height: auto; max-height: 8; border-top: solid ansi_bright_black !important; }
    """
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("ctrl+c", "interrupt", priority=True),
        Binding("pageup", "page(-1)", priority=True),
        Binding("pagedown", "page(1)", priority=True),
    ]

    def __init__(self, choices: Choices) -> None:
        super().__init__()
        self.theme = "ansi-dark"  # the terminal's own colours
        self.conversation = Conversation(self, choices)
        self._status = Static(id="status")
        self._transcript = Transcript()
        self._panel = Static(id="panel")
        self._prompt = Prompt()

    def compose(self) -> ComposeResult:
        yield from (self._status, self._transcript, self._panel, self._prompt)

    def on_mount(self) -> None:
        self.conversation.say(GREETING)
        self.conversation.say(self.conversation.choices.about_model(), "dim")
        self._redraw()
        self.set_interval(REDRAW_S, self._tick)

    def show(self, content: RenderableType) -> None:
        self._transcript.add(content)

    def soon(self, action: Callable[[], object]) -> None:
        self.call_later(self._take, action)

    def on_prompt_sent(self, message: Prompt.Sent) -> None:
        text = textwrap.dedent(message.text).strip()
        lines = text.splitlines()
        more = [f"... {len(lines)} lines in all"] * (len(lines) > ECHOED_LINES)
        self._transcript.rejoin()
        self._transcript.add(Text(plain("> " + "\n  ".join(lines[:ECHOED_LINES] + more)), "bold"), classes="sent")
        self._take(partial(respond, self.conversation, text))
        self._redraw()

    def action_interrupt(self) -> None:
        job = self.conversation.job
        if self.screen.get_selected_text():
            self.screen.action_copy_text()
            self.screen.clear_selection()
        elif job and not job.control.stopped.is_set():
            self.conversation.stop()
        elif self._prompt.text:
            self._prompt.clear()
        else:
            self.exit()

    def action_page(self, direction: int) -> None:
        self._transcript.turn_page(direction)

    def _take(self, action: Callable[[], object]) -> None:
        """No error closes the chat."""
        job = self.conversation.job
        try:
            action()
        except Exception as error:
            self.conversation.complain(error)
        if self.conversation.job is not job:
            self._transcript.rejoin()
            self._redraw()

    def _tick(self) -> None:
        if self.conversation.job:
            self._redraw()

    def _redraw(self) -> None:
        job = self.conversation.job
        self._status.update(self._status_line())
        self._prompt.placeholder = self._hint()
        self._panel.display = bool(job and job.attempt)
        if job and job.attempt:
            self._panel.update(job.attempt.progress.panel(rows=max(6, self.size.height // 4)))

    def _status_line(self) -> Table:
        chat, job = self.conversation, self.conversation.job
        doing = "ready" if job is None else "stopping" if job.control.stopped.is_set() else job.doing
        options = job.attempt.options if job and job.attempt else chat.choices.options
        facts = [f"effort {options.effort}", options.model or "no model"]
        if (cost := chat.cost).tokens:
            facts.append(f"${cost.usd:.2f}" if cost.priced else f"{cost.tokens} tokens")
        line = Table.grid(Column(no_wrap=True, ratio=1), Column(no_wrap=True), padding=(0, 1), expand=True)
        line.add_row(Text(plain(f" hotloop: {doing}")), Text(plain(", ".join(facts) + " ")))
        return line

    def _hint(self) -> str:
        chat, job = self.conversation, self.conversation.job
        if job:
            return "Steer in plain words, or /stop" if job.attempt and job.attempt.options.model else "/stop or /help"
        if chat.draft:
            return "yes runs the reference, no drops it; or say what to change"
        return "A file, an op, code or /help"


def chat() -> int:
    """Gives the chat the terminal, and hands it back in order. Returns the exit status."""
    with terminal.working():
        app = Chat(Choices())
    with _screen_to_itself():
        app.run()
    conversation = app.conversation
    if job := conversation.job:
        job.control.stop()
        print("Stopping, and keeping what was found. Ctrl-C leaves at once.", file=sys.stderr)
        try:
            job.thread.join()
        except KeyboardInterrupt:
            os._exit(130)  # the run resumes from its last step, and its workers end with this process
    if conversation.attempt and conversation.attempt.result:
        show_result(conversation.attempt.result)
    return app.return_code or 0


@contextmanager
def _screen_to_itself() -> Iterator[None]:
    """Textual diverts only Python's own streams. What C code and children write is held back here until the end."""
    streams, saved = {name: getattr(sys, name) for name in ("__stdout__", "__stderr__")}, (os.dup(1), os.dup(2))
    with tempfile.TemporaryFile() as held, open(os.dup(1), "w", encoding="utf-8", errors="replace") as screen:
        vars(sys).update(dict.fromkeys(streams, screen))  # where Textual draws, and reads the size
        for descriptor in (1, 2):
            os.dup2(held.fileno(), descriptor)
        try:
            yield
        finally:
            vars(sys).update(streams)
            for descriptor, original in enumerate(saved, start=1):
                os.dup2(original, descriptor)
                os.close(original)
            held.seek(0)
            sys.stderr.write(plain(held.read().decode(errors="replace")))
