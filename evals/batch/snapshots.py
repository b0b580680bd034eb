"""All that a run starts from: the store, and beside it the critic's record and trained forecasters."""

import glob
import hashlib
import tempfile
from pathlib import Path

from hotloop.agents.critic.record import TAIL_BYTES, record_path
from hotloop.memory.store import Memory, memory_path

Snapshot = dict[str, bytes]  # by what a file's name adds to the store's


def take(store: Path) -> Snapshot:
    with tempfile.TemporaryDirectory() as scratch:
        Memory(store).copy_to(Path(scratch, "copy"))
        snapshot = {"": Path(scratch, "copy").read_bytes()}
    snapshot |= {path.name.removeprefix(store.name): path.read_bytes() for path in _forecasters(store)}
    if (record := record_path(store)).exists():
        snapshot[record.name.removeprefix(store.name)] = record.read_bytes()[-TAIL_BYTES:]
    return snapshot


def restore(snapshot: Snapshot, store: Path) -> None:
    """The store comes last and whole, so a snapshot is there if its store is."""
    store.parent.mkdir(parents=True, exist_ok=True)
    for ending, data in snapshot.items():
        store.with_name(store.name + (ending or ".partial")).write_bytes(data)
    draft = store.with_name(f"{store.name}.partial")
    draft.touch()
    draft.replace(store)


def describe(choice: str | None) -> str:
    """Equal words for memories that hold the same measurements and forecasters."""
    store = memory_path(choice)
    if store is None:
        return "off"
    count, digest, forecasters = 0, hashlib.sha256(), _forecasters(store)
    for row in Memory(store).measurements() if store.exists() else ():
        count += 1
        digest.update(f"{row['task_hash']} {row['candidate']} {row['stage']} {row['time_us']}".encode())
    for path in forecasters:
        digest.update(path.read_bytes())
    if not count and not forecasters:
        return "empty"
    return f"{count} measurements{' and a trained critic' * bool(forecasters)} ({digest.hexdigest()[:8]})"


def _forecasters(store: Path) -> list[Path]:
    return sorted(store.parent.glob(f"{glob.escape(store.name)}.critic-*.json"))
