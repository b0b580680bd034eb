from pathlib import Path

import pytest

from hotloop.tools.overlap.judge import OverlapJudge
from hotloop.tools.overlap.messages import Setup
from hotloop.tools.overlap.team import Team

LAYERS = Path(__file__).with_name("layers.py")


@pytest.fixture(scope="session")
def layer():
    return lambda name, **more: Setup(task=f"{LAYERS}:{name}", **more)


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def judging(request):
    """Opens a task on two real ranks: gloo on loopback, or NCCL, on one GPU if there is no second."""
    with Team(request.param, 2, Setup(task="matmul_all_reduce"), timeout_s=300) as team:
        team.start()
        yield lambda setup: OverlapJudge(team, team.open(setup))
