"""Prompts are template files. The system message names no task, so that providers can cache it."""

import functools
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined


def render(template: str, **values: Any) -> str:
    return _templates().get_template(f"{template}.jinja").render(**values)


@functools.cache
def _templates() -> Environment:
    loader = PackageLoader("hotloop.agents.llm", "prompts")
    return Environment(loader=loader, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
