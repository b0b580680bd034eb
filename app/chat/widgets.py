"""The chat's own widgets: the box that the user types in, and the scrolling record above it."""

import glob
import os

from rich.console import RenderableType
from textual import events
from textual.containers import VerticalScroll
from textual.message import Message
from textual.widgets import Static, TextArea

from hotloop.chat.commands import COMMANDS
from hotloop.display.terminal import plain
from hotloop.tasks import suite_names


class Prompt(TextArea):
    """Enter sends. Pasted code keeps its lines."""

    class Sent(Message):
        def __init__(self, text: str) -> None:
            super().__init__()
            self.text = text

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
