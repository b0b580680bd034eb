import time
from pathlib import Path

import pytest

from hotloop.agents.llm.sources import reply_path
from hotloop.agents.search.options import Options
from hotloop.agents.search.submission import judge_submission, plain_loop
from hotloop.tasks import Task

TASK = Task(name="double", source="class Model: ...")


def kernel(behaviour):
    return f"class ModelNew: ...  # {behaviour}\n"


@pytest.fixture
def bench(world):
    world.memory = None
    return world


def converse(bench, replies, **options):
    """Answers through files, so every reply is also a resume. Returns the result and the prompts."""
    options, prompts = Options(effort="quick", model="files", **options), []
    while (result := plain_loop(TASK, options, bench, bench.folder, time.monotonic())).prompts:
        (prompt,) = map(Path, result.prompts)
        reply_path(prompt).write_text(replies[len(prompts)])
        prompts.append(prompt.read_text())
    return result, prompts


def test_the_control_retries_with_the_verdict_and_keeps_its_best_right_kernel(bench):
    answers = [kernel("us=1 subtle"), kernel("us=25"), "print()", kernel("us=50")]
    result, prompts = converse(bench, [f"```python\n{answer}\n```" for answer in answers])

    assert (result.status, result.speedup, result.stop_reason) == ("improved", 4.0, "finished")
    assert (result.model_added.kernels, result.model_added.right) == (4, 2)
    assert "row 3 is off by 7" in prompts[1] and "us=1 subtle" in prompts[1]
    assert "4.00x" in prompts[2] and "was not judged" in prompts[3]
    assert bench.judged("verify") == [answer.strip() for answer in answers if "ModelNew" in answer]
    assert not any(trusted for _, _, trusted in bench.calls) and not bench.compiled


def test_the_control_stops_at_its_budget(bench):
    result, _ = converse(bench, [f"```python\n{kernel(f'us={us}')}```" for us in (50, 20)], max_gpu_time=1)
    assert (result.speedup, result.stop_reason) == (2.0, "max_gpu_time")


def test_a_submitted_kernel_is_untrusted_and_has_no_budget(bench):
    result = judge_submission(TASK, Options(max_time=1e-9), bench, bench.folder, time.monotonic(), kernel("us=20"))
    assert (result.speedup, result.origin, result.usd) == (5.0, "user", None)
    assert [(stage, trusted) for stage, _, trusted in bench.calls] == [("verify", False), ("certify", False)]
