"""Picks from prelude.h the helpers that some C code needs."""

import re
from collections.abc import Iterable
from functools import cache
from pathlib import Path

NAME = re.compile(r"\b(?:hl|HL)_\w+")  # of a helper


@cache
def _paragraphs() -> list[tuple[str, list[str]]]:
    """Each with the helpers that it names."""
    paragraphs = Path(__file__).with_name("prelude.h").read_text(encoding="utf-8").strip().split("\n\n")[1:]
    return [(paragraph, NAME.findall(paragraph)) for paragraph in paragraphs]


def helpers(names: Iterable[str]) -> str:
    """The start of a C file that calls them."""
    wanted, chosen = set(names), list[str]()
    for paragraph, named in reversed(_paragraphs()):
        defined = named[0] if "#define" in paragraph else named[1]  # a function starts with HL_INLINE
        if defined in wanted:
            chosen.insert(0, paragraph)
            wanted.update(named)
    return "".join(f"\n{text}\n" for text in ["#include <omp.h>\n#include <stdint.h>", *chosen])
