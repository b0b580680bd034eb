"""The judge's end of one worker. Its answers are claims, and are parsed as such."""

import hashlib
import time
from collections.abc import Sequence
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from hotloop.sandbox import Worker, WorkerFault
from hotloop.tools.judge.buffers.shared import Region
from hotloop.tools.judge.results import Outcome, Rejected
from hotloop.tools.judge.worker.messages import Failed, Setup

Answer = TypeVar("Answer", bound=BaseModel)

_FAULTS: dict[str, Outcome] = {"timeout": "timeout", "memory": "memory"}


class Remote:
    def __init__(self, worker: Worker, outputs: str, timeout_s: float) -> None:
        self.worker = worker
        self.outputs = outputs  # the name of the one region of results that it may see
        self.timeout_s = timeout_s
        self.attached: set[str] = set()
        self.cached_bytes = 0
        self.graph: tuple[str, str] | None = None  # the variant that it holds as a CUDA graph, and for which weights
        self.wall_us = 0.0  # of the last call, by the judge's clock

    def replace(self, worker: Worker) -> None:
        self.worker, self.attached, self.cached_bytes, self.graph = worker, set(), 0, None

    def open(self, setup: Setup, source: str | None = None) -> None:
        self.graph = None
        if source is not None:
            name = f"kernel_{hashlib.sha256(source.encode()).hexdigest()[:12]}.py"
            try:
                setup = setup.model_copy(update={"path": self.worker.put(name, source)})
            except WorkerFault as fault:
                raise Rejected("crash", str(fault)) from None
        self.tell("open", **setup.model_dump())

    def attach(self, role: str, region: Region) -> None:
        if role not in self.attached:
            self.tell("attach", [region.fd], role=role, slots=[slot.model_dump() for slot in region.slots])
            self.attached.add(role)

    def release(self, regions: bool) -> None:
        """A worker that cannot let go of its memory is ended."""
        if self.worker.alive and (self.cached_bytes or (regions and self.attached)):
            try:
                self.tell("release", regions=regions)
            except Rejected:
                self.worker.close()
        self.cached_bytes = 0
        if regions:
            self.attached.clear()
            self.graph = None

    def ask(self, answer: type[Answer], operation: str, /, **arguments: Any) -> Answer:
        return self._parse(answer, self.tell(operation, **arguments))

    def tell(self, operation: str, fds: Sequence[int] = (), /, **arguments: Any) -> dict[str, Any]:
        start = time.perf_counter()
        try:
            reply = self.worker.call({"do": operation, **arguments}, fds, self.timeout_s)
        except WorkerFault as fault:
            raise Rejected(_FAULTS.get(fault.kind, "crash"), str(fault)) from None
        self.wall_us = (time.perf_counter() - start) * 1e6
        if "failed" in reply:
            failure = self._parse(Failed, reply)
            if failure.failed == "crash":
                self.worker.close()
            raise Rejected(failure.failed, failure.reason)
        return reply

    def _parse(self, answer: type[Answer], reply: dict[str, Any]) -> Answer:
        try:
            return answer.model_validate(reply)
        except ValidationError as error:
            first = error.errors()[0]
            raise Rejected("invalid", f"the worker's report is impossible: {first['loc']}: {first['msg']}") from None
