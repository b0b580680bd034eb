"""Picks from prelude.h the helpers that some C code needs."""

import re
from functools import cache
from pathlib import Path

_HELPER = re.compile(r"\b(?:hl|HL)_\w+")


@cache
def _paragraphs() -> list[str]:
    return Path(__file__).with_name("prelude.h").read_text(encoding="utf-8").strip().split("\n\n")[1:]


def helpers_for(code: str) -> list[str]:
    wanted = set(_HELPER.findall(code))
    chosen: list[str] = []
    for paragraph in reversed(_paragraphs()):
        names = _HELPER.findall(paragraph)
        defined = names[0] if "#define" in paragraph else names[1]  # a function starts with HL_INLINE
        if defined in wanted:
            chosen.insert(0, paragraph)
            wanted.update(names)
    return chosen
