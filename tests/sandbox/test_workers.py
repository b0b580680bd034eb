"""What holds for plain and confined workers alike."""

import os
import struct
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

from hotloop.sandbox import Pool, SandboxError, WorkerFault, cache_environment, choose_runner

MIB = 2**20
pytestmark = pytest.mark.parametrize("kind", ["none", "bwrap"])


def processes_with(mark):
    found = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            found += [path] * (mark.encode() in path.read_bytes())
    return found


def test_a_large_message_comes_back_the_same(open_pool, kind):
    value = {"text": "é\n" * 300_000, "numbers": [1, 2.5, float("inf")], "nothing": None}
    assert open_pool(kind).call({"deed": "echo", "value": value}) == {"result": value}


def test_a_worker_writes_to_memory_that_the_host_shares(open_pool, kind):
    with open(os.memfd_create("shared"), "r+b", buffering=0) as shared:
        shared.write(bytes([1, 2, 3]))
        open_pool(kind).call({"deed": "double_in_place"}, [shared.fileno()])
        assert os.pread(shared.fileno(), 3, 0) == bytes([2, 4, 6])


def test_call_keeps_its_worker_and_take_gives_a_fresh_one(open_pool, kind):
    pool = open_pool(kind, warm=1)
    pool.settle()
    assert [pool.call({"deed": "count"})["result"] for _ in range(2)] == [1, 2]
    assert pool.take().call({"deed": "count"}) == {"result": 1}


def test_a_file_put_in_one_worker_is_not_in_the_next(open_pool, kind):
    pool = open_pool(kind)
    with pool.take() as worker:
        path = worker.put("kernel.py", "größe = 1")
        assert worker.call({"deed": "read", "path": path}) == {"result": "größe = 1"}
    assert not Path(path).exists()
    assert pool.call({"deed": "read", "path": "kernel.py"}) == {"errno": 2}


@pytest.mark.parametrize(
    ("message", "fault", "words"),
    [
        ({"deed": "fail"}, "crash", "ValueError: [2Jthe deed failed"),
        ({"deed": "segfault"}, "crash", "signal 11"),
        ({"deed": "leave"}, "crash", "status 3"),
        ({"deed": "be_killed"}, "killed", "cause unknown"),
        ({"deed": "hang"}, "timeout", "0.3 s"),
        ({"deed": "shout", "mib": 16}, "output", "printed more"),
        ({"deed": "echo", "value": "x" * 2 * MIB}, "output", "reply is longer"),
        ({"deed": "reply_with_bytes", "hexadecimal": struct.pack("!I4s", 4, b"\x80\x04N.").hex()}, "crash", "JSON"),
        ({"deed": "reply_with_bytes", "hexadecimal": (struct.pack("!I", 10**5) + b"[" * 10**5).hex()}, "crash", "JSON"),
        ({"deed": "reply_with_bytes", "hexadecimal": struct.pack("!I1s", 9, b"{").hex()}, "timeout", "no answer"),
    ],
)
def test_a_fault_is_named_and_costs_only_its_worker(open_pool, kind, message, fault, words):
    pool = open_pool(kind, output_bytes=MIB, reply_bytes=MIB)
    pool.call({"deed": "count"})
    with pytest.raises(WorkerFault) as raised:
        pool.call(message, timeout_s=0.3 if fault == "timeout" else 30)
    assert raised.value.kind == fault
    assert words in str(raised.value)
    assert len(raised.value.log) < 10_000
    assert pool.call({"deed": "count"}) == {"result": 1}


@pytest.mark.parametrize("how", ["heap", "children", "memfd"])
def test_memory_is_capped_however_it_is_held(open_pool, kind, how):
    with pytest.raises(WorkerFault) as raised:
        open_pool(kind, memory_bytes=400 * MIB).call({"deed": "hold_memory", "mib": 600, "how": how}, timeout_s=30)
    assert raised.value.kind == "memory"


def test_address_space_is_not_capped_since_cuda_reserves_terabytes(open_pool, kind):
    assert open_pool(kind, memory_bytes=1024 * MIB).call({"deed": "reserve_addresses", "gib": 64}) == {"result": 2**36}


def test_no_key_is_in_the_environment(open_pool, kind, monkeypatch):
    monkeypatch.setenv("MADE_UP_API_KEY", "made-up-secret")
    monkeypatch.setenv("MAX_JOBS", "3")
    variables = open_pool(kind).call({"deed": "variables"})["result"]
    assert variables["MAX_JOBS"] == "3"
    assert "made-up-secret" not in str(variables)


@pytest.mark.parametrize("share", [True, False])
def test_only_plain_workers_that_ask_get_the_shared_caches(open_pool, kind, share):
    variables = open_pool(kind, share_caches=share).call({"deed": "variables"})["result"]
    for name, shared in cache_environment().items():
        assert (variables[name] == shared) == (kind == "none" and share)


def test_a_daemon_ends_with_its_worker(open_pool, kind):
    mark = uuid.uuid4().hex
    with open_pool(kind).take() as worker:
        worker.call({"deed": "leave_daemon", "mark": mark})
        assert processes_with(mark)
    assert not processes_with(mark)


def test_nothing_outlives_a_host_that_is_killed(open_pool, kind, eventually):
    open_pool(kind)
    mark = uuid.uuid4().hex
    script = f"""
from hotloop.sandbox import Pool, choose_runner
pool = Pool(choose_runner({kind!r}, "cpu"), "sandbox_deeds:do")
pool.call({{"deed": "leave_daemon", "mark": input(), "then_hang": True}})
"""
    path = os.pathsep.join([str(Path(__file__).parent), os.environ.get("PYTHONPATH", "")])
    command = [sys.executable, "-c", script]
    with subprocess.Popen(command, stdin=subprocess.PIPE, env=os.environ | {"PYTHONPATH": path}) as host:
        host.stdin.write(f"{mark}\n".encode())
        host.stdin.flush()
        started = eventually(lambda: processes_with(mark))
        host.kill()
    assert started
    assert eventually(lambda: not processes_with(mark))


def test_builds_of_one_name_neither_race_nor_inherit_a_lock(open_pool, kind):
    pool = open_pool(kind)
    with pytest.raises(WorkerFault, match="no answer"):
        pool.call({"deed": "build", "answer": 0, "stall": True}, timeout_s=0.3)
    with ThreadPoolExecutor(2) as threads:
        replies = threads.map(lambda answer: pool.take().call({"deed": "build", "answer": answer}), [1, 2])
        assert list(replies) == [{"result": 1}, {"result": 2}]


def test_a_worker_outlives_the_thread_that_took_it(open_pool, kind):
    pool = open_pool(kind)
    with ThreadPoolExecutor(1) as threads:
        worker = threads.submit(pool.take).result()
    assert worker.call({"deed": "count"}) == {"result": 1}


def test_closing_the_pool_ends_a_call_on_another_thread(open_pool, kind, eventually):
    pool, mark = open_pool(kind), uuid.uuid4().hex
    with ThreadPoolExecutor(1) as threads:
        call = threads.submit(pool.call, {"deed": "leave_daemon", "mark": mark, "then_hang": True})
        assert eventually(lambda: processes_with(mark))
        pool.close()
        assert call.exception(timeout=30).kind == "killed"


def test_closing_leaks_no_descriptor(open_pool, kind):
    open_pool(kind).take().close()
    before = len(os.listdir("/proc/self/fd"))
    with open_pool(kind, warm=2) as pool:
        pool.call({"deed": "count"})
    assert len(os.listdir("/proc/self/fd")) <= before
    with pytest.raises(SandboxError, match="closed"):
        pool.take()


def test_an_entry_point_that_cannot_be_imported_blames_no_candidate(open_pool, kind):
    open_pool(kind)
    with Pool(choose_runner(kind, "cpu"), "sandbox_deeds:absent") as pool, pytest.raises(SandboxError, match="absent"):
        pool.take()


@pytest.mark.gpu
def test_a_good_kernel_runs_after_an_illegal_access(open_pool, kind):
    pool = open_pool(kind, "cuda")
    with pytest.raises(WorkerFault, match="CUDA"):
        pool.call({"deed": "on_gpu", "index": 10**6})
    assert pool.call({"deed": "on_gpu", "index": 3}) == {"result": 3}
