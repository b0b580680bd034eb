"""The search's decisions on a scripted GPU, through the real judge."""

from contextlib import nullcontext
from itertools import count
from pathlib import Path

import pytest

from hotloop.agents.overlap.levers import FEWEST_SHARES, MOST_SHARES, SMALL_TILE, Levers, nearby_cuts, regular_cuts
from hotloop.agents.overlap.run import overlap
from hotloop.agents.search.options import Options
from hotloop.commands.overlap import _report
from hotloop.evals.benchmarks import overlap_bench
from hotloop.memory.events import BaselinesTimed, CandidateWritten
from hotloop.tools.judge import Certificate
from hotloop.tools.overlap.judge import OverlapJudge
from hotloop.tools.overlap.messages import Joined, Setup, Site, Survey
from hotloop.tools.overlap.runtime.strategy import SERIAL, OverlapStrategy

LABEL = "one GPU, emulated communication"
BEST = OverlapStrategy(chunks=10, priority=True, reserved_sms=24, taper=80)


def valley(strategy):
    """No family starts at the best number of reserved SMs."""
    if strategy == SERIAL:
        return 3000.0
    off = [10 * abs(strategy.chunks - 10), 5 * abs(strategy.reserved_sms - 24), 300 * bool(strategy.tile)]
    off.append(abs(strategy.taper - 80))
    return 1600.0 + sum(off) + 900 * (not strategy.priority)


class ScriptedTeam:
    device, device_seconds, alone = "cuda", 0.0, nullcontext

    def __init__(self, time_us=valley, world_size=2, rows=8192, wrong=lambda strategy: False):
        self.time_us, self.world_size, self.rows, self.wrong = time_us, world_size, rows, wrong
        self.setup = Setup(task="matmul_all_reduce", emulate=1.0)
        self.joined = [Joined(hardware="Test GPU", host="here", device_id="0", sms=132)]
        self.timed, self.paces = [], []

    def start(self):
        self.paces.append(None)

    def open(self, setup=None):
        shapes = {"collectives": [("all_reduce", 2 * self.rows * 8192)], "matmuls": [(self.rows, 8192, 8192)]}
        sites = [Site(position=1, kind="all_reduce", rows=self.rows)]
        return [Survey(name="t", task_hash="h", call="", dtype="bfloat16", suits_triton=True, sites=sites, **shapes)]

    def ask(self, doing, order, strategy=None, **arguments):
        match order:
            case "pace":
                self.paces[-1] = arguments["communication_us"]
            case "time_parts":
                return [{"compute_us": 1500.0, "communication_us": self.paces[-1] or 10.0}]
            case "prepare":
                return [{"refusal": "by the driver an SM holds 1 blocks, not 2" * (strategy.resident == 2)}]
            case "warm":
                return [100.0]
            case "time":
                self.timed.append(strategy)
                return [{"us": self.time_us(strategy), "problem": ""}]
            case "task":
                return [{"name": "t", "source": ""}]
            case "export":
                return [f"# {strategy}"]
            case "verify":
                case = {"name": "own", "status": "failed" if self.wrong(strategy) else "passed", "note": "it is wrong"}
                return [None if arguments["index"] else case]


@pytest.fixture
def run(tmp_path):
    def run(team, listener=None, **options):
        return overlap(team, Options(memory=str(tmp_path / "memory.sqlite"), **options), tmp_path / "out", listener)

    return run


def test_it_finds_the_best_levers_and_labels_every_time(run, tmp_path):
    team, events = ScriptedTeam(), []
    result = run(team, events.append)
    assert (result.status, OverlapStrategy(**result.levers), result.baseline) == (
        "improved",
        BEST,
        "two streams, 10 chunks",
    )
    assert (result.speedup, result.speedup_serial, result.floor_us) == (2640 / 1600, 3000 / 1600, 1500)
    assert (tmp_path / "out" / "kernel.py").read_text() == f"# {BEST}"
    assert team.paces == [1500, 1500]  # the fresh process gets the same stand-in
    assert not any(strategy.resident == 2 for strategy in team.timed)
    names = [event.strategy for event in events if isinstance(event, CandidateWritten)]
    names += [name for event in events if isinstance(event, BaselinesTimed) for name in event.times_us]
    lines = [line for line in _report(result) if " ms" in line or "x serial" in line]
    assert len(lines) == 6 and all(LABEL in text for text in [*names, *lines, result.label, result.hardware])


@pytest.mark.parametrize(
    "time_us, winner",
    [
        (lambda strategy: 1000.0 if strategy == SERIAL else 995.0, SERIAL),
        (lambda strategy: 1000.0 if strategy == SERIAL else 800.0 - strategy.priority, OverlapStrategy()),
    ],
)
def test_a_gain_within_the_interval_keeps_the_baseline(run, time_us, winner):
    result = run(ScriptedTeam(time_us))
    assert (result.status, OverlapStrategy(**result.levers), result.speedup) == ("kept_baseline", winner, 1.0)
    assert "not clearly faster" in result.reason


def test_one_slow_round_does_not_hand_the_win_to_serial(run):
    turns = count()

    def time_us(strategy):
        return 1000.0 if strategy == SERIAL else 1500.0 if next(turns) % 3 == 0 else 800.0

    result = run(ScriptedTeam(time_us), effort="quick")
    assert (result.time_us, result.speedup_serial) == (800, 1.25)


def test_a_wrong_leader_gives_way_and_is_not_recalled(run):
    first = run(ScriptedTeam(wrong=lambda strategy: strategy == BEST))
    assert first.status == "improved" and first.time_us == 1610
    assert run(ScriptedTeam()).levers == first.levers


def test_memory_serves_only_the_same_hardware_world_size_and_sizes(run):
    run(ScriptedTeam())
    again = ScriptedTeam()
    assert (run(again).origin, set(again.timed)) == ("memory", {SERIAL, OverlapStrategy(chunks=10), BEST})
    real = ScriptedTeam()
    real.setup = Setup(task="matmul_all_reduce")
    assert [run(team).origin for team in (real, ScriptedTeam(world_size=4))] == ["compiler"] * 2
    assert run(ScriptedTeam(), effort="deep").origin == "compiler"
    hinted = run(ScriptedTeam(rows=16384), effort="quick")  # which tunes no lever by itself
    assert (hinted.origin, hinted.levers["reserved_sms"]) == ("compiler", 24)


def test_a_spent_budget_exports_serial_and_remembers_nothing(run):
    result = run(ScriptedTeam(), max_time=1e-9)
    assert (result.stop_reason, result.strategy, result.speedup) == ("max_time", "serial", 1.0)
    assert result.certificate is None and run(ScriptedTeam()).origin == "compiler"


def test_the_winner_has_a_certificate(run):
    result = run(ScriptedTeam(), effort="quick")
    certificate = Certificate.load(result.certificate)
    certificate.check_hashes()
    assert (certificate.kernel, certificate.verdict.speedup) == (result.kernel, result.speedup)
    assert LABEL in certificate.hardware and [each.name for each in certificate.verdict.cases] == ["own"]


@pytest.mark.parametrize("stop", ["kill", "budget"])
def test_a_stopped_run_goes_on_from_its_last_sweep(tmp_path, stop):
    def search(team, folder, **options):
        events = []
        result = overlap(team, Options(memory="off", effort="quick", **options), tmp_path / folder, events.append)
        return result, [(each.candidate, each.time_us) for each in events if getattr(each, "stage", "") == "measured"]

    def time_us(strategy):
        first.device_seconds += 1.0
        if stop == "kill" and first.device_seconds > 100:
            raise MemoryError
        return valley(strategy)

    first, again, whole = ScriptedTeam(time_us), ScriptedTeam(), ScriptedTeam()
    if stop == "kill":
        with pytest.raises(MemoryError):
            search(first, "out")
    else:
        stopped, _ = search(first, "out", max_gpu_time=100)
        assert (stopped.stop_reason, stopped.status) == ("max_gpu_time", "improved")
        assert Path(stopped.certificate).exists()
    (result, sweeps), (expected, expected_sweeps) = search(again, "out"), search(whole, "whole")
    assert (result.levers, result.measurements, sweeps) == (expected.levers, expected.measurements, expected_sweeps)
    assert again.timed == whole.timed[-len(again.timed) :] and len(again.timed) < len(whole.timed) - 50


def test_a_stored_strategy_outside_the_space_is_ignored():
    team = ScriptedTeam()
    team.start()
    space = Levers.of(OverlapJudge(team, team.open()))
    knobs = OverlapStrategy(chunks=4, tile=SMALL_TILE, resident=1)._asdict() | {"priority": 1}
    assert repr(space.read(knobs)) == repr(OverlapStrategy(chunks=4, priority=True, tile=SMALL_TILE, resident=1))
    for change in [{"tile": "'); import os #"}, {"chunks": 10**9}, {"more": 1}, {"tile": ""}]:
        assert space.read(knobs | change) is None
    assert space.read(knobs | {"cuts": "9+9+9+1"}).cuts == "9+9+9+1"
    for text in ["9+9+9", "9+9+9+0", "1+1+1+1e9", "+".join("1" * 65), 4]:
        assert space.read(knobs | {"cuts": text}) is None


def waves(strategy):
    """A wave takes 7 tiles of rows beside the collective, and 8 before it. The last block's transfer is exposed."""
    heights = [(each.stop - each.start) // 128 for each in strategy.row_blocks(8192)]
    if strategy == SERIAL or strategy.tile or not strategy.priority:
        return 3000.0
    return 180.0 * (-(-heights[0] // 8) + sum(-(-each // 7) for each in heights[1:])) + 10.0 * heights[-1]


def test_uneven_blocks_fill_whole_waves_and_are_remembered(run):
    result = run(ScriptedTeam(waves), effort="quick")
    assert (result.levers["cuts"], result.time_us) == ("16+14+14+14+6", 9 * 180 + 60)
    again = run(ScriptedTeam(waves), effort="quick")
    assert (again.origin, again.levers) == ("memory", result.levers)


def test_every_cut_keeps_all_rows():
    for shares in range(FEWEST_SHARES, MOST_SHARES + 1):
        found = [near for each in regular_cuts(shares) for near in (each, *nearby_cuts(each))]
        assert found and all(sum(each) == shares and min(each) > 0 for each in found)
    blocks = OverlapStrategy(chunks=3, cuts="4+3+1").row_blocks
    assert [each.stop for each in blocks(1030)] == [512, 896, 1030]
    assert [each.stop for each in blocks(1024, gathered=True)] == [128, 512, 1024]


def test_strategies_stored_without_a_taper_are_read():
    team = ScriptedTeam()
    team.start()
    space = Levers.of(OverlapJudge(team, team.open()))
    stored = {"streams": 1, "chunks": 1, "priority": 0, "reserved_sms": 0, "tile": "", "resident": 0}
    assert space.read(stored) == SERIAL
    assert space.read(stored | {"streams": 3, "chunks": 4}) == OverlapStrategy(streams=3, chunks=4)


def test_no_time_is_under_the_hosts_and_the_hopeless_get_one_turn():
    quick, slow = OverlapStrategy(chunks=2), OverlapStrategy(chunks=3)
    team = ScriptedTeam({SERIAL: 90.0, quick: 50.0, slow: 200.0}.get)
    team.start()
    judge = OverlapJudge(team, team.open())
    times = judge.measure_all([quick, slow])
    assert [each.timing.candidate_us for each in times.values()] == [(100,) * 3, (100,) * 3, (200,)]
    assert judge.device_us[quick] == [50] * 3


def test_the_table_shows_each_lever_alone():
    team = ScriptedTeam()
    team.start()
    row = overlap_bench.measure(team, team.setup, "normal")
    assert [row["us"][column] for column in overlap_bench.COLUMNS[2:]] == [
        1500,
        3000,
        2640,
        1740,
        2940,
        2040,
        2040,
        1600,
    ]
    assert f"1.067 times the bound (within 1.2), and at least 1.650x either baseline [{LABEL}]" in overlap_bench.report(
        [row]
    )


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("rows", [3, 5, 300, 1100, 8192])
def test_memory_reads_back_all_that_a_quick_search_can_choose(device, rows):
    team = ScriptedTeam(rows=rows)
    team.device = device
    team.start()
    judge = OverlapJudge(team, team.open())
    chosen = Levers.of(judge, quick=True).sweep(OverlapStrategy(), "chunks")
    assert len(chosen) > 2 and [Levers.of(judge).read(each._asdict()) for each in chosen] == chosen
