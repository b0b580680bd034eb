"""A contest: the file that describes it, and a batch for each of its entrants and seeds."""

import json
import os
import tomllib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StringConstraints, ValidationError

from hotloop.agents.llm import sources
from hotloop.agents.search.folders import folder_name, own_folder
from hotloop.agents.search.options import BUDGETS, OPTIONAL, Options
from hotloop.evals.batch import snapshots
from hotloop.evals.batch.driver import BatchInfo, Progress, options_for, run_batch
from hotloop.evals.batch.jobs import Agent, Job, list_jobs, with_kernels
from hotloop.evals.batch.reports import command_line
from hotloop.evals.leaderboard.divisions import RULES
from hotloop.memory.files import write_whole
from hotloop.tasks import TaskError, is_ours, suite_names
from hotloop.tasks.formats.files import read_bytes
from hotloop.tasks.suites import SUITE

MOST_ENTRANTS = 64
FOR_ALL = ("device", "dtype", "mode", *OPTIONAL, *RULES)  # settings in which entrants may not differ
_ELSEWHERE = {
    "seed": "list `seeds` at the top of the file",
    "sandbox": "only the command line may choose it",
    "memory": "give it at the top of the file, or to one entrant",
    **dict.fromkeys(BUDGETS, "budgets are equal, and go under [budget]"),
}

Follow = Callable[[str], AbstractContextManager[Callable[[Progress], None]]]  # shows one batch, under a heading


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
    is_word = value in ("off", "empty") if key == "memory" else _names_our_tasks(value, folder)
    if key == "kernels" or (key in ("tasks", "warm_up", "memory") and not is_word):
        return str(folder.absolute() / os.path.expanduser(value))
    if key.endswith("model") and value.startswith(sources.REPLAY):
        return f"{sources.REPLAY}{folder / os.path.expanduser(value.removeprefix(sources.REPLAY))}"
    return value


def _names_our_tasks(word: str, folder: Path) -> bool:
    """A folder beside the contest's file keeps its name, even if that is `workloads`."""
    return word == SUITE or is_ours(word) or (bool(suite_names(word)) and not (folder / word).exists())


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


@dataclass
class ContestSetup:
    """Where a contest runs. None of it belongs in the contest's file."""

    file: Path
    out: Path
    follow: Follow
    sandbox: str = "auto"
    gpus: Sequence[int] = ()
    ray: str | None = None


def play(contest: Contest, setup: ContestSetup, only: Sequence[str] = ()) -> list[dict[str, Any]]:
    """Each batch starts from its own copy of one memory, and the same call resumes.

    Returns the summary of each batch that was called on. The last says whether Ctrl-C ended the contest.
    """
    entrants, jobs = _chosen(contest, only), list_jobs(contest.tasks, contest.only, contest.skip, None)
    warm_up = list_jobs(contest.warm_up, (), (), None) if contest.warm_up else []
    if seen := set(jobs) & set(warm_up):
        raise TaskError(f"{min(job.name for job in seen)} is in `warm_up` too, so memory would hold its answer")
    # Whatever can be refused is refused now, not after hours of other entrants' work.
    lists = {each.name: with_kernels(jobs, Path(each.kernels)) if each.kernels else jobs for each in entrants}
    for entrant in entrants:
        for model in options_for(entrant.agent, contest.options(entrant)).roles().values():
            sources.check(*model)

    with own_folder(setup.out):
        starts = {each.name: _frozen(each.memory, setup.out / "starts" / f"{each.folder}.sqlite") for each in entrants}
        common = _frozen(contest.memory, setup.out / "start.sqlite")
        _claim(contest, setup.out / "contest.json")
        summaries = []
        if common and warm_up and any(each.agent == "hotloop" and not each.memory for each in entrants):
            # Memory keeps the kernels' own times, so their rivals need not be compiled.
            options = Options(**contest.settings, memory=str(common)).model_copy(update={"compile_baseline": False})
            summaries.append(_batch(setup, warm_up, options, setup.out / "warm-up", BatchInfo(name="warm-up")))
        # Seed by seed, so that a machine that drifts over the hours is as kind to every entrant.
        for seed in contest.seeds:
            for entrant in entrants:
                if summaries and summaries[-1]["interrupted"]:
                    return summaries
                folder, start = _folder(setup.out, entrant, seed), starts[entrant.name] if entrant.memory else common
                own = _frozen(str(start or "off"), folder / "memory.sqlite") if entrant.agent == "hotloop" else None
                options = contest.options(entrant).model_copy(update={"seed": seed, "memory": str(own or "off")})
                command = command_line(["leaderboard", _as_typed(setup.file)], {"only": entrant.name})
                info = BatchInfo(entrant.agent, entrant.name, command, budgets_per_task=True)
                summaries.append(_batch(setup, lists[entrant.name], options, folder, info))
        return summaries


def played(contest: Contest, out: Path) -> list[Path]:
    """The folders of the contest's entrants that hold results."""
    folders = [_folder(out, entrant, seed) for entrant in contest.entrant for seed in contest.seeds]
    return [folder for folder in folders if (folder / "results.json").exists()]


def _folder(out: Path, entrant: Entrant, seed: int) -> Path:
    return out / "runs" / entrant.folder / f"seed-{seed}"


def _as_typed(file: Path) -> str:
    """The command gets published, and a full path says more about its machine than about the contest."""
    if not file.is_absolute():
        return str(file)
    return str(file.relative_to(Path.cwd())) if file.is_relative_to(Path.cwd()) else file.name


def _chosen(contest: Contest, only: Sequence[str]) -> list[Entrant]:
    names = [entrant.name for entrant in contest.entrant]
    if unknown := [name for name in only if name not in names]:
        raise TaskError(f"there is no entrant {unknown[0]!r}. There are: {', '.join(names)}")
    return [entrant for entrant in contest.entrant if not only or entrant.name in only]


def _batch(setup: ContestSetup, jobs: Sequence[Job], options: Options, folder: Path, info: BatchInfo) -> dict[str, Any]:
    options = options.model_copy(update={"sandbox": setup.sandbox})
    with setup.follow(f"{info.name}, seed {options.seed}") as report:
        return run_batch(jobs, options, folder, info=info, gpus=setup.gpus, ray=setup.ray, report=report)


def _frozen(memory: str | None, copy: Path) -> Path | None:
    """A copy that is made once, so that neither a resume nor a change to the original alters where anyone starts."""
    if memory in (None, "off"):
        return None
    if not copy.exists():
        if memory != "empty" and not Path(str(memory)).is_file():
            raise TaskError(f'there is no memory at {memory}: name a store, "empty" or "off"')
        snapshots.restore({} if memory == "empty" else snapshots.take(Path(str(memory))), copy)
    return copy.absolute()


def _claim(contest: Contest, path: Path) -> None:
    """Entrants, seeds and tasks may be added later. What would make the later ones' terms unequal may not change."""

    def short(paths: Sequence[str | None]) -> list[str | None]:
        return [each and Path(each).name for each in paths]  # the contest's folder may move

    terms = {
        "version": 1,
        "budget": contest.options().model_dump(include=set(BUDGETS), exclude_none=True),
        "memory": short([contest.memory]),
        "warm_up": short(contest.warm_up),
    }
    for each in contest.entrant:
        terms[f"the memory of {each.folder}"] = short([each.memory])
    try:
        earlier = json.loads(path.read_bytes()) if path.exists() else {}
    except ValueError as error:
        raise TaskError(f"cannot read {path}: {error}") from None
    if changed := [name for name, value in terms.items() if earlier.get(name, value) != value]:
        raise TaskError(f"{changed[0]} has changed since the contest in {path.parent} began. Pass another --out")
    write_whole(path, json.dumps(earlier | terms, indent=2))
