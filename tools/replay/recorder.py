"""Inside the program's process: turns each region and each Triton launch into a spot, and times its calls."""

import atexit
import os
import sys
import sysconfig
import threading
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor

from hotloop.tools.partition import Function, Unfit
from hotloop.tools.replay import hooks, launches
from hotloop.tools.replay import recording as files
from hotloop.tools.replay.bundle import bundle
from hotloop.tools.replay.launches import TritonCall
from hotloop.tools.replay.recording import Constant, FunctionSite, Instance, Recording, Rest, Spot, View
from hotloop.tools.replay.region_counter import RegionCounter
from hotloop.tools.replay.region_finder import RegionFinder
from hotloop.tools.replay.stopwatch import Stopwatch, in_cuda_graph
from hotloop.tools.replay.storages import Storages, in_words

MOST_LAYOUTS = 32  # of one Triton kernel
KEPT_CALLS = frozenset(4**power for power in range(16))  # spread out, to see the state as it changes
SAVE_EVERY_S = 2.0
TOO_LARGE = "one call's memory does not fit under the size cap; raise --max-size"

_STANDARD = sysconfig.get_path("stdlib")

Encode = Callable[[Storages], dict[str, View | Constant]]


class Recorder:
    def __init__(self, folder: Path, recording: Recording, instances: int, max_bytes: int) -> None:
        self._stopwatch = Stopwatch()
        self._finder = RegionFinder(self._stopwatch, self._capture)
        self._writer = RecordingWriter(folder, recording, instances, max_bytes, self._finder.rest)
        self._counter = RegionCounter(self._finder, self._run_region, self._writer.leave)
        self._launches: dict[Any, Spot | Rest] = {}
        self._layouts: Counter[FunctionSite] = Counter()
        self._lock = threading.RLock()  # any thread may launch a kernel

    def start(self) -> None:
        self._finder.__enter__()
        hooks.after_import("triton", self._watch_triton)
        atexit.register(self._finish)
        os.register_at_fork(after_in_child=self._finder.stop)

    def _finish(self) -> None:
        if not self._finder.stopped:
            self._finder.stop()
            with suppress(RuntimeError):  # the program may have ended with a fault on the GPU
                self._stopwatch.collect(wait=True)
            self._writer.finish()
            if torch._C._len_torch_dispatch_stack() == 1:
                self._finder.__exit__(None, None, None)

    def _capture(self, code: CodeType, device: str) -> None:
        hooks.decorate_live(code, partial(self._counter.watched, hooks.site_of(code), device))

    def _run_region(self, spot: Spot, site: FunctionSite, forward: Function, inputs: Sequence[Tensor]) -> Any:
        def encode(storages: Storages) -> dict[str, Any]:
            return {f"x{place}": storages.view(tensor) for place, tensor in enumerate(inputs)}

        def run() -> Any:
            with self._stopwatch.timing(spot, inputs[0].device):
                return forward(*inputs)

        self._finder.note_region(spot)
        with self._lock, self._finder.aside():
            if site not in spot.sites:
                spot.sites.append(site)
                self._writer.add(spot, [site.path])
            return self._writer.call(spot, encode, run, writes=bool(spot.written))

    def _rest(self, site: FunctionSite, why: str) -> Rest:
        return self._finder.rest.setdefault((site, why), Rest(site=site, why=why))

    def _watch_triton(self) -> None:
        from triton.runtime.autotuner import Autotuner

        bench = Autotuner._bench

        def unwatched(*args: Any, **kwargs: Any) -> Any:
            with self._finder.aside():
                return bench(*args, **kwargs)

        Autotuner._bench = unwatched
        launches.intercept(self._launch)

    def _launch(self, launch: Function, kernel: Any, args: Sequence[Any], kwargs: Mapping[str, Any], grid: Any) -> Any:
        if self._finder.paused or in_cuda_graph():
            return launch()
        self._finder.note(1, "launches Triton kernels")
        with self._lock, self._finder.aside():
            call = TritonCall.bind(kernel, args, kwargs, grid)
            if (seen := (kernel.fn, call.facts)) not in self._launches:
                self._launches[seen] = self._new_launch(call, grid)
                kernel.run(*args, grid=grid, warmup=True, **kwargs)  # compiles it, which is no part of its time
            tally = self._launches[seen]

            def run() -> Any:
                device = next((x.device for x in call.tensors if x.is_cuda), None)
                with self._stopwatch.timing(tally, device, seen):
                    return launch()

            return self._writer.call(tally, call.encode, run) if isinstance(tally, Spot) else run()

    def _new_launch(self, call: TritonCall, grid: Any) -> Spot | Rest:
        site = hooks.site_of(call.kernel.fn.__code__)
        self._layouts[site] += 1
        try:
            if self._layouts[site] > MOST_LAYOUTS:
                raise Unfit(f"it is launched with over {MOST_LAYOUTS} sets of shapes and integers")
            if len({tensor.device for tensor in call.tensors}) != 1:
                raise Unfit("its tensors are not all on one device")
            if call.kernel.pre_run_hooks:
                raise Unfit("it has a hook that runs before each launch")
            call.encode(Storages())
            source, paths = bundle(call.kernel)
            spot = Spot(
                key=call.key(source),
                sites=[site],
                inputs=in_words(call.tensors),
                device="cuda" if call.tensors[0].is_cuda else "cpu",
                source=source,
                launch=call.describe(grid),
            )
        except Unfit as unfit:
            return self._rest(site, str(unfit))
        known = (each for each in self._launches.values() if isinstance(each, Spot) and each.key == spot.key)
        if twin := next(known, None):  # a kernel that is defined again at each call
            self._layouts[site] -= 1
            return twin
        self._writer.add(spot, paths)
        return spot


class RecordingWriter:
    """Keeps the recording on disk up to date while the program runs, and under its size cap."""

    def __init__(
        self, folder: Path, recording: Recording, instances: int, max_bytes: int, rest: Mapping[object, Rest]
    ) -> None:
        self._folder, self._recording, self._rest = folder, recording, rest
        self._instances, self._max_bytes = instances, max_bytes
        self._saved_at = time.monotonic()

    def add(self, spot: Spot, paths: Iterable[str]) -> None:
        if all(each is not spot for each in self._recording.spots):
            self._recording.spots.append(spot)
        self.depends_on([*paths, *_own_files()])

    def leave(self, site: FunctionSite) -> None:
        """Forgets the regions that only this function has."""
        for spot in (spot for spot in self._recording.spots if site in spot.sites):
            spot.sites.remove(site)
            if not spot.sites:
                spot.calls, spot.seconds, spot.instances = 0, 0.0, []
        self._recording.spots = [spot for spot in self._recording.spots if spot.sites]

    def depends_on(self, paths: Iterable[str]) -> None:
        for path in map(os.path.realpath, paths):
            if path not in self._recording.sources and (digest := files.source_hash(path)):
                self._recording.sources[path] = digest

    def call(self, spot: Spot, encode: Encode, run: Callable[[], Any], writes: bool = True) -> Any:
        """Counts a call, and now and then keeps it. A full disk ends the keeping, and never the program."""
        spot.calls += 1
        if spot.calls not in KEPT_CALLS or len(spot.instances) >= self._instances:
            result = run()
            if time.monotonic() - self._saved_at > SAVE_EVERY_S:
                self.save()
            return result
        storages = Storages()
        arguments = encode(storages)
        before = self._store(spot, storages)
        result = run()
        repeats = not (spot.autocast or spot.random)  # when its text is run alone
        results = [] if spot.launch else [storages.view(tensor) for tensor in result] if repeats else None
        if (
            before is not None
            and (after := self._store(spot, storages, [] if writes and repeats else before)) is not None
        ):
            spot.instances.append(
                Instance(call=spot.calls, arguments=arguments, results=results, before=before, after=after)
            )
            spot.unfit = ""
            self._trim()
        self.save()
        return result

    def save(self) -> None:
        recording = self._recording
        recording.rest = [part for part in list(self._rest.values()) if part.seconds]
        recording.versions = {
            name: str(sys.modules[name].__version__) for name in ("torch", "triton") if name in sys.modules
        }
        try:
            recording.stored_bytes = self._sizes()
            files.save(self._folder, recording)
            for path in (self._folder / "tensors").glob("*"):
                if path.stem not in recording.stored_bytes or path.suffix == ".partial":
                    path.unlink()
        except OSError as error:
            warnings.warn(f"hotloop cannot write to {self._folder}: {error.strerror}", RuntimeWarning, stacklevel=1)
        self._saved_at = time.monotonic()

    def finish(self) -> None:
        self.depends_on(_own_files())
        self.save()

    def _store(self, spot: Spot, storages: Storages, known: Sequence[str] = ()) -> list[str] | None:
        if storages.nbytes <= self._max_bytes:
            try:
                return storages.save(self._folder, known)
            except (OSError, SafetensorError, RuntimeError) as error:
                reason = f"its memory could not be stored: {error}"
        else:
            reason = TOO_LARGE
        spot.unfit = "" if spot.instances else reason
        return None

    def _sizes(self) -> dict[str, int]:
        instances = [instance for spot in self._recording.spots for instance in spot.instances]
        digests = {digest for instance in instances for digest in (*instance.before, *instance.after)}
        return {digest: files.storage_path(self._folder, digest).stat().st_size for digest in sorted(digests)}

    def _trim(self) -> None:
        """Further instances go before any spot's only one, and the colder spot's go first."""
        while sum(self._sizes().values()) > self._max_bytes:
            holders = [spot for spot in self._recording.spots if spot.instances]
            coldest = min(holders, key=lambda spot: (len(spot.instances) == 1, spot.seconds))
            coldest.instances.pop()
            coldest.unfit = "" if coldest.instances else TOO_LARGE


def _own_files() -> list[str]:
    """The main script, and what the program has imported from its folder, or from the first on the path."""
    modules = {name: module for name, module in list(sys.modules.items()) if type(module) is ModuleType}
    paths = {name: vars(module).get("__file__") for name, module in modules.items()}
    folders = (sys.path[0], os.path.dirname(paths.get("__main__") or "") or sys.path[0])
    homes = tuple(os.path.join(os.path.abspath(folder), "") for folder in folders)
    return [
        file
        for name, file in paths.items()
        if isinstance(file, str) and file.endswith(".py") and name.partition(".")[0] != "hotloop"
        if name == "__main__" or (file.startswith(homes) and not file.startswith(_STANDARD) and "-packages" not in file)
    ]
