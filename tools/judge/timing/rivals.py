"""One race of a kernel, the baselines and rivals: other trusted ways to compute the task, such as library calls.

All run on the task's own inputs and weights, so a rival may prepare a mask or pack a weight beforehand.
"""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import partial
from statistics import median

from hotloop.tasks import Task
from hotloop.tools.judge.bench import HALF, Bench
from hotloop.tools.judge.results import NotEnoughMemory, Raced, Rejected
from hotloop.tools.judge.timing.kernel_race import Calls
from hotloop.tools.judge.timing.race import Side, race
from hotloop.tools.judge.worker.remote import Remote

OURS = "ours"

_ROUNDS = 12
_OUT_OF_REACH = 1.5  # a baseline so much slower than the fastest keeps the time that it had alone


@dataclass(frozen=True)
class Rival:
    name: str
    task: Task  # its module takes the judged task's inputs, and has that task's state
    variants: tuple[str, ...]  # eager, compile or both


@dataclass(frozen=True)
class Invited:
    rival: Rival
    remote: Remote
    ready: Future[None]


def invite(bench: Bench, rivals: Sequence[Rival], timeout_s: float) -> list[Invited]:
    """Builds and compiles each in a worker of its own, without holding the device. On a GPU it does not wait."""

    def prepare(rival: Rival, remote: Remote) -> None:
        remote.open(bench.setup().model_copy(update={"task": rival.task}))
        if "compile" in rival.variants:
            remote.tell("compile", variant="compile")

    threads, invited = ThreadPoolExecutor(), []
    for place, rival in enumerate(rivals):
        remote = Remote(bench.workers.kept(f"rival {place}"), "rival", timeout_s)
        bench.stage.remotes.append(remote)
        invited.append(Invited(rival, remote, threads.submit(prepare, rival, remote)))
    threads.shutdown(wait=bench.device == "cpu")
    return invited


def race_all(bench: Bench, kernel: Remote | None, invited: Sequence[Invited]) -> dict[str, Raced]:
    """By name. Whatever fails is there with its reason."""
    stage, baselines = bench.stage, bench.baselines
    found: dict[str, Raced] = {}
    entrants = {}
    for entry in baselines.entries:
        found[entry.name] = (
            Raced(outcome="failed", reason=entry.dropped)
            if entry.dropped
            else Raced(us=entry.median_us, peak_bytes=entry.peak_bytes)
        )
        if entry.median_us and entry.median_us < _OUT_OF_REACH * baselines.fastest_us:
            entrants[entry.name] = Calls(stage, bench.reference, entry.name, bench.terms.cuda_graphs)
    wait([each.ready for each in invited])
    for each in invited:
        for variant in each.rival.variants:
            name = each.rival.name + "+compile" * (variant == "compile" and len(each.rival.variants) > 1)
            try:
                each.ready.result()
                entrants[name] = Calls(stage, each.remote, variant, bench.terms.cuda_graphs)
            except Rejected as rejected:
                _require_memory(bench, rejected)
                found[name] = Raced(outcome="failed", reason=rejected.reason)
    if kernel:
        entrants[OURS] = Calls(stage, kernel, "kernel", bench.terms.cuda_graphs)
    with bench.turn():
        while True:
            try:
                return found | _race(bench, entrants)
            except _Failed as failed:
                found[failed.name] = Raced(outcome="failed", reason=failed.reason)
                del entrants[failed.name]


@dataclass
class _Failed(Exception):
    name: str
    reason: str


def _race(bench: Bench, entrants: dict[str, Calls]) -> dict[str, Raced]:
    oracle, found = bench.oracle, {}

    def undo_writes(calls: Calls) -> None:
        if calls.remote.outputs == "rival" and bench.task.gradients:
            bench.stage.undo_writes()

    def timed(name: str) -> float:
        try:
            entrants[name].run(oracle.own, drain=False)
            undo_writes(entrants[name])
        except Rejected as rejected:
            _require_memory(bench, rejected)
            raise _Failed(name, rejected.reason) from None
        return entrants[name].ran[-1].us

    for name, calls in entrants.items():
        if is_rival := calls.remote.outputs == "rival":  # the others have been judged
            oracle.expected(oracle.own)
        timed(name)
        found[name] = _accuracy(bench, calls) if is_rival else Raced()
        calls.us.clear()
    bench.workers.settle()
    race([Side(partial(timed, name), calls.us) for name, calls in entrants.items()], bench.device, _ROUNDS)
    for name, calls in entrants.items():
        if bench.device == "cuda":
            bench.stage.fill(oracle.own)
            calls.count_launches()
        peak_bytes = calls.ran[-1].peak_bytes or bench.stage.peak_bytes(calls.remote, calls.variant)
        undo_writes(calls)
        output_bytes = sum(slot.nbytes for slot in bench.stage.outputs)
        extra_bytes = None if peak_bytes is None else max(0, peak_bytes - output_bytes)
        found[name] = found[name].model_copy(
            update={"us": median(calls.us), "peak_bytes": peak_bytes, "extra_bytes": extra_bytes}
        )
    return found


def _require_memory(bench: Bench, rejected: Rejected) -> None:
    """To drop a rival that another process crowded out would flatter the kernel."""
    if rejected.outcome == "memory" and bench.lock.shared():
        raise NotEnoughMemory(f"{bench.task.name}: not enough memory for the race: {rejected.reason}")


def _accuracy(bench: Bench, calls: Calls) -> Raced:
    """Of the call that has just run. As for a baseline, an error that 16-bit arithmetic explains still counts."""
    if bench.task.seeded:  # it draws masks of its own
        return Raced()
    case = bench.oracle.judge(bench.oracle.own, bench.stage.results(calls.remote))
    if case.status == "passed":
        return Raced(error=case.rms_error)
    explained = case.rms_error is not None and case.rms_error < HALF
    return Raced(outcome="inaccurate" if explained else "wrong", reason=case.note, error=case.rms_error)
