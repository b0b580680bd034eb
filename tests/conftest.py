import pytest


@pytest.fixture(scope="session", autouse=True)
def scratch_home(tmp_path_factory):
    """No test reads or writes the memory and caches of whoever runs it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOTLOOP_HOME", str(tmp_path_factory.mktemp("home")))
        yield


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")
