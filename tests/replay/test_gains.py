"""Which regions are searched, in what order and where, and what memory spares. No kernel is compiled."""

import json
import os
import signal
import sys
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from hotloop.agents.models import lanes, program, regions
from hotloop.agents.search.options import Options
from hotloop.agents.search.result import Result
from hotloop.agents.search.run import Stake
from hotloop.memory import catalog
from hotloop.memory.store import Memory
from hotloop.tasks import TaskError
from hotloop.tasks.capture import recorded
from hotloop.tools import compiler
from hotloop.tools.export import kernel_source
from hotloop.tools.partition import digest_of
from hotloop.tools.partition.pieces import region_task
from hotloop.tools.partition.work import Work
from hotloop.tools.replay import recording, storages
from hotloop.tools.replay.recording import FunctionSite, Instance, Recording, Spot
from hotloop.tools.replay.storages import Storages
from hotloop.tools.target import detect

LANE = """
import json, os, signal, sys, time
signal.signal(signal.SIGINT, signal.SIG_DFL)
folder = json.loads(sys.stdin.readline())["folder"]
print('{"ready": true}', flush=True)
for order in map(json.loads, sys.stdin):
    name, options = order["prospect"]["spot"]["sites"][0]["name"], order["options"]
    if name == "dies":
        os._exit(7)
    if name == "stops":
        os.kill(os.getppid(), signal.SIGINT)
        time.sleep(60)
    reason = json.dumps([os.getpid(), options["max_usd"], round(options["max_time"], -3)])
    tried = os.path.join(folder, name)
    crowded = name == "large" and not os.path.exists(tried)
    with open(tried, "a") as file:
        print(os.getpid(), file=file)
    reply = {"fields": {"status": "kept_original", "reason": reason, "out_of_memory": crowded}}
    print(json.dumps({"error": "the disk is full"} if name == "full" else reply), flush=True)
"""


def spot_of(folder, name, seconds=1.0, **fields):
    numbering = Storages()
    views = {"x0": numbering.view(torch.rand(4, 8))}
    folder.mkdir(exist_ok=True)
    digests = numbering.save(folder)
    return Spot(
        key=digest_of(name),
        sites=[FunctionSite(name=name, path="", line=1)],
        inputs="",
        device="cpu",
        source="import torch\ndef forward(x0):\n    return ((x0 * 2).exp(),)\n",
        calls=1,
        seconds=seconds,
        instances=[Instance(call=1, arguments=views, results=None, before=digests, after=digests)],
        **fields,
    )


def remixed(folder, times, jobs=1, **options):
    """`times` has each region's seconds and its floor, which is None for a bare library call."""
    spots = [spot_of(folder, name, seconds) for name, (seconds, _) in times.items()]
    recording.save(folder, Recording(command=[], spots=spots))
    works = {digest_of(name): Work(1e6 * (floor or 0), 1e6 * s, 0, floor is None) for name, (s, floor) in times.items()}
    return {each.name: each for each in program.remix(folder, Options(**options), jobs=jobs, works=works).outcomes}


@pytest.fixture
def searched(monkeypatch):
    def search(prospect, allowed, listener):
        seen[prospect.spot.name] = allowed.max_time
        return {"status": "kept_original"}

    seen = {}
    monkeypatch.setattr(lanes, "searcher", lambda folder, options: nullcontext(search))
    return seen


def test_gain_and_not_time_orders_the_regions_and_splits_the_budget(tmp_path, searched):
    times = {"product": (40, None), "mlp": (30, 27), "tight": (20, 19.9), "norm": (10, 1)}
    found = remixed(tmp_path, times, max_time=4000)
    assert list(searched) == ["norm", "mlp"] and searched["norm"] == pytest.approx(3000, rel=0.01)
    assert "only library calls" in found["product"].reason and "would save 0.10%" in found["tight"].reason
    searched.clear()
    remixed(tmp_path, times, critic="off")
    assert list(searched) == list(times)


def test_small_gains_are_given_up_only_while_they_add_up_to_little(tmp_path, searched):
    remixed(tmp_path, {"product": (88, None)} | {f"small {number}": (0.6, 0.3) for number in range(20)})
    assert len(searched) == 20 - 6


@pytest.fixture
def scripted_lanes(monkeypatch):
    monkeypatch.setattr(lanes, "COMMAND", (sys.executable, "-S", "-c", LANE))


def test_lanes_last_from_spot_to_spot_and_a_death_costs_one_spot(tmp_path, scripted_lanes):
    times = {"a": (6, 0), "dies": (2, 0)} | dict.fromkeys("bcde", (1, 0))
    found = remixed(tmp_path, times, jobs=2, max_time=9000, max_usd=12)
    assert found["dies"].status == "failed" and "lane-" in found.pop("dies").reason
    said = {name: json.loads(each.reason) for name, each in found.items()}
    assert said["a"][1:] == [6, 9000] and said["b"][1] == 1
    assert len(pids := {pid for pid, _, _ in said.values()}) <= 3
    assert not any(os.path.exists(f"/proc/{pid}") for pid in pids)


def test_a_spot_that_ran_out_of_memory_beside_others_is_searched_again_alone(tmp_path, scripted_lanes):
    found = remixed(tmp_path, {"large": (2, 0), "a": (1, 0)}, jobs=2)
    (first, second), (other,) = ((tmp_path / name).read_text().split() for name in ("large", "a"))
    assert second not in (first, other) and not found["large"].out_of_memory


def test_a_spot_that_needs_the_whole_device_goes_first_and_alone(tmp_path, scripted_lanes, monkeypatch):
    monkeypatch.setattr(program, "_needs_the_device", lambda spot: spot.name == "loss")
    remixed(tmp_path, {"a": (3, 0), "b": (2, 0), "loss": (1, 0)}, jobs=2)
    loss, *others = (tmp_path / name for name in ("loss", "a", "b"))
    for other in others:
        assert loss.read_text() != other.read_text() and loss.stat().st_mtime_ns < other.stat().st_mtime_ns


def test_an_error_or_ctrl_c_ends_all_lanes(tmp_path, scripted_lanes):
    with pytest.raises(TaskError, match="the disk is full"):
        remixed(tmp_path, {"full": (2, 0), "a": (1, 0)}, jobs=2)
    usual = signal.getsignal(signal.SIGINT)
    assert remixed(tmp_path, {"stops": (2, 0), "a": (1, 0)}, jobs=2)["stops"].stop_reason == "interrupted"
    assert signal.getsignal(signal.SIGINT) is usual


@pytest.fixture
def region(tmp_path, monkeypatch):
    """Searches one region in a new folder each time. The search ends as `region.ending` says."""

    def search(task, options, bench, folder, *_, **terms):
        searches.append(folder)
        fields = {"status": "kept_baseline", "reason": "it lost", "baselines_us": {"eager": 100, "compile": 100}}
        if remix.ending == "inductor":
            fields["baselines_us"]["compile"] = 50
        if remix.ending == "compiler":
            trace, target = compiler.trace_task(task), detect("cpu")
            built = compiler.build(trace, target, compiler.strategies(trace, target, 1e-6)[0].seeds[0])
            (kernel := folder / "kernel.py").write_text(kernel_source(task, built))
            fields |= {"kernel": str(kernel), "speedup_eager": 3, "strategy": "rows", "strides": [(8, 1)]}
            fields |= {"moves": built.recipe.moves, "library": built.recipe.library}
        return Result(task="", stop_reason="max_time" if remix.ending == "late" else "finished", **fields)

    def remix(share=0.1, critic="on", **fields):
        folder, before = tmp_path / str(len(list(tmp_path.iterdir()))), len(searches)
        options, spot = Options(memory=str(bench.memory.path), critic=critic), spot_of(folder, "a", **fields)
        found = regions.remix_region(folder, spot, options, lambda device: bench, None, Stake(1, 1e6 / share))
        return SimpleNamespace(searched=len(searches) > before, **found)

    searches, bench = [], SimpleNamespace(memory=Memory(tmp_path / "memory.sqlite"))
    remix.memory = bench.memory
    monkeypatch.setattr(regions, "search", search)
    monkeypatch.setattr(regions, "last_run", lambda folder: [])
    return remix


@pytest.mark.parametrize(("ending", "origin"), [("compiler", "memory"), ("inductor", "inductor"), ("lost", None)])
def test_a_region_that_memory_knows_needs_no_search(region, ending, origin):
    region.ending = ending
    first, again = region(), region()
    assert first.searched and not again.searched and again.speedup == first.speedup
    assert (again.winner and again.winner.origin) == origin
    assert (again.winner and again.winner.kernel) == (first.winner and first.winner.kernel)
    assert ("in an earlier search, it lost" in again.reason) == (ending != "compiler")


def test_other_terms_a_greater_share_or_a_cut_search_get_a_new_one(region):
    region.ending = "late"
    region()
    region.ending = "lost"
    assert region().searched and not region(share=0.15).searched
    others = ({"share": 0.5}, {"critic": "off"}, {"gradients": [0]}, {"autocast": "bfloat16"})
    assert all(region(**terms).searched for terms in others)
    assert catalog.prune(region.memory, catalog.KernelFilter(failures=True))["regions"] == 4
    assert region().searched


def test_a_regions_task_reads_the_recordings_tensors_wherever_the_folder_goes(tmp_path):
    wide, numbering, folder = torch.rand(64, 80, dtype=torch.bfloat16), Storages(), tmp_path / "rec"
    given = [wide[1:, 3:67], wide[:-1, 16:], torch.arange(64).expand(63, 64)]
    views = {f"x{place}": numbering.view(each) for place, each in enumerate(given)}
    folder.mkdir()
    instance = Instance(call=1, arguments=views, results=None, before=numbering.save(folder), after=[])
    source = "def forward(x0, x1, x2):\n    return (x0 * x1 + x2,)\n"
    inputs, homes = storages.inputs_of(folder, instance, "cpu"), storages.homes_of(folder, instance)
    path = Path(region_task("ab" * 8, source, inputs, folder / "runs/a", homes=homes).tensors)
    assert path.stat().st_size < 1000
    moved = folder.rename(tmp_path / "moved") / path.relative_to(folder)
    for found, tensor in zip(recorded.load_inputs(str(moved), "cpu", vary=False), given, strict=True):
        assert torch.equal(found, tensor) and found.stride() == tensor.stride()


def test_a_region_too_large_for_the_device_costs_only_itself(tmp_path, monkeypatch):
    def remix_region(folder, spot, *rest):
        if spot.name == "large":
            raise torch.OutOfMemoryError("CUDA out of memory. GPU 0 has")
        return {"status": "kept_original"}

    monkeypatch.setattr(lanes, "remix_region", remix_region)
    found = remixed(tmp_path, {"large": (2, 0), "small": (1, 0)})
    assert found["large"].out_of_memory
    assert (found["large"].reason, found["small"].status) == ("not enough memory: CUDA out of memory", "kept_original")
