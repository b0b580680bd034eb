"""Starts the user's program, as it is or with hotloop inside."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import IO, Any, Self

from hotloop.tasks import TaskError

_PYTHON = re.compile(r"python[\d.]*t?")
_OPTION = re.compile(r"-([^-cmWX]*)([cmWX]?)(.*)", re.DOTALL)  # plain flags, then one that takes a value

_PASSED_ON = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_WITNESS_S = 0.1


@dataclass(frozen=True)
class Ended:
    status: int  # as a shell gives it: 128 plus the number of a signal
    seconds: float
    interrupted: bool  # this process was told to stop meanwhile


@dataclass(frozen=True)
class Command:
    python: tuple[str, ...]  # the interpreter and its options
    program: tuple[str, ...]  # a script, `-m NAME` or `-c CODE`, then the arguments

    @classmethod
    def parse(cls, words: Sequence[str]) -> Self:
        if not words:
            raise TaskError("name the program after --, as in: -- python app.py")
        found = shutil.which(words[0])
        if found is None:
            advice = f". Did you mean `python {words[0]}`?" if words[0].endswith(".py") else ""
            raise TaskError(f"{words[0]} is not a program that can be run{advice}")
        if not _PYTHON.fullmatch(Path(found).name):
            return cls(_interpreter_of(found), (found, *words[1:]))
        python, rest = [words[0]], list(words[1:])
        while rest and rest[0].startswith("-") and rest[0] != "-":
            word = rest.pop(0)
            flags, letter, value = _OPTION.findall(word)[0]
            if letter in ("c", "m"):
                python += [f"-{flags}"] * bool(flags)
                rest[:0] = [f"-{letter}", *[value] * bool(value)]
                break
            if word == "--":
                break
            python.append(word)
            if letter and not value and rest:
                python.append(rest.pop(0))
        if not rest or rest in (["-m"], ["-c"]) or rest[0] == "-":
            raise TaskError(f"`{shlex.join(words)}` names no script and no module")
        if rest[0] not in ("-m", "-c") and not os.path.exists(rest[0]):
            raise TaskError(f"there is no file {rest[0]}")
        return cls(tuple(python), tuple(rest))

    @property
    def words(self) -> list[str]:
        return [*self.python, *self.program]

    def run(self, job: dict[str, Any] | None, **streams: IO[bytes] | int | None) -> Ended:
        """Without a job, nothing of hotloop enters the program's process."""
        inside = [] if job is None else [str(Path(__file__).with_name("boot.py")), json.dumps(job)]
        started = time.perf_counter()
        try:
            process = subprocess.Popen([*self.python, *inside, *self.program], **streams)  # type: ignore[call-overload]
        except OSError as error:
            raise TaskError(f"cannot run {self.python[0]}: {error.strerror}") from None

        with _signals_passed_to(process) as heard:
            status = process.wait()
            seconds = time.perf_counter() - started
        return Ended(status if status >= 0 else 128 - status, seconds, bool(heard))


def _interpreter_of(script: str) -> tuple[str, ...]:
    """Of a console script, or of any file with a #! line."""
    with suppress(OSError), open(script, "rb") as file:
        line = os.fsdecode(file.readline(1000))
        words = line.removeprefix("#!").split() if line.startswith("#!") else []
        if any(_PYTHON.fullmatch(Path(word).name) for word in words):
            return tuple(words)
    raise TaskError(f"{script} is not Python. Give the Python command that it runs: python app.py, or python -m app")


def _witness() -> subprocess.Popen[bytes]:
    """A signal does not say whom it was sent to, but this idle process dies of one that reaches the group."""
    return subprocess.Popen(["/bin/sh", "-c", "read _"], stdin=subprocess.PIPE)


@contextmanager
def _signals_passed_to(program: subprocess.Popen[bytes]) -> Iterator[list[int]]:
    """The program hears each signal once, whether it was sent to hotloop alone or to their whole process group.

    Gives the signals heard so far. A second copy of a Ctrl-C would cut off the program's own clean-up.
    """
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
