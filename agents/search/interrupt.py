"""Ctrl-C ends the search and keeps the best kernel so far."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

ECHO_S = 0.3  # `timeout` and other wrappers signal the process and then its group: that is one Ctrl-C


@contextmanager
def deferred_interrupt(pressed: threading.Event) -> Iterator[None]:
    """The first Ctrl-C only sets the event. The second raises KeyboardInterrupt as usual."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    times: list[float] = []

    def on_signal(number: int, frame: FrameType | None) -> None:
        times.append(time.monotonic())
        if times[-1] - times[0] > ECHO_S:
            raise KeyboardInterrupt
        pressed.set()

    previous = signal.signal(signal.SIGINT, on_signal)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
