"""The real judge and sandbox, with a scripted model and with model-written transcripts."""

import dataclasses
import shutil
from pathlib import Path

import pytest
import torch

from hotloop.agents.search.optimize import search
from hotloop.agents.search.options import EFFORTS, Options
from hotloop.agents.search.workbench import Workbench
from hotloop.tasks import TaskError, load_task

TASK = """
import torch

class Model(torch.nn.Module):
    def forward(self, x):
        y = x
        for _ in range(40):
            y = -y
        return y + x if x.numel() > float(x.isnan().sum()) else x  # torch.export cannot follow this branch

def get_inputs():
    return [torch.randn(512, 256)]
"""
ANSWER = """```python
import os
import torch

def run(x):
    assert "OPENAI_API_KEY" not in os.environ and not os.path.exists({task!r})
    return ({factor} * x,)
```"""
TRANSCRIPTS = Path(__file__).with_name("transcripts")
QUICK = {"device": "cpu", "effort": "quick", "sandbox": "bwrap", "compile_baseline": False, "memory": "off"}

pytestmark = pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap")


@pytest.fixture(scope="module")
def bench():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMP_NUM_THREADS", "1")
        patch.setenv("OPENAI_API_KEY", "sk-test-0123456789abcdef")
        patch.setitem(EFFORTS, "quick", dataclasses.replace(EFFORTS["quick"], seeds=1, model_width=1, variant_rounds=0))
        with Workbench(Options(**QUICK)) as bench:
            yield bench


def test_a_model_repairs_its_kernel_for_a_task_that_the_compiler_cannot_trace(server, bench, tmp_path):
    file = tmp_path / "task.py"
    file.write_text(TASK)
    server.script = lambda request: server.says(
        ANSWER.format(task=str(file), factor=3 - ("was rejected" in str(request)))
    )
    options = Options(**QUICK, model="openai/gpt-4o", api_base=server.url)
    result = search(load_task(file, device="cpu"), options, bench, tmp_path / "run")

    assert (result.status, result.origin, len(server.requests)) == ("improved", "model", 3), result.reason
    assert "return (2 * x,)" in Path(result.kernel).read_text()


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() != "AVX512", reason="the replies were written for AVX-512")
def test_a_model_written_kernel_replaces_an_op_that_the_compiler_cannot_lower(bench, tmp_path):
    name = "median_filter"
    options = Options(**QUICK, model=f"replay:{TRANSCRIPTS / name}.jsonl")
    result = search(load_task(TRANSCRIPTS / f"{name}.py", device="cpu"), options, bench, tmp_path)
    assert (result.status, result.origin, result.model_added.share_right) == ("improved", "model", 1.0), result.reason
    assert result.model_added.speedup > 2


@pytest.mark.gpu
def test_a_model_written_flash_attention_beats_the_compiler(tmp_path):
    if torch.cuda.get_device_capability() != (9, 0) or not shutil.which("nvcc"):
        pytest.skip("the replies were written for Hopper, and need nvcc")
    options = Options(device="cuda", effort="quick", memory="off", model=f"replay:{TRANSCRIPTS}/h100/attention.jsonl")
    with Workbench(options) as bench:
        result = search(load_task("attention", device="cuda"), options, bench, tmp_path)
    assert (result.status, result.origin, result.model_added.share_right) == ("improved", "model", 1.0), result.reason
    assert result.model_added.speedup > 2


def test_a_wrong_kernel_to_start_from_is_bad_input(bench, tmp_path):
    mine = "import torch\nclass ModelNew(torch.nn.Module):\n    def forward(self, x):\n        return x[:, :4] + 0\n"
    task = load_task(TRANSCRIPTS / "topk_softmax.py", device="cpu")
    with pytest.raises(TaskError, match="--from cannot be a baseline"):
        search(task, Options(**QUICK), bench, tmp_path, own_kernel=mine)
