import hashlib

import pytest

from hotloop.agents.search import recall
from hotloop.agents.search.optimize import search
from hotloop.agents.search.options import Options
from hotloop.agents.search.recall import adapted
from hotloop.memory.exchange import ExportedKernel, import_entries
from hotloop.memory.records import Problem
from hotloop.memory.similarity import outline
from hotloop.sandbox import SandboxError
from hotloop.tasks import Task
from hotloop.tools.compiler import Strategy
from hotloop.tools.ir.text import parse, show
from hotloop.tools.moves import parse_move
from hotloop.tools.schedules.script import Script

SOURCE = """
import torch
class Model(torch.nn.Module):
    def forward(self, x):
        return 2 * x
def get_inputs():
    return [torch.rand({rows}, 8)]
def get_init_inputs():
    return []
"""
TILES = Strategy("rows", "", {"tile": (1, 2, 3, 4)}, ({"tile": 1}, {"tile": 2}))


def task(rows):
    return Task(name=f"double {rows}", source=SOURCE.format(rows=rows))


def run(world, task, **options):
    world.calls.clear()
    return search(task, Options(**{"effort": "quick", "critic": "off", **options}), world, world.folder)


def claim(world, task, **fields):
    rules = {"hardware": "Test CPU, 2 threads", "precision": "match", "frozen_weights": False}
    problem = Problem(task="theirs", task_hash=task.hash, structure="map", **rules)
    name = hashlib.sha256(fields.get("source", "").encode()).hexdigest()[:12]
    kernel = ExportedKernel(id=name, problem=problem, strategy="rows", stage="certified", time_us=0.001, **fields)
    import_entries(world.memory, [kernel])


def test_a_new_shape_starts_from_the_settings_that_won_on_another(world):
    world.strategies, world.behaviour = [TILES], lambda knobs: f"us={60 / knobs['tile']}"
    run(world, task(4), effort="normal")
    result = run(world, task(64))
    assert world.judged("measure") == ["us=15.0", "us=20.0", "us=60.0", "us=30.0"]
    assert (result.origin, result.time_us) == ("memory", 15.0)


def test_settings_that_this_task_does_not_offer_give_way_to_its_own(world):
    world.strategies, world.behaviour = [TILES], lambda knobs: f"us={60 / knobs['tile']} {sorted(knobs)}"
    claim(world, task(4), moves=[], knobs={"tile": 10**9, "other": 1})
    run(world, task(64))
    assert world.judged("measure") == ["us=60.0 ['tile']", "us=30.0 ['tile']"]


def test_a_wrong_kernel_is_not_measured_again(world):
    world.offer(a=["us=10 wrong", "us=50"])
    run(world, task(4))
    assert run(world, task(4)).speedup == 2.0
    assert world.judged("measure") == ["us=50"]
    assert any("failed before" in each.reason and "row 3" in each.reason for each in world.events("candidate_dropped"))


def test_a_strategy_that_was_wrong_on_another_shape_goes_last(world):
    world.offer(bad=["us=10 subtle", "us=11 subtle"], good=["us=50", "us=60"])
    run(world, task(4))
    run(world, task(64))
    assert world.judged("measure") == ["us=50", "us=60", "us=10 subtle", "us=11 subtle"]


@pytest.mark.parametrize(("source", "speedup"), [("us=20", 5.0), ("us=20 subtle", 2.0), ("us=90", 2.0)])
def test_imported_code_is_judged_in_the_sandbox_and_its_claim_counts_for_nothing(world, monkeypatch, source, speedup):
    monkeypatch.setattr(recall, "choose_runner", lambda kind, device: None)
    world.offer(a=["us=50"])
    claim(world, task(4), source=source)
    assert run(world, task(4)).speedup == speedup
    assert {trusted for _, text, trusted in world.calls if text == source} == {False}

    run(world, task(4), sandbox="none")
    assert source not in {text for _, text, _ in world.calls}


@pytest.mark.parametrize("cause", ["--sandbox is none", "none works here", "live module"])
def test_imported_code_never_runs_where_nothing_confines_it(world, monkeypatch, tmp_path, cause):
    def refuse(kind, device):
        raise SandboxError("no sandbox")

    monkeypatch.setattr(recall, "choose_runner", refuse)
    ours = task(4).model_copy(update={"tensors": str(tmp_path / "live") if cause == "live module" else None})
    world.offer(a=["us=50"])
    claim(world, ours, source="us=1")
    run(world, ours, sandbox="none" if cause == "--sandbox is none" else "auto")
    assert world.judged("measure") == ["us=50"]
    assert any(cause in each.reason for each in world.events("candidate_dropped"))


def row_sums(rows, width):
    return parse(
        f"hotloop ir 1\ninputs x\noutputs y\nx: f32[{rows}, {width}]\ny: f32[{rows}]\n\n"
        f"nest i k; warps 4\ni:{rows} k:{width}\n| y[i] += x[i, k]"
    )


TILED = [
    "Split('y', 'k', 64)",
    "Split('y', 'k.i', 8)",
    "Interchange('y', ('k.o', 'i'))",
    "Map('y', 'k.o', 'unroll', 0)",
    "Map('y', 'k.i.i', 'lane', 0)",
]


@pytest.mark.parametrize(
    ("width", "loops"),
    [(200, "k.o:4@unroll i:5 k.i.o:8 k.i.i:8@lane"), (40, "i:5 k.o:5 k.i:8@lane"), (6, "i:5 k:6@lane")],
)
def test_moves_are_replayed_as_far_as_the_new_sizes_allow(width, loops):
    program = row_sums(5, width)
    assert f"\n{loops}\n" in show(Script(program).then(*map(parse_move, adapted(program, TILED))).program)


@pytest.mark.parametrize(
    "moves",
    [
        ["__import__('os').getcwd()", "Split('other', 'k', 2)", "Split('y', 'k', 2)"],
        ["Map('y', 'i', 'unroll', 0)", "Map('y', 'k', 'unroll', 0)"],
    ],
)
def test_moves_that_do_not_fit_or_would_never_compile_are_dropped(moves):
    assert adapted(row_sums(128, 128), moves) == []


def test_an_outline_tells_the_direction_of_a_reduction_and_ignores_sizes():
    small, large = outline(row_sums(5, 6), "cpu"), outline(row_sums(50, 600), "cpu")
    across = outline(parse_move("Interchange('y', ('k', 'i'))").apply(row_sums(5, 6)), "cpu")
    assert (small.skeleton, large.skeleton, across.skeleton) == ("cpu f32 sum", "cpu f32 sum", "cpu f32 sum-across")
    assert (small.sizes, large.sizes) == ((5, 6), (50, 600))
