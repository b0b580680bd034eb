"""The graph's state: all that a resumed run needs, and nothing that cannot be checkpointed."""

import operator
from collections.abc import Callable, Hashable, Iterable
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from hotloop.agents.search.result import ModelAdded, Result
from hotloop.memory.records import Candidate, Measurement, Record

STATE_VERSION = 3  # checkpoints of another version are not resumed
INCUMBENT_MARGIN = 0.98  # a newcomer must beat the remembered kernel by more than timing noise

Update = dict[str, Any]  # what a step changes, by field of the state


class Elite(Record):
    """The fastest right kernel of its kind."""

    candidate: Candidate
    timing: Measurement


class Plan(Record):
    """One thing for a writer to do."""

    kind: Literal["recall", "schedule", "moves", "user", "variant", "model"]
    round: int
    strategy: str = ""
    knobs: dict[str, int | str] = Field(default_factory=dict)
    moves: list[str] = Field(default_factory=list)  # a recipe that the policy or memory gave
    library: bool = False
    origin: Literal["compiler", "memory"] = "compiler"  # of a schedule or of moves
    sibling: Candidate | None = None  # of a variant: the same text, with other knobs
    name: str = ""  # the rest is for a model
    idea: str = ""
    parent: Elite | None = None
    inspiration: Elite | None = None
    rejected: Candidate | None = None  # the last try
    unusable: str = ""  # or the last reply, if it held no kernel
    feedback: str | None = None  # what was wrong with it
    repairs: int = 0

    @property
    def question(self) -> str:
        """The same in every run, so that a resumed run, a reply file and a replay all find the model's answer."""
        return f"{self.name}-repair-{self.repairs}" if self.repairs else self.name


class Draft(Record):
    """What came of a plan: a candidate, or the reason for none."""

    plan: Plan
    candidate: Candidate | None = None
    refusal: str | None = None
    reply: str = ""  # a model's, kept only if it gave no candidate
    answered: bool = True  # False: the model gave no reply, so there is nothing to repair
    postponed: bool = False  # a stop, a cap, a wrong key or no reply file: a later round or run tries again


class Forecast(Record):
    """A language model's view of a candidate. Like every forecast, it is never reported as a result."""

    against_us: float  # the incumbent's time when the model was asked
    probabilities: list[float]  # of each outcome; empty if it gave none


class State(BaseModel):
    model_config = ConfigDict(extra="forbid")

    run: str
    round: int = 0
    tuning_rounds: int = 0
    family_rounds: dict[str, int] = {}  # of tuning, for each text that a model or the user wrote
    model_rounds: int = 0
    wishes_heard: int = 0
    plans: list[Plan] = []  # this round's
    drafts: Annotated[list[Draft], operator.add] = []
    candidates: dict[str, Candidate] = {}
    queue: list[str] = []  # candidates that wait to be measured
    allowance: int | None = None  # how many more of this round's the critic may pick; None: all that might win
    auditing: bool = False  # the critic has ruled on this round, and the queue holds only its audits
    dropped: dict[str, str] = {}  # unmeasured on a forecast, each with the incumbent that it was to lose to
    outranked: list[str] = []  # those of them that were no sure losers, which the tuner may propose again
    readings: dict[str, Forecast] = {}
    measurements: Annotated[list[Measurement], operator.add] = []
    result: Result | None = None

    def after(self, update: Update) -> "State":
        """What the graph makes of an update: drafts and measurements are added, and other fields replaced."""
        added = {name: getattr(self, name) + update.get(name, []) for name in ("drafts", "measurements")}
        return self.model_copy(update=update | added)

    def next_round(self, plans: list[Plan], allowance: int | None = None) -> Update:
        return {"round": self.round + 1, "plans": plans, "allowance": allowance}

    def latest_drafts(self) -> list[Draft]:
        return [draft for draft in self.drafts if draft.plan.round == self.round]

    def last_tries(self) -> list[Draft]:
        """The latest draft for each of the model's plans."""
        return list({draft.plan.name: draft for draft in self.drafts if draft.plan.kind == "model"}.values())

    def answers(self) -> list[str]:
        """The candidates of the last tries."""
        return [draft.candidate.id for draft in self.last_tries() if draft.candidate]

    def first_unverified(self, names: Iterable[str]) -> Candidate | None:
        """Among those that were measured and found right, and have not met every case."""
        settled = {each.candidate for each in self.measurements if each.stage == "verified" or not each.accepted}
        waiting = {each.candidate for each in self.measurements} - settled
        return next((self.candidates[name] for name in names if name in waiting), None)

    def postponed_plans(self) -> list[Plan]:
        """Those that need no model, and that the clock has so far kept from being built, for the next round."""
        keyless = (draft for draft in self.drafts if draft.plan.kind != "model")
        latest = {draft.plan.model_dump_json(exclude={"round"}): draft for draft in keyless}
        return [draft.plan.model_copy(update={"round": self.round + 1}) for draft in latest.values() if draft.postponed]

    def tuned_us(self, draft: Draft) -> float | None:
        """The best time of any setting of the draft's kernel."""
        text = self.candidates[draft.candidate.id].strategy if draft.candidate else None
        settings = (each for each in self.standings() if self.candidates[each.candidate].strategy == text)
        return next((each.time_us for each in settings), None)

    def standings(self) -> list[Measurement]:
        """The first timing of every candidate that no verdict has rejected or found too large, fastest first."""
        rejected = {each.candidate for each in self.measurements if not (each.accepted and each.fits)}
        timed = [each for each in self.measurements if each.stage == "measured" and each.candidate not in rejected]
        return sorted((each for each in timed if each.time_us), key=self._handicapped_us)

    def too_large(self) -> list[Measurement]:
        """Of the right candidates that are over the bound on memory, smallest first."""
        rejected = {each.candidate for each in self.measurements if not each.accepted}
        over = (each for each in self.measurements if not each.fits and each.candidate not in rejected)
        return sorted(over, key=lambda each: each.peak_bytes or 0)

    def elites(self, niche: Callable[[Candidate], Hashable]) -> list[Elite]:
        """A MAP-Elites archive: the fastest right candidate of each niche, fastest first."""
        cells: dict[Hashable, Elite] = {}
        for timing in self.standings():
            candidate = self.candidates[timing.candidate]
            cells.setdefault(niche(candidate), Elite(candidate=candidate, timing=timing))
        return list(cells.values())

    def objection_to(self, draft: Draft) -> str | None:
        """Why a draft gave no working kernel, if it did not."""
        if draft.candidate is None:
            return None if draft.postponed and draft.plan.kind != "model" else draft.refusal
        name = draft.candidate.id
        rejections = (each.reason for each in self.measurements if each.candidate == name and not each.accepted)
        return self.candidates.get(name, draft.candidate).error or next(rejections, None)

    def _handicapped_us(self, measurement: Measurement) -> float:
        remembered = self.candidates[measurement.candidate].origin == "memory"
        return (measurement.time_us or 0.0) * (INCUMBENT_MARGIN if remembered else 1.0)


CHECKPOINTED = (Elite, ModelAdded, Plan, Draft, Forecast, Candidate, Measurement, Result, State)
