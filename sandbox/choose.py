"""Picks a runner that works on this machine."""

from collections.abc import Callable

from hotloop.sandbox.container import DockerRunner
from hotloop.sandbox.limits import SandboxError, WorkerFault
from hotloop.sandbox.local import BubblewrapRunner, PlainRunner
from hotloop.sandbox.pool import Pool
from hotloop.sandbox.runner import Runner
from hotloop.sandbox.worker import without_frames

# Bubblewrap comes first: its workers fork in milliseconds, and run the very torch that timed the baselines.
CONFINED: dict[str, Callable[[], Runner]] = {"bwrap": BubblewrapRunner, "docker": DockerRunner}


def choose_runner(kind: str, device: str) -> Runner:
    """The runner named, or for "auto" the first confined one in which a known-good kernel runs on the device."""
    if kind == "none":
        return PlainRunner()
    if kind != "auto" and kind not in CONFINED:
        raise SandboxError(f"there is no sandbox {kind!r}; choose auto, bwrap, docker or none")
    problems = []
    for name in CONFINED if kind == "auto" else [kind]:
        try:
            return _proven(CONFINED[name](), device)
        except (SandboxError, WorkerFault) as error:
            problems.append(f"{name}: {without_frames(str(error))}")
    advice = "Pass --sandbox none only for code that you trust."
    raise SandboxError("\n".join([f"no sandbox runs a kernel on {device}", *problems, advice]))


def _proven(runner: Runner, device: str) -> Runner:
    with Pool(runner, "hotloop.sandbox.probe:run", device, warm=0) as pool:
        reply = pool.call({"device": device}, timeout_s=120)
    if reply != {"answer": 42}:
        raise SandboxError(f"a known-good kernel gave {reply}")
    return runner
