"""Reads a model's replies. Every refusal is written for the model, which reads it next."""

import re
from dataclasses import dataclass

from hotloop.tools.compiler import Illegal

MOST_PLAN_CHARACTERS = 2000

_BLOCK = re.compile(r"^( *)```+ *(\w*)[^\n]*\n(.*?)^ *```+ *$", re.DOTALL | re.MULTILINE)
_ENTRY = re.compile(r"^ *(?:def run\(|class ModelNew\b|ModelNew *=)", re.MULTILINE)
_EDIT = re.compile(r"^<{5,} SEARCH *\n(.*?)^={5,} *\n(.*?)^>{5,} REPLACE *$", re.DOTALL | re.MULTILINE)
_PLAN = re.compile(r"^[#* ]*Plan +\d+\b(?:[,:( ]*from +`?([0-9a-f]{6,12})`?\)?)?[*:. ]*", re.IGNORECASE | re.MULTILINE)


@dataclass(frozen=True)
class Answer:
    text: str  # Python, or one move a line
    is_moves: bool


def answer_in(reply: str, parent: str | None) -> Answer:
    """Edits to the parent's code if there are any, or else the last block that is a kernel or a list of moves."""
    reply = _tidy(reply)
    if edits := _EDIT.findall(reply):
        return Answer(_edited(parent, edits), is_moves=False)
    for indent, language, text in reversed(_BLOCK.findall(reply)):
        if language.lower() == "moves" or _ENTRY.search(text):
            return Answer(re.sub(f"(?m)^{indent}", "", text), is_moves=language.lower() == "moves")
    if reply.count("```") % 2:
        raise Illegal("the answer ends inside a code block: give a shorter one, and close the block")
    raise Illegal("the answer has no ```python block that defines `run`, no ```moves block and no edit")


def plans_in(reply: str) -> list[tuple[str, str]]:
    """Distinct plans: the start of the id of the kernel to begin from, or "", and the idea."""
    parts = _PLAN.split(_tidy(reply))[1:]
    parents = {
        idea.strip()[:MOST_PLAN_CHARACTERS]: parent or "" for parent, idea in zip(parts[::2], parts[1::2], strict=True)
    }
    return [(parent, idea) for idea, parent in parents.items() if idea]


def _edited(code: str | None, edits: list[tuple[str, str]]) -> str:
    if code is None:
        raise Illegal("there is no kernel to edit: give a whole one")
    for old, new in edits:
        if (count := code.count(old)) != 1:
            raise Illegal(f"these SEARCH lines occur {count} times in the kernel, and must occur exactly once:\n{old}")
        code = code.replace(old, new)
    return code


def _tidy(reply: str) -> str:
    return reply.removeprefix("\ufeff").replace("\r\n", "\n").rpartition("</think>")[2]
