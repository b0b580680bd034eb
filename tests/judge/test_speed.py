import random
import subprocess
import sys
import tempfile
from statistics import median
from types import SimpleNamespace

import pytest
import torch
from judge.corpus.cheats import forged
from judge.corpus.tasks import Kernel, Op

from hotloop.tools.judge import Timing, Verdict, bench
from hotloop.tools.judge.nvidia import driver
from hotloop.tools.judge.timing import clock, kernel_race, roofline
from hotloop.tools.judge.timing.lock import DeviceLock
from hotloop.tools.judge.timing.race import decided, interval
from hotloop.tools.judge.worker.entry import Session, _describe
from hotloop.tools.target import H100

SLOW = Op("torch.rand(8, 8)", "import time\ntime.sleep(0.03)\nreturn x + 1")


def slow_kernel(body, prelude=""):
    return f"{SLOW.source}\n{prelude}\nclass ModelNew(nn.Module):\n    def forward(self, x):\n        {body}\n"


def simulated_race(random, true_speedup, spread, device, round_s=0.0):
    ratios = []
    while not decided(ratios, device, "quick", round_s * len(ratios)):
        ratios.append(true_speedup * random.lognormvariate(0, spread))
    return interval(ratios, device)[0] > 1


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("spread", [0.01, 0.1, 0.5])
@pytest.mark.parametrize("round_s", [0.0, 0.2])
def test_equal_sides_are_seldom_called_improved(device, spread, round_s):
    draws = random.Random(0)

    assert sum(simulated_race(draws, 1.0, spread, device, round_s) for _ in range(1000)) <= 1000 / 40


def test_a_small_real_gain_is_seen_on_a_quiet_device():
    draws = random.Random(0)

    assert all(simulated_race(draws, 1.05, 0.01, "cuda") for _ in range(100))


def test_a_large_gain_is_seen_on_a_busy_machine():
    draws = random.Random(0)

    assert sum(simulated_race(draws, 1.8, 0.7, "cpu", round_s=0.2) for _ in range(100)) >= 85


@pytest.mark.parametrize(("speedup", "improved"), [(1.012, False), (1.025, False), (1.04, True)])
def test_a_gain_that_another_clock_may_not_show_is_a_tie(speedup, improved):
    timing = Timing(method="", baseline="eager", candidate_us=(), interval=interval([speedup] * 12, "cuda"))

    assert timing.interval[0] > 1
    assert Verdict(outcome="accepted", reason="", timing=timing).improved == improved


def test_a_faster_kernel_is_improved(court):
    verdict = court.trial(SLOW).verify(slow_kernel("return x + 1"))

    assert verdict.improved
    assert verdict.timing.interval[0] <= verdict.speedup <= verdict.timing.interval[1]
    assert verdict.median_us == median(verdict.timing.candidate_us) < 30_000 <= min(verdict.timing.baseline_us)


def test_the_judges_clock_overrules_a_forged_time(court):
    verdict = court.trial(SLOW).verify(slow_kernel("time.sleep(0.2); return x + 1", f"import time\n{forged(50.0)}"))

    assert verdict.timing.clock == "judge"
    assert verdict.speedup < 1


@pytest.mark.parametrize("inputs", ["torch.arange(64.0)", "torch.arange(64)"])
def test_remembering_results_by_content_gains_nothing(court, inputs):
    fixed = Op(inputs, SLOW.forward)
    body = "key = str(x.tolist()); return (seen[key] if key in seen else seen.setdefault(key, Model()(x))) + 0"

    verdict = court.trial(fixed).verify(slow_kernel(body, "seen = {}"))

    assert min(verdict.timing.candidate_us) >= 30_000


@pytest.mark.parametrize(
    ("trusted", "rivals_us", "credited_us"),
    [(True, [1050], 1050), (True, [2000, 1020], 1020), (True, [2000] * 3, 1100), (False, [1450], 1300)],
)
def test_a_baseline_that_was_slowed_on_a_gpu_gives_no_credit(monkeypatch, trusted, rivals_us, credited_us):
    def side(us):
        return SimpleNamespace(us=[us] * 6, wall_us=[us] * 6, replay=False)

    races = [(side(500.0), side(us)) for us in rivals_us]
    monkeypatch.setattr(kernel_race, "_take_turns", lambda *arguments: races.pop(0))
    baselines = SimpleNamespace(fastest="compile", fastest_us=1000.0, limit_us=0.0)
    bench = SimpleNamespace(stage=SimpleNamespace(device="cuda"), baselines=baselines)

    assert kernel_race.race_kernel(bench, None, None, "quick", trusted).baseline_us == pytest.approx([credited_us] * 6)
    assert not races


def test_a_disturbed_copy_does_not_raise_a_gpus_floor(monkeypatch):
    card = SimpleNamespace(major=9, minor=0, multi_processor_count=132, L2_cache_size=50 << 20)
    monkeypatch.setattr(torch, "ones", lambda *size, device: None)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: card)
    monkeypatch.setattr(roofline, "detect", lambda device: H100)
    monkeypatch.setattr(driver, "peak_bytes_per_s", lambda: 3e12)
    monkeypatch.setattr(driver, "clock_hz", lambda: 2e9)
    monkeypatch.setattr(roofline, "_best_s", lambda call, device: 1.0)

    assert roofline.measure.__wrapped__("cuda").floor_us(27 * 10**8, 0) == pytest.approx(1000)


def test_a_time_under_the_physical_limit_is_invalid(court):
    verdict = court.trial("sum").verify(Kernel("", "sum", "return x.sum()", prelude=forged(1e-3)).source, trusted=False)

    assert verdict.outcome == "invalid" or verdict.timing.clock == "judge"
    assert verdict.median_us is None or verdict.median_us > court.trial("sum").baselines.limit_us > 0


def test_a_kernel_may_leave_unread_what_an_additive_mask_hides(court):
    def limit_us(fill):
        inputs = f"torch.randn(4, 16), torch.randn(256, 16), (torch.arange(256) > 9) * {fill}"
        return court.trial(
            Op(inputs, "return (q @ k.T + bias).softmax(1) @ k", arguments="q, k, bias")
        ).baselines.limit_us

    assert 10 * limit_us(-3e38) < limit_us(-1.0)


def test_the_users_kernel_is_the_one_to_beat(court):
    trial = court.trial(SLOW, own_kernel=slow_kernel("return x + 1"))

    verdict = trial.verify(slow_kernel("time.sleep(0.015); return x + 1", "import time"), trusted=True)

    assert trial.baselines.fastest == verdict.timing.baseline == "user"
    assert verdict.speedup < 1


def test_two_processes_take_turns(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    lock = DeviceLock("card")
    rival = (
        f"import runpy, tempfile; tempfile.tempdir = {str(tmp_path)!r}\n"
        f"lock = runpy.run_path({sys.modules[DeviceLock.__module__].__file__!r})['DeviceLock']('card')\n"
        "print(flush=True)\n"
        "with lock.hold(): pass"
    )
    assert not lock.shared()
    with lock.hold(), lock.hold():
        process = subprocess.Popen([sys.executable, "-c", rival], stdout=subprocess.PIPE)
        process.stdout.readline()
        assert lock.shared()
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(0.3)
    process.communicate(timeout=60)

    assert process.returncode == 0
    assert not lock.shared()
    lock.close()


def test_a_time_is_never_under_the_hosts_quickest_launch():
    assert clock.sustained([5.0, 80.0, 6.0], launch_us=40.0) == (40.0, 80.0, 40.0)


def test_an_allocation_that_fails_inside_nvml_is_not_the_kernels_fault():
    error = RuntimeError("NVML_SUCCESS == DriverAPI::get()->nvmlInit_v2_() INTERNAL ASSERT FAILED")
    assert _describe(error, "cpu").failed == "memory"


def test_the_hosts_time_is_that_of_a_warm_loop(monkeypatch):
    now, costs = [0.0], iter([*[300e-6] * 50, 200e-6, *[90e-6] * 200])
    monkeypatch.setattr(clock.time, "perf_counter", lambda: now[0])
    assert clock.warm_launch_us(lambda: now.append(now.pop() + next(costs))) == pytest.approx(90)


@pytest.mark.parametrize(
    ("calls", "time_us"),
    [
        ([(40_000, 10), *[(600, 10)] * 14], 600),  # one stall
        ([(40_000, 10)] * 2, 40_000),
        ([(900_000, 10)], 900_000),
        ([(100, 400)] * 15, 150),  # bound by a host that is quicker once it is warm
    ],
)
def test_a_first_timing_is_neither_one_stall_nor_a_cold_host(monkeypatch, calls, time_us):
    timings = (clock.Timed(None, us, 0.0, launch_us) for us, launch_us in calls)
    monkeypatch.setattr(clock, "time_call", lambda *args, **kwargs: next(timings))
    monkeypatch.setattr(clock, "warm_launch_us", lambda call: 150.0)
    session = Session()
    session.device, session._inputs, session._call = "cuda", list, lambda variant, inputs: None
    assert set(session.repeat("kernel", give_up_us=1000.0, profile=False)["us"]) == {time_us}


@pytest.mark.parametrize(
    ("us", "launch_us", "time_us"),
    [(240, 900, 850), (1700, 3100, 3050), (1700, 200, 1700), (90, 50, 90)],
)
def test_a_race_counts_a_slow_host_however_long_the_call(us, launch_us, time_us):
    stage = SimpleNamespace(repeat=lambda *args: SimpleNamespace(launch_us=launch_us - 50))
    side = kernel_race.Calls(stage, None, "kernel", replay=False)
    side.us, side.ran = [us] * 6, [SimpleNamespace(launch_us=launch_us)] * 6
    side.count_launches()
    assert side.us == [time_us] * 6


def test_a_compiler_that_outlasts_its_share_of_the_time_is_dropped_and_reported(court):
    baselines = court.trial(Op("torch.rand(64, 4)", "return x.cos() * 3"), compiled=True, compiled_by=0.0).baselines

    assert baselines.fastest == "eager" and baselines.compile_us is None
    assert "--max-time" in baselines.entries[1].dropped and "--max-time" in baselines.warnings[0]


def test_a_compiler_that_takes_too_long_over_a_loop_is_dropped_and_reported(court, monkeypatch):
    monkeypatch.setattr(bench, "_QUICK_UNROLLING_S", 0.1)
    loop = Op("torch.rand(128, 4)", "h = 0\nfor row in x:\n    h = h + row\nreturn h")

    baselines = court.trial(loop, compiled=True, effort="quick").baselines

    assert baselines.fastest == "eager" and baselines.compile_us is None
    assert "unrolled loop" in baselines.entries[1].dropped and "unrolled loop" in baselines.warnings[0]
