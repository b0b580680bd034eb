"""A process that pays for imports once, then forks a monitor for each worker. It never sees a task or a candidate."""

import gc
import importlib
import os
import shutil
import signal
import socket
import sys
import tempfile
import traceback
from contextlib import suppress

from hotloop.sandbox import environment, wire
from hotloop.sandbox.monitor import monitor


def main() -> None:
    line = socket.socket(fileno=os.dup(0))
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    temporary = tempfile.gettempdir()
    scratch = tempfile.mkdtemp(prefix="hotloop-zygote-")
    os.environ.update(environment.private(scratch))
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # else torch.cuda.is_available() spoils CUDA for every fork
    with suppress(EOFError, ConnectionError):
        while True:
            order, fds = wire.receive(line)
            _preload(order)
            _fork_monitor(line, order, fds, temporary)
    shutil.rmtree(scratch, ignore_errors=True)
    os._exit(0)


def _preload(order: wire.Message) -> None:
    torch = ["torch"] if order["device"].startswith("cuda") else []
    for name in [*torch, *order["preload"], order["entry"].partition(":")[0]]:
        if name not in sys.modules:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # an import may run a program and want its status
            with suppress(Exception):  # the worker tries again, and reports the error
                importlib.import_module(name)
            gc.freeze()  # a collection in a fork would copy every page that holds an object


def _fork_monitor(line: socket.socket, order: wire.Message, fds: list[int], temporary: str) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel reaps monitors
    if os.fork() == 0:
        try:
            line.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            channel, host, output = fds
            os.dup2(output, 2)
            monitor(order, channel, socket.socket(fileno=host), output, temporary)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(0)
    for fd in fds:
        os.close(fd)
