"""The ranks of one run, each a worker process. If one raises, dies or hangs, all are ended and the error names it.

Under torchrun each launched process has one worker. Rank 0's leads: it passes orders to the others through torchrun's
store, as JSON that holds no code.
"""

import itertools
import json
import os
import re
import socket
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, as_completed, wait
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Self

import torch.distributed as dist
from pydantic_core import to_jsonable_python

from hotloop.sandbox import Pool, SandboxError, Worker, WorkerFault, choose_runner
from hotloop.tools.judge.timing.lock import DeviceLock
from hotloop.tools.overlap.messages import Joined, RankError, Seat, Setup, Survey
from hotloop.tools.target import Device

Order = dict[str, Any]
Reply = dict[str, Any]  # one of "answer" and the faults below

FAULTS = ("died", "hung", "error")  # the first explains the later ones: a rank's death makes its peers raise
START_S = 180.0  # more than the timeout, for the first order: imports, contexts and connections
GRACE_S = 2.0  # for a stuck rank to say where it is, and for the others' news to arrive
_PASSED_ON = ("NCCL_", "TORCH_NCCL_", "TORCH_DISTRIBUTED_", "GLOO_", "CUDA_", "CUBLAS", "UCX_", "FI_")


@dataclass(frozen=True)
class Torchrun:
    """This process's place, and the store that it shares with the others."""

    rank: int
    world_size: int
    local_rank: int
    local_size: int
    address: tuple[str, int]
    prefix: str
    store: dist.Store

    @classmethod
    def connect(cls, environment: Mapping[str, str]) -> Self | None:
        """None outside torchrun, and under it with one process."""
        if int(environment.get("WORLD_SIZE", 1)) < 2 or "MASTER_ADDR" not in environment:
            return None
        try:
            store, rank, world_size = next(dist.rendezvous("env://"))
        except (ValueError, RuntimeError) as error:
            raise RankError(f"WORLD_SIZE is set, but the ranks did not meet: {error}") from None
        prefix = f"hotloop/{environment.get('TORCHELASTIC_RESTART_COUNT', 0)}"
        local = int(environment.get("LOCAL_RANK", 0)), int(environment.get("LOCAL_WORLD_SIZE", 1))
        address = environment["MASTER_ADDR"], int(environment["MASTER_PORT"])
        return cls(rank, world_size, *local, address, prefix, dist.PrefixStore(prefix, store))

    def seat(self, device: Device) -> Seat:
        place = {name: getattr(self, name) for name in ("rank", "world_size", "local_rank", "local_size")}
        return _seat(device, **place, store_address=self.address, store_prefix=self.prefix)

    def receive(self, key: str, timeout_s: float, over: threading.Event | None = None) -> Any:
        """None if nothing came. It polls, since a blocking read would hold the connection against other threads."""
        started = time.monotonic()
        with suppress(dist.DistError):
            while not self.store.check([key]):
                waited_s = time.monotonic() - started
                if waited_s > timeout_s or (over and over.is_set()):
                    return None
                time.sleep(min(0.001 + waited_s / 10, 0.1))
            return json.loads(self.store.get(key))
        return None


class _Local:
    """A rank whose worker is this process's."""

    def __init__(self, seat: Seat, setup: Setup) -> None:
        self.seat, self.setup = seat, setup
        # On "cpu", since the rank picks its own GPU. The first dispatch mode of a process imports Dynamo.
        entry = "hotloop.tools.overlap.rank:handle"
        self._pool = Pool(choose_runner("none", "cpu"), entry, "cpu", warm=0, preload=["torch._dynamo"])
        self._worker: Worker | None = None

    def answer(self, step: int, order: Order) -> Reply:
        order = {**order, "stuck": f"stuck in step {step} at: "}
        try:
            if order["order"] == "join":
                order["arguments"] = {"seat": self._new_worker(step).model_dump()}
            elif order["order"] == "open":
                order["arguments"] = {"setup": self.setup.model_dump()}
            assert self._worker
            reply = self._worker.call(order, timeout_s=order["timeout_s"] + GRACE_S)
        except SandboxError as error:
            return {"died": str(error)}
        except WorkerFault as fault:
            silent = {"hung": "does not respond (it is stopped, or stuck in native code)"}
            reply = silent if fault.kind == "timeout" else {"died": f"{fault.reason}\n{_last_words(fault.log)}".strip()}
        assert self._worker
        if "answer" not in reply and (place := re.search(f"{order['stuck']}(.*)", self._worker.log)):
            return {"hung": f"is at `{place[1]}`"}
        return reply

    def close(self) -> None:
        self._pool.close()

    def _new_worker(self, step: int) -> Seat:
        if self._worker:
            self._worker.close()
        self._worker = self._pool.take()
        place = {"store_file": f"{self.seat.store_file}-{step}", "store_prefix": f"{self.seat.store_prefix}/{step}"}
        return self.seat.model_copy(update=place)


class _Remote:
    """A rank whose worker belongs to another of torchrun's processes."""

    def __init__(self, torchrun: Torchrun, rank: int) -> None:
        self._torchrun, self._rank = torchrun, rank
        self._over = threading.Event()
        self._next, self._idle = 0, True

    def answer(self, step: int, order: Order) -> Reply:
        self._next, self._idle = step + 1, False
        self._torchrun.store.set(f"order/{step}/{self._rank}", json.dumps(order))
        reply = self._torchrun.receive(f"reply/{step}/{self._rank}", order["timeout_s"] + 2 * GRACE_S, self._over)
        self._idle = reply is not None
        return reply or {"hung": "does not respond (its hotloop process is stopped or gone)"}

    def close(self) -> None:
        self._over.set()
        with suppress(dist.DistError):
            self._torchrun.store.set(f"order/{self._next}/{self._rank}", json.dumps({"order": "end"}))
        if self._idle:  # this process may hold the store, which must last until the order is read
            self._torchrun.receive(f"reply/{self._next}/{self._rank}", GRACE_S)


def follow(torchrun: Torchrun, device: Device, setup: Setup, timeout_s: float) -> None:
    """What every process but rank 0's does. The leader reports all errors but its own silence."""
    with closing(_Local(torchrun.seat(device), setup)) as local:
        for step in itertools.count():
            order = torchrun.receive(f"order/{step}/{torchrun.rank}", timeout_s + START_S)
            if order is None:
                raise RankError("rank 0's hotloop process is stopped or gone")
            reply = {} if order["order"] == "end" else local.answer(step, order)
            with suppress(dist.DistError):  # then the next order does not come either
                torchrun.store.set(f"reply/{step}/{torchrun.rank}", json.dumps(reply))
            if order["order"] == "end":
                return


class Team(AbstractContextManager["Team"]):
    """`timeout_s` bounds each order. With `setup.emulate`, one worker plays all the ranks."""

    def __init__(
        self, device: Device, world_size: int, setup: Setup, timeout_s: float, torchrun: Torchrun | None = None
    ) -> None:
        self.device, self.world_size, self.setup, self.timeout_s = device, world_size, setup, timeout_s
        self.joined: list[Joined] = []
        self._stack = ExitStack()
        self._steps = itertools.count()
        self._members: list[_Local | _Remote]
        if torchrun:
            remote = [_Remote(torchrun, rank) for rank in range(1, world_size)]
            self._members = [_Local(torchrun.seat(device), setup), *remote]
        else:
            count = 1 if setup.emulate else world_size
            folder = self._stack.enter_context(tempfile.TemporaryDirectory(prefix="hotloop-ranks-"))
            place = {"world_size": world_size, "local_size": count, "store_file": f"{folder}/store"}
            seats = [_seat(device, rank=n, local_rank=n, emulated=bool(setup.emulate), **place) for n in range(count)]
            self._members = [_Local(seat, setup) for seat in seats]
        self._threads = self._stack.enter_context(ThreadPoolExecutor(len(self._members)))
        self._locks: dict[str, DeviceLock] = {}
        for member in self._members:
            self._stack.callback(member.close)

    def start(self) -> None:
        """New processes, in place of any before."""
        answers = self._ask("starting", {"order": "join", "timeout_s": self.timeout_s + START_S})
        self.joined = [Joined(**answer) for answer in answers]
        for device_id in {each.device_id for each in self.joined if each.host == socket.gethostname()}:
            if device_id not in self._locks:
                self._locks[device_id] = self._stack.enter_context(closing(DeviceLock(device_id)))

    def open(self, setup: Setup | None = None) -> list[Survey]:
        """Loads the task. Another `setup` is for ranks that were all started here."""
        self.setup = setup or self.setup
        for member in self._members:
            if isinstance(member, _Local):
                member.setup = self.setup
        with self.alone():
            return [Survey(**answer) for answer in self.ask("loading the task", "open")]

    def ask(self, doing: str, order: str, **arguments: Any) -> list[Any]:
        """Each rank's answer. `doing` is for the error."""
        message = {"order": order, "arguments": to_jsonable_python(arguments), "timeout_s": self.timeout_s}
        return self._ask(doing, message)

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Keeps other hotloop processes off this machine's devices."""
        with ExitStack() as held:
            for device_id in sorted(self._locks):
                held.enter_context(self._locks[device_id].hold())
            yield

    @property
    def device_seconds(self) -> float:
        return max((lock.held_s for lock in self._locks.values()), default=0.0)

    def close(self) -> None:
        self._stack.close()

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _ask(self, doing: str, order: Order) -> list[Any]:
        step = next(self._steps)
        replies = [self._threads.submit(member.answer, step, order) for member in self._members]
        if all("answer" in reply.result() for reply in as_completed(replies)):
            return [reply.result()["answer"] for reply in replies]
        message = _diagnosis(replies, doing, order["timeout_s"])
        for member in self._members:
            member.close()
        raise RankError(message)


def _diagnosis(replies: list[Future[Reply]], doing: str, timeout_s: float) -> str:
    hung = any(reply.done() and "hung" in reply.result() for reply in replies)
    wait(replies, 2 * GRACE_S if hung else GRACE_S)
    faults: dict[str, dict[int, str]] = {kind: {} for kind in FAULTS}
    for rank, reply in enumerate(replies):
        for kind in faults.keys() & (reply.result() if reply.done() else {}):
            faults[kind][rank] = reply.result()[kind]
    died, stuck, errors = faults.values()
    if died:
        return f"rank {min(died)} died while {doing}: {died[min(died)]}"
    if stuck:
        places = "; ".join(f"{_ranks(stuck, place)} {place}" for place in dict.fromkeys(stuck.values()))
        return f"no answer within {timeout_s:g} s while {doing}: {places}. If the task is only slow, raise --timeout"
    first = errors[min(errors)]
    if len(errors) == len(replies) and set(errors.values()) == {first} and not first.startswith("it raised"):
        return first  # bad input, which is no rank's doing
    return f"{_ranks(errors, first)} failed while {doing}: {first}"


def _ranks(texts: dict[int, str], text: str) -> str:
    return "rank " + ", ".join(str(rank) for rank, other in texts.items() if other == text)


def _last_words(log: str) -> str:
    """Of the stack that a crash prints, only the user's frames."""
    noise = re.compile(r'\s*$|Extension modules|(Current t|T)hread 0x|  File "(?!<task )|  <no Python frame>')
    return "\n".join([line for line in log.splitlines() if not noise.match(line)][-12:])


def _seat(device: Device, **place: Any) -> Seat:
    environment = {name: value for name, value in os.environ.items() if name.startswith(_PASSED_ON)}
    environment |= {name.upper(): str(place[name]) for name in ("rank", "world_size", "local_rank")}
    if place["local_size"] == place["world_size"]:
        environment = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"} | environment
    return Seat(device=device, folder=os.getcwd(), environment=environment, **place)
