"""The entry point of a worker: holds one module, the reference or a candidate, and calls it on the judge's buffers."""

import contextlib
import functools
import gc
import importlib.util
import re
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from hotloop.tasks.masks import with_masks
from hotloop.tools.judge.accuracy import form, seeded_faults, seeds
from hotloop.tools.judge.buffers.shared import Arena, Slot
from hotloop.tools.judge.nvidia import counters, sanitizer
from hotloop.tools.judge.results import Rejected
from hotloop.tools.judge.timing import clock
from hotloop.tools.judge.worker import interpreter
from hotloop.tools.judge.worker.calling import ModuleState, flat_outputs
from hotloop.tools.judge.worker.messages import Failed, Form, Ran, Repeated, Watching, WorkerSetup
from hotloop.tools.judge.worker.probe import probe
from hotloop.tools.judge.worker.step import Step, Stepped, Use, in_order, is_gradient
from hotloop.tools.judge.worker.variants import MASKS, Variants, under
from hotloop.tools.judge.worker.watch import HostMemory, Watch

Reply = dict[str, Any]

_REASON_CHARACTERS = 4000
_SLOW_US, _STALL_US = 20_000, 500_000  # more than a busy machine adds to each of two calls, and to one
# torch asks NVML for details while it reports a failed allocation, and raises that error instead where NVML is absent.
_OUT_OF_MEMORY = ("can't allocate memory", "nvmlInit", "CUDA error: out of memory", "_STATUS_ALLOC_FAILED")
_RESERVE_SLACK_BYTES = 64 << 20
_UNDISTURBED = 1.1
_CONVOLUTION = r"(torch|aten)\.conv"
_MATMUL = r"torch\.[\w.]*\b((add|b)?mm_?|linear)\b"
_REPEATS = {"cuda": (3, 15, 0.015), "cpu": (5, 40, 0.1)}  # at least, at most, and the seconds to stop after


def load_kernel(path: str) -> Callable[..., nn.Module]:
    spec = importlib.util.spec_from_file_location("hotloop_kernel", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    if not callable(getattr(module, "ModelNew", None)):
        raise Rejected("error", "the kernel's file defines no class ModelNew")
    return module.ModelNew


def set_precision(setup: WorkerSetup) -> None:
    torch.backends.cuda.matmul.allow_tf32 = setup.precision != "match" and setup.device == "cuda"
    torch.backends.cudnn.allow_tf32 = True
    torch.backends.cudnn.benchmark = False


@functools.cache
def _load_libraries(device: str, triton: bool, convolution: bool, matmul: bool) -> None:
    """Each takes up to seconds on first use, which is better spent before the device is held."""
    if device == "cpu":
        return
    clock.flush(device)
    small = torch.ones(8, 8, 8, 8, device=device)
    if triton:
        importlib.import_module("triton.runtime").driver.active.get_current_device()
    if convolution:
        torch.conv2d(small, small)
    if matmul:
        torch.addmm(small[0, 0, 0], small[0, 0], small[0, 0])


class Session:
    def __init__(self) -> None:
        self._arenas: dict[str, Arena] = {}
        self._state: ModuleState | None = None
        self._weights: str | None = None  # the judge's name for the values that the module holds
        self._peak_bytes: dict[str, int] = {}  # of each variant's last call
        self._graph: tuple[Callable[[], Any], list[Tensor]] | None = None  # the last capture: its replay and inputs
        self._start: int | None = None
        self._instruments = clock.instruments()
        self._earlier = form.EarlierResults()
        self.device = "cpu"
        self._head_starts = 1

    def open(self, **fields: Any) -> None:
        """Imports a kernel, or builds the reference. Neither needs the device to itself."""
        self._forget()
        self._setup = setup = WorkerSetup(**fields)
        self.device = setup.device
        self._head_starts = 2 if setup.signature.gradients else 1  # a backward pass has more to launch
        clock.keep_freed_memory()
        set_precision(setup)
        if setup.path is None:
            _load_libraries(self.device, triton=True, convolution=True, matmul=True)
            torch._inductor.config.compile_threads = 1  # a pool takes longer to start than a few kernels to compile
            self._adopt(setup.task.build(self.device, setup.seed))
            self._variants: Variants | None = Variants(self._module, setup.signature, self.device)
            return
        source = Path(setup.path).read_text("utf-8")
        triton = bool(re.search(r"^\s*(import|from)\s.*\btriton\b", source, re.MULTILINE))
        if triton and self.device == "cpu":
            interpreter.switch_on()
        _load_libraries(self.device, triton, bool(re.search(_CONVOLUTION, source)), bool(re.search(_MATMUL, source)))
        self._constructor = load_kernel(setup.path)

    def close(self) -> None:
        self.release(arenas=True)
        self._forget()

    def compile(self, variant: str) -> None:
        assert self._variants
        self._variants.compile_ahead(variant)

    def attach(self, role: str, slots: list[dict[str, Any]], fd: int) -> None:
        self._arenas[role] = Arena(self.device, [Slot(**slot) for slot in slots], fd)

    def release(self, arenas: bool) -> None:
        if arenas:
            if self._state:
                self._state.let_go()
            self._weights = self._graph = None
            while self._arenas:
                self._arenas.popitem()[1].close()
        if self.device == "cuda":
            torch.cuda.empty_cache()

    def probe(self, weights: str) -> Reply:
        inputs = self._prepare(weights, ())
        found = probe(self._module, self._setup.signature, inputs, self.device, self._setup.task.seeded)
        self._store(range(len(self._setup.signature.state)))
        return found.model_dump()

    def run(
        self,
        variant: str,
        weights: str,
        mutated: list[int],
        watch: Watching,
        drain: bool,
        replay: bool,
        use: Use | None = None,
        start: int | None = None,
    ) -> Reply:
        """One call, timed and handed in. A candidate cannot tell whether its time or its values will be looked at.

        `start` seeds torch's generator, for a task that drops or samples."""
        inputs, self._start = self._prepare(weights, mutated), start
        if start is not None:
            seeds.restart(self.device, start)
        if use:
            return self._run_for(use, variant, inputs, mutated)
        call: Callable[[], Any] = self._call(variant, inputs)
        launches = interpreter.launches
        if replay:
            assert self._graph
            call, inputs = self._graph
        assert self._state
        arguments = {slot.name: x for slot, x in zip(self._setup.signature.inputs, inputs, strict=True)}
        arguments |= self._state.tensors
        watcher = Watch(arguments.values(), trace=watch == "trace") if watch in ("guard", "trace") else None
        host = HostMemory() if watch == "memory" and self.device == "cpu" else None

        def watched() -> Any:
            with watcher or host or contextlib.nullcontext():
                return call()

        if self.device == "cuda" and not replay:
            self._reserve(self._peak_bytes.get(variant, 0))
            torch.cuda.reset_peak_memory_stats()
        before = self._memory("allocated_bytes", "current")
        timed = under(
            variant,
            lambda: clock.time_call(watched if watcher or host else call, self.device, drain, self._head_starts),
        )
        if not replay:  # which allocates nothing
            self._peak_bytes[variant] = self._memory("allocated_bytes", "peak") - before
        if clock.instruments() != self._instruments:
            raise Rejected("invalid", "the kernel replaced a timer or a torch function, or left a torch mode active")
        outputs = self._hand_in(timed.result)
        self._store(mutated)
        if watcher and (overruns := watcher.overruns()):
            raise Rejected("wrong", f"the kernel wrote out of bounds, {overruns[0]}: mask the stores of the last tile")
        custom = watcher.custom([*outputs, *inputs]) if watcher else None
        described = self._describe_form(timed.result, outputs, arguments)
        overwrote = not replay and self._overwrote(outputs, described, hold=watcher is not None)  # as every graph does
        timed = timed._replace(result=None)
        del outputs
        return Ran(
            us=timed.us,
            late_us=timed.late_us,
            launch_us=timed.launch_us,
            peak_bytes=self._peak_bytes[variant] if self.device == "cuda" else host.peak_bytes if host else None,
            cached_bytes=self._memory("reserved_bytes", "current"),
            custom=custom,
            drew=seeds.drawn_since(self.device, start) if watcher and start is not None else None,
            interpreted=interpreter.launches != launches,
            form=described.model_copy(update={"overwrote": overwrote, "kept": not replay and self._earlier.any_kept()}),
        ).model_dump()

    def _run_for(self, use: Use, variant: str, inputs: list[Tensor], mutated: list[int]) -> Reply:
        """Only its values count."""
        assert self._state
        step, state, assumes = self._call(variant, inputs), self._setup.signature.state, self._setup.task.assumes
        written = [tensor for name, tensor in self._state.tensors.items() if name in {state[i].name for i in mutated}]
        # An exported kernel rightly runs the original where that asks whether gradients are on.
        lenient = use == "no_grad" and assumes and assumes.switches and getattr(self._module, "strict", None) is True
        with patch.object(self._module, "strict", False) if lenient else contextlib.nullcontext():
            result = under(variant, lambda: step.used(use, written))
        self._hand_in(result)
        self._store(mutated)
        cached_bytes, blank = self._memory("reserved_bytes", "current"), Form(outline="", placements=())
        nothing: Reply = {"peak_bytes": None, "custom": None, "interpreted": False}
        return Ran(us=1.0, late_us=0.0, cached_bytes=cached_bytes, form=blank, **nothing).model_dump()

    def capture(self, variant: str) -> None:
        """Of a variant that has just run. A failure leaves torch's allocator and generator unfit for further calls."""
        self._graph, inputs = None, self._inputs()
        try:
            self._graph = under(variant, lambda: clock.capture(self._call(variant, inputs))), inputs
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            cause = error.__context__ or error  # ending a broken capture raises too
            what = f"{'the kernel' if self._setup.path else variant} cannot be captured in a CUDA graph{_where(cause)}"
            advice = "A graph cannot wait for the device or copy from the host, as .item() and torch.tensor() do"
            said = str(cause).strip().partition("\n")[0]
            raise Rejected("error", f"{what}: {said}\n{advice}: avoid that, or leave out --cuda-graphs") from None

    def repeat(self, variant: str, give_up_us: float | None, profile: bool, replay: bool = False) -> Reply:
        """Times alone, of trusted code that has just run."""
        plain = self._call(variant, self._inputs())
        call = self._graph[0] if replay and self._graph else plain
        least, most, budget_s = _REPEATS[self.device]

        def job() -> Repeated:
            times: list[float] = []
            launches: list[float] = []
            deadline = time.perf_counter() + budget_s
            while len(times) < least or (len(times) < most and time.perf_counter() < deadline):
                us, _, launch_us = clock.time_call(call, self.device, False, self._head_starts)[1:]
                times.append(us)
                launches.append(launch_us)
                hopeless_us = max(4 * (give_up_us or 0), _SLOW_US if len(times) > 1 else _STALL_US)
                sure = len(times) >= least - 1 or min(times) > hopeless_us
                if give_up_us and min(times) > give_up_us and sure:
                    return Repeated(us=(min(times),), kernel_us={})
            kernel_us = clock.time_triton_kernels(plain) if profile and self.device == "cuda" else {}
            if self.device == "cuda":  # a GPU's times hardly vary, unless another process is starting on it
                times = [us for us in times if us <= _UNDISTURBED * min(times)]
            launch_us = min(launches)
            if clock.may_wait_for_host(times, launches):
                launch_us = min(launch_us, clock.warm_launch_us(call))
            return Repeated(us=clock.sustained(times, launch_us), kernel_us=kernel_us, launch_us=launch_us)

        return under(variant, job).model_dump()

    def sanitize(self, tool: str, timeout_s: float) -> Reply:
        return {"unchecked": sanitizer.check(self._setup, tool, timeout_s)}

    def start_counters(self) -> None:
        self._ncu = counters.start(self._setup)

    def read_counters(self) -> Reply:
        return counters.finish(self._ncu).model_dump()

    def _reserve(self, need_bytes: int) -> None:
        """Takes back memory that was given up for another process, or the timed call would wait for the driver."""
        if self._memory("reserved_bytes", "current") - self._memory("allocated_bytes", "current") < need_bytes:
            torch.empty(need_bytes + _RESERVE_SLACK_BYTES, dtype=torch.uint8, device=self.device)

    def _forget(self) -> None:
        self._peak_bytes.clear()
        self._earlier = form.EarlierResults()
        self._state = self._variants = self._weights = self._graph = None
        self._module = nn.Module()
        sys.modules.pop("hotloop_kernel", None)

    def _adopt(self, module: nn.Module) -> None:
        self._module = module
        self._state = ModuleState(module, self._setup.signature, seeded_faults.dropped_parameter(self._setup.fault))

    def _inputs(self) -> list[Tensor]:
        """New objects each time: a kernel may have reshaped the last ones in place."""
        return [tensor.detach() for tensor in self._arenas["arguments"].tensors[: len(self._setup.signature.inputs)]]

    def _shared_state(self) -> list[Tensor]:
        return self._arenas["arguments"].tensors[len(self._setup.signature.inputs) :]

    def _prepare(self, weights: str, mutated: Sequence[int]) -> list[Tensor]:
        setup, changed = self._setup, weights != self._weights
        if setup.path and (self._state is None or (changed and setup.frozen_weights)):
            self._adopt(setup.task.build(self.device, setup.seed, self._constructor))
            if getattr(self._module, "strict", None) is False:
                self._module.strict = True  # type: ignore[assignment]  # else an exported kernel may quietly fall back
        assert self._state
        with torch.no_grad():
            self._state.load(self._shared_state(), changed, mutated)
        self._weights = weights
        return self._inputs()

    def _store(self, mutated: Sequence[int]) -> None:
        assert self._state
        with torch.no_grad():
            self._state.store(self._shared_state(), mutated)

    def _call(self, variant: str, inputs: Sequence[Tensor]) -> Step:
        if self._variants:
            function = self._variants.function(variant, self._arenas["outputs"].slots)
            if MASKS in variant:
                function = with_masks(function, seeds.first_seed(self.device, self._start), fused=True)
        else:
            function = seeded_faults.seeded(self._module, self._setup.fault)
        assert self._state
        return Step(function, self._setup.signature, inputs, self._state.weights, self.device)

    def _describe_form(self, result: Any, outputs: list[Tensor], arguments: dict[str, Tensor]) -> Form:
        names = [slot.name for slot in self._arenas["outputs"].slots]
        return form.describe(result.result if isinstance(result, Stepped) else result, outputs, arguments, names)

    def _hand_in(self, result: Any) -> list[Tensor]:
        """Without a backward pass, the gradients stay as the last call left them."""
        targets, stepped = self._arenas["outputs"], isinstance(result, Stepped)
        outputs = flat_outputs(result.result if stepped else result, self.device)
        if len(outputs) != (count := sum(not is_gradient(slot) for slot in targets.slots)):
            raise Rejected("wrong", f"forward returned {len(outputs)} tensors, not {count}")
        outputs += in_order(result.gradients, targets.slots) if stepped else []
        for output, slot, target in zip(outputs, targets.slots, targets.tensors, strict=False):
            if output.layout != torch.strided:
                raise Rejected("wrong", f"{slot.name} is sparse, but the reference's is dense")
            if type(output) not in (Tensor, nn.Parameter) or any(hasattr(Tensor, name) for name in vars(output)):
                raise Rejected("wrong", f"{slot.name} must be a plain torch.Tensor, with no subclass and no override")
            got, wanted = (f"{t.dtype} {list(t.shape)} on {t.device.type}" for t in (output, target))
            if got != wanted and (self._variants is None or output.shape != target.shape):
                raise Rejected("wrong", f"{slot.name} is {got}, but the reference gives {wanted}")
            target.copy_(output.detach())
        return outputs

    def _overwrote(self, outputs: list[Tensor], found: Form, hold: bool) -> bool:
        own = [output for output, place in zip(outputs, found.placements, strict=True) if not place.shares]
        overwrote = self._earlier.overwritten_by(own)
        self._earlier.add(own, hold)
        return overwrote

    def _memory(self, kind: str, statistic: str) -> int:
        return torch.cuda.memory_stats_as_nested_dict()[kind]["all"][statistic] if self.device == "cuda" else 0


_session: Session | None = None


def handle(message: Reply, fds: list[int]) -> Reply:
    global _session
    _session = _session or Session()
    return answer(_session, message, fds)


def answer(session: Any, message: Reply, fds: list[int]) -> Reply:
    """Calls the method that the message names. What it raises becomes a report of the failure."""
    operation = message.pop("do")
    try:
        reply = getattr(session, operation)(**message, **({"fd": fds[0]} if fds else {}))
        clock.settle(session.device)
    except Rejected as rejected:
        reply = {"failed": rejected.outcome, "reason": rejected.reason}
    except (Exception, SystemExit) as error:
        reply = _describe(error, session.device).model_dump()
    if reply and reply.get("failed") == "memory":
        gc.collect()  # the traceback held the call's tensors
    return reply or {}


def _where(error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if Path(frame.filename).name.startswith(("kernel_", "<task "))]
    return f" (line {own[-1].lineno}: `{own[-1].line}`)" if own else ""


def _describe(error: BaseException, device: str) -> Failed:
    cause = f"\n{type(error.__cause__).__name__}: {error.__cause__}" if error.__cause__ else ""
    text = f"{type(error).__name__}{_where(error)}: {error}{cause}"
    if len(text) > _REASON_CHARACTERS:  # a compiler's command line comes first, and its errors last
        text = f"{text[: _REASON_CHARACTERS // 8]}\n...\n{text[-_REASON_CHARACTERS:]}"
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or any(sign in text for sign in _OUT_OF_MEMORY):
        return Failed(failed="memory", reason=text)
    try:
        clock.settle(device)
    except RuntimeError:  # an illegal access breaks every later call in this process
        return Failed(failed="crash", reason=f"{text}\nLook for a load or store without a mask, or a 32-bit offset.")
    return Failed(failed="error", reason=text)
