"""Keeps a recording on disk up to date while the program runs, and under its size cap."""

import os
import sys
import sysconfig
import time
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from safetensors import SafetensorError

from hotloop.tools.replay.recording import (
    Constant,
    Instance,
    Recording,
    Rest,
    Spot,
    View,
    save,
    source_hash,
    storage_path,
)
from hotloop.tools.replay.storages import Storages

KEPT_CALLS = frozenset(4**power for power in range(16))  # spread out, to see the state as it changes
SAVE_EVERY_S = 2.0
TOO_LARGE = "one call's memory does not fit under the size cap; raise --max-size"

_STANDARD = sysconfig.get_path("stdlib")

Encode = Callable[[Storages], dict[str, View | Constant]]


class RecordingWriter:
    def __init__(
        self, folder: Path, recording: Recording, instances: int, max_bytes: int, rest: Mapping[object, Rest]
    ) -> None:
        self._folder, self._recording, self._rest = folder, recording, rest
        self._instances, self._max_bytes = instances, max_bytes
        self._saved_at = time.monotonic()

    def add(self, spot: Spot, files: Iterable[str]) -> None:
        self._recording.spots.append(spot)
        self.depends_on([*files, *_own_files()])

    def depends_on(self, files: Iterable[str]) -> None:
        for path in map(os.path.realpath, files):
            if path not in self._recording.sources and (digest := source_hash(path)):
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
        results = [storages.view(tensor) for tensor in result] if spot.launch is None else []
        if before is not None and (after := self._store(spot, storages, [] if writes else before)) is not None:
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
            save(self._folder, recording)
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
        return {digest: storage_path(self._folder, digest).stat().st_size for digest in sorted(digests)}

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
    files = {name: vars(module).get("__file__") for name, module in modules.items()}
    folders = (sys.path[0], os.path.dirname(files.get("__main__") or "") or sys.path[0])
    homes = tuple(os.path.join(os.path.abspath(folder), "") for folder in folders)
    return [
        file
        for name, file in files.items()
        if isinstance(file, str) and file.endswith(".py") and name.partition(".")[0] != "hotloop"
        if name == "__main__" or (file.startswith(homes) and not file.startswith(_STANDARD) and "-packages" not in file)
    ]
