"""One rank, in a worker process. Every rank gets each order at the same time, and answers for itself."""

import os
import socket
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from pydantic import BaseModel, validate_call
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from hotloop.tasks import Task, TaskError
from hotloop.tasks.errors import blame
from hotloop.tools.codegen.host import load as import_text
from hotloop.tools.judge.accuracy import cases
from hotloop.tools.judge.results import CaseResult, Effort
from hotloop.tools.judge.timing import clock
from hotloop.tools.overlap.export import module_source
from hotloop.tools.overlap.load import load
from hotloop.tools.overlap.messages import Joined, Parts, Prepared, RankTime, Seat, Setup, Site, Survey
from hotloop.tools.overlap.runtime.drop_in import Overlapped, describe_call
from hotloop.tools.overlap.runtime.operations import Collective, Product, as_collective, as_product, library_matmul
from hotloop.tools.overlap.runtime.scheduler import Matmul, Scheduler
from hotloop.tools.overlap.runtime.strategy import SERIAL, OverlapStrategy
from hotloop.tools.overlap.stand_in import StandIn
from hotloop.tools.overlap.subject import Subject
from hotloop.tools.target import detect

_FOREVER = timedelta(days=1)  # hotloop's own deadline comes first, and says more
_HEAD_STARTS = 3  # a host that has just woken takes milliseconds over a call of many chunks


class Rank:
    """Each public method is an order, whose arguments are parsed by their annotations."""

    def join(self, seat: Seat) -> Joined:
        self._seat, self._device = seat, seat.device
        os.chdir(seat.folder)
        os.environ.update(seat.environment)
        torch.set_num_threads(max(1, torch.get_num_threads() // seat.local_size))
        clock.keep_freed_memory()
        card = _take_gpu(seat) if seat.device == "cuda" else None
        self._stand_in = StandIn(seat.device, seat.world_size) if seat.emulated else None
        if not seat.emulated:
            backend = "nccl" if card else "gloo"
            dist.init_process_group(backend, None, _FOREVER, seat.world_size, seat.rank, _store(seat))
        self._on_any_rank(False)  # NCCL connects at its first collective
        target = detect(seat.device)
        return Joined(
            hardware=target.name if card else f"{target.name}, threads a rank: {target.cores}",
            host=socket.gethostname(),
            device_id=str(card.uuid) if card else "cpu",
            sms=target.cores if card else 0,
        )

    def compile_ahead(self, strategies: list[OverlapStrategy]) -> None:
        """The Triton kernels of the bfloat16 patterns at round sizes. Launches nothing, so it needs no device lock."""
        from hotloop.tools.overlap.occupancy import confirm
        from hotloop.tools.overlap.stand_in_kernel import compile_ahead

        x, w, out = torch.empty(3, 256, 256, dtype=torch.bfloat16, device=self._device)
        for strategy in strategies:
            confirm([Product(x, w.T, None, out)], strategy)
        if self._stand_in:
            compile_ahead(x.dtype, self._seat.world_size)

    def open(self, setup: Setup) -> Survey:
        self._task = task = load(setup, self._device, self._seat.world_size)
        self._subject = subject = Subject(task, self._seat.rank, setup.seed, self._on_any_rank)
        self._modules: dict[OverlapStrategy, Callable[..., Any]] = {SERIAL: subject.module}

        self._operators = operators = _OperatorLog(self._device)
        inputs = subject.fill(subject.own)
        with operators:
            subject.call(subject.module, inputs)
        others = ", ".join(sorted(operators.other_collectives))
        if not operators.collectives:
            calls = f"its only collectives are {others}" if others else "it calls no collective"
            raise TaskError(f"{task.name} has no all-reduce, all-gather or reduce-scatter of one tensor: {calls}")
        if others and self._stand_in:
            raise TaskError(f"{task.name} calls {others}, which has no stand-in; run it on several ranks")
        if self._stand_in:
            self._stand_in.dtypes = {each.source.dtype for each in operators.collectives}
        finder, inputs = _SiteFinder(self._device), subject.fill(subject.own)
        with finder.running():
            subject.call(subject.module, inputs)

        self._call = describe_call(inputs)
        products = sorted(operators.products, key=lambda each: -each.x.numel() * each.w.shape[1])
        dtype = (products[0].x if products else operators.collectives[0].source).dtype
        return Survey(
            name=task.name,
            task_hash=task.hash,
            call=self._call,
            collectives=[(each.kind, max(x.nbytes for x in each.tensors)) for each in operators.collectives],
            matmuls=[(len(each.x), len(each.w), each.w.shape[1]) for each in products],
            dtype=str(dtype).removeprefix("torch."),
            suits_triton=self._device == "cuda" and bool(products) and dtype.itemsize == 2,
            sites=finder.sites,
        )

    def task(self) -> Task:
        return self._task

    def pace(self, communication_us: float, collectives: list[tuple[str, int]]) -> None:
        assert self._stand_in
        self._stand_in.pace(communication_us, collectives)

    def prepare(self, strategy: OverlapStrategy) -> Prepared:
        """Calls no collective, so one rank can refuse alone."""
        matmul: Matmul = library_matmul
        prepared = Prepared()
        if strategy.tile:
            from hotloop.tools.overlap.occupancy import confirm
            from hotloop.tools.overlap.runtime.shaped import triton_matmul

            matmul, prepared = triton_matmul, confirm(self._operators.products, strategy)
        terms = {"device_type": self._device, "world_size": self._seat.world_size, "calls": [self._call]}
        applied: type[Overlapped] = type(
            "Candidate", (Overlapped,), {"strategy": strategy, "matmul": matmul, "strict": True, **terms}
        )
        self._modules.setdefault(strategy, applied.from_module(self._subject.module))
        return prepared

    def export(self, strategy: OverlapStrategy, calls: list[str], measured_on: str) -> str:
        """From here on, the strategy runs from this text."""
        source = module_source(self._task, strategy, calls, measured_on)
        model = import_text(source, Path(tempfile.mkdtemp())).ModelNew
        model.strict = True
        self._modules[strategy] = model.from_module(self._subject.module)
        return source

    def warm(self, strategy: OverlapStrategy, calls: int) -> float:
        """A first call loads kernels and allocates. On a GPU, so many more show how long the host takes to launch it.

        They follow each other as in a model, since a host that has just waited for the device is several times slower.
        """
        subject, launches_us = self._subject, []
        inputs = subject.fill(subject.own)
        self._on_any_rank(False)
        subject.call(self._modules[strategy], inputs)
        for _ in range(calls if self._device == "cuda" else 0):
            if subject.mutates:
                inputs = subject.fill(subject.own)
            began = time.perf_counter()
            subject.call(self._modules[strategy], inputs)
            launches_us.append((time.perf_counter() - began) * 1e6)
        clock.settle(self._device)
        return min(launches_us, default=0.0)

    def time(self, strategy: OverlapStrategy, seed: int, check: bool) -> RankTime:
        """Its values are new, so no memory that it fails to write can hold the right answer."""
        subject, case = self._subject, cases.fresh_case(seed)
        inputs = subject.fill(case)
        timed = self._time(lambda: subject.call(self._modules[strategy], inputs))
        problem = subject.problem(case, subject.results(timed.result, inputs)) if check else ""
        return RankTime(us=timed.us, problem=problem)

    def time_parts(self) -> Parts:
        compute, communication = map(self._time, [self._operators.compute_alone, self._operators.communication_alone])
        return Parts(compute_us=compute.us, communication_us=communication.us)

    def verify(self, strategy: OverlapStrategy, seed: int, effort: Effort, index: int) -> CaseResult | None:
        """One of the judge's cases, or None after the last."""
        subject = self._subject
        has_weights = self._on_any_rank(bool(subject.module.state_dict()))
        case = [cases.own_case(seed), *cases.stress_cases(seed, effort, has_weights)][index : index + 1]
        return subject.judge(case[0], subject.run(self._modules[strategy], case[0])) if case else None

    def _time(self, call: Callable[[], Any]) -> clock.Timed:
        self._on_any_rank(False)  # so that all start together
        return clock.time_call(call, self._device, drain=False, head_starts=_HEAD_STARTS)

    def _on_any_rank(self, fact: bool) -> bool:
        if self._stand_in:
            return fact
        count = torch.tensor([int(fact)], device=self._device)
        dist.all_reduce(count)
        return bool(count)


class _OperatorLog(TorchDispatchMode):
    """Keeps a call's operators, to time its halves apart. One that writes gets copies, so replays do not add up."""

    def __init__(self, device: str) -> None:
        super().__init__()
        self._device = device
        self._compute: list[Callable[[], object]] = []
        self.collectives: list[Collective] = []
        self.products: list[Product] = []
        self.other_collectives: set[str] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.name(), kwargs or {}
        if any(kind is not Tensor for kind in types):
            return NotImplemented
        if "c10d" in func.namespace:
            self._note_collective(name, args)
        elif not func.is_view:
            kept = tree_map_only(Tensor, Tensor.clone, (args, kwargs)) if func._schema.is_mutable else (args, kwargs)
            self._compute.append(partial(func, *kept[0], **kept[1]))
            if (product := as_product(name, args, kwargs)) and product.x.device.type == self._device:
                self.products.append(product)
        return func(*args, **kwargs)

    def compute_alone(self) -> None:
        for operator in self._compute:
            operator()

    def communication_alone(self) -> None:
        for collective in self.collectives:
            collective.run()

    def _note_collective(self, name: str, args: Any) -> None:
        collective = as_collective(name, args)
        if collective and collective.source.device.type == self._device:
            target = collective.target.clone()
            source = target if collective.kind == "all_reduce" else collective.source.clone()
            self.collectives.append(collective._replace(source=source, target=target))
        elif "wait_tensor" not in name and "_wrap_" not in name:
            self.other_collectives.add(name.partition("::")[2].strip("_"))


class _SiteFinder(Scheduler):
    """Notes each pipeline and runs it as one chunk, which is safe even if the ranks do not agree on them."""

    def __init__(self, device: str) -> None:
        super().__init__(OverlapStrategy(chunks=2), library_matmul, device)
        self.sites: list[Site] = []
        self._seen = 0

    def _take_collective(self, collective: Collective) -> None:
        self._seen += 1
        super()._take_collective(collective)

    def row_blocks(self, collective: Collective, rows: int) -> Sequence[slice]:
        self.sites.append(Site(position=self._seen, kind=collective.kind, rows=rows))
        return [slice(0, rows)]


def _take_gpu(seat: Seat) -> Any:
    gpus = torch.cuda.device_count()
    if seat.local_size > gpus:
        # NCCL refuses two ranks on one GPU, unless it takes them for two hosts.
        os.environ.update(NCCL_HOSTID=f"hotloop-rank-{seat.rank}", NCCL_IB_DISABLE="1")
    torch.cuda.set_device(seat.local_rank % gpus)
    return torch.cuda.get_device_properties(seat.local_rank % gpus)


def _store(seat: Seat) -> dist.Store:
    if seat.store_address is None:
        return dist.FileStore(str(seat.store_file), -1)
    host, port = seat.store_address
    return dist.PrefixStore(seat.store_prefix, dist.TCPStore(host, port, timeout=_FOREVER))


_rank = Rank()
_orders = {name: validate_call(getattr(_rank, name)) for name in vars(Rank) if not name.startswith("_")}


def handle(message: dict[str, Any], fds: Sequence[int]) -> dict[str, Any]:
    alarm = threading.Timer(message["timeout_s"], _say_where, [message["stuck"]])
    alarm.start()
    try:
        with blame("it"), torch.no_grad():
            answer = _orders[message["order"]](**message["arguments"])
    except TaskError as error:
        return {"error": str(error)}
    finally:
        alarm.cancel()
    return {"answer": answer.model_dump(mode="json") if isinstance(answer, BaseModel) else answer}


def _say_where(marker: str) -> None:
    """The user's innermost statement, or else ours."""
    frames = traceback.extract_stack(sys._current_frames()[threading.main_thread().ident or 0])
    users = [frame for frame in frames if frame.filename.startswith("<task ")]
    ours = [frame for frame in frames if frame.filename.startswith(str(Path(__file__).parents[1]))]
    os.write(2, f"\n{marker}{(users or ours)[-1].line}\n".encode())
