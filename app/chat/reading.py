"""Tells from what the user typed whether it is a command, a task, code, a question or other words."""

import os
import re
import shlex
from contextlib import suppress
from dataclasses import dataclass

from hotloop.tasks import TaskError, is_ours

_COMMAND = re.compile(r"/([a-z?]*)(?:\s+(.*))?", re.DOTALL | re.IGNORECASE)
_FILE = re.compile(r".+\.(py(:[\w.]+)?|json(#\w+)?)")
_INPUT = re.compile(r"(?<![^\s'\"])\w+=(?:[^\s\[\]'\"]|\[[^\]]*\])+")
_BLOCK = re.compile(r"^ *```[^\n]*\n(.*?)^ *```", re.DOTALL | re.MULTILINE)
_DEFINITION = re.compile(r"^\s*(class \w+.*:|def \w+\()", re.MULTILINE)
_QUESTION = re.compile(r"(why|how|what|which|where|explain)\b", re.IGNORECASE)
_VERBS = {"optimize", "optimise", "run", "try"}


@dataclass(frozen=True)
class Request:
    spec: str
    inputs: tuple[str, ...] = ()


def command_in(text: str) -> tuple[str, str] | None:
    """An absolute path starts with a slash too, and is no command."""
    match = _COMMAND.fullmatch(text)
    return (match[1].lower(), match[2] or "") if match else None


def code_in(text: str) -> str | None:
    code = next(reversed(_BLOCK.findall(text)), text)
    return code if _DEFINITION.search(code) else None


def task_in(text: str) -> Request | None:
    """A file, anywhere in a sentence, or an op's name alone: `softmax with a mask` describes another op."""
    if os.path.isfile(os.path.expanduser(text)):
        return Request(text)
    rest = _INPUT.sub("", text)
    words = rest.split()
    with suppress(ValueError):  # an apostrophe is no quote
        words = shlex.split(rest)
    words = [word.rstrip(",") for word in words if word not in ("", "--input") and word.lower() not in _VERBS]
    spec = next(filter(_FILE.fullmatch, words), words[0] if words else "")
    flags = [word for word in words if word.startswith("--")]
    if not (_FILE.fullmatch(spec) or (is_ours(spec) and flags) or len(words) == 1):
        return None
    if flags:
        raise TaskError(f"the chat takes no {flags[0]}: change a setting first, like /set effort quick")
    return Request(spec, tuple(_INPUT.findall(text)))


def is_question(text: str) -> bool:
    return bool(_QUESTION.match(text))
