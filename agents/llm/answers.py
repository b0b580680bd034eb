"""Reads a model's replies. Every refusal is written for the model, which reads it next."""

import ast
import re
from dataclasses import dataclass

from hotloop.tools.compiler import Illegal

MOST_CHARACTERS = 200_000  # of code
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
    reply = visible(reply)
    if edits := _EDIT.findall(reply):
        return Answer(_edited(parent, edits), is_moves=False)
    for language, text in _blocks(reply):
        if language == "moves" or _ENTRY.search(text):
            return Answer(text, is_moves=language == "moves")
    if reply.count("```") % 2:
        raise Illegal("the answer ends inside a code block: give a shorter one, and close the block")
    raise Illegal("the answer has no ```python block that defines `run`, no ```moves block and no edit")


def code_in(reply: str, pattern: str, wanted: str) -> str:
    """The last block that matches `pattern`, for a prompt that asks for a whole file. `wanted` says so in words."""
    code = next((text for _, text in _blocks(visible(reply)) if re.search(pattern, text)), None)
    if code is None:
        raise Illegal(f"the answer has no closed ```python block that defines {wanted}")
    check_syntax(code)
    return code


def check_syntax(code: str) -> None:
    if len(code) > MOST_CHARACTERS:
        raise Illegal(f"the code is over {MOST_CHARACTERS} characters long")
    try:
        ast.dump(ast.parse(code))
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise Illegal(f"the code does not parse: {error}") from None


def plans_in(reply: str) -> list[tuple[str, str]]:
    """Distinct plans: the start of the id of the kernel to begin from, or "", and the idea."""
    parts = _PLAN.split(visible(reply))[1:]
    parents = {
        idea.strip()[:MOST_PLAN_CHARACTERS]: parent or "" for parent, idea in zip(parts[::2], parts[1::2], strict=True)
    }
    return [(parent, idea) for idea, parent in parents.items() if idea]


def _blocks(reply: str) -> list[tuple[str, str]]:
    """The language and the text of each closed block, last first."""
    found = reversed(_BLOCK.findall(reply))
    return [(language.lower(), re.sub(f"(?m)^{indent}", "", text)) for indent, language, text in found]


def _edited(code: str | None, edits: list[tuple[str, str]]) -> str:
    if code is None:
        raise Illegal("there is no kernel to edit: give a whole one")
    for old, new in edits:
        if (count := code.count(old)) != 1:
            raise Illegal(f"these SEARCH lines occur {count} times in the kernel, and must occur exactly once:\n{old}")
        code = code.replace(old, new)
    return code


def visible(reply: str) -> str:
    """Without the model's reasoning."""
    return reply.removeprefix("\ufeff").replace("\r\n", "\n").rpartition("</think>")[2]
