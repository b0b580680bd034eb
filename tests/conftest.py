import gc
import os

import pytest

# Two processes share two cores. By default an OpenMP thread that waits would spin for milliseconds.
os.environ.setdefault("GOMP_SPINCOUNT", "3000")
# With torch loaded a full collection takes half a second, and the default's take an eighth of all time.
gc.set_threshold(50_000, 20, 20)

# What a machine's processor decides, which .ci/run cannot install.
EXPECTED_SKIPS = ("the replies were written for AVX-512",)


def pytest_addoption(parser):
    parser.addoption("--strict-skips", action="store_true", help="fail a test that skips, unless it is marked gpu")


@pytest.fixture(scope="session", autouse=True)
def scratch_home(tmp_path_factory):
    """No test reads or writes the memory and caches of whoever runs it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOTLOOP_HOME", str(tmp_path_factory.mktemp("home")))
        yield


@pytest.fixture(scope="module", autouse=True)
def small_heap():
    """`gc.collect()`, which the judge and the Trainer call, would walk all that earlier modules have left."""
    gc.freeze()
    yield
    gc.collect()
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()  # or Triton's bindings report leaks at exit


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _held_to_no_skip((yield), item)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _held_to_no_skip((yield), collector)


def _held_to_no_skip(report, node):
    skipped = report.skipped and not hasattr(report, "wasxfail")
    if skipped and node.config.getoption("--strict-skips") and not node.get_closest_marker("gpu"):
        reason = report.longrepr[2]
        if not reason.endswith(EXPECTED_SKIPS):
            report.outcome, report.longrepr = "failed", f"CI does not expect this skip. {reason}"
    return report
