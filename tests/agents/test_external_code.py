"""The real compiler and exporter, on code that the test itself wrote."""

from types import SimpleNamespace

import pytest
import torch

from hotloop.agents.llm import briefing
from hotloop.agents.search import external_code, writer
from hotloop.agents.search.options import Options
from hotloop.agents.search.run import TaskRun
from hotloop.agents.search.state import Elite, Plan
from hotloop.memory.events import EventLog
from hotloop.memory.records import Measurement
from hotloop.tasks import load_task
from hotloop.tools import compiler
from hotloop.tools.target import H100, detect


@pytest.fixture(scope="module")
def traced():
    task = load_task("bias_gelu", device="cpu", size="tiny")
    return task, compiler.trace(*task.sketch())


def compiled(traced, target, folder):
    task, trace = traced
    bench = SimpleNamespace(target=target, memory=None, compilers=SimpleNamespace(submit=lambda source: None))
    run = TaskRun(task, Options(model="files"), bench, folder, EventLog(folder / "events.jsonl", "run"), 0.0)
    run.trace = trace
    run.trial = SimpleNamespace(baselines=SimpleNamespace(fastest="eager", fastest_us=8, floor_us=1, tolerance=1e-7))
    strategy = run.strategies[0]
    plan = Plan(kind="schedule", round=1, strategy=strategy.name, knobs=dict(strategy.seeds[0]))
    return run, writer.write(plan, run).candidate


def test_the_c_that_a_model_reads_builds_again_and_runs_behind_the_guards(traced, tmp_path):
    run, parent = compiled(traced, detect("cpu"), tmp_path)
    code = external_code.code_of(parent, run)
    assert "C_HELPERS + " in code
    assert not any(support in code for support in ("HL_INLINE", "subprocess"))

    namespace = {}
    exec(run.kernel(external_code.from_code(run, **external_code.identify(code, "model")).id), namespace)
    reference, (x,) = run.task.build("cpu"), run.task.draw("cpu")
    fast = namespace["ModelNew"].from_module(reference)
    fast.strict = True
    with torch.no_grad():
        torch.testing.assert_close(fast(x), reference(x))
        with pytest.raises(RuntimeError, match="has shape"):
            fast(x[1:])


def test_a_gpu_prompt_has_the_facts_and_the_profile(traced, tmp_path):
    run, parent = compiled(traced, H100, tmp_path)
    parent = parent.model_copy(update={"stats": {"registers": 128}, "features": {"warps": 8}})
    timing = Measurement(
        candidate="", stage="measured", outcome="accepted", time_us=4, baseline_us=8, kernel_us={"y": 3}
    )
    elite = Elite(candidate=parent, timing=timing)
    profile = "4.0 us; 2.00x the baseline; 25% of the roofline; y takes 3.0 us; registers 128; occupancy at most 25%"
    assert briefing.describe(elite, run)["profile"] == profile

    assert writer.write(Plan(kind="model", round=2, name="write-1.1", parent=elite), run).postponed
    prompt = (tmp_path / "exchange" / "run-write-1.1.prompt.md").read_text()
    assert all(
        part in prompt for part in (profile, "3 TB/s", "# Triton 3.", "@triton.jit", parent.moves[0], "self.bias")
    )
