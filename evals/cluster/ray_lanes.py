"""Joins a running Ray cluster, and runs a batch's lanes on its nodes.

A lost node costs only the work in flight there, which starts again elsewhere.
"""

import logging
import math
import os
import queue
import re
import socket
import tempfile
import time
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

from hotloop.agents.critic.record import record_path
from hotloop.agents.search.lanes import POLL_S, START_S, compile_workers
from hotloop.agents.search.result import Result
from hotloop.evals.batch import snapshots
from hotloop.evals.batch.dispatch import Dispatcher, Work, affordable_lanes
from hotloop.evals.batch.jobs import Job
from hotloop.evals.cluster.remote_lane import Delivery, RemoteLane, order_for, unpack
from hotloop.memory.store import Memory, memory_path
from hotloop.tasks import TaskError
from hotloop.tools.target import Device

CONNECT_S = 10.0

# Ray reads these as it is imported. Without the second, a driver finds its own address by opening a socket towards a
# public DNS server; with it, the driver takes the address of the node that it runs on.
QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}

SURVEY_S = 2.0  # between looks for nodes that came or went
PATIENCE_S = 60.0  # a lane that takes longer to start may be waiting for another job's GPU, so others are asked too
CLOSE_S = 10.0
MOST_LOSSES = 3  # of one job, and of one node's lanes in a row


@dataclass(frozen=True)
class Node:
    id: str
    name: str
    cores: int
    devices: int


@contextmanager
def joined(address: str, device: Device | None) -> Iterator[Device]:
    """Joins a running cluster, and never starts one. Yields the device: cuda, by default, if the cluster has a GPU."""
    parts = re.fullmatch(r"\[?([\w.:-]+?)\]?:(\d{1,5})", address)
    if address != "auto" and not (parts and int(parts[2]) < 65536):
        raise TaskError(f"--ray is {address!r}: write auto, or the head's HOST:PORT")
    os.environ.update(QUIET)
    try:
        import ray
    except ImportError:
        raise TaskError("--ray needs Ray: pip install 'hotloop[ray]'") from None
    if address == "auto" and os.environ.get("RAY_ADDRESS") == "local":
        raise TaskError("RAY_ADDRESS is 'local', which would start a cluster: start one with `ray start`")
    ours = not ray.is_initialized()
    try:
        if parts:  # Ray itself retries a wrong address for many minutes
            socket.create_connection((parts[1], int(parts[2])), CONNECT_S).close()
        if ours:
            ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
    except (OSError, RuntimeError) as error:
        advice = "Start one with `ray start`, and run hotloop on one of its nodes"
        raise TaskError(f"cannot join a Ray cluster at {address}: {str(error).rstrip('. ')}. {advice}") from None
    try:
        device = device or ("cuda" if live_nodes("cuda") else "cpu")
        if not live_nodes(device):
            raise TaskError(f"no node of the Ray cluster has a {'GPU' if device == 'cuda' else 'CPU core'} to give")
        yield device
    finally:
        if ours:
            ray.shutdown()


def live_nodes(device: Device | None) -> list[Node]:
    import ray

    nodes = []
    for row in ray.nodes():
        cores, gpus = (int(row["Resources"].get(kind, 0)) for kind in ("CPU", "GPU"))
        if row["Alive"] and (devices := gpus if device == "cuda" else min(cores, 1)):
            nodes.append(Node(row["NodeID"], f"{row['NodeManagerAddress']}-{row['NodeID'][:6]}", cores, devices))
    return nodes


@dataclass(eq=False)
class _Slot:
    """One lane on a node."""

    node: Node
    actor: Any
    ready: bool = False
    job: Job | None = None
    since: float = field(default_factory=time.monotonic)


class ClusterDispatcher(Dispatcher):
    """Each step costs the same however many lanes there are, but for the survey."""

    lane_class = RemoteLane

    def __init__(self, work: Work, lanes_per_gpu: int | None) -> None:
        import ray

        nodes = live_nodes(work.options.device)
        affordable = min(affordable_lanes(node.cores, node.devices) for node in nodes)
        lanes = 1 if work.options.device == "cpu" else lanes_per_gpu or affordable
        super().__init__(work, sum(node.devices for node in nodes), lanes)
        self._actors: Any = ray.remote(self.lane_class)
        self._version = metadata.version("hotloop")
        self._slots: set[_Slot] = set()
        self._answers: queue.SimpleQueue[tuple[_Slot, Future[Any]]] = queue.SimpleQueue()
        self._closing: list[Any] = []
        self._job_losses: Counter[Job] = Counter()
        self._node_losses: Counter[str] = Counter()
        self._memory: Memory | None = None

    def _drain(self, jobs: Sequence[Job], lanes_per_device: int) -> Iterator[tuple[Job, Result]]:
        if not jobs:
            return
        # Ray fills one GPU before it takes the next, so a short batch must ask for larger parts of each.
        lanes_per_device = min(lanes_per_device, math.ceil(len(jobs) / self.devices))
        work, waiting, memory = self.work, deque(jobs), self._snapshot()
        busy: set[_Slot] = set()
        stopping, next_survey = False, 0.0
        try:
            while waiting or busy:
                if work.interrupt.is_set() and not stopping:
                    stopping = True
                    for slot in busy:
                        slot.actor.interrupt.remote()
                if stopping or work.share(len(waiting), 1) is None:
                    waiting.clear()
                if time.monotonic() >= next_survey:
                    self._survey(len(waiting), lanes_per_device, memory)
                    next_survey = time.monotonic() + SURVEY_S
                try:
                    slot, answer = self._answers.get(timeout=POLL_S)
                except queue.Empty:
                    continue
                if slot not in self._slots:
                    continue  # it was given up, and its job is another's by now
                job, slot.job = slot.job, None
                busy.discard(slot)
                result = self._hear(slot, job, answer, waiting)
                if slot in self._slots and not stopping:
                    yield from self._feed(slot, waiting, len(busy))
                if slot.job:
                    busy.add(slot)
                if job and result and not (stopping and result.stop_reason == "crash"):
                    yield job, result.model_copy(update={"task": job.name})
        finally:
            self._close()

    def _snapshot(self) -> Any:
        """Each lane gets its own copy of memory as it is now. Only this process writes to the store itself."""
        import ray

        if (path := memory_path(self.work.options.memory)) is None:
            return None
        self._memory = Memory(path)
        return ray.put(snapshots.take(path))

    def _survey(self, waiting: int, lanes_per_device: int, memory: Any) -> None:
        """Ends lanes that are long overdue, and opens as many as the waiting jobs need and the nodes can hold."""
        import ray

        now = time.monotonic()
        for slot in self._slots:
            if slot.job and now - slot.since > self.work.task_timeout_s + 2 * START_S:
                ray.kill(slot.actor)
        if not waiting:
            return
        nodes = [node for node in live_nodes(self.work.options.device) if self._node_losses[node.id] < MOST_LOSSES]
        if not nodes and not self._slots:
            causes = "".join(f"\n{warning}" for warning in self.warnings[-3:])
            raise TaskError(f"no node of the Ray cluster can take a task. The same command resumes.{causes}")
        taken = Counter(slot.node.id for slot in self._slots)
        free = [
            (number // node.devices, node)
            for node in nodes
            for number in range(taken[node.id], node.devices * lanes_per_device)
        ]
        starting = sum(not slot.ready and now - slot.since < PATIENCE_S for slot in self._slots)
        for _, node in sorted(free, key=lambda place: place[0])[: max(0, waiting - starting)]:
            self._open(node, lanes_per_device, memory)

    def _open(self, node: Node, lanes_per_device: int, memory: Any) -> None:
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        work, lanes = self.work, node.devices * lanes_per_device
        gpu_share = math.floor(1e4 / lanes_per_device) / 1e4  # Ray counts in ten-thousandths
        placed = self._actors.options(
            num_cpus=node.cores // lanes,
            num_gpus=gpu_share if work.options.device == "cuda" else 0,
            max_concurrency=2,  # so that `interrupt` and `close` reach a lane at work
            scheduling_strategy=NodeAffinitySchedulingStrategy(node.id, soft=False),
        )
        slot = _Slot(node, placed.remote(work.options, work.agent, compile_workers(node.cores or 1, lanes), memory))
        self._slots.add(slot)
        self._expect(slot, slot.actor.start.remote(self._version))

    def _feed(self, slot: _Slot, waiting: deque[Job], busy: int) -> Iterator[tuple[Job, Result]]:
        """Gives a lane its next job, or its device back to the cluster. Yields the jobs that cannot even be read."""
        work = self.work
        while waiting and (options := work.share(len(waiting) + busy, len(self._slots))):
            job = waiting.popleft()
            try:
                order = order_for(job, options, work.task_timeout_s, self._folder(job), self._log(slot))
            except TaskError as error:
                yield job, Result(task=job.name, status="failed", reason=str(error), stop_reason="bad_input")
                continue
            slot.job, slot.since = job, time.monotonic()
            self._expect(slot, slot.actor.run.remote(order))
            return
        self._release(slot)

    def _hear(self, slot: _Slot, job: Job | None, answer: Future[Any], waiting: deque[Job]) -> Result | None:
        from ray.exceptions import RayError

        try:
            delivery = answer.result()
        except RayError as error:
            return self._lose(slot, job, getattr(error, "cause", error), waiting)
        slot.ready = True
        if job is None:
            return None
        self._node_losses.pop(slot.node.id, None)
        self._keep(delivery, job, slot)
        return delivery.result

    def _keep(self, delivery: Delivery, job: Job, slot: _Slot) -> None:
        unpack(delivery.folder, self._folder(job))
        self._log(slot).parent.mkdir(exist_ok=True)
        with self._log(slot).open("ab") as log:
            log.write(delivery.log)
        if self._memory and delivery.memory:
            with tempfile.TemporaryDirectory() as scratch:
                Path(scratch, "rows").write_bytes(delivery.memory)
                self._memory.merge(Path(scratch, "rows"))
        if self._memory and delivery.forecasts:
            with record_path(self._memory.path).open("ab", buffering=0) as record:
                record.write(delivery.forecasts)

    def _lose(self, slot: _Slot, job: Job | None, error: BaseException, waiting: deque[Job]) -> Result | None:
        """A lane that cannot start will not do better next time. One that vanished may have lost its machine."""
        self._release(slot)
        cause = " ".join(str(error).split())[-400:]
        self._node_losses[slot.node.id] += MOST_LOSSES if isinstance(error, TaskError) else 1
        warning = f"node {slot.node.name} " + (f"lost {job.name}" if job else "started no lane") + f": {cause}"
        if warning not in self.warnings:
            self.warnings.append(warning)
        if job is None:
            return None
        self._job_losses[job] += 1
        if self._job_losses[job] < MOST_LOSSES:
            waiting.append(job)
            return None
        reason = f"the task was lost with its worker {MOST_LOSSES} times: {cause}"
        return Result(task=job.name, status="failed", reason=reason, stop_reason="crash")

    def _expect(self, slot: _Slot, reference: Any) -> None:
        reference.future().add_done_callback(lambda answer: self._answers.put((slot, answer)))

    def _release(self, slot: _Slot) -> None:
        """Ray ends an actor, and frees its device, once its last call is over and nobody holds its handle."""
        self._slots.discard(slot)
        self._closing.append(slot.actor.close.remote())
        slot.actor = None

    def _close(self) -> None:
        import ray

        actors = [slot.actor for slot in self._slots]
        for slot in list(self._slots):
            self._release(slot)
        ray.wait(self._closing, num_returns=len(self._closing), timeout=CLOSE_S)
        self._closing.clear()
        for actor in actors:  # some may still be waiting for a device
            ray.kill(actor)

    def _folder(self, job: Job) -> Path:
        return self.work.folder / "tasks" / job.key

    def _log(self, slot: _Slot) -> Path:
        return self.work.folder / "logs" / f"{slot.node.name}.log"
