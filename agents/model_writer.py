"""The writer's other hand: a language model writes a whole kernel file. Nothing here runs what it wrote."""

import ast
import functools
import hashlib
import re
from importlib import metadata

from jinja2 import Environment, PackageLoader, StrictUndefined

from hotloop.agents.llm import Messages, NoReply, PromptTooLong
from hotloop.agents.run import Run
from hotloop.agents.state import Draft, Plan
from hotloop.memory.records import Candidate

MOST_FEEDBACK_CHARACTERS = 4000

_CODE_BLOCK = re.compile(r"^ *```[^\n]*\n(.*?)^ *```", re.DOTALL | re.MULTILINE)


def write(plan: Plan, run: Run) -> Draft:
    assert run.client is not None
    question = hashlib.sha256(plan.model_dump_json().encode()).hexdigest()[:12]
    try:
        try:
            reply = run.client.ask(question, _prompt(plan, run, with_parent=True))
        except PromptTooLong:
            reply = run.client.ask(question, _prompt(plan, run, with_parent=False))
    except NoReply as silence:
        refusal = f"the model gave no answer: {silence}"
        return Draft(plan=plan, refusal=refusal, answered=False, postponed=run.client.stop_reason is not None)
    try:
        kernel = kernel_in(reply)
    except ValueError as flaw:
        return Draft(plan=plan, refusal=str(flaw))
    return Draft(plan=plan, candidate=Candidate(id=run.keep(kernel), origin="model", strategy="model"))


def kernel_in(reply: str) -> str:
    """The last code block that mentions ModelNew, if it parses. The error is written for the model."""
    blocks = [block for block in _CODE_BLOCK.findall(reply.replace("\r\n", "\n")) if "ModelNew" in block]
    defining = [block for block in blocks if "class ModelNew" in block] or blocks
    if not defining:
        raise ValueError("the answer has no ```python block that defines `class ModelNew`")
    try:
        ast.parse(defining[-1])
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise ValueError(f"the code does not parse: {error}") from None
    return defining[-1]


def _prompt(plan: Plan, run: Run, with_parent: bool) -> Messages:
    """The system message is the same for every task on one machine, so that providers can cache it."""
    target, baselines = run.bench.target, run.trial.baselines
    system = (
        _templates()
        .get_template("system.jinja")
        .render(
            target=target,
            triton_version=metadata.version("triton") if target.device == "cuda" else None,
            precision=run.options.precision,
            frozen_weights=run.options.frozen_weights,
        )
    )
    user = (
        _templates()
        .get_template("write.jinja")
        .render(
            reference=run.task.source,
            constructor=run.task.constructor,
            inputs=run.inputs,
            baseline=baselines.fastest,
            baseline_us=baselines.fastest_us,
            parent=run.kernel(plan.parent) if plan.parent and with_parent else None,
            parent_us=plan.parent_us,
            idea="\n".join([plan.idea, *(event.text for event in run.log.events if event.kind == "steered")]),
            feedback=plan.feedback and plan.feedback[-MOST_FEEDBACK_CHARACTERS:],
        )
    )
    return [{"role": "system", "content": system}, {"role": "user", "content": user}]


@functools.cache
def _templates() -> Environment:
    loader = PackageLoader("hotloop.agents", "prompts")
    return Environment(loader=loader, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
