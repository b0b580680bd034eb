import os
import re
import resource
import sqlite3
from concurrent.futures import Future
from contextlib import closing, contextmanager

import pytest

from hotloop.agents.critic.record import record_path
from hotloop.memory import rows
from hotloop.memory.files import StorageError, write_whole
from hotloop.sandbox import home
from hotloop.tools.compiler import Compiled
from hotloop.tools.judge.results import Baseline, Verdict

FULL = "cc1: fatal error: error writing to /tmp/cc1.s: No space left on device"


@contextmanager
def files_up_to(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    write_whole(tmp_path / "result.json", "old")
    with pytest.raises(StorageError, match=r"result\.json: File too large"), files_up_to(10):
        write_whole(tmp_path / "result.json", "new" * 10)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("result.json", "old")]


@pytest.mark.parametrize("size", [0, 20_000, 60_000, 100_000, 140_000, 200_000])
def test_wherever_the_disk_fills_the_file_is_named_and_the_same_command_goes_on(world, size):
    world.offer(a=["us=50", "us=40", "us=25"])
    world.memory = None
    with pytest.raises(StorageError, match=f"{re.escape(str(world.folder))}.*File too large"), files_up_to(size):
        world.search()
    result = world.search()
    assert (result.speedup, result.measurements, world.events("candidate_dropped")) == (4.0, 3, [])


@pytest.mark.parametrize("name", ["candidates", "kernel.py", "certificate.json", "result.json", "events.jsonl"])
def test_a_file_that_cannot_be_written_is_named_and_blames_no_kernel(world, name):
    world.offer(a=["us=50", "us=25"])
    obstacle = world.folder / name
    world.folder.mkdir()
    obstacle.touch() if name == "candidates" else obstacle.mkdir()
    with pytest.raises(StorageError, match=name):
        world.search()
    obstacle.unlink() if name == "candidates" else obstacle.rmdir()
    assert (world.search().speedup, world.judged("measure")) == (4.0, ["us=50", "us=25"])


def test_damaged_checkpoints_and_events_are_named(world):
    world.offer(a=["us=50", "us=25"])
    world.search(max_gpu_time=1)
    with closing(sqlite3.connect(world.folder / "checkpoints.sqlite")) as db, db:
        db.execute("UPDATE checkpoints SET checkpoint = substr(checkpoint, 1, 50)")
    with pytest.raises(StorageError, match=r"checkpoints\.sqlite.*Delete it"):
        world.search()
    (world.folder / "checkpoints.sqlite").unlink()
    (world.folder / "events.jsonl").write_text('{"kind": "phase_timed"}\n')
    with pytest.raises(StorageError, match=r"events\.jsonl has a line"):
        world.search()


def test_a_certified_kernel_outlives_a_memory_that_cannot_be_written(world, monkeypatch):
    def full(*arguments):
        raise sqlite3.OperationalError("database or disk is full")

    monkeypatch.setattr(rows, "put_measurement", full)
    record_path(world.memory.path).symlink_to(world.folder / "nowhere" / "at all")
    world.offer(a=["us=50", "us=25"])
    with pytest.warns(RuntimeWarning) as warned:
        assert world.search().speedup == 4.0
    notices = [event.text for event in world.events("notice")]
    assert notices == [str(warning.message) for warning in warned if warning.category is RuntimeWarning]
    assert sum(f"{world.memory.path} as memory: database or disk is full" in text for text in notices) == 1


@pytest.mark.parametrize(
    "damage",
    [
        "UPDATE candidates SET record = '{\"id\": 3'",
        "UPDATE problems SET outline = x'ff00'",
        "UPDATE standings SET stage = 'nonsense'",
        "DROP TABLE measurements",
        None,
    ],
)
def test_damage_that_shows_only_in_a_query_names_the_memory(world, damage):
    world.offer(a=["us=50"])
    world.search()
    path = world.memory.path
    if damage:
        with closing(sqlite3.connect(path)) as db, db:
            db.execute(damage)
    else:
        path.write_bytes(path.read_bytes()[:4096].ljust(path.stat().st_size, b"\xa5"))
    with pytest.raises(StorageError, match=f"cannot use {re.escape(str(path))} as memory"):
        world.search()
    world.memory = None
    assert world.search().speedup == 2.0


@pytest.mark.parametrize("where", ["compile", "measure", "certify"])
def test_a_full_disk_is_not_the_kernels_fault(world, monkeypatch, where):
    failed = Future()
    failed.set_result(Compiled({}, FULL))
    verdict = world._verdict
    world.offer(a=["us=50"])
    with monkeypatch.context() as patch, pytest.raises(StorageError, match=r"cannot compile in /.*No space left"):
        patch.setattr(world, "submit", (lambda source: failed) if where == "compile" else world.submit)
        broken = Verdict(outcome="error", reason=FULL)
        patch.setattr(world, "_verdict", lambda stage, *rest: broken if stage == where else verdict(stage, *rest))
        world.search()
    assert {row["outcome"] for row in world.memory.measurements()} <= {"accepted"}
    assert world.search().speedup == 2.0


def test_a_stranger_cannot_plead_a_full_disk(world, monkeypatch):
    verdict, broken = world._verdict, Verdict(outcome="error", reason=FULL)
    monkeypatch.setattr(world, "_verdict", lambda *given: verdict(*given) if given[2] else broken)
    world.offer(a=["us=50"])
    assert world.search(own_kernel="class ModelNew: ...").speedup == 2.0
    assert [event.outcome for event in world.events("candidate_judged")].count("error") == 1


def baseline_fails(world, monkeypatch, reason):
    @contextmanager
    def open_trial(*arguments, **rules):
        with opened(*arguments, **rules):
            if why := reason():
                entries = (world.baselines.entries[0], Baseline(name="compile", dropped=f"it failed: {why}"))
                world.baselines = world.baselines.model_copy(update={"entries": entries, "fastest": "eager"})
            yield world

    opened = world.open
    monkeypatch.setattr(world, "open", open_trial)
    world.offer(a=["us=50"])


def test_a_baseline_that_the_disk_failed_is_not_left_out(world, monkeypatch):
    baseline_fails(world, monkeypatch, lambda: FULL)
    with pytest.raises(StorageError, match="No space left"):
        world.search()


def test_a_baseline_that_a_damaged_cache_failed_is_built_again(world, monkeypatch, tmp_path):
    monkeypatch.setenv("HOTLOOP_HOME", str(tmp_path / "home"))
    library = home() / "cache" / "inductor" / "ab" / "kernel.so"
    library.parent.mkdir(parents=True)
    library.touch()
    os.utime(library, (0, 0))
    replaced = []
    world.replace_judge = lambda: replaced.append(True)
    baseline_fails(world, monkeypatch, lambda: (library.exists() or not replaced) and "file too short")
    assert world.search().baseline == "compile"
