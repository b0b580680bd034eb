"""Cuts work short at a deadline, as Ctrl-C would, on any thread. For work that cannot be moved to a worker."""

import ctypes
import signal
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import TypeVar

T = TypeVar("T")

WATCHER = "time limit"  # the name of the thread that waits for a deadline
WAKE_S = 0.2  # the longest that one wait should last, since a time limit reaches a thread only when it wakes
RETRY_S = 0.005  # until the thread is at a place where it can be interrupted
AGAIN_S = 2.0  # after an interrupt, in case the work swallowed it
# Interrupting these would leave a module half imported, or a mode of torch's half switched.
_WHOLE = frozenset({"_find_and_load", "__exit__", "__del__"})
_CALLBACKS = frozenset({"weakref", "_weakrefset", "torch.utils.weak"})  # Python would print the interrupt, and go on

_expired: set[int | None] = set()  # the threads that have been interrupted, and have not yet left `within`


class OutOfTime(Exception):
    """The work was interrupted at its deadline."""


def stop_if_expired(owner: int) -> None:
    """For a thread that waits on behalf of the thread `owner`, which may be waiting for it in turn."""
    if owner in _expired and owner != threading.get_ident():
        raise OutOfTime


def within(deadline: float | None, work: Callable[[], T]) -> T:
    """`work()`, or OutOfTime at `deadline`, by time.monotonic. Limits may be nested.

    An import, and one call into C, run to their end. A system call that waits is cut short only on the main thread.
    """
    if deadline is None:
        return work()

    class Expired(KeyboardInterrupt):
        """Whatever cleans up after Ctrl-C does so after this, and `except Exception` lets it through."""

    thread, base = threading.current_thread(), sys._getframe()
    done, sending = threading.Event(), threading.Lock()
    on_main = thread is threading.main_thread()

    def watch() -> None:
        pause_s = min(deadline - time.monotonic(), WAKE_S)
        while not done.wait(pause_s):
            if (left_s := deadline - time.monotonic()) > 0:
                pause_s = min(left_s, WAKE_S)
                continue
            with sending:
                ready = not done.is_set() and _interruptible(thread, base)
                if ready:
                    _expired.add(thread.ident)
                    _raise_in(thread, Expired)
                    if on_main:
                        signal.pthread_kill(thread.ident or 0, signal.SIGURG)
            pause_s = AGAIN_S if ready else RETRY_S

    # The signal only ends a wait. The exception then comes as the handler's code starts.
    previous = signal.signal(signal.SIGURG, lambda number, frame: None) if on_main else None
    try:
        try:
            threading.Thread(target=watch, name=WATCHER, daemon=True).start()
            return work()
        finally:
            with sending:
                done.set()
    except Expired:
        raise OutOfTime from None
    finally:
        done.set()
        _expired.discard(thread.ident)
        if previous is not None:
            signal.signal(signal.SIGURG, previous)


def _interruptible(thread: threading.Thread, base: FrameType) -> bool:
    frame, in_library = sys._current_frames().get(thread.ident or 0), True
    while frame and frame is not base:
        # Our own context managers wait for the device and for workers as they are entered, and are safe to interrupt.
        module, function = str(frame.f_globals.get("__name__")), frame.f_code.co_name
        in_library &= not module.startswith("hotloop")
        if function in _WHOLE or module in _CALLBACKS or (in_library and function == "__enter__"):
            return False
        frame = frame.f_back
    return frame is base


def _raise_in(thread: threading.Thread, exception: type[BaseException]) -> None:
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(exception))
