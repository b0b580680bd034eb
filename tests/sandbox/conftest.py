import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from hotloop.sandbox import Limits, Pool, SandboxError, choose_runner


@pytest.fixture(autouse=True)
def deeds_and_no_docker(monkeypatch, tmp_path):
    """No test may reach the Docker daemon of whoever runs it."""
    monkeypatch.syspath_prepend(Path(__file__).parent)
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/absent.sock")


@pytest.fixture(scope="session")
def runners():
    return {}


@pytest.fixture
def open_pool(runners):
    def open_pool(kind, device="cpu", warm=0, share_caches=True, **limits):
        if (kind, device) not in runners:
            try:
                runners[kind, device] = choose_runner(kind, device)
            except SandboxError as error:
                pytest.skip(str(error))
        pool = Pool(
            runners[kind, device], "sandbox_deeds:do", device, Limits(**limits), warm, share_caches=share_caches
        )
        return pools.enter_context(pool)

    with ExitStack() as pools:
        yield open_pool


@pytest.fixture
def eventually():
    def eventually(condition, timeout_s=30):
        deadline = time.monotonic() + timeout_s
        while not (held := condition()) and time.monotonic() < deadline:  # a second look could miss a forking process
            time.sleep(0.02)
        return held

    return eventually
