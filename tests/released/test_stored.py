"""What users stored with ae9b6be opens whole."""

import csv
import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from hotloop.agents.critic.record import read_entries
from hotloop.agents.search import run_folder
from hotloop.agents.search.options import Options
from hotloop.agents.search.run import problem_of
from hotloop.evals.benchmarks.coverage import arguments
from hotloop.memory.events import read_events
from hotloop.memory.store import Memory
from hotloop.tasks import Task, load_task
from hotloop.tools import compiler
from hotloop.tools.ir.interpret import interpret
from hotloop.tools.ir.text import parse, show
from hotloop.tools.partition import dynamo
from hotloop.tools.target import H100, detect

QUICK = "optimize chain.py --effort quick"


def lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines() if line]


def test_memory_finds_each_recipe_and_it_rebuilds(released):
    memory, rebuilt = Memory(Path("memory.sqlite")), []
    for entry in released.json("recipes.json"):
        task, target = Task(**entry["task"]), H100 if entry["device"] == "cuda" else detect("cpu")
        trace = compiler.trace(*task.sketch(), task.dims)
        problem = problem_of(task, trace, target, Options())
        (found,) = memory.similar(problem, most=1)
        assert (found.distance, found.problem.task_hash) == (0, problem.task_hash)
        assert found.problem.outline.skeleton == problem.outline.skeleton
        assert {lesson.candidate.id for lesson in found.winners} == set(entry["ir"])
        for stored in (lesson.candidate for lesson in found.winners):
            built = compiler.rebuild(trace, target, compiler.Recipe(tuple(stored.moves), stored.library))
            assert len(parse(built.ir).steps) == len(parse(entry["ir"][stored.id]).steps), (task.name, stored.strategy)
            assert ("wait_for(" in str(built.source)) == (stored.strategy == "persist")
            assert (built.algebraic, list(built.library_ops)) == (stored.algebraic, stored.library_ops)
            if target.device == "cpu":
                module, inputs = task.build("cpu"), task.draw("cpu")
                for text in (entry["ir"][stored.id], built.ir):
                    (result,) = interpret(parse(text), arguments(built, module, inputs))
                    torch.testing.assert_close(result, module(*inputs))
            rebuilt.append(stored.strategy)
    assert {"persist", "library", "algebra", "tensor-f16", "tensor-f16x3", "streaming", "fused"} <= set(rebuilt)


def test_the_text_of_the_ir_parses(released):
    for entry in released.json("recipes.json"):
        for text in (entry["lowered"], *entry["ir"].values()):
            assert parse(show(parse(text))) == parse(text)


def test_the_commands_read_memory_and_its_export(released):
    earlier = released.json("printed.json")
    for command in (
        "memory list --memory memory.sqlite --json",
        "memory show chain --memory memory.sqlite --json",
        "memory prune --keep 1 --dry-run --memory memory.sqlite --json",
        "memory import kernels.jsonl --memory imported.sqlite --json",
    ):
        assert not [*differences(released.hotloop(command), earlier[command])]
    exported = earlier["memory export export.jsonl --memory memory.sqlite --json"]
    imported = released.hotloop("memory import export.jsonl --memory whole.sqlite --json", like="memory import")
    assert (imported["kernels"], imported["overlaps"]) == (exported["kernels"], exported["overlaps"]) > (0, 0)
    for store in ("memory", "whole"):
        released.hotloop(f"memory export {store}.jsonl --memory {store}.sqlite --json", like="memory export export")
        assert len(lines(f"{store}.jsonl")) == len(lines("export.jsonl"))
    assert not [*differences(lines("memory.jsonl"), lines("export.jsonl"))]


def differences(new, old, path=""):
    """Where `new` has lost or changed a value. It may have gained fields."""
    if isinstance(old, dict):
        for key, value in old.items():
            yield from differences(new.get(key), value, f"{path}.{key}")
    elif isinstance(old, list):
        for place, (ours, theirs) in enumerate(zip(new, old, strict=True)):
            yield from differences(ours, theirs, f"{path}[{place}]")
    elif new != old:
        yield f"{path}: {new!r}, not {old!r}"


def test_every_event_of_every_log_is_read(released):
    logs = list(Path().rglob("events.jsonl"))
    assert len(logs) >= 7
    for log in logs:
        assert not [*differences([event.model_dump(mode="json") for event in read_events(log)], lines(log))]


def test_the_critic_s_record_is_read_and_it_can_be_trained(released):
    stored = lines("forecasts.sqlite.forecasts.jsonl")
    entries = read_entries(Path("forecasts.sqlite.forecasts.jsonl"), stored[0]["hardware"])
    assert not [*differences([entry.model_dump(mode="json") for entry in entries], stored)]
    released.hotloop("train critic pool.jsonl --memory forecasts.sqlite --json")


def test_a_certificate_is_checked_again(released):
    assert released.hotloop("verify finished/certificate.json --sandbox none --json", like="verify")["accepted"]


@pytest.mark.parametrize("run", ["stopped", "killed"])
def test_an_unfinished_run_resumes_and_measures_nothing_twice(released, run):
    before = lines(f"{run}/events.jsonl")

    result = released.hotloop(f"{QUICK} --memory off --out {run} --json", like=QUICK)

    events = lines(f"{run}/events.jsonl")
    measured = [event["candidate"] for event in events if event.get("stage") == "measured"]
    assert events[len(before)]["resumed"] and {event["run"] for event in events} == {before[0]["run"]}
    assert (result["status"], result["stop_reason"]) == ("improved", "finished")
    assert result["measurements"] == len(measured) == len(set(measured)) == 2
    assert not [*released.lacks(released.json(f"{run}/certificate.json"), released.json("finished/certificate.json"))]


def test_a_run_on_an_h100_keeps_its_name(released):
    task, options = load_task("chain.py", device="cpu"), Options(effort="quick", compile_baseline=False)
    h100 = {"device": "cuda", "name": "NVIDIA H100 80GB HBM3", "arch": "sm_90", "cores": 132, "shared_bytes": 232_448}

    assert run_folder(task, options, SimpleNamespace(target=H100)).name[-6:] == released.thread(task.hash, h100)[:6]


def test_a_finished_run_is_ranked(released):
    board = released.hotloop("leaderboard finished --out report --json", like="leaderboard finished")

    assert board["tables"][0]["rows"][0]["geomean"]["value"] == pytest.approx(
        released.json("finished/result.json")["speedup"]
    )


def test_a_batch_gives_its_leaderboard_and_resumes(released):
    def header(name):
        return next(csv.reader(Path(name).read_text().splitlines()))

    earlier, columns = released.json("batch/results.json"), header("batch/results.csv")
    board = released.hotloop("leaderboard batch --out again --json", like="leaderboard batch")
    assert not [*differences(board["tables"], released.json("report/leaderboard.json")["tables"])]
    assert header("again/leaderboard.csv")[: len(header("report/leaderboard.csv"))] == header("report/leaderboard.csv")

    results = released.hotloop("batch suite --only mish,silu --effort quick --memory off --out batch --json", "batch")

    assert [task["stop_reason"] for task in results["tasks"]] == ["finished", "finished"]
    assert len(lines("batch/journal.jsonl")) == len(earlier["tasks"]) + 1
    assert not [*differences(results["tasks"][0], earlier["tasks"][0])]
    assert header("batch/results.csv")[: len(columns)] == columns


def test_a_remix_stands_and_its_winners_are_replayed(released):
    earlier = released.json("rec/remix.json")["outcomes"]

    released.hotloop("remix rec --effort quick --memory off --json")
    replayed = released.hotloop("replay rec --runs 0 --json -- python program.py", like="replay")

    assert not [*differences(released.json("rec/remix.json")["outcomes"], earlier)]
    assert {(each["kind"], each["status"]) for each in earlier} == {("launch", "improved"), ("region", "improved")}
    assert replayed["used"] == sorted(each["key"] for each in earlier)


def test_overlap_finds_its_strategies_in_memory(released):
    (command,) = (each for each in released.json("printed.json") if each.startswith("overlap"))

    assert released.hotloop(command)["origin"] == "memory"


def test_the_backend_asks_memory_for_a_graph_by_the_name_that_remix_gave_it(released):
    (spot,) = (each for each in released.json("rec/recording.json")["spots"] if not each["launch"])
    asked, namespace = [], {"torch": torch}
    exec("def relax" + Path("program.py").read_text().partition("def relax")[2].partition("x, row")[0], namespace)

    def backend(graph, inputs):
        dynamo.annotate(graph, inputs, "cpu")
        assert not [*dynamo.module_calls(graph, lambda piece: asked.append(piece.key))]
        return graph.forward

    torch.compile(namespace["relax"], backend=backend)(torch.ones(1024, 256))
    assert asked == [spot["key"]]
