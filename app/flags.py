"""Flags that several commands share. None means not given, so that HOTLOOP_* and hotloop.toml apply."""

from collections.abc import Callable
from inspect import Parameter, Signature, signature
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

if TYPE_CHECKING:
    from hotloop.agents.search.options import Options

Inputs = Annotated[
    list[str] | None,
    Option("--input", metavar="SPEC", help="An argument, like 'x=bf16[8,4096]'. For hf:NAME, also batch=8 or seq=512."),
]
Json = Annotated[bool, Option("--json", help="Print one JSON object on stdout, and nothing else.")]

# The flag of each field of Options that has one: its type, what stands for its value, and its help.
SETTINGS: dict[str, tuple[Any, str | None, str]] = {
    "device": (str, "cpu|cuda", "Default: cuda if there is a GPU."),
    "effort": (str, "quick|normal|deep", "How hard to search and to judge. Default: normal."),
    "precision": (str, "match|tf32|half", "The least accuracy allowed. Default: match."),
    "dtype": (str, "NAME", "Cast floating inputs and weights: fp32, bf16 or fp16."),
    "mode": (str, "train|eval", "Default: the mode that the module is built in."),
    "frozen_weights": (bool, None, "Weights never change between calls."),
    "cuda_graphs": (bool, None, "Time kernels and baselines as CUDA graphs."),
    "backward": (bool, None, "For training: check and time forward plus backward."),
    "decode": (bool, None, "For a language model: make generate() faster."),
    "autocast": (str, "bf16|fp16", "Run forward under torch.autocast."),
    "max_memory": (str, "2GiB|0.5x", "The highest peak allowed: a size, or times the baseline's."),
    "search": (str, "auto|schedules|policy|random", "Where keyless plans come from. Default: auto."),
    "critic": (str, "on|wide|off", "Wide drafts more; off measures all. Default: on."),
    "model": (str, "NAME", "A litellm model, files, or replay:LOG. Default: none."),
    "planner_model": (str, "NAME", "Plans for the writers. Default: --model."),
    "critic_model": (str, "NAME", "Forecasts speed from source. Default: none."),
    "api_base": (str, "URL", "The model's server."),
    "sandbox": (str, "auto|docker|bwrap|none", "Where untrusted code runs. Default: auto."),
    "max_time": (str, "10m", "Stop searching after this long."),
    "max_gpu_time": (str, "30s", "Stop searching after this long on the device."),
    "max_usd": (float, "N", "The most to spend on the model."),
    "max_tokens": (int, "N", "The most tokens, in and out."),
    "memory": (str, "off|PATH", "Default: memory.sqlite under HOTLOOP_HOME."),
    "seed": (int, "N", "For inputs, weights and the tuner. Default: 0."),
}
BUDGETS = [name for name in SETTINGS if name.startswith("max_") and name != "max_memory"]
TRAINING = ("backward", "autocast", "max_memory")


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def settings(*names: str) -> Callable[[Any], Any]:
    """Gives a command the flags of these settings, or of all. It gets their values as its `**settings`."""

    def add(command: Any) -> Any:
        parameters = [each for each in signature(command).parameters.values() if each.kind != each.VAR_KEYWORD]
        for name in names or SETTINGS:
            kind, metavar, words = SETTINGS[name]
            hint: Any = Annotated[kind | None, Option(flag(name), metavar=metavar, help=words)]
            command.__annotations__[name] = hint
            parameters.append(Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=hint))
        command.__signature__ = Signature(parameters)
        return command

    return add


def options(**given: Any) -> "Options":
    """The settings under a command's flags. Reading them takes pydantic, which --help should not wait for."""
    from hotloop.settings import load_settings

    return load_settings(**given)
