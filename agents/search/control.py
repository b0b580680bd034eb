"""How a caller reaches into a running search: from another thread, or with Ctrl-C."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType

from hotloop.memory.events import EventLog, Steered

ECHO_S = 0.3  # `timeout` and other wrappers signal the process and then its group: that is one Ctrl-C


class Control:
    """One for each call of `search`. Any thread may use it, before the run starts too, but not the run's listener."""

    def __init__(self) -> None:
        self.stopped = threading.Event()
        self._lock = threading.Lock()
        self._log: EventLog | None = None
        self._early: list[Steered] = []

    def stop(self) -> None:
        """As Ctrl-C does: the best kernel so far is certified, and the same call resumes."""
        self.stopped.set()

    def steer(self, words: str) -> None:
        """The planner reads them in its next prompt, and takes one more round if it had none left."""
        with self._lock:
            (self._log.append if self._log else self._early.append)(Steered(text=words))

    def attach(self, log: EventLog) -> None:
        with self._lock:
            self._log = log
            while self._early:
                log.append(self._early.pop(0))


class _FirstInterrupt(KeyboardInterrupt):
    pass


class _Handler:
    """Of SIGINT. Nested ones count the presses together, and the first sets all their events."""

    def __init__(self, pressed: threading.Event, at_once: bool, outer: object) -> None:
        self._at_once = at_once
        self._times: list[float] = outer._times if isinstance(outer, _Handler) else []
        self._events: list[threading.Event] = [pressed, *(outer._events if isinstance(outer, _Handler) else ())]
        if self._times:
            pressed.set()

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self._times.append(time.monotonic())
        if self._times[-1] - self._times[0] > ECHO_S:
            raise KeyboardInterrupt
        for event in self._events:
            event.set()
        if self._at_once and len(self._times) == 1:
            raise _FirstInterrupt


@contextmanager
def deferred_interrupt(pressed: threading.Event, at_once: bool = False) -> Iterator[None]:
    """The first Ctrl-C only sets the event. The second raises KeyboardInterrupt as usual."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGINT, _Handler(pressed, at_once, signal.getsignal(signal.SIGINT)))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)


@contextmanager
def ended_by_interrupt(pressed: threading.Event) -> Iterator[None]:
    """The first Ctrl-C sets the event and ends the block, unless something inside defers it."""
    with deferred_interrupt(pressed, at_once=True), suppress(_FirstInterrupt):
        yield
