"""Settings: a flag, then HOTLOOP_*, then hotloop.toml in the current folder."""

import os
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_settings import BaseSettings, EnvSettingsSource

from hotloop.agents.search.options import Options
from hotloop.flags import flag
from hotloop.tasks import TaskError

FILE = Path("hotloop.toml")


class _Environment(BaseSettings, Options):  # type: ignore[misc]
    """Tells pydantic-settings which variables to read."""


def load_settings(spelled: Callable[[str], str] = flag, /, **flags: Any) -> Options:
    """A flag that is None was not given. `spelled` writes a flag's name as its user did, for errors."""
    given = {name: value for name, value in flags.items() if value is not None}
    given = {name: os.fspath(value) if isinstance(value, Path) else value for name, value in given.items()}
    environment = EnvSettingsSource(_Environment, env_prefix="HOTLOOP_", env_ignore_empty=True)()
    try:
        return Options(**(_read_file() | environment | given))
    except ValidationError as error:
        first = error.errors()[0]
        name = str(first["loc"][0])
        if name in given:
            where = spelled(name)
        else:
            where = f"HOTLOOP_{name.upper()}" if name in environment else f"{name} in {FILE}"
        if first["type"] == "extra_forbidden":
            raise TaskError(f"{where} is not a setting. There are: {', '.join(Options.model_fields)}") from None
        raise TaskError(f"{where} is {first['input']!r}: {first['msg'].removeprefix('Value error, ')}") from None


def _read_file() -> dict[str, Any]:
    try:
        table = tomllib.loads(FILE.read_text(encoding="utf-8-sig"))
    except FileNotFoundError:
        return {}
    except (OSError, ValueError) as error:
        raise TaskError(f"cannot read {FILE}: {error}") from None
    return {name.replace("-", "_"): value for name, value in table.items()}
