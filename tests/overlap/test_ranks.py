"""Two real ranks."""

import json
import os
import signal
import socket
import threading
from pathlib import Path

import pytest
import torch.distributed as dist
from typer.testing import CliRunner

from hotloop.agents.overlap.levers import SEEDS, Levers
from hotloop.cli import app
from hotloop.memory.events import read_events
from hotloop.tools.overlap.judge import OverlapJudge
from hotloop.tools.overlap.load import PATTERNS
from hotloop.tools.overlap.messages import RankError, Setup
from hotloop.tools.overlap.runtime.strategy import SERIAL, OverlapStrategy
from hotloop.tools.overlap.team import Team, Torchrun, follow


def families(judge):
    """On a CPU, only two plain streams."""
    space, chunks = Levers.of(judge), 3 if judge.sites else 1
    found = [seed._replace(chunks=chunks) for seeds in SEEDS.values() for seed in seeds]
    assert found[0] in space
    return [strategy for strategy in found if strategy in space]


def assert_right(judge, strategy):
    cases = judge._cases(strategy)
    assert [case.note for case in cases if case.status != "passed"] == []
    assert len(cases) == 7 and all(0 < case.rms_error < 0.01 for case in cases)


@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize("size, dtype", [((74, 33, 41), "fp32"), ((1038, 48, 80), "bf16")])
def test_patterns_match_float64(judging, pattern, size, dtype):
    judge = judging(Setup(task=pattern, size=size, dtype=dtype))
    assert [site.rows for site in judge.sites] == [size[0] // (1 if pattern == "matmul_all_reduce" else 2)]
    for strategy in families(judge):
        assert_right(judge, strategy)


@pytest.mark.parametrize(
    "name, pipelines",
    [
        ("mlp", ["all_gather", "reduce_scatter"]),
        ("functional_mlp", ["all_gather", "all_reduce", "reduce_scatter"]),
        ("keeps_its_buffers", ["all_gather", "reduce_scatter", "reduce_scatter"]),
        ("unrelated", []),
        ("awkward", []),
        ("reads_raw_memory", []),
    ],
)
def test_users_modules_keep_their_results(judging, layer, name, pipelines):
    judge = judging(layer(name))
    assert [site.kind for site in judge.sites] == pipelines
    assert {verdict.outcome for verdict in judge.measure_all(families(judge)).values()} == {"accepted"}
    if name == "mlp":
        assert_right(judge, OverlapStrategy(chunks=4, taper=65))
        assert_right(judge, OverlapStrategy(chunks=3, cuts="4+3+1"))


def test_ranks_that_differ_are_not_chunked(judging, layer):
    judge = judging(layer("rank_zero_adds"))
    assert [len(survey.sites) for survey in judge.surveys] == [0, 1]
    assert Levers.of(judge).choices["chunks"] == [1]
    assert judge.measure(OverlapStrategy()).accepted


def test_a_wrong_schedule_is_rejected_when_timed_and_when_verified(judging, layer):
    judge, strategy = judging(layer("blind_to_the_scheduler")), OverlapStrategy(chunks=2)
    verdicts = judge.measure_all([strategy])
    assert "output 0 [5, 37] is wrong" in verdicts[strategy].reason and len(verdicts[SERIAL].timing.candidate_us) == 3
    verdict = judge.verify(strategy)
    assert (verdict.outcome, verdict.cases[-1].status) == ("wrong", "failed")


def test_a_certificate_names_the_command_that_judges_it_again(judging, tmp_path):
    judge = judging(Setup(task="matmul_all_reduce", size=(74, 33, 41), dtype="fp32"))
    certificate = judge.certify(OverlapStrategy(chunks=2), tmp_path / "kernel.py", plain=OverlapStrategy())
    certificate.save(path := tmp_path / "certificate.json")
    assert certificate.verdict.accepted and certificate.verdict.timing.interval and len(certificate.verdict.cases) == 7
    assert [entry.name for entry in certificate.baselines.entries] == ["serial", "two streams"]

    answer = CliRunner().invoke(app, ["verify", str(path)])
    assert answer.exit_code == 2
    assert "hotloop overlap matmul_all_reduce --size=74,33,41 --dtype=fp32 --ranks=2" in " ".join(answer.output.split())


@pytest.mark.parametrize(
    "name, message", [("broadcasts", "its only collectives are broadcast"), ("random", "draws random numbers")]
)
def test_a_module_that_cannot_be_searched_is_refused(layer, name, message):
    with Team("cpu", 2, layer(name), timeout_s=300) as team, pytest.raises(RankError, match=message):
        team.start()
        team.open()


@pytest.mark.gpu
def test_every_family_is_right_beside_the_stand_in(layer):
    patterns = [Setup(task=pattern, size=(2100, 512, 1032), emulate=2.0) for pattern in PATTERNS]
    with Team("cuda", 2, patterns[0], timeout_s=300) as team:
        team.start()
        for setup in [*patterns, *(layer(name, emulate=50.0) for name in ("unrelated", "functional_mlp"))]:
            judge = OverlapJudge(team, team.open(setup))
            assert judge.label == "one GPU, emulated communication"
            for strategy in families(judge):
                assert_right(judge, strategy)


def is_running(pid):
    stat = Path(f"/proc/{pid}/stat")
    return stat.exists() and stat.read_text().rpartition(")")[2].split()[0] != "Z"


@pytest.mark.parametrize(
    "fate, message",
    [
        ("die", r"rank 1 died while timing serial: .*signal 11"),
        ("raise", r"rank 1 failed while timing serial: .*ValueError: bad luck"),
        ("hang", r"within 0.5 s .*rank 0 is at `dist.all_reduce\(y\)`; rank 1 is at `time.sleep\(600\)`"),
        ("stop", r"within 0.5 s .*rank 1 does not respond"),
    ],
)
def test_a_rank_in_trouble_ends_the_run(tmp_path, monkeypatch, layer, fate, message):
    monkeypatch.chdir(tmp_path)
    with Team("cpu", 2, layer("unlucky"), timeout_s=300) as team:
        team.start()
        judge = OverlapJudge(team, team.open())
        judge.measure(SERIAL)
        pids = [int(Path(f"pid-{rank}").read_text()) for rank in range(2)]
        assert all(map(is_running, pids))
        Path(fate).touch()
        if fate == "stop":
            os.kill(pids[1], signal.SIGSTOP)
        if fate in ("hang", "stop"):
            team.timeout_s = 0.5
        with pytest.raises(RankError, match=message):
            judge.measure(SERIAL)
        assert not any(map(is_running, pids))


def test_a_leader_and_a_follower_share_a_store_as_under_torchrun():
    listener = socket.create_server(("127.0.0.1", 0))
    address = listener.getsockname()
    stores = [dist.TCPStore(*address, is_master=True, master_listen_fd=listener.detach()), dist.TCPStore(*address)]
    leader, other = (Torchrun(rank, 2, rank, 2, address, "test", store) for rank, store in enumerate(stores))
    setup = Setup(task="all_gather_matmul", size=(22, 9, 35))
    follower = threading.Thread(target=follow, args=(other, "cpu", setup, 300), daemon=True)
    follower.start()
    with Team("cpu", 2, setup, 300, leader) as team:
        team.start()
        judge = OverlapJudge(team, team.open())
        judge.restart()
        assert judge.measure(OverlapStrategy(chunks=2)).accepted
    follower.join(120)
    assert not follower.is_alive()


def hotloop(*arguments):
    return CliRunner().invoke(app, ["overlap", "--device", "cpu", *map(str, arguments)])


def test_the_command_searches_exports_and_then_recalls(tmp_path):
    arguments = ["matmul_reduce_scatter", "--size", "6,33,29", "--effort", "quick", "--out", tmp_path]
    arguments += ["--memory", tmp_path / "memory.sqlite"]
    ran = hotloop(*arguments, "--json")
    assert ran.exit_code == 0, ran.output
    result = json.loads(ran.stdout)
    assert (result["status"], result["origin"], result["world_size"]) == ("kept_baseline", "compiler", 2)
    assert result["measurements"] == 4 and len(result["race_us"]["serial"]) >= 6
    assert f"strategy = {OverlapStrategy(**result['levers'])}" in Path(result["kernel"]).read_text()
    assert list(read_events(tmp_path / "events.jsonl"))[-1].kind == "run_ended"
    assert "2 strategies recalled from memory" in hotloop(*arguments).stdout


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["matmul"], "There are matmul_all_reduce, all_gather_matmul"),
        (["all_gather_matmul", "--size", "7,8,8"], "2 ranks must divide them"),
        (["all_gather_matmul", "--size", "8,0,8"], "three positive whole numbers"),
        (["all_gather_matmul", "--emulate", "nan"], "give a ratio above 0"),
        (["missing.py"], "hotloop: missing.py: no such file"),
    ],
)
def test_bad_input_names_its_cause(arguments, message):
    ran = hotloop(*arguments, "--memory", "off")
    assert ran.exit_code == 2 and message in ran.stderr
