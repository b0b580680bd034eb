"""Lets a program hear each signal once, whether it was sent to hotloop alone or to their whole process group."""

import os
import signal
import subprocess
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType

_PASSED_ON = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_WITNESS_S = 0.1


def _witness() -> subprocess.Popen[bytes]:
    """A signal does not say whom it was sent to, but this idle process dies of one that reaches the group."""
    return subprocess.Popen(["/bin/sh", "-c", "read _"], stdin=subprocess.PIPE)


@contextmanager
def passed_to(program: subprocess.Popen[bytes]) -> Iterator[list[int]]:
    """Gives the signals heard so far. A second copy of a Ctrl-C would cut off the program's own clean-up."""
    heard: list[int] = []
    witnesses: list[subprocess.Popen[bytes]] = []

    def has_reached_it(number: int) -> bool:
        with suppress(IndexError, subprocess.TimeoutExpired, ProcessLookupError):
            cause = -witnesses[-1].wait(_WITNESS_S)
            witnesses.append(_witness())
            return cause == number and os.getpgid(program.pid) == os.getpgrp()
        return False

    def pass_on(number: int, frame: FrameType | None) -> None:
        heard.append(number)
        if not has_reached_it(number):
            program.send_signal(number)

    hears = threading.current_thread() is threading.main_thread()
    handlers = {number: signal.signal(number, pass_on) for number in _PASSED_ON if hears}
    try:
        if hears:  # only now, or it would inherit a signal that we were told to ignore
            witnesses.append(_witness())
        yield heard
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for witness in witnesses:
            witness.kill()  # a fork of ours may hold its pipe open
            witness.communicate()
