"""A model rewrites a recorded kernel. Each right text enters a MAP-Elites archive at its tuned time."""

import ast
import re

from hotloop.agents.llm.answers import check_syntax
from hotloop.agents.llm.client import NoReply
from hotloop.agents.llm.prompting import render
from hotloop.agents.llm.sources import LanguageModel
from hotloop.agents.models.tuning import Trial, Tuner
from hotloop.agents.search.budget import Stopped
from hotloop.agents.search.options import Effort
from hotloop.tools.compiler import Illegal
from hotloop.tools.replay.recording import View
from hotloop.tools.replay.variants import LEVELS
from hotloop.tools.target import detect

_BLOCK = re.compile(r"^```+ *\w*\n(.*?)^```+ *$", re.DOTALL | re.MULTILINE)
_TOP_LEVEL = re.compile(r"""(?:import|from) (?:triton|math)\b|@triton\.jit\b|\w+(?:: tl\.constexpr)? = |['"]""")


def niche(source: str) -> tuple[int, bool, bool, bool]:
    loops = len(re.findall(r"(?m)^\s+(?:for|while) ", source))
    return min(loops, 2), "tl.dot" in source, "atomic_" in source, "block_ptr" in source or "descriptor" in source


def elites(tuner: Tuner) -> list[Trial]:
    """The fastest right variant of each niche, fastest first."""
    cells: dict[object, Trial] = {}
    for trial in sorted([tuner.original, *tuner.trials], key=lambda trial: trial.time_us):
        if not trial.reason:
            cells.setdefault(niche(trial.source), trial)
    return list(cells.values())


def evolve(tuner: Tuner, model: LanguageModel, effort: Effort) -> None:
    """Raises Stopped."""
    for generation in range(1, effort.model_rounds + 1):
        archive = elites(tuner)
        for child in range(effort.model_width):
            parent = archive[child % len(archive)]
            if source := _right_child(tuner, model, parent, f"rewrite-{generation}.{child + 1}", child, effort.repairs):
                tuner.tune(source, LEVELS, effort.variant_rounds * effort.variant_width)
        if model.stop_reason:
            raise Stopped(model.stop_reason)


def _right_child(
    tuner: Tuner, model: LanguageModel, parent: Trial, question: str, child: int, repairs: int
) -> str | None:
    messages = [{"role": "user", "content": _prompt(tuner, parent, child)}]
    for repair in range(repairs + 1):
        tuner.budget.check()
        try:
            reply = model.ask(question + f"-repair-{repair}" * bool(repair), messages)
        except NoReply:
            return None
        try:
            source = _code_in(reply)
        except Illegal as refusal:
            objection = str(refusal)
        else:
            if any(trial.source == source for trial in (tuner.original, *tuner.trials)):
                return None
            if not (objection := tuner.measure(source, {}).reason):
                return source
        feedback = f"That was rejected: {objection}\nGive the whole module again, mended."
        messages = [*messages, {"role": "assistant", "content": reply}, {"role": "user", "content": feedback}]
    return None


def _code_in(reply: str) -> str:
    text = reply.removeprefix("\ufeff").replace("\r\n", "\n").rpartition("</think>")[2]
    blocks = [block for block in _BLOCK.findall(text) if "triton.jit" in block]
    if not blocks:
        raise Illegal("the answer has no closed ```python block with a @triton.jit function")
    check_syntax(blocks[-1])
    for statement in ast.parse(blocks[-1]).body:
        if not _TOP_LEVEL.match(text := ast.unparse(statement)):
            raise Illegal(f"the module may hold only Triton's imports, kernels and constants, not: {text[:200]}")
    return blocks[-1]


def _prompt(tuner: Tuner, parent: Trial, child: int) -> str:
    spot = tuner.spot
    arguments = {
        name: f"{each.dtype}{list(each.shape)}, strides {each.stride}" if isinstance(each, View) else each.text
        for name, each in spot.instances[0].arguments.items()
    }
    rejected = [trial.reason for trial in tuner.trials if trial.reason and trial.source != spot.source]
    return render(
        "rewrite",
        hardware=detect(spot.device).name,
        launch=spot.launch,
        arguments=arguments,
        parent=parent,
        original_us=tuner.original.time_us,
        rejected=rejected[-3:],
        child=child,
    )
