"""What the critic has compiled for a part of a model. The compiler and the judge are scripted."""

from dataclasses import replace

import pytest

from hotloop.agents.search.run import Stake
from hotloop.tools import compiler
from hotloop.tools.compiler import Strategy
from hotloop.tools.partition.work import Work
from hotloop.tools.target import H100

WHOLE = Stake(calls=1, whole_us=100.0)


@pytest.fixture
def gpu(world):
    world.target = H100
    return world


def compiled(world):
    return set(world.compiled)  # writers run in parallel


def reasons(world):
    return " ".join(event.reason for event in world.events("candidate_dropped"))


@pytest.mark.parametrize(("whole_us", "count"), [(1e5, 1), (1e3, 3), (100, 5)])
def test_the_more_a_part_matters_the_more_seeds_are_compiled(gpu, whole_us, count):
    gpu.offer(a=(seeds := ["us=50", "us=49", "us=48", "us=47", "us=46"]))
    result = gpu.search(stake=Stake(1, whole_us))
    assert (compiled(gpu), result.time_us) == (set(seeds[:count]), 51 - count)
    assert reasons(gpu).count("not compiled: it would save about") == 5 - count


@pytest.mark.parametrize("terms", [{"stake": None}, {"stake": Stake(1, 1e5), "critic": "off"}])
def test_a_lone_op_or_no_critic_compiles_every_seed(gpu, terms):
    gpu.offer(a=["us=50", "us=49"], b=["us=500", "us=499"])
    assert gpu.search(**terms).measurements == 4


@pytest.mark.parametrize(
    ("first", "floor_us", "why"),
    [("us=50", 49, "of the roofline"), ("us=160", 0, "than the baseline"), ("us=50", 70, None)],
)
def test_nothing_more_is_compiled_at_the_floor_or_far_behind(gpu, first, floor_us, why):
    gpu.offer(a=[first, "us=45"], b=["us=400", "us=399"])
    gpu.search(stake=replace(WHOLE, work=Work(floor_us, 200, 100, False)))
    assert compiled(gpu) == {first, "us=400", *["us=45"] * (why is None)}  # a floor that was beaten is no floor
    assert "slower than a" in reasons(gpu) and (why or "") in reasons(gpu)


def test_a_strategy_whose_first_seed_is_wrong_gets_the_others(gpu):
    gpu.offer(a=["us=10 wrong", "us=20"], b=["us=90"])
    assert gpu.search(stake=Stake(1, 1e4)).time_us == 20


def test_a_late_seed_that_changes_more_than_tiles_is_compiled(gpu, monkeypatch):
    def build(trace, target, knobs):
        return replace(gpu.build(trace, target, knobs), features={"kernels": 2.0 - ("fused" in knobs["text"])})

    monkeypatch.setattr(compiler, "build", build)
    gpu.offer(a=["us=50", "us=51", "us=52", "us=53", "us=30 fused"])
    assert gpu.search(stake=Stake(1, 1e3)).time_us == 30 and "us=53" not in compiled(gpu)


@pytest.mark.parametrize(("whole_us", "tuned"), [(1e5, False), (100, True)])
def test_only_a_part_that_matters_is_tuned(gpu, whole_us, tuned):
    gpu.strategies = [Strategy("rows", "", {"tile": (1, 2, 3)}, ({"tile": 1},))]
    gpu.behaviour = lambda knobs: f"us={50 - knobs['tile']}"
    gpu.search(stake=Stake(1, whole_us), effort="normal")
    assert (len(compiled(gpu)) > 1) == tuned


def test_other_sizes_start_from_the_winner_and_compile_little(gpu, tmp_path):
    gpu.offer(a=["us=50", "us=49", "us=30", "us=48"], b=["us=70", "us=69"], c=["us=80"])
    gpu.search(stake=WHOLE)
    with gpu.memory.connect() as db:
        db.execute("UPDATE problems SET task_hash = 'other sizes'")
    gpu.folder, gpu.compiled = tmp_path / "next", []
    result = gpu.search(stake=WHOLE)
    assert (compiled(gpu), result.origin) == ({"us=30", "us=50", "us=70"}, "memory")


@pytest.mark.parametrize(
    ("text", "whole_us", "critic", "asked"),
    [
        ("us=41", 100, "on", [False]),
        ("us=60", 100, "on", [False, True]),
        ("us=9 wrong", 100, "on", [False, True]),
        ("us=60", 1e5, "on", [False]),
        ("us=41", 100, "off", [True]),
    ],
)
def test_inductor_is_compiled_only_if_it_could_gain_enough(gpu, monkeypatch, text, whole_us, critic, asked):
    def open_trial(task, **terms):
        seen.append(terms["compiled"])
        assert not gpu.judged("certify")
        return usual(task, **terms)

    usual, seen = gpu.open, []
    monkeypatch.setattr(gpu, "open", open_trial)
    gpu.offer(a=[text])
    gpu.search(stake=Stake(1, whole_us, Work(floor_us=30, eager_us=150, inductor_us=40, bare=False)), critic=critic)
    assert seen == asked
