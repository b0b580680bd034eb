"""A scripted model, with the real judge and sandbox."""

import shutil
from pathlib import Path

import pytest

from hotloop.agents.options import Options
from hotloop.agents.search import search
from hotloop.agents.workbench import Workbench
from hotloop.tasks import load_task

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


@pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap")
def test_a_model_repairs_its_kernel_for_a_task_that_the_compiler_cannot_trace(server, tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    file = tmp_path / "task.py"
    file.write_text(TASK)
    server.script = lambda request: server.says(
        ANSWER.format(task=str(file), factor=3 - ("was rejected" in str(request)))
    )
    options = Options(
        device="cpu",
        effort="quick",
        model="openai/gpt-4o",
        api_base=server.url,
        sandbox="bwrap",
        compile_baseline=False,
    )
    with Workbench(options) as bench:
        result = search(load_task(file, device="cpu"), options, bench, tmp_path / "run")

    assert (result.status, result.origin, len(server.requests)) == ("improved", "model", 5), result.reason
    assert "return (2 * x,)" in Path(result.kernel).read_text()
