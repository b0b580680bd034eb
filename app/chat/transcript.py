"""The scrolling record of the chat."""

from rich.console import RenderableType
from textual.containers import VerticalScroll
from textual.widgets import Static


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
