"""The replay server: a worker that launches variants of one recorded kernel on memory that it shares with the judge.

It is never told what a launch should give.
"""

import functools
import time
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from pydantic import TypeAdapter

from hotloop.tools.judge.buffers.shared import Region, Slot
from hotloop.tools.judge.timing import clock
from hotloop.tools.judge.worker import interpreter
from hotloop.tools.replay.hooks import import_text
from hotloop.tools.replay.launches import decode
from hotloop.tools.replay.recording import Constant, Launch, View, Winner

Message = dict[str, Any]

_ARGUMENTS = TypeAdapter(dict[str, View | Constant])


class _Server:
    _region: Region
    _arguments: dict[str, Any]

    def attach(
        self, fds: Sequence[int], device: str, slots: list[Message], arguments: Message, launch: Message
    ) -> Message:
        self._launch, self._device = Launch(**launch), device
        if self._launch.interpreted:
            interpreter.switch_on()
        if hasattr(self, "_region"):
            del self._arguments
            self._region.close()
        self._region = Region(device, [Slot(**slot) for slot in slots], fds[0])
        self._arguments = decode(_ARGUMENTS.validate_python(arguments), self._region.tensors)
        return {}

    def compile(self, fds: Sequence[int], variant: Message) -> Message:
        self._bound(variant)(warmup=True)
        return {}

    def run(self, fds: Sequence[int], variant: Message) -> Message:
        self._bound(variant)(warmup=False)
        clock.settle(self._device)
        return {}

    def time(self, fds: Sequence[int], variant: Message) -> Message:
        launch = functools.partial(self._bound(variant), warmup=False)
        if not self._launch.interpreted:
            return {"us": clock.time_call(launch, self._device, drain=False).us}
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


def handle(message: Message, fds: Sequence[int]) -> Message:
    try:
        with torch.no_grad():
            return getattr(_server, message.pop("do"))(fds, **message)
    except Exception as error:  # a variant may raise anything
        causes = [each for each in (error, error.__cause__) if each]
        text = "".join(line for cause in causes for line in traceback.format_exception_only(cause))
        return {"error": text.strip()[-2000:], "lost": "cuda" in text.lower()}
