"""The chat's Textual app: a status line, the transcript, the live panel and the prompt."""

import textwrap
from collections.abc import Callable
from functools import partial
from typing import ClassVar

from rich.console import RenderableType
from rich.table import Column, Table
from rich.text import Text
from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.message import Message
from textual.widgets import Static

from hotloop.chat.choices import Choices
from hotloop.chat.commands import respond
from hotloop.chat.conversation import Conversation
from hotloop.chat.widgets import Prompt, Transcript
from hotloop.display.terminal import plain

GREETING = "Name a PyTorch file, paste its code, or try a built-in op: bias_gelu"
REDRAW_S = 0.5
ECHOED_LINES = 3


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

    class Due(Message):
        def __init__(self, action: Callable[[], object]) -> None:
            super().__init__()
            self.action = action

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
        self.post_message(self.Due(action))

    def leave(self) -> None:
        self.exit()

    def on_chat_due(self, message: Due) -> None:
        self._take(message.action)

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
