"""Work that may kill its process, done in a fork of this one, and words for how a process died."""

import faulthandler
import os
import re
import select
import signal
import sys
import threading
from collections.abc import Callable

from hotloop.sandbox import linux
from hotloop.sandbox.runner import ending_of
from hotloop.sandbox.time_limit import WATCHER

POLL_S = 0.1
_FRAME = re.compile(r'^ +File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_DONE, _INTERRUPTED = "\0", "\3"


class Crashed(Exception):
    """A process died. The message says how and where, as in "died of signal 6 (Aborted), in ..."."""


def can_fork() -> bool:
    """A fork has no CUDA context, and inherits the locks that other threads hold. Two kinds of thread only wait."""
    threads = (each for each in threading.enumerate() if each.name != WATCHER)
    busy = [each for each in threads if not type(each).__module__.startswith("tqdm.")]
    torch = sys.modules.get("torch")
    return sys.platform == "linux" and len(busy) == 1 and not (torch and torch.cuda.is_initialized())


def in_fork(work: Callable[[], str], leave: Callable[[int], object] = os._exit) -> str:
    """What `work` returns in a fork, which then calls `leave`. Raises Crashed. Ctrl-C goes to the fork."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        stream.flush()
    reading, writing = os.pipe()
    child = os.fork()
    if not child:
        os.close(reading)
        _answer(work, writing, leave)
    os.close(writing)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        status, text = _listen(child, reading)
    except BaseException:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
        raise
    finally:
        os.close(reading)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    if text == _INTERRUPTED:
        raise KeyboardInterrupt
    if not text.endswith(_DONE):
        raise Crashed(cause(ending_of(status).reason, text))
    return text.removesuffix(_DONE)


def cause(ending: str, dump: str) -> str:
    """From the words for a worker's ending, and what faulthandler wrote."""
    frames = _FRAME.findall(dump.partition("Current thread")[2].partition("\n\n")[0])
    words = ending.removeprefix("the worker ")
    if any("/torch/export/" in file for file, _, _ in frames):
        words += " while torch.export traced it"
    for file, line, function in [frame for frame in frames if frame[0].startswith("<task ")][:1] or frames[:1]:
        place = "the task" if file.startswith("<task ") else f"{file.rpartition('site-packages/')[2]}:{line}"
        words += f", in `{function}` of {place}"
    return words


def _answer(work: Callable[[], str], pipe: int, leave: Callable[[int], object]) -> None:
    status = 1
    try:
        linux.die_with_parent()
        with open(pipe, "wb", closefd=False) as answer:
            faulthandler.enable(answer)
            try:
                text = work() + _DONE
            except KeyboardInterrupt:
                text = _INTERRUPTED
            faulthandler.disable()
            answer.write(text.encode())
        status = 0
    finally:
        leave(status)


def _listen(child: int, pipe: int) -> tuple[int, str]:
    """The pipe does not tell of the child's end, since what the child started may hold it open."""
    data = bytearray()
    while True:
        ended = os.waitid(os.P_PID, child, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        if select.select([pipe], [], [], 0 if ended else POLL_S)[0] and (chunk := os.read(pipe, 1 << 20)):
            data += chunk
        elif ended:
            return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), data.decode(errors="replace")
        elif (pressed := signal.sigtimedwait({signal.SIGINT}, 0.001)) and pressed.si_pid:  # a terminal tells both of us
            os.kill(child, signal.SIGINT)
