"""Where each kind of code runs."""

import threading
from functools import cached_property

from hotloop.sandbox import Pool, SandboxError, Worker, choose_runner
from hotloop.tools.judge.results import JudgeError, Sandbox

_ENTRY = "hotloop.tools.judge.worker.entry:handle"
_PRELOAD = ("hotloop.tools.judge.worker.preload",)


class Workers:
    """Two plain workers last from task to task: one for baselines and one for our compiler's kernels. Any other
    kernel gets a fresh worker, in the sandbox unless it is trusted.
    """

    def __init__(self, device: str, sandbox: Sandbox) -> None:
        self._device = device
        self._sandbox = sandbox
        self._plain = Pool(choose_runner("none", device), _ENTRY, device, warm=1, preload=_PRELOAD)
        self._pools = [self._plain]
        self._kept: dict[str, Worker] = {}
        self._closing: list[threading.Thread] = []

    @cached_property
    def _confined(self) -> Pool:
        """Only on first use: a run without a model needs no sandbox."""
        runner = choose_runner(self._sandbox, self._device)
        self._pools.append(Pool(runner, _ENTRY, self._device, warm=1, preload=_PRELOAD, share_caches=False))
        return self._pools[-1]

    def kept(self, role: str) -> Worker:
        if role not in self._kept or not self._kept[role].alive:
            self._kept[role] = self.fresh(trusted=True)
        return self._kept[role]

    def fresh(self, trusted: bool) -> Worker:
        try:
            return (self._plain if trusted else self._confined).take()
        except SandboxError as error:
            raise JudgeError(str(error)) from None

    def describe(self, trusted: bool) -> str:
        return (self._plain if trusted else self._confined).runner.name

    def settle(self) -> None:
        """Waits for workers that are starting or ending, since they would disturb a timing."""
        for pool in self._pools:
            pool.settle()
        while self._closing:
            self._closing.pop().join()

    def dismiss(self, worker: Worker, wait: bool) -> None:
        """A GPU context takes a while to go. Only a stranger's must be gone before the next kernel runs."""
        if wait or self._device == "cpu":
            worker.close()
            return
        self._closing.append(threading.Thread(target=worker.close))
        self._closing[-1].start()

    def close(self) -> None:
        while self._closing:
            self._closing.pop().join()
        for pool in self._pools:
            pool.close()
