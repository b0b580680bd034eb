"""Runs a contest: a batch for each entrant and seed, each from its own copy of one memory. The same call resumes."""

import json
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hotloop.agents.llm import sources
from hotloop.agents.search.folders import own_folder
from hotloop.agents.search.options import BUDGETS, Options
from hotloop.evals.batch import snapshots
from hotloop.evals.batch.driver import BatchInfo, Progress, options_for, run_batch
from hotloop.evals.batch.jobs import Job, list_jobs, with_kernels
from hotloop.evals.batch.reports import command_line
from hotloop.evals.leaderboard.contest import Contest, Entrant
from hotloop.memory.files import write_whole
from hotloop.tasks import TaskError

Follow = Callable[[str], AbstractContextManager[Callable[[Progress], None]]]  # shows one batch, under a heading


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
    """Returns the summary of each batch that was called on. The last says whether Ctrl-C ended the contest."""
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
