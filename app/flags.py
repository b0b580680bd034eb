"""Flags that several commands share. None means not given, so that HOTLOOP_* and hotloop.toml apply."""

from typing import Annotated

from typer import Option

Device = Annotated[str | None, Option(metavar="cpu|cuda", help="Default: cuda if there is a GPU.")]
Effort = Annotated[str | None, Option(metavar="quick|normal|deep", help="How hard to search. Default: normal.")]
Precision = Annotated[str | None, Option(metavar="match|tf32|half", help="The least accuracy allowed. Default: match.")]
Dtype = Annotated[str | None, Option(metavar="NAME", help="Cast floating inputs and weights: fp32, bf16 or fp16.")]
Mode = Annotated[str | None, Option(metavar="train|eval", help="Default: the mode that the module is built in.")]
Inputs = Annotated[
    list[str] | None, Option("--input", metavar="SPEC", help="An argument of file.py:name, like 'x=bf16[8,4096]'.")
]
FrozenWeights = Annotated[bool | None, Option("--frozen-weights", help="Weights never change between calls.")]
CudaGraphs = Annotated[bool | None, Option("--cuda-graphs", help="Time kernels and baselines as CUDA graphs.")]
Sandbox = Annotated[
    str | None, Option(metavar="auto|docker|bwrap|none", help="Where untrusted code runs. Default: auto.")
]
Model = Annotated[str | None, Option(metavar="NAME", help="A litellm model, files, or replay:LOG. Default: none.")]
PlannerModel = Annotated[str | None, Option(metavar="NAME", help="Plans for the writers. Default: --model.")]
CriticModel = Annotated[str | None, Option(metavar="NAME", help="Forecasts speed from source. Default: none.")]
Critic = Annotated[str | None, Option(metavar="on|wide|off", help="Wide drafts more; off measures all. Default: on.")]
Search = Annotated[
    str | None, Option(metavar="auto|schedules|policy|random", help="Where keyless plans come from. Default: auto.")
]
ApiBase = Annotated[str | None, Option(metavar="URL", help="The model's server.")]
MaxTime = Annotated[str | None, Option(metavar="10m", help="Stop searching after this long.")]
MaxGpuTime = Annotated[str | None, Option(metavar="30s", help="Stop searching after this long on the device.")]
MaxUsd = Annotated[float | None, Option(metavar="N", help="The most to spend on the model.")]
MaxTokens = Annotated[int | None, Option(metavar="N", help="The most tokens, in and out.")]
Memory = Annotated[str | None, Option(metavar="off|PATH", help="Default: memory.sqlite under HOTLOOP_HOME.")]
Seed = Annotated[int | None, Option(metavar="N", help="For inputs, weights and the tuner. Default: 0.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object on stdout, and nothing else.")]
