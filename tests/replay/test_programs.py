"""From one real recording: what it holds, what is refused, and the way through remix, replay and torch.compile."""

import json
import os
import sys
import textwrap
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from typer.testing import CliRunner

from hotloop import backend
from hotloop.agents.models import launches, program, regions
from hotloop.agents.search.options import Options
from hotloop.agents.search.result import Result
from hotloop.cli import app
from hotloop.tasks import Task, TaskError
from hotloop.tools.judge import Certificate
from hotloop.tools.judge.results import Timing, Verdict
from hotloop.tools.partition import Unfit
from hotloop.tools.replay import recording, storages, variants
from hotloop.tools.replay.launch_judge import LaunchJudge
from hotloop.tools.replay.recording import Remix
from hotloop.tools.target import H100


def test_a_crash_passes_through_and_keeps_the_recording(recorded):
    done = recorded.done
    assert done.returncode == recording.load(recorded.folder).status == 1
    assert len(done.stdout.splitlines()) == 1 and len(done.stdout.split()) == 3
    before_table = done.stderr.partition("RuntimeError: out of luck")[0]
    assert before_table.startswith("Traceback") and "hotloop" not in before_table.replace(str(recorded.program), "")
    assert "region relax" in done.stderr
    assert {path.suffix for path in (recorded.folder / "tensors").iterdir()} == {".safetensors"}


def test_functions_modules_and_launches_are_counted(recorded):
    calls = {name: (spot.calls, [each.call for each in spot.instances]) for name, spot in recorded.spots.items()}
    assert calls["accumulate"] == (7, [1, 4])
    assert calls["relax"] == calls["Sequential.forward"] == (4, [1, 4])  # two calls are watched, and one is taped
    assert "is_compiling" not in recorded.spots["wary"].source and "abs" not in recorded.spots["wary"].source
    assert "Tanh.forward" not in calls


def test_training_under_autocast_and_a_long_function_have_regions(recorded):
    assert (recorded.spots["learn"].gradients, recorded.spots["learn"].autocast) == ([1, 2], "bfloat16")
    assert recorded.spots["learn"].random and recorded.spots["learn"].instances
    parts = [spot.calls for spot in recording.load(recorded.folder).spots if spot.sites[0].name == "long"]
    assert sorted(parts) == [4, 12]  # three runs of whole turns, and what is left


def test_strides_aliases_and_results_are_kept(recorded):
    instance = recorded.spots["relax"].instances[1]
    before, after = (storages.load(recorded.folder, each, "cpu") for each in (instance.before, instance.after))
    left, right, u = instance.arguments.values()
    assert (left.storage, left.stride, right.offset) == (right.storage, (520, 1), 8)
    torch.manual_seed(0)
    torch.rand(500, 512)
    assert torch.equal(storages.over(right, before), torch.rand(500, 520)[:, 8:])
    assert not torch.equal(storages.over(u, before), storages.over(u, after))

    instance = recorded.spots["accumulate"].instances[0]
    before, after = (storages.load(recorded.folder, each, "cpu") for each in (instance.before, instance.after))
    total, x = instance.arguments["total"], instance.arguments["x"]
    assert total.storage == x.storage
    torch.testing.assert_close(storages.over(total, after), storages.over(total, before) + 3 * storages.over(x, before))


def _edit(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


@pytest.mark.parametrize(
    "harm, cause",
    [
        (lambda rec: os.truncate(rec / "recording.json", 500), "cut off"),
        (lambda rec: os.truncate(next((rec / "tensors").iterdir()), 50), "cut off: .* has 50 of its"),
        (lambda rec: os.truncate(next((rec / "tensors").iterdir()), 1 << 30), "damaged: .* has 1073741824 bytes, not"),
        (lambda rec: next((rec / "tensors").iterdir()).unlink(), "cut off: .* is missing"),
        (lambda rec: (rec / "recording.json").unlink(), "not a recording"),
        (lambda rec: (rec / "recording.json").write_text("[1]"), "not written by hotloop"),
        (lambda rec: _edit(rec / "recording.json", version=2), "format version 2"),
        (lambda rec: _edit(rec / "recording.json", stored_bytes={"../x": 1}), "damaged at stored_bytes"),
    ],
)
def test_a_bad_recording_is_refused(copy, harm, cause):
    harm(copy)
    with pytest.raises(TaskError, match=cause):
        program.remix(copy, Options())


def test_changed_bytes_are_refused(copy, recorded):
    digest = recorded.spots["relax"].instances[0].before[0]
    path = recording.storage_path(copy, digest)
    path.write_bytes(path.read_bytes()[:-4] + b"oops")
    with pytest.raises(TaskError, match="damaged"):
        storages.load(copy, [digest], "cpu")


def test_a_changed_source_is_refused_but_not_another_line_ending(recorded):
    text = recorded.program.read_bytes()
    try:
        recorded.program.write_bytes(b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n"))
        assert recording.load(recorded.folder).spots
        recorded.program.write_bytes(text.replace(b"0.25", b"0.5"))
        with pytest.raises(TaskError, match=r"app\.py has changed"):
            recording.load(recorded.folder)
    finally:
        recorded.program.write_bytes(text)


def test_a_region_that_does_not_repeat_its_results_is_refused(recorded):
    spot = recorded.spots["relax"]
    changed = spot.model_copy(update={"source": spot.source.replace("0.25", "2.5")})
    with pytest.raises(Unfit, match="does not give what call 1 gave"):
        regions.remix_region(recorded.folder, changed, Options(), lambda device: None, None)


@pytest.fixture(scope="module")
def launch_judge(recorded):
    with LaunchJudge(recorded.folder, recorded.spots["accumulate"], "match", "none") as launch_judge:
        yield launch_judge


@pytest.mark.parametrize("changes", [{"BLOCK": 128}, {"coarsen": 4}, {"BLOCK": 32, "coarsen": 2}])
def test_state_is_restored_for_each_variant(launch_judge, recorded, changes):
    spot = recorded.spots["accumulate"]
    assert launch_judge.measure(variants.variant(spot, spot.source, changes)).median_us > 0


@pytest.mark.parametrize(
    "old, new, cause",
    [
        ("offsets < count", "offsets < count - 1", "differs from the original's"),
        ("x * SCALE", "(x * SCALE).to(tl.float16).to(tl.float32)", "differs from the original's"),
        ("    inside =", "    tl.store(total - 1, 0.0)\n    inside =", "out of bounds"),
        ("x * SCALE", "x * NOTHING", "NOTHING"),
        ("x * SCALE", "tl.abs(x) * SCALE", "standard normal"),  # right on all that was recorded
        ("decay * tl", "1.0 * tl", "standard normal"),
    ],
)
def test_a_wrong_variant_is_rejected(launch_judge, old, new, cause):
    assert old in launch_judge.original.kernel
    verdict = launch_judge.verify(
        launch_judge.original.model_copy(update={"kernel": launch_judge.original.kernel.replace(old, new)})
    )
    assert not verdict.accepted and cause in verdict.reason


def test_a_variant_must_hold_on_later_instances(launch_judge):
    """Totals stay under 4 in the first call, and pass 6 by the fourth."""
    text = launch_judge.original.kernel.replace(
        "tl.load(total + offsets, inside)", "tl.minimum(tl.load(total + offsets, inside), 6.0)"
    )
    overfit = launch_judge.original.model_copy(update={"kernel": text})
    assert launch_judge.measure(overfit).accepted
    verdict = launch_judge.verify(overfit)
    assert verdict.outcome == "wrong" and "with call 4" in verdict.reason


def test_a_launchs_certificate_is_checked_again(launch_judge, recorded, tmp_path):
    spot = recorded.spots["accumulate"]
    certificate = launch_judge.certify(variants.variant(spot, spot.source, {"BLOCK": 128}), tmp_path / "variant.json")
    certificate.save(tmp_path / "certificate.json")
    assert certificate.verdict.accepted and certificate.verdict.timing.interval

    answer = CliRunner().invoke(app, ["verify", str(tmp_path / "certificate.json"), "--sandbox", "none"])
    assert answer.exit_code == 0, answer.output
    assert "x original" in answer.output and "call 4" in answer.output


class ScriptedJudge:
    """`verdict` gives a variant's time, or the outcome that rejects it. The original takes 100 us."""

    def __init__(self, verdict):
        self.verdict, self.gpu_seconds, self.measured = verdict, 0.0, []
        self.baselines = SimpleNamespace(fastest="original", fastest_us=100.0)

    def measure(self, variant):
        verdict = self.verify(variant)
        self.measured.append(variant.settings)
        self.gpu_seconds += 1.0
        return verdict

    def verify(self, variant):
        found = self.verdict(variant)
        if isinstance(found, str):
            return Verdict(outcome=found, reason="no")
        timing = Timing(method="", baseline="original", candidate_us=(found,), interval=(99 / found, 101 / found))
        return Verdict.timed(timing, 100 / found)

    def certify(self, variant, path):
        return SimpleNamespace(verdict=self.verify(variant), save=lambda path: path.write_text("{}"))


@pytest.fixture
def remix_launch(recorded, tmp_path, monkeypatch):
    def remix(judge, folder=tmp_path, spot=recorded.spots["accumulate"], **options):
        monkeypatch.setattr(launches, "LaunchJudge", lambda *arguments: nullcontext(judge))
        return launches.remix_launch(folder, spot, Options(**{"effort": "quick", **options}), None)

    return remix


@pytest.mark.parametrize("outcome", ["wrong", "error"])
def test_sizes_beyond_a_wrong_one_are_not_tried(remix_launch, tmp_path, outcome):
    for seed in range(3):
        judge = ScriptedJudge(lambda variant: outcome)
        assert remix_launch(judge, tmp_path / str(seed), seed=seed)["status"] == "kept_original"
        sizes = [each["BLOCK"] for each in judge.measured if "BLOCK" in each]
        assert sizes == sorted(set(sizes), reverse=True) if outcome == "wrong" else set(sizes) == {32, 64, 128}


@pytest.mark.parametrize("stop", ["kill", "budget"])
def test_a_stopped_launch_goes_on_and_measures_nothing_twice(remix_launch, tmp_path, stop):
    def time_us(variant):
        return 80 / variant.settings.get("coarsen", 1) + variant.settings.get("BLOCK", 0) / 32

    def dying(variant):
        if len(first.measured) == 4:
            raise MemoryError
        return time_us(variant)

    first, again, whole = (
        ScriptedJudge(dying if stop == "kill" else time_us),
        ScriptedJudge(time_us),
        ScriptedJudge(time_us),
    )
    if stop == "kill":
        with pytest.raises(MemoryError):
            remix_launch(first)
    else:
        stopped = remix_launch(first, max_gpu_time=4)
        assert (stopped["stop_reason"], stopped["status"], stopped["trials"]) == ("max_gpu_time", "improved", 4)
    found, expected = remix_launch(again), remix_launch(whole, tmp_path / "whole")
    assert len(first.measured) == 4 and first.measured + again.measured == whole.measured
    assert (found["winner"], found["levels"]) == (expected["winner"], expected["levels"])
    assert found["levels"]["launch"] == 100 / 81 < found["levels"]["source"] == found["speedup"]


def test_a_leader_that_fails_its_certificate_gives_way(remix_launch):
    judge = ScriptedJudge(lambda variant: 90 - [*judge.measured, variant.settings].index(variant.settings))
    certify, certified = judge.certify, []

    def first_is_wrong(variant, path):
        certified.append(variant)
        return (
            certify(variant, path) if certified[1:] else SimpleNamespace(verdict=Verdict(outcome="wrong", reason="no"))
        )

    judge.certify = first_is_wrong
    found = remix_launch(judge)
    assert [each.settings for each in certified] == judge.measured[:-3:-1] and found["winner"] == certified[1]
    assert max(found["levels"].values()) == found["speedup"]


def test_every_gpu_knob_compiles(recorded, tmp_path):
    from hotloop.tools.codegen.triton.build import _offline
    from hotloop.tools.replay.hooks import import_text

    spot = recorded.spots["accumulate"]
    spot = spot.model_copy(update={"launch": spot.launch.model_copy(update={"interpreted": False})})
    head, _, body = spot.source.partition("    offsets =")
    source = head + "    for _ in range(count // 25):\n" + textwrap.indent("    offsets =" + body, "    ")
    changes = {knob: values[1] for level in variants.space(spot, source).values() for knob, values in level.items()}
    assert len(changes) == 11
    variant = variants.variant(spot, source, changes)
    with _offline(H100):
        kernel = import_text(variant.kernel, tmp_path).accumulate
        compiled = kernel.warmup(torch.float32, torch.float32, 101, 1.0, grid=variant.grid, **variant.overrides)
    assert variant.grid == (2,) and compiled.metadata.num_warps == 1
    assert all(text in compiled.asm["ptx"] for text in (".maxnreg 32", "evict_first", "st.global.cs"))


def test_a_model_rewrites_a_launch_and_repairs_it(recorded, launch_judge, remix_launch, monkeypatch):
    spot, prompts = recorded.spots["accumulate"], {}
    right = spot.source.replace("scaled(tl.load(x + offsets, inside))", "3.0 * tl.load(x + offsets, inside)")
    replies = {"1.1": right.replace("3.0 *", "2.0 *"), "1.1-repair-1": right, "1.2": f"import os\n{right}"}

    def ask(question, messages):
        prompts[question] = messages[-1]["content"]
        return f"```python\n{replies.get(question.removeprefix('rewrite-'), '')}```"

    def measure(variant):
        measured.append((variant, verdict := real_measure(variant)))
        return verdict

    real_measure, measured = launch_judge.measure, []
    monkeypatch.setattr(launch_judge, "measure", measure)
    monkeypatch.setattr("hotloop.agents.search.run.connect", lambda *_: SimpleNamespace(ask=ask, stop_reason=None))
    monkeypatch.setitem(launches.TRIALS, "quick", 0)
    remix_launch(launch_judge, model="files")
    assert "count: 101" in prompts["rewrite-1.1"] and "differs from the original's" in prompts["rewrite-1.1-repair-1"]
    assert "not: import os" in prompts["rewrite-1.2-repair-1"]
    tuned = [(variant, verdict) for variant, verdict in measured if "3.0 * tl.load(x" in variant.kernel]
    assert len(tuned) == 4 and tuned[0][1].accepted and {variant.origin for variant, _ in tuned} == {"model"}


@pytest.mark.parametrize("flaw, compile_us, origin", [("", 50, "compiler"), ("off", 50, "inductor"), ("off", 99, None)])
def test_a_regions_winner_must_hold_on_the_other_instances(tmp_path, flaw, compile_us, origin):
    other, seen = torch.rand(3), []

    def open_trial(task, precision, seed, compiled):
        seen.append(task.draw("cpu", seed)[0])
        verdict = SimpleNamespace(accepted=not flaw, reason=flaw)
        baselines = SimpleNamespace(entries=[SimpleNamespace(name="compile", dropped=None)])
        return nullcontext(SimpleNamespace(measure=lambda source, trusted: verdict, baselines=baselines))

    (kernel := tmp_path / "kernel.py").write_text("")
    found = {
        "kernel": str(kernel),
        "origin": "compiler",
        "moves": [],
        "baselines_us": {"eager": 100, "compile": compile_us},
    }
    result = Result(task="", status="improved", stop_reason="finished", **found)
    bench = SimpleNamespace(judge=SimpleNamespace(open=open_trial))
    winner, reason = regions._winner(
        Task(name="", source="", get_inputs=None), result, None, [[other]], Options(), bench
    )
    assert (winner and winner.origin) == origin and flaw in reason
    assert seen and all(torch.equal(each, other) for each in seen)


@pytest.mark.parametrize("speedup, origin", [(0.99, "compiler"), (0.8, "inductor")])
def test_a_tie_with_inductor_goes_to_our_kernel(tmp_path, speedup, origin):
    (tmp_path / "candidates").mkdir()
    (tmp_path / "candidates/abc.py").write_text("ours")
    found = {"folder": str(tmp_path), "moves": [], "baselines_us": {"eager": 100, "compile": 50}}
    result = Result(task="", status="kept_baseline", stop_reason="finished", **found)
    raced = SimpleNamespace(candidate="abc", speedup=speedup)
    winner, _ = regions._winner(Task(name="", source=""), result, raced, [], Options(), None)
    assert (winner.origin, winner.kernel == "ours") == (origin, origin == "compiler")


@pytest.fixture(scope="module")
def remixed(recorded):
    """The two spots that matter are given nearly all of the time, whatever this machine made of them."""
    whole = recording.load(recorded.folder)
    for spot in whole.spots:
        spot.seconds = {"relax": 300.0, "accumulate": 100.0}.get(spot.name, 0.0)
    recording.save(recorded.folder, whole)
    options = Options(effort="quick", compile_baseline=False, max_time=3000)
    return {each.name: each for each in program.remix(recorded.folder, options).outcomes}


def test_remix_and_replay(recorded, remixed, hotloop):
    assert [remixed[name].instances for name in ("relax", "accumulate")] == [2, 2], remixed
    assert remixed["relax"].winner.origin == "compiler" and remixed["Sequential.forward"].status == "skipped"
    launch = remixed["accumulate"]
    assert list(launch.levels) == ["launch", "compiler", "source"] and launch.provisional and launch.winner.grid < (7,)
    assert recording.read(recorded.folder, Remix).outcomes[0] == remixed["relax"]
    certificate = Certificate.load(recorded.folder / "runs" / launch.key / "certificate.json")
    certificate.check_hashes()
    assert certificate.verdict.speedup == launch.speedup == launch.levels["source"]

    done = hotloop("replay", recorded.folder, "--runs", 0, "--json", "--", sys.executable, recorded.program, "lean")
    assert done.returncode == 0, done.stderr
    assert set(json.loads(done.stdout)["used"]) == {remixed["relax"].key, remixed["accumulate"].key}
    numbers = [[float(word) for word in text.split()] for text in (done.stderr, recorded.done.stdout)]
    assert numbers[0] == pytest.approx(numbers[1], rel=1e-4)


def test_the_backend_takes_that_kernel_from_memory(recorded, remixed, caplog):
    namespace = {}
    exec("def relax" + recorded.program.read_text().partition("def relax")[2].partition("def wary")[0], namespace)
    u, wide = torch.randn(500, 512), torch.randn(500, 520)
    expected = namespace["relax"](u.clone(), wide[:, :512], wide[:, 8:])
    saved = (torch.ones(1, requires_grad=True) * u).sum()
    with caplog.at_level("INFO", backend.log.name):
        relax = torch.compile(namespace["relax"], backend="hotloop", options={"compile_baseline": False})
        assert relax(u, wide[:, :512], wide[:, 8:]) is u
    assert "1 kernels stand in" in caplog.text  # though the tape spells its calls in another way
    torch.testing.assert_close(u, expected)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        saved.backward()
