import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from hotloop.sandbox import Pool, choose_runner, time_limit
from hotloop.sandbox.time_limit import OutOfTime, within


def spin(seconds=60):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        try:
            sum(range(100))
        except Exception:
            continue
    return "done"


def cut_after(seconds, work):
    started = time.monotonic()
    with pytest.raises(OutOfTime):
        within(started + seconds, work)
    return time.monotonic() - started


def on_thread(work, *arguments):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(work, *arguments).result()


def test_python_is_interrupted_on_any_thread_and_a_wait_on_the_main_one():
    assert 0.1 <= cut_after(0.1, spin) < 10
    assert 0.1 <= on_thread(cut_after, 0.1, spin) < 10
    assert 0.1 <= cut_after(0.1, lambda: time.sleep(60)) < 10


def test_nothing_arrives_after_the_work_has_ended():
    outcomes = set()
    for turn in range(200):
        try:
            outcomes.add(within(time.monotonic() + (0.004 if turn else 60), lambda turn=turn: spin(turn / 5000)))
        except OutOfTime:
            outcomes.add("cut")
    assert outcomes == {"done", "cut"}
    assert spin(0.1) == "done"


def test_an_outer_limit_is_not_taken_for_an_inner_one():
    def inner():
        try:
            within(time.monotonic() + 60, spin)
        except OutOfTime:
            return "mistaken"

    assert cut_after(0.1, inner) < 10


def test_work_that_swallows_the_interrupt_gets_another(monkeypatch):
    def stubborn():
        try:
            spin()
        except BaseException:
            spin()

    monkeypatch.setattr(time_limit, "AGAIN_S", 0.1)
    assert cut_after(0.1, stubborn) < 10


def test_an_import_and_a_cleanup_run_to_their_end(tmp_path, monkeypatch):
    class Mode:
        def __enter__(self):
            self.on = True

        def __exit__(self, *exception):
            spin(0.2)
            self.on = False

    def work():
        import slow_to_import  # noqa: F401

        spin()

    def leave():
        with mode:
            pass
        spin()

    (tmp_path / "slow_to_import.py").write_text("import time\ntime.sleep(0.3)\nwhole = True")
    monkeypatch.syspath_prepend(tmp_path)
    mode = Mode()
    cut_after(0.1, work)
    cut_after(0.1, leave)
    assert sys.modules.pop("slow_to_import").whole and not mode.on


def test_a_worker_that_a_helper_thread_waits_for_is_ended(tmp_path, monkeypatch):
    def search():
        with Pool(choose_runner("none", "cpu"), "sleeper:run", warm=0) as pool:
            worker = pool.take()
            return cut_after(0.1, lambda: on_thread(worker.call, {})), worker.alive

    (tmp_path / "sleeper.py").write_text("import time\ndef run(message, fds):\n    time.sleep(600)")
    monkeypatch.syspath_prepend(tmp_path)
    seconds, alive = on_thread(search)
    assert seconds < 10 and not alive


def test_a_pool_outlives_an_interrupted_wait_for_its_spare(tmp_path, monkeypatch):
    (tmp_path / "late.py").write_text("import time\ntime.sleep(1)\ndef run(message, fds):\n    return message")
    monkeypatch.syspath_prepend(tmp_path)
    with Pool(choose_runner("none", "cpu"), "late:run") as pool:
        cut_after(0.1, pool.settle)
        pool.settle()
        assert pool.call({"answer": 42}) == {"answer": 42}
