"""The file that describes a contest."""

import os
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StringConstraints, ValidationError

from hotloop.agents.llm.sources import REPLAY
from hotloop.agents.search.folders import folder_name
from hotloop.agents.search.options import BUDGETS, Options
from hotloop.evals.batch.jobs import Agent
from hotloop.evals.leaderboard.divisions import RULES
from hotloop.tasks import TaskError, suite_names
from hotloop.tasks.formats.files import read_bytes
from hotloop.tasks.load import SUITE

MOST_ENTRANTS = 64
FOR_ALL = ("device", "dtype", "mode", "cuda_graphs", *RULES)  # settings in which entrants may not differ
_ELSEWHERE = {
    "seed": "list `seeds` at the top of the file",
    "sandbox": "only the command line may choose it",
    "memory": "give it at the top of the file, or to one entrant",
    **dict.fromkeys(BUDGETS, "budgets are equal, and go under [budget]"),
}


def _listed(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


Words = Annotated[list[str], BeforeValidator(_listed)]
Seed = Annotated[int, Field(ge=0, lt=2**31, strict=True)]


class Entrant(BaseModel):
    model_config = ConfigDict(frozen=True, extra="allow")  # its own settings

    name: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=80)]
    plain: bool = False
    kernels: str | None = None
    memory: str | None = None  # "off", "empty" or a store, in place of the contest's

    @property
    def agent(self) -> Agent:
        return "kernels" if self.kernels else "plain" if self.plain else "hotloop"

    @property
    def folder(self) -> str:
        return folder_name(self.name).lower()


class Contest(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    version: Literal[1] = 1
    title: str = "Leaderboard"
    note: str = ""
    tasks: Annotated[Words, Field(min_length=1)]
    only: Words = []
    skip: Words = []
    seeds: Annotated[list[Seed], BeforeValidator(_listed), Field(min_length=1)] = [0]
    memory: str = "empty"
    warm_up: Words = []  # other tasks, optimised once to add to the starting memory
    settings: dict[str, Any] = {}
    budget: dict[str, Any] = {}  # for each task
    entrant: Annotated[list[Entrant], Field(min_length=1, max_length=MOST_ENTRANTS)]

    def options(self, entrant: Entrant | None = None) -> Options:
        """Neither HOTLOOP_* nor hotloop.toml applies: the file is the whole description."""
        return Options(**self.settings | self.budget | ((entrant.model_extra or {}) if entrant else {}))


def read_contest(path: Path) -> Contest:
    """Paths in the file start from its folder."""
    try:
        contest = Contest.model_validate(_tidied(tomllib.loads(read_bytes(path).decode("utf-8-sig")), path.parent))
    except ValidationError as error:
        raise TaskError(f"{path}: {_explain(error, Contest)}") from None
    except (ValueError, RecursionError) as error:
        raise TaskError(f"{path} is not TOML in UTF-8: {error}") from None
    if problem := _problem(contest):
        raise TaskError(f"{path}: {problem}")
    return contest


def _tidied(value: Any, folder: Path, key: str = "") -> Any:
    """Keys may be spelled as flags are, with hyphens."""
    if isinstance(value, dict):
        keys = {name.replace("-", "_"): name for name in value}
        if len(keys) < len(value):
            raise ValueError("a key is given twice, with hyphens and with underscores")
        return {name: _tidied(value[written], folder, name) for name, written in keys.items()}
    if isinstance(value, list):
        return [_tidied(each, folder, key) for each in value]
    if not isinstance(value, str):
        return value
    words = {"tasks": [SUITE, *suite_names()], "warm_up": [SUITE, *suite_names()], "memory": ["off", "empty"]}
    if key == "kernels" or (key in words and value not in words[key]):
        return str(folder.absolute() / os.path.expanduser(value))
    if key.endswith("model") and value.startswith(REPLAY):
        return f"{REPLAY}{folder / os.path.expanduser(value.removeprefix(REPLAY))}"
    return value


def _problem(contest: Contest) -> str | None:
    if len(set(contest.seeds)) < len(contest.seeds):
        return "`seeds` lists a seed twice"
    if contest.warm_up and contest.memory == "off":
        return '`warm_up` fills a memory, and `memory` is "off"'
    if strangers := [name for name in contest.budget if name not in BUDGETS]:
        return f"{strangers[0]} is not a budget. There are: {', '.join(BUDGETS)}"
    if problem := _settings_problem(contest, None):
        return problem
    folders: dict[str, str] = {}
    for entrant in contest.entrant:
        if entrant.folder in folders:
            return f"the entrants {folders[entrant.folder]!r} and {entrant.name!r} would share a folder: rename one"
        folders[entrant.folder] = entrant.name
        if problem := _settings_problem(contest, entrant) or _agent_problem(contest, entrant):
            return f"entrant {entrant.name!r}: {problem}"
    return None


def _settings_problem(contest: Contest, entrant: Entrant | None) -> str | None:
    for name in (entrant.model_extra or {}) if entrant else contest.settings:
        if name in _ELSEWHERE:
            return f"{name} cannot be set here: {_ELSEWHERE[name]}"
        if entrant and name in FOR_ALL:
            return f"{name} must be the same for all entrants: set it under [settings]"
    try:
        contest.options(entrant)
    except ValidationError as error:
        return _explain(error, Options)
    return None


def _agent_problem(contest: Contest, entrant: Entrant) -> str | None:
    if entrant.kernels and (entrant.plain or entrant.memory or entrant.model_extra):
        return "`kernels` are only judged, so they take no other setting"
    if entrant.plain and not contest.options(entrant).model:
        return "the plain loop needs a `model`"
    if entrant.plain and entrant.memory:
        return "the plain loop has no memory"
    return None


def _explain(error: ValidationError, kind: type[BaseModel]) -> str:
    first = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")  # a typo explains what is missing
    where = " ".join(str(part + 1) if isinstance(part, int) else part for part in first["loc"])
    if first["type"] == "extra_forbidden":
        known = [name for name in kind.model_fields if kind is Contest or name not in _ELSEWHERE]
        return f"there is no key {where!r}. There are: {', '.join(known)}"
    if first["type"] == "missing":
        return f"{where} is missing"
    return f"{where} is {repr(first['input'])[:80]}: {first['msg'].removeprefix('Value error, ')}"
