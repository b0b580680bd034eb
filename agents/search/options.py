"""What the user may choose about a run, and what each effort level buys."""

import re
from dataclasses import dataclass
from datetime import timedelta
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, NonNegativeInt, ValidationInfo, field_validator

from hotloop.tasks.errors import TaskError
from hotloop.tasks.formats.inputs import autocast_dtype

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
# Unset, a run has the hash it had before they existed.
OPTIONAL = ("cuda_graphs", "backward", "decode", "autocast", "max_memory")
# For searches over what a program or a graph really runs, which these settings cannot change.
AS_IT_RUNS = {"cuda_graphs": False, "backward": False, "decode": False, "autocast": None, "max_memory": None}

_UNIT_BYTES = {"": 1, "b": 1} | {
    f"{prefix}{unit}": base**power
    for power, prefix in enumerate("kmgt", 1)
    for unit, base in (("b", 1000), ("ib", 1024), ("", 1024))
}


def _memory_bound(text: str) -> tuple[float, str]:
    match = re.fullmatch(r"(\d{1,15}(?:\.\d*)?|\.\d+) *([a-z]*)", text.strip().lower())
    lacks_unit = match and not match[2] and ("." in text or float(match[1]) < 1024)  # nobody means 2 bytes
    if not match or match[2] not in (*_UNIT_BYTES, "x") or not float(match[1]) or lacks_unit:
        raise ValueError("write a size such as 2GiB, or a multiple of the baseline's peak such as 0.5x")
    return float(match[1]), match[2]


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
    backward: bool = False  # kernels have a backward pass, and times are of forward plus backward
    decode: bool = False  # a whole model's example is a call of `generate`, whose one-token step is searched
    autocast: str | None = None  # bfloat16 or float16: forward runs under torch.autocast
    max_memory: str | None = None  # the most that a winner may allocate at once: 2GiB, or 0.5x the baseline's peak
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

    @field_validator("backward")
    @classmethod
    def _can_train(cls, backward: bool, info: ValidationInfo) -> bool:
        if backward and info.data.get("frozen_weights"):
            raise ValueError("training changes the weights: leave out --frozen-weights")
        if backward and info.data.get("cuda_graphs"):
            raise ValueError("a backward pass is not timed as a CUDA graph: leave out --cuda-graphs")
        return backward

    @field_validator("decode")
    @classmethod
    def _does_not_train(cls, decode: bool, info: ValidationInfo) -> bool:
        if decode and info.data.get("backward"):
            raise ValueError("decoding has no backward pass: leave out --backward")
        return decode

    @field_validator("autocast", mode="before")
    @classmethod
    def _is_16_bits(cls, dtype: Any) -> str | None:
        try:
            return None if dtype is None else autocast_dtype(dtype)
        except TaskError:
            raise ValueError("choose bf16 or fp16") from None

    @field_validator("max_memory", mode="before")
    @classmethod
    def _is_a_bound(cls, bound: Any) -> str | None:
        if bound is None:
            return None
        _memory_bound(str(bound))
        return str(bound).strip()

    def most_bytes(self, baseline_peak_bytes: int | None) -> int | None:
        """What `max_memory` comes to. None without one, and for a multiple of a peak that is not known."""
        if self.max_memory is None:
            return None
        number, unit = _memory_bound(self.max_memory)
        scale = baseline_peak_bytes if unit == "x" else _UNIT_BYTES[unit]
        return None if scale is None else int(number * scale)

    def fits(self, peak_bytes: int | None, baseline_peak_bytes: int | None) -> bool:
        most = self.most_bytes(baseline_peak_bytes)
        return most is None or peak_bytes is None or peak_bytes <= most

    def refuse_decode(self) -> None:
        if self.decode:
            raise TaskError("--decode is for a whole language model, such as hf:NAME")

    def of_task(self) -> dict[str, Any]:
        """The arguments that these give `load_task`."""
        return self.model_dump(include={"dtype", "mode", "backward", "autocast"})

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
        unset = (name for name in OPTIONAL if not getattr(self, name))
        return self.model_dump(exclude={*BUDGETS, *unset, "api_base", "planner_api_base", "sandbox", "memory"})
