"""A process that pays for imports once, then forks a monitor for each worker. It never sees a task or a candidate.

A monitor stays outside its worker's sandbox. It starts the worker, holds it to its limits, and ends all it started.
"""

import gc
import importlib
import os
import resource
import select
import shutil
import signal
import socket
import sys
import tempfile
import time
import traceback
from contextlib import ExitStack, suppress
from dataclasses import asdict
from pathlib import Path
from typing import NoReturn

from hotloop.sandbox import environment, linux, mounts, wire
from hotloop.sandbox.jail import Jail
from hotloop.sandbox.process_tree import ProcessTree, Usage
from hotloop.sandbox.runner import GIB, MIB, Ending, Limits, ending_of
from hotloop.sandbox.serve import serve

FASTEST_GROWTH = 16 * GIB  # bytes a second. Far from its cap a worker is looked at seldom, to leave timings alone.
MAX_FILES = 100_000  # an empty file takes no room in a tmpfs, but a kilobyte of the kernel's memory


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
            gc.disable()
            with suppress(Exception):  # the worker tries again, and reports the error
                importlib.import_module(name)
            gc.freeze()  # a collection in a fork would copy every page that holds an object
            gc.enable()


def _fork_monitor(line: socket.socket, order: wire.Message, fds: list[int], temporary: str) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel reaps monitors
    if os.fork() == 0:
        try:
            line.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            channel, host, output = fds
            os.dup2(output, 2)
            _monitor(order, channel, socket.socket(fileno=host), output, temporary)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(0)
    for fd in fds:
        os.close(fd)


def _monitor(order: wire.Message, channel: int, host: socket.socket, output: int, temporary: str) -> None:
    try:
        wire.send(host, {})
    except ConnectionError:
        return
    limits = Limits(**order["limits"])
    linux.adopt_orphans()
    tree = ProcessTree()
    with ExitStack() as cleanup:
        jail, folder = None, mounts.FOLDER
        if not order["bwrap"]:
            folder = tempfile.mkdtemp(prefix="hotloop-worker-", dir=temporary)
            cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
        cleanup.callback(tree.end)
        if order["bwrap"]:
            jail = Jail(order["bwrap"])
        worker = os.fork()
        if worker == 0:
            _become_worker(order, limits, jail, folder, channel, output)
        os.close(channel)
        ending = _watch(worker, tree, host, limits, jail)
    with suppress(ConnectionError):
        wire.send(host, asdict(ending))


def _become_worker(
    order: wire.Message, limits: Limits, jail: Jail | None, folder: str, channel: int, output: int
) -> NoReturn:
    try:
        os.setsid()
        with suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("1000")  # if memory runs out between two looks, we go first
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if jail:
            jail.enter(limits)
        linux.die_with_parent()
        linux.close_all_but({0, 1, 2, channel, output})
        os.chdir(folder)
        os.environ.update(environment.private(folder) | order["caches"])
        tempfile.tempdir = None
        serve(socket.socket(fileno=channel), output, order["entry"], order["device"], order["preload"])
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _watch(worker: int, tree: ProcessTree, host: socket.socket, limits: Limits, jail: Jail | None) -> Ending:
    deadline = float("inf")
    while time.monotonic() < deadline:
        ended, status = os.waitpid(worker, os.WNOHANG)
        if ended:
            return ending_of(os.waitstatus_to_exitcode(status))
        usage = tree.usage(limits.memory_bytes)
        if ending := _excess(usage, limits, jail):
            return ending
        pause_s = min(max((limits.memory_bytes - usage.memory_bytes) / FASTEST_GROWTH, 0.02), 0.5)
        if deadline < float("inf"):
            time.sleep(0.005)
        elif select.select([host], [], [], pause_s)[0]:
            deadline = time.monotonic() + _grace_s(host)
    return Ending("killed", "the worker closed its channel and was stopped")


def _grace_s(host: socket.socket) -> float:
    try:
        return wire.receive(host)[0]["grace_s"]
    except (EOFError, ConnectionError):
        return 0.0


def _excess(usage: Usage, limits: Limits, jail: Jail | None) -> Ending | None:
    if usage.memory_bytes > limits.memory_bytes:
        return Ending("memory", f"the worker used more than {limits.memory_bytes // MIB} MiB of memory")
    if usage.threads > limits.processes + (Jail.PROCESSES if jail else 0):
        return Ending("killed", f"the worker ran more than {limits.processes} processes and threads")
    if jail and jail.files() > MAX_FILES:
        return Ending("killed", f"the worker made more than {MAX_FILES} files")
    return None
