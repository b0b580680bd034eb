"""Starting a program, choosing among winners, and sharing the budget. Nothing here needs a kernel."""

import inspect
import os
import runpy
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from hotloop.agents.models.program import allowance
from hotloop.agents.search.options import Options
from hotloop.evals.benchmarks.programs import bench
from hotloop.tasks import TaskError
from hotloop.tools.replay import hooks, whole
from hotloop.tools.replay.command import Command, Ended
from hotloop.tools.replay.recorder import TOO_LARGE, RecordingWriter
from hotloop.tools.replay.recording import FunctionSite, Outcome, Recording, Spot, load
from hotloop.tools.replay.stopwatch import Steady

INTROSPECT = "import sys; print(__name__, sys.argv, sys.path[0], sys.flags.optimize, input()); sys.exit(7)"


@pytest.mark.parametrize("words", [["app.py", "--out", "-x"], ["-Om", "app", "a b"], ["-X", "utf8", "-c", INTROSPECT]])
def test_a_program_sees_what_it_would_without_us(tmp_path, monkeypatch, words):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "app.py").write_text(f"\ufeff{INTROSPECT}\r\n")
    (tmp_path / "in").write_text("typed\n")
    command, seen = Command.parse([sys.executable, *words]), []
    for job in (None, {"do": "record", "folder": ".", "command": [], "instances": 1, "max_bytes": 1}):
        with open("in", "rb") as source, open("out", "wb") as out:
            seen.append((command.run(job, stdin=source, stdout=out).status, (tmp_path / "out").read_text()))
    assert seen[0] == seen[1] and seen[0][0] == 7 and "typed" in seen[0][1]


@pytest.mark.parametrize(
    "words, cause",
    [
        ([], "name the program"),
        (["missing.py"], "Did you mean `python missing.py`"),
        (["true"], "is not Python"),
        ([sys.executable, "-u"], "names no script"),
        ([sys.executable, "missing.py"], "no file missing.py"),
    ],
)
def test_a_bad_command_is_refused(words, cause):
    with pytest.raises(TaskError, match=cause):
        Command.parse(words)


def test_a_folder_in_use_is_left_alone(tmp_path):
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(TaskError, match="not empty"):
        whole.record(Command.parse([sys.executable, "-c", ""]), tmp_path, 3, 1)
    assert [path.name for path in tmp_path.iterdir()] == ["notes"]


def test_an_interrupt_reaches_the_program(tmp_path):
    code = "import time; print('ready', flush=True); time.sleep(600)"
    words = [
        "-c",
        "from hotloop.cli import main; main()",
        "record",
        "--out",
        tmp_path,
        "--",
        sys.executable,
        "-c",
        code,
    ]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, *words], start_new_session=True, **pipes) as process:
        assert process.stdout.readline() == "ready\n"
        process.send_signal(signal.SIGINT)
        assert "KeyboardInterrupt" in process.stderr.read()
    assert process.returncode == load(tmp_path).status == 130


COUNTS_SIGNALS = """
import os, signal, sys, time
heard = []
signal.signal(int(sys.argv[1]), lambda *_: heard.append(1))
if sys.argv[2] == "True":
    os.setpgid(0, 0)
for turn in (1, 2):
    print("ready", flush=True)
    deadline = time.monotonic() + 20
    while len(heard) < turn and time.monotonic() < deadline:
        pass
    time.sleep(0.5)
sys.exit(len(heard))
"""


@pytest.mark.parametrize(
    ("number", "send", "leaves_the_group"),
    [
        (signal.SIGINT, os.killpg, False),
        (signal.SIGTERM, os.killpg, False),
        (signal.SIGHUP, os.kill, False),
        (signal.SIGINT, os.killpg, True),
    ],
)
def test_the_program_hears_each_signal_once(tmp_path, number, send, leaves_the_group):
    ours = [sys.executable, "-c", "from hotloop.cli import main; main()", "record", "--out", tmp_path, "--"]
    program = [sys.executable, "-c", COUNTS_SIGNALS, str(int(number)), str(leaves_the_group)]
    with subprocess.Popen([*ours, *program], start_new_session=True, stdout=subprocess.PIPE, text=True) as process:
        for _ in range(2):
            assert process.stdout.readline() == "ready\n"
            send(process.pid, number)
    assert process.returncode == 2


def test_a_live_function_keeps_its_identity_and_closure():
    count = 0

    def step(a, /, b=2, *rest, c, d=4, **more):
        nonlocal count
        count += 1
        return a, b, rest, c, d, more

    signature = inspect.signature(step)
    hooks.decorate_live(step.__code__, lambda function: lambda *args, **kwargs: ["seen", function(*args, **kwargs)])
    assert step(1, c=3, e=5) == ["seen", (1, 2, (), 3, 4, {"e": 5})]
    assert (count, inspect.signature(step)) == (1, signature)


def test_functions_are_decorated_as_their_module_runs(tmp_path, monkeypatch):
    path = tmp_path / "decorated_app.py"
    path.write_text("class A:\n    @staticmethod\n    def f(): return 1\ng = lambda: 2\ndef h(): return 3\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    sites = [
        FunctionSite(name=name, path=str(path.resolve()), line=line) for name, line in (("A.f", 2), ("<lambda>", 4))
    ]
    hooks.decorate_at_import(dict.fromkeys(sites, lambda function: lambda: -function()))
    module = runpy.run_module("decorated_app", run_name="__main__")
    assert (module["A"].f(), module["g"](), module["h"]()) == (-1, -2, 3)


def test_the_cap_goes_to_the_hottest_spots(tmp_path):
    recording = Recording(command=["python"])
    writer, spots = RecordingWriter(tmp_path, recording, 3, 2500, {}), {}
    for digit, (name, seconds, length) in enumerate(
        [("cold", 1, 250), ("warm", 2, 250), ("hot", 9, 250), ("big", 9, 999)]
    ):
        site = FunctionSite(name=name, path="", line=0)
        spots[name] = Spot(key=str(digit) * 16, sites=[site], inputs="", device="cpu", source="", seconds=seconds)
        writer.add(spots[name], [])
        for _ in range(16):
            x = torch.rand(length)
            writer.call(spots[name], lambda storages, x=x: {"x": storages.view(x)}, list)
    assert {name: len(spot.instances) for name, spot in spots.items()} == {"cold": 0, "warm": 1, "hot": 1, "big": 0}
    assert spots["cold"].unfit == spots["big"].unfit == TOO_LARGE
    assert sum(path.stat().st_size for path in (tmp_path / "tensors").iterdir()) <= 2500


def test_what_a_gpu_waited_for_once_is_not_counted():
    steady = Steady()
    calls = [(302, 300), (2, 1), (2, 1), (90, 88), (2, 1)]  # between the events, and on the host
    assert [steady.seconds("matmul", *call) for call in calls] == [2] * 5
    assert steady.seconds("another shape", 50, 1) == 49
    disturbed = [(400, 1), (200, 1), *[(10, 1)] * 6]
    assert sum(steady.seconds("beside another program", *call) for call in disturbed) == 80


def test_a_race_goes_on_where_it_was_cut_off(tmp_path, monkeypatch):
    def run(command, folder, keys):
        side = "replayed" if keys else "compile" if "--compile" in command.words else "unmodified"
        seconds, output = {"unmodified": (10, "1.0"), "compile": (8, "1.0"), "replayed": (6, "1.1")}[side]
        return whole.ProgramRun(Ended(0, seconds, False), frozenset(keys), output, "")

    monkeypatch.setattr(whole, "quiet_run", run)
    known = {"compile": {"error": None}, "remix": {"outcomes": []}, "replay": {"kept": ["a" * 16]}}
    experiment = bench.Experiment("solver", SimpleNamespace(device="cpu", out=tmp_path), known)
    next(experiment.race(0))
    assert "| 10.0 s (one run) | not run yet | not run yet |" in bench.report({"solver": known})
    assert [len(list(experiment.race(turn))) for turn in (0, 0, 1)] == [2, 0, 3]
    assert "| 6.0 s (6.0 to 6.0) | 40% | `1.0` became `1.1` |" in bench.report({"solver": known})


def test_budgets_follow_the_share_of_time():
    spent = Outcome(key="0" * 16, name="", kind="region", share=0.5, status="improved", usd=1.0, tokens=100)
    allowed = allowance(Options(max_time=100, max_usd=5, max_tokens=500), 0.25, 20, [spent])
    assert (allowed.max_time, allowed.max_usd, allowed.max_tokens, allowed.max_gpu_time) == (20, 1, 100, None)
    assert allowance(Options(max_time=100), 1.0, 101, []) is None


FAST, SLOW, UNUSED, FATAL = (digit * 16 for digit in "abcd")


def scripted(gains, fails=False):
    def run(keys):
        status = int(fails or FATAL in keys)
        ended = Ended(status, 10.0 - sum(gains.get(key, 0) for key in keys), False)
        return whole.ProgramRun(ended, frozenset(keys) - {UNUSED}, "sum 1.0\n", "boom" * status)

    return run


def test_only_winners_that_help_the_program_are_kept():
    choice = whole.choose(scripted({FAST: 4, SLOW: -1}), [FAST, SLOW, UNUSED, FATAL], 3, "")
    assert (choice.kept, choice.before_s, choice.after_s, choice.difference) == ([FAST], [10] * 3, [6] * 3, None)
    assert choice.dropped == {
        SLOW: "the program takes 7.00 s with it, and 6.00 s without",
        UNUSED: "the program never makes the call that it was judged for",
        FATAL: "the program exits with status 1 with it: boom",
    }
    assert whole.choose(scripted({FAST: 0.1}), [FAST], 3, "").kept == []
    with pytest.raises(whole.Unmeasurable):
        whole.choose(scripted({}, fails=True), [FAST], 3, "")


def test_winners_that_share_a_start_up_cost_are_dropped_together():
    small = ["e" * 16, "f" * 16]

    def run(keys):
        return scripted({FAST: 2, small[0]: 1, small[1]: 1, "start": -5})(
            [*keys, *["start"] * bool({*small} & {*keys})]
        )

    choice = whole.choose(run, [FAST, *small], 1, "", inductors=small)
    assert (choice.kept, choice.after_s) == ([FAST], [8])


@pytest.mark.parametrize(
    "output, agrees",
    [("loss 2.0001 in 0.5 s", True), ("loss 2.1 in 3.1 s", False), ("loss nan in 3.1 s", False), ("", False)],
)
def test_outputs_are_compared_apart_from_what_varies_anyway(output, agrees):
    assert (whole.first_difference(["loss 2.0 in 3.1 s", "loss 2.0 in 2.9 s"], output) is None) == agrees
