import tempfile

import pytest
import torch
from judge.corpus.tasks import OPS

from hotloop.sandbox import SandboxError, choose_runner
from hotloop.tools.judge import Judge


class Courtroom:
    """One judge for each device, with the last trial left open for the next test of the same op."""

    def __init__(self, sandbox, folder):
        self.folder = folder
        self.sandbox = sandbox
        self.judges = {}
        self.key = self.open = None

    def judge(self, device="cpu"):
        self.adjourn()
        if device not in self.judges:
            with pytest.MonkeyPatch.context() as patch:
                if device == "cpu":  # so that tests do not queue behind a real run
                    patch.setattr(tempfile, "tempdir", str(self.folder))
                self.judges[device] = Judge(device, self.sandbox)
        return self.judges[device]

    def trial(self, op, device="cpu", **terms):
        if self.key != (op, device, terms):
            task = OPS[op].task(op) if isinstance(op, str) else op.task()
            self.open = self.judge(device).open(task, **{"compiled": False, **terms})
            self.key = (op, device, terms)
        return self.open

    def adjourn(self):
        if self.open:
            self.open.close()
        self.key = self.open = None


@pytest.fixture(scope="session")
def sandbox():
    try:
        return choose_runner("auto", "cpu").name
    except SandboxError:
        return "none"


@pytest.fixture(scope="module")
def court(sandbox, tmp_path_factory):
    room = Courtroom(sandbox, tmp_path_factory.mktemp("locks"))
    yield room
    room.adjourn()
    for judge in room.judges.values():
        judge.close()


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """On a busy machine, OpenMP's threads spend milliseconds waiting for each other in every small op."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMP_NUM_THREADS", "1")
        yield
    torch.set_num_threads(threads)
