"""When the planner reads counters, and what its prompt says of them. The judge is scripted."""

import dataclasses
from pathlib import Path

import pytest

from hotloop.agents.search.options import EFFORTS
from hotloop.tools.judge.nvidia.counters import Counters, LaunchCounters
from hotloop.tools.target import Target

SHARES = {"dram_percent": 55.2, "sm_percent": 6.1, "tensor_percent": 0, "l2_hit_percent": 36.1, "occupancy_percent": 70}
FOUND = Counters(launches=(LaunchCounters(name="double", ns=9216, bank_conflicts=410, **SHARES),))
LINE = "- `double`: 9.2 us, DRAM 55%, SM 6%, tensor pipe 0%, L2 hits 36%, occupancy 70%, 410 bank conflicts\n"


@pytest.fixture
def gpu(world, monkeypatch):
    def read_counters(source, trusted):
        world.calls.append(("counters", source, trusted))
        return world.found

    monkeypatch.setitem(EFFORTS, "quick", dataclasses.replace(EFFORTS["quick"], model_rounds=2, model_width=1))
    world.target = Target("cuda", "Test GPU", "sm_90", 132)
    world.found, world.read_counters = FOUND, read_counters
    world.offer(a=["us=50"])
    return world


def answer(world, prompt, text):
    Path(prompt.replace(".prompt.", ".reply.")).write_text(text)
    return world.search(model="files").prompts[0]


def two_plan_prompts(world, written):
    (first,) = world.search(model="files").prompts
    write = answer(world, first, "## Plan 1\nUse wider loads.")
    second = answer(world, write, f"```python\ndef run(x):\n    return '{written}'\n```")
    return [Path(prompt).read_text() for prompt in (first, second)]


@pytest.mark.parametrize(("written", "trusted"), [("us=60", [True]), ("us=10", [True, False])])
def test_each_leader_is_profiled_once_across_resumes(gpu, written, trusted):
    assert [prompt.count(LINE) for prompt in two_plan_prompts(gpu, written)] == [1, 1]
    assert [trust for stage, _, trust in gpu.calls if stage == "counters"] == trusted


def test_a_refusal_is_told_once_and_not_tried_again(gpu):
    gpu.found = Counters(failure="ERR_NVGPUCTRPERM")
    assert not any("Nsight" in prompt for prompt in two_plan_prompts(gpu, "us=10"))
    assert len(gpu.judged("counters")) == 1
    assert sum("ERR_NVGPUCTRPERM" in notice.text for notice in gpu.events("notice")) == 1


def test_a_prompt_that_was_written_without_counters_costs_none_on_resume(gpu):
    (prompt,) = gpu.search(model="files").prompts
    (gpu.folder / "counters.json").unlink()
    assert "write-1.1" in answer(gpu, prompt, "## Plan 1\nUse wider loads.")
    assert len(gpu.judged("counters")) == 1


def test_nothing_is_profiled_without_a_model_or_on_a_cpu(gpu):
    assert gpu.search().speedup == 2.0
    gpu.target = Target("cpu", "Test CPU", "x86_64", 2)
    assert gpu.search(model="files").stop_reason == "awaiting_replies"
    assert not gpu.judged("counters")
