"""The replay server: a worker that launches variants of one recorded kernel on memory that it shares with the judge.

It is never told what a launch should give.
"""

import functools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from pydantic import TypeAdapter

from hotloop.tools.judge.buffers.shared import Arena, Slot
from hotloop.tools.judge.timing import clock
from hotloop.tools.judge.worker import interpreter
from hotloop.tools.judge.worker.entry import answer
from hotloop.tools.replay.hooks import import_text
from hotloop.tools.replay.launches import decode
from hotloop.tools.replay.recording import Constant, RecordedLaunch, View, Winner

Message = dict[str, Any]

_ARGUMENTS = TypeAdapter(dict[str, View | Constant])


class _Server:
    _arena: Arena
    _arguments: dict[str, Any]
    device = "cpu"

    def attach(self, fd: int, device: str, slots: list[Message], arguments: Message, launch: Message) -> None:
        self._launch, self.device = RecordedLaunch(**launch), device
        if self._launch.interpreted:
            interpreter.switch_on()
        if hasattr(self, "_arena"):
            del self._arguments
            self._arena.close()
        self._arena = Arena(device, [Slot(**slot) for slot in slots], fd)
        self._arguments = decode(_ARGUMENTS.validate_python(arguments), self._arena.tensors)

    def compile(self, variant: Message) -> None:
        self._bound(variant)(warmup=True)

    def run(self, variant: Message) -> None:
        self._bound(variant)(warmup=False)

    def time(self, variant: Message) -> Message:
        launch = functools.partial(self._bound(variant), warmup=False)
        if not self._launch.interpreted:
            return {"us": clock.time_call(launch, self.device, drain=False).us}
        began = time.thread_time()  # all of it is this thread's Python, whatever else the machine does
        launch()
        return {"us": (time.thread_time() - began) * 1e6}

    def _bound(self, fields: Message) -> Callable[..., Any]:
        variant = Winner(**fields)
        kernel = getattr(import_text(variant.kernel, Path.cwd()), self._launch.entry)
        return functools.partial(
            kernel.run, grid=variant.grid, **(self._arguments | self._launch.options | variant.overrides)
        )


_server = _Server()


@torch.no_grad()
def handle(message: Message, fds: list[int]) -> Message:
    return answer(_server, message, fds)
