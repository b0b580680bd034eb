"""The command that repeats a run, with what came from variables and hotloop.toml spelled out."""

import shlex
from collections.abc import Mapping, Sequence
from typing import Any

_NO_FLAG = ("compile_baseline", "planner_api_base")
_SERVERS = ("api_base", "planner_api_base")  # an address can hold a password, and reports get published


def command_line(words: Sequence[str], flags: Mapping[str, Any]) -> str:
    variables, arguments = [], ["hotloop", *words]
    for name, value in flags.items():
        if value is None:
            continue
        value = "URL" if name in _SERVERS else value
        flag = f"--{name.replace('_', '-')}"
        if name in _NO_FLAG:
            variables.append(f"HOTLOOP_{name.upper()}={str(value).lower() if isinstance(value, bool) else value}")
        elif isinstance(value, bool):
            arguments += [flag] * value
        else:
            for each in value if isinstance(value, list | tuple) else [value]:
                arguments += [flag, str(each)]
    return " ".join([*variables, shlex.join([*arguments, "--out", "DIR"])])
