"""What runs inside: a worker's loop, and the first process of a container."""

import faulthandler
import importlib
import os
import select
import socket
import sys
import traceback
from pathlib import Path
from typing import NoReturn

from hotloop.sandbox import linux, wire


def serve(channel: socket.socket, log: int, entry: str, device: str, preload: list[str]) -> NoReturn:
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.close(log)
    faulthandler.enable()
    status = 0
    try:
        _answer_calls(channel, entry, device, preload)
    except BaseException:
        traceback.print_exc()
        status = 1
    finally:
        os._exit(status)


def _answer_calls(channel: socket.socket, entry: str, device: str, preload: list[str]) -> None:
    module, _, name = entry.partition(":")
    for other in preload:
        importlib.import_module(other)
    function = getattr(importlib.import_module(module), name)
    if device.startswith("cuda"):
        _open_context(device)
    wire.send(channel, {"folder": os.getcwd()})
    while True:
        try:
            request, fds = wire.receive(channel)
        except (EOFError, ConnectionError):
            return
        if "put" in request:
            Path(request["put"]).write_text(request["text"], encoding="utf-8")
            wire.send(channel, {})
        else:
            wire.send(channel, function(request["call"], fds))


def _open_context(device: str) -> None:
    """Pay for the CUDA context ahead of need. Without a GPU this raises, so nothing falls back to the CPU."""
    import torch

    torch.cuda.set_device(torch.device(device).index or 0)
    torch.zeros(1, device=device)
    torch.cuda.synchronize()


def supervise(address: str) -> int:
    """The first process of a container. It ends, and takes all others along, when the worker or the host is gone."""
    lifeline = socket.socket(socket.AF_UNIX)
    lifeline.connect(address)
    order, (channel, output) = wire.receive(lifeline)
    worker = os.fork()
    if worker == 0:
        lifeline.close()
        serve(socket.socket(fileno=channel), output, order["entry"], order["device"], order["preload"])
    linux.refuse_debuggers()
    os.close(channel)
    while not select.select([lifeline], [], [], 0.05)[0]:
        ended, status = os.waitpid(-1, os.WNOHANG)
        if ended == worker:
            code = os.waitstatus_to_exitcode(status)
            return code if code >= 0 else 128 - code
    return 0


if __name__ == "__main__":
    sys.exit(supervise(sys.argv[1]))
