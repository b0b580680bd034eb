"""Runs the whole program: to record it, and to time it with and without the winners, keeping those that help it."""

import math
import re
import subprocess
import tempfile
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import IO

from hotloop.tasks import TaskError
from hotloop.tools.replay.command import Command, Ended
from hotloop.tools.replay.recording import Recording, Replay, path_of, read, save

LEAST_GAIN = 0.02  # of the whole program's time
MOST_OUTPUT_BYTES = 1 << 20  # that are compared
AGREEMENT = 1e-3  # relative, between numbers in the output

_NUMBER = re.compile(r"([-+]?(?:\d+\.\d*|\.\d+|\d+)(?:[eE][-+]?\d+)?)")


class Unmeasurable(Exception):
    """The program fails without any winner. The argument is its exit status."""


class Interrupted(Exception):
    """The argument is the program's exit status."""


@dataclass(frozen=True)
class ProgramRun:
    ended: Ended
    used: frozenset[str]
    output: str
    error: str  # the last line on stderr


def play(
    command: Command, folder: Path, keys: Sequence[str], **streams: IO[bytes] | int | None
) -> tuple[Ended, set[str]]:
    """One run, and the winners that it reached. With no winner, it is the unmodified program."""
    if not keys:
        return command.run(None, **streams), set()
    with tempfile.TemporaryDirectory(prefix="hotloop-replay-") as scratch:
        job = {"do": "replay", "folder": str(folder.absolute()), "keys": list(keys), "scratch": scratch}
        return command.run(job, **streams), {key for key in keys if Path(scratch, key).exists()}


def quiet_run(command: Command, folder: Path, keys: Sequence[str]) -> ProgramRun:
    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as errors:
        ended, used = play(command, folder, keys, stdin=subprocess.DEVNULL, stdout=out, stderr=errors)
        if ended.interrupted:
            raise Interrupted(ended.status)
        out.seek(0)
        errors.seek(max(0, errors.seek(0, 2) - 2000))
        last = errors.read().decode(errors="replace").strip().rpartition("\n")[2]
        return ProgramRun(ended, frozenset(used), out.read(MOST_OUTPUT_BYTES).decode(errors="replace"), last)


def choose(
    run: Callable[[Sequence[str]], ProgramRun],
    keys: Sequence[str],
    rounds: int,
    terms: str,
    inductors: Collection[str] = (),
) -> Replay:
    """Each winner must shorten the program with the others in place, and all that are left must shorten it together.

    The times that are reported come from later runs than those that chose among the winners.
    """
    first = run([])  # also warms the caches, as the next one does for the winners
    if first.ended.status:
        raise Unmeasurable(first.ended.status)
    dropped: dict[str, str] = {}
    kept = working(run, keys, dropped)
    # Inductor's winners share seconds of start-up, which leaving out one at a time would not show.
    if 0 < len(ours := [key for key in kept if key not in inductors]) < len(kept) - 1:
        whole, without = _race(run, [kept, ours], rounds)
        if _seconds(without) <= _seconds(whole):
            why = f"the program takes {_seconds(whole):.2f} s with Inductor, and {_seconds(without):.2f} s without"
            dropped |= {key: why for key in kept if key in inductors}
            kept = ours
    if len(kept) > 1:
        whole, *others = _race(run, [kept, *([key for key in kept if key != left] for left in kept)], rounds)
        for key, without in zip(kept, others, strict=True):
            if _seconds(without) <= _seconds(whole):
                dropped[key] = (
                    f"the program takes {_seconds(whole):.2f} s with it, and {_seconds(without):.2f} s without"
                )
        # Two winners may each hide the other's gain, so the one that is missed most gets the last race alone.
        best = max(zip(kept, others, strict=True), key=lambda pair: _seconds(pair[1]))[0]
        kept = [key for key in kept if key not in dropped] or [best]
        dropped = {key: why for key, why in dropped.items() if key not in kept}
    if not kept:
        return Replay(terms=terms, before_s=[first.ended.seconds], dropped=dropped)

    before, after = _race(run, [[], kept], rounds)
    if failed := next((each for each in before if each.ended.status), None):
        raise Unmeasurable(failed.ended.status)
    before_s = [each.ended.seconds for each in before]
    if _seconds(after) > (1 - LEAST_GAIN) * _seconds(before):
        why = f"the program takes {_seconds(after):.2f} s with winners, and {_seconds(before):.2f} s as it is"
        why = next((_failure(each) for each in after if each.ended.status), why)
        return Replay(terms=terms, before_s=before_s, dropped=dropped | dict.fromkeys(kept, why))
    return Replay(
        terms=terms,
        before_s=before_s,
        after_s=[each.ended.seconds for each in after],
        kept=kept,
        dropped=dropped,
        difference=first_difference([each.output for each in (first, *before)], after[0].output),
    )


def first_difference(originals: Sequence[str], output: str) -> str | None:
    """Passes over whatever differs among the unmodified runs themselves, such as a time that the program prints."""
    texts = [text.splitlines() for text in (*originals, output)]
    if len({len(lines) for lines in texts[:-1]}) == 1 and len(texts[0]) != len(texts[-1]):
        return f"{len(texts[0])} lines became {len(texts[-1])}"
    for lines in zip(*texts, strict=False):
        *olds, new = (_NUMBER.split(" ".join(line.split())) for line in lines)
        if len({len(old) for old in olds}) > 1:
            continue
        steady = [(place, words[0]) for place, words in enumerate(zip(*olds, strict=True)) if len(set(words)) == 1]
        if len(new) != len(olds[0]) or not all(_agree(word, new[place], place % 2 == 1) for place, word in steady):
            return f"`{lines[0][:200]}` became `{lines[-1][:200]}`"
    return None


def _agree(old: str, new: str, numbers: bool) -> bool:
    return old == new or (numbers and math.isclose(float(old), float(new), rel_tol=AGREEMENT))


def working(run: Callable[[Sequence[str]], ProgramRun], keys: Sequence[str], dropped: dict[str, str]) -> list[str]:
    """The winners that the program reaches, and survives."""
    together = run(keys)
    if together.ended.status and len(keys) > 1:
        return [key for key in keys if working(run, [key], dropped)]
    for key in keys:
        if together.ended.status:
            dropped[key] = _failure(together)
        elif key not in together.used:
            dropped[key] = "the program never makes the call that it was judged for"
    return [key for key in keys if key not in dropped]


def _race(
    run: Callable[[Sequence[str]], ProgramRun], sides: Sequence[Sequence[str]], rounds: int
) -> list[list[ProgramRun]]:
    runs: list[list[ProgramRun]] = [[] for _ in sides]
    for turn in range(rounds):
        # Swap the order each round, so that a machine that drifts slows all sides equally.
        for place in range(len(sides))[:: -1 if turn % 2 else 1]:
            runs[place].append(run(sides[place]))
    return runs


def _seconds(runs: Sequence[ProgramRun]) -> float:
    return math.inf if any(each.ended.status for each in runs) else median(each.ended.seconds for each in runs)


def _failure(run: ProgramRun) -> str:
    return f"the program exits with status {run.ended.status} with it" + f": {run.error}" * bool(run.error)


def record(
    command: Command, folder: Path, instances: int, max_bytes: int, stdout: IO[bytes] | int | None = None
) -> tuple[int, Recording | None]:
    """The program's exit status, and what was recorded. That is None if Python itself did not start."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()):
            raise TaskError(f"{folder} is not empty. Delete it, or pass another --out")
        save(folder, Recording(command=[]))
    except OSError as error:
        raise TaskError(f"cannot write to {folder}: {error.strerror}") from None
    job = {"folder": str(folder.absolute()), "command": command.words, "instances": instances, "max_bytes": max_bytes}
    try:
        status = command.run({"do": "record", **job}, stdout=stdout).status
    finally:
        recording = read(folder, Recording)
        if recording is None or not recording.command:
            recording = None
            path_of(folder, Recording).unlink(missing_ok=True)
    if recording:
        recording.status = status
        save(folder, recording)
    return status, recording
