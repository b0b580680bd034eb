import pytest
import torch

import hotloop
from hotloop.evals.benchmarks import graph_race
from hotloop.tools.judge import Certificate, Judge


@pytest.mark.gpu
def test_a_long_call_gains_as_much_in_a_graph_as_before_the_judge(tmp_path):
    layer, x = torch.nn.Linear(4096, 4096).cuda(), torch.randn(1024, 4096, device="cuda")
    result = hotloop.optimize(layer, [x], effort="quick", memory="off", out=tmp_path / "run")
    with Judge("cuda") as judge:
        row = graph_race.race(Certificate.load(result.certificate), judge)
    assert row["speedup"] == pytest.approx(result.speedup_compile, rel=0.25)
    assert row["interval"][0] > 1
