"""What the user may choose about a run, and what each effort level buys."""

import re
from dataclasses import dataclass
from datetime import timedelta
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, NonNegativeInt, ValidationInfo, field_validator

_UNIT_SECONDS = {"h": 3600, "m": 60, "s": 1, "": 1}
_PART = r"(\d+(?:\.\d+)?)\s*([hms]|$)\s*"


def _seconds(value: Any) -> Any:
    if isinstance(value, timedelta):
        return value.total_seconds()
    if not isinstance(value, str):
        return value
    text = value.strip().lower()
    if not re.fullmatch(f"(?:{_PART})+", text):
        raise ValueError("write a duration such as 90s, 10m or 1h30m")
    return sum(float(number) * _UNIT_SECONDS[unit] for number, unit in re.findall(_PART, text))


Seconds = Annotated[float, BeforeValidator(_seconds), Field(gt=0)]

BUDGETS = ("max_time", "max_gpu_time", "max_usd", "max_tokens")


@dataclass(frozen=True)
class Effort:
    seeds: int  # candidates in the first round
    tuning_rounds: int
    tuning_width: int  # candidates in each of them
    model_rounds: int
    model_width: int  # plans that the model writes in parallel
    repairs: int  # further tries for a model's kernel that was rejected
    variant_rounds: int  # of tuning, for each kernel that a model or the user wrote
    variant_width: int


EFFORTS = {
    "quick": Effort(
        seeds=8,
        tuning_rounds=0,
        tuning_width=0,
        model_rounds=1,
        model_width=2,
        repairs=1,
        variant_rounds=1,
        variant_width=3,
    ),
    "normal": Effort(
        seeds=16,
        tuning_rounds=3,
        tuning_width=8,
        model_rounds=2,
        model_width=3,
        repairs=2,
        variant_rounds=2,
        variant_width=4,
    ),
    "deep": Effort(
        seeds=32,
        tuning_rounds=10,
        tuning_width=12,
        model_rounds=4,
        model_width=4,
        repairs=3,
        variant_rounds=4,
        variant_width=6,
    ),
}


class Options(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    device: Literal["cpu", "cuda"] | None = None  # None: a GPU if there is one
    effort: Literal["quick", "normal", "deep"] = "normal"
    precision: Literal["match", "tf32", "half"] = "match"
    dtype: str | None = None
    mode: Literal["train", "eval"] | None = None
    frozen_weights: bool = False
    cuda_graphs: bool = False  # time kernels and baselines as replays of CUDA graphs
    sandbox: Literal["auto", "docker", "bwrap", "none"] = "auto"
    search: Literal["auto", "schedules", "policy", "random"] = "auto"  # where the planner's keyless plans come from
    critic: Literal["on", "wide", "off"] = "on"  # wide also drafts more to choose from; off measures all that compiles
    model: str | None = None
    api_base: str | None = None
    planner_model: str | None = None  # None: `model` plans as well as writes
    planner_api_base: str | None = None  # None: `api_base`
    critic_model: str | None = None  # forecasts from source, beside the learned forecaster
    max_time: Seconds | None = None
    max_gpu_time: Seconds | None = None
    max_usd: Annotated[float, Field(ge=0)] | None = None
    max_tokens: NonNegativeInt | None = None
    memory: str | None = None  # a path, "off", or None for the store under HOTLOOP_HOME
    compile_baseline: bool = True  # False races eager alone: a quick trial, whose speedups flatter
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0

    @field_validator("planner_model")
    @classmethod
    def _needs_a_writer(cls, name: str | None, info: ValidationInfo) -> str | None:
        if name and not info.data.get("model"):
            raise ValueError("a planner needs writers: name a model too")
        return name

    def roles(self) -> dict[str, tuple[str, str | None]]:
        """Each role's model and server. Without `model`, nothing is asked."""
        if not self.model:
            return {}
        planner = (self.planner_model or self.model, self.planner_api_base or self.api_base)
        return {"planner": planner, "writer": (self.model, self.api_base)}

    def unlimited(self) -> "Options":
        return self.model_copy(update=dict.fromkeys(BUDGETS))

    def stated(self) -> dict[str, Any]:
        """What a result says of the options behind it."""
        return self.identity() | self.model_dump(include=set(BUDGETS))

    def identity(self) -> dict[str, Any]:
        """The choices that make a run another run. The rest, budgets above all, may change between resumes."""
        unset = () if self.cuda_graphs else ("cuda_graphs",)  # runs from before this option keep their hash
        return self.model_dump(exclude={*BUDGETS, *unset, "api_base", "planner_api_base", "sandbox", "memory"})
