"""What a model is told. Every prompt starts with the same rules and facts, then the task, then what changes."""

import dataclasses
import inspect
import re
from typing import Any

import torch

from hotloop.agents.llm.client import Messages, PromptTooLong
from hotloop.agents.llm.prompting import render
from hotloop.agents.llm.sources import LanguageModel
from hotloop.agents.search import external_code
from hotloop.agents.search.run import TaskRun
from hotloop.agents.search.state import Elite
from hotloop.memory.records import Candidate
from hotloop.tools.compiler import Argument
from hotloop.tools.ir.text import show
from hotloop.tools.judge.nvidia.counters import LaunchCounters
from hotloop.tools.moves import Move
from hotloop.tools.target import Target

MOST_LESSONS = 8


def consult(model: LanguageModel, question: str, template: str, run: TaskRun, **values: Any) -> str:
    """A prompt that the model's context cannot hold is sent again, without the IR and the other kernels."""
    try:
        return model.ask(question, _messages(template, run, values, brief=False))
    except PromptTooLong:
        return model.ask(question, _messages(template, run, values, brief=True))


def uses_library(parent: Candidate | None, run: TaskRun) -> bool:
    """Whether a model's moves start from the program whose contractions are library calls."""
    return parent.library if parent and parent.trusted else run.bench.target.device == "cpu"


def author(candidate: Candidate) -> str:
    return "compiler" if candidate.trusted else "user" if candidate.origin == "user" else "model"


def describe(elite: Elite, run: TaskRun) -> dict[str, Any]:
    candidate, timing = elite.candidate, elite.timing
    facts = [f"{timing.time_us:.1f} us", f"{timing.speedup:.2f}x the baseline"]
    facts.append(f"{run.trial.baselines.floor_us / (timing.time_us or 1.0):.0%} of the roofline")
    facts += [f"{name} takes {time_us:.1f} us" for name, time_us in timing.kernel_us.items()]
    facts += [
        f"{name} {candidate.stats[name]:.0f}"
        for name in ("registers", "spills", "shared_bytes")
        if name in candidate.stats
    ]
    if occupancy := _occupancy(candidate, run.bench.target):
        facts.append(f"occupancy at most {occupancy:.0%}")
    if candidate.fallback_ops:
        facts.append(f"the compiler could not lower {', '.join(candidate.fallback_ops)}")
    return {
        "id": candidate.id[:6],
        "author": author(candidate),
        "idea": candidate.idea,
        "profile": "; ".join(facts),
        "code": external_code.code_of(candidate, run),
        "moves": candidate.moves,
    }


def describe_launch(launch: LaunchCounters) -> str:
    readings = {
        "{:.1f} us": launch.ns and launch.ns / 1000,
        "DRAM {:.0f}%": launch.dram_percent,
        "SM {:.0f}%": launch.sm_percent,
        "tensor pipe {:.0f}%": launch.tensor_percent,
        "L2 hits {:.0f}%": launch.l2_hit_percent,
        "occupancy {:.0f}%": launch.occupancy_percent,
        "{:.0f} bank conflicts": launch.bank_conflicts,
    }
    return f"`{launch.name}`: " + ", ".join(form.format(value) for form, value in readings.items() if value is not None)


def _messages(template: str, run: TaskRun, values: dict[str, Any], brief: bool) -> Messages:
    target, memory = run.bench.target, run.bench.memory
    system = render(
        "system",
        target=target,
        triton=_triton_version() if target.device == "cuda" else None,
        simd=torch.backends.cpu.get_cpu_capability() if target.device == "cpu" else None,
        precision=run.options.precision,
        frozen_weights=run.options.frozen_weights,
        cuda_graphs=run.options.cuda_graphs,
        moves=[
            _manual(kind)
            for kind in Move.kinds.values()
            if (run.task.gradients or not kind.for_training) and (run.options.frozen_weights or not kind.for_frozen)
        ],
        brief=brief,
    )
    arguments, returns = external_code.signature(run)
    trace, library = run.trace, values["library"]
    user = render(
        template,
        task=run.task,
        arguments=[_argument(argument, tensor) for argument, tensor in arguments.items()],
        returns=returns,
        baselines=run.trial.baselines,
        ir=trace and (show(trace.with_library.program) if library else trace.ir),
        untraceable=run.untraceable,
        lessons=memory.lessons(run.problem, run.log.run, MOST_LESSONS) if memory else [],
        wishes=run.wishes,
        brief=brief,
        **values,
    )
    return [{"role": "system", "content": system}, {"role": "user", "content": user}]


def _argument(argument: Argument, tensor: torch.Tensor) -> str:
    sources = {"input": f"input {argument.key} of forward", "state": f"self.{argument.key}", "seed": "dropout's seed"}
    layout = "contiguous" if tensor.is_contiguous() else f"strides {tensor.stride()}"
    return f"{sources[argument.kind]}: {str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}, {layout}"


def _manual(kind: type[Move]) -> str:
    fields = [
        field.name if field.default is dataclasses.MISSING else f"{field.name}={field.default!r}"
        for field in dataclasses.fields(kind)
    ]
    lines = filter(None, inspect.cleandoc(kind.__doc__ or "").splitlines())
    return f"`{kind.__name__}({', '.join(fields)})`: " + "\n  ".join(lines)


def _occupancy(candidate: Candidate, target: Target) -> float | None:
    registers, warps = candidate.stats.get("registers"), candidate.features.get("warps")
    if not (registers and warps and target.device == "cuda" and (gpu := target.gpu).backend == "cuda"):
        return None
    by_shared = target.shared_bytes // (candidate.stats.get("shared_bytes") or 1)
    return min(1.0, min(gpu.registers // (registers * gpu.warp_size * warps), by_shared) * warps / gpu.warps)


def _triton_version() -> tuple[int, ...]:
    import triton

    return tuple(map(int, re.findall(r"\d+", triton.__version__)[:2]))
