import json
import sys
from pathlib import Path

import pytest
import torch

from hotloop import backend

pytestmark = pytest.mark.gpu


def test_record_remix_and_replay_on_a_gpu(tmp_path, hotloop):
    text = Path(__file__).with_name("recorded_program.py").read_text()
    text = text.replace('os.environ["TRITON_INTERPRET"] = "1"', "").replace("rand(500, ", "rand(50000, ")
    for call in ("torch.rand(50000, 512)", "torch.rand(50000, 520)", "torch.rand(2, 101)"):
        text = text.replace(call, call.replace(")", ", device='cuda')"))
    (program := tmp_path / "app.py").write_text(text.replace("101", "10_000_001"))
    folder, command = tmp_path / "rec", ("--", sys.executable, program)

    recorded = hotloop("record", "--out", folder, *command)
    assert recorded.returncode == 0, recorded.stderr
    remixed = hotloop("remix", folder, "--effort", "quick", "--json")
    outcomes = {each["name"]: each for each in json.loads(remixed.stdout)["outcomes"]}
    assert outcomes["accumulate"]["status"] == "improved", outcomes
    assert outcomes["accumulate"]["speedup"] > 1.5 and not outcomes["accumulate"]["provisional"]
    replayed = hotloop("replay", folder, "--runs", 0, "--json", *command)
    assert outcomes["accumulate"]["key"] in json.loads(replayed.stdout)["used"]
    numbers = [[float(word) for word in text.split()[-3:]] for text in (replayed.stderr, recorded.stdout)]
    assert numbers[0] == pytest.approx(numbers[1], rel=1e-4)


class Layer(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x).tanh()


@torch.no_grad()
def test_the_backend_finds_a_kernel_on_a_gpu(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    layer, x = Layer(4096, 4096).cuda(), torch.randn(1024, 4096, device="cuda")
    compiled = torch.compile(layer, backend=backend.backend, options={"search": True, "effort": "quick"})
    with caplog.at_level("INFO", "hotloop"):
        torch.testing.assert_close(compiled(x), layer(x), atol=2e-5, rtol=0)
    assert "1 kernels stand in for 2 of the graph's 2 nodes" in caplog.text
