"""How a caller reaches into a running search."""

import threading

from hotloop.memory.events import EventLog, Steered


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
