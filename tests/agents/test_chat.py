"""The chat at 80 x 24, through Textual's pilot. The search is real; its compiler, judge and model are scripted."""

import asyncio
import functools
import json
import threading
import time
from contextlib import nullcontext
from pathlib import Path

import pytest
from textual.events import Key, Paste

from hotloop.agents.llm.client import load_litellm
from hotloop.chat.choices import SUGGESTIONS, Choices
from hotloop.chat.screen import Chat

CODE = """import torch
class Model(torch.nn.Module):
    def forward(self, x):
        return 2 * x
def get_inputs():
    return [torch.rand(4, 8)]
"""


class User:
    def __init__(self, pilot):
        self.pilot, self.app = pilot, pilot.app

    @property
    def screen(self):
        return "\n".join(strip.text for strip in self.app.screen._compositor.render_strips())

    async def sends(self, text):
        """In one burst, as a terminal delivers it."""
        self.app.post_message(Paste(text))
        self.app.post_message(Key("enter", "\r"))
        await self.pilot.pause()

    async def sees(self, *texts):
        await self.until(lambda: all(text in " ".join(self.screen.split()) for text in texts))

    async def until(self, condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline and self.app.is_running, self.screen
            await asyncio.sleep(0.05)


@pytest.fixture
def server(server):
    load_litellm()  # here, where no polling of the screen slows it down
    return server


def in_chat(test):
    @functools.wraps(test)
    def run(user, **fixtures):
        async def drive():
            async with Chat(Choices()).run_test(size=(80, 24)) as pilot:
                user.__init__(pilot)
                await test(user, **fixtures)

        asyncio.run(drive())

    return run


@pytest.fixture
def user(world, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in (*SUGGESTIONS, "HOTLOOP_MODEL", "HOTLOOP_API_BASE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOTLOOP_EFFORT", "quick")
    monkeypatch.setenv("HOTLOOP_DEVICE", "cpu")
    monkeypatch.setattr("hotloop.agents.search.workbench.Workbench", lambda options: nullcontext(world))
    Path("double.py").write_text(CODE)
    world.offer(tiled=["us=80", "us=40"], naive=["wrong"])
    return User.__new__(User)


def hold(world, verdicts):
    """Pauses the judge after so many verdicts, until the event is set."""
    release = threading.Event()
    world.before_verdict = lambda: len(world.calls) < verdicts or release.wait(60)
    return release


@in_chat
async def test_a_file_runs_stops_resumes_and_exports_with_no_key(user, world):
    release = hold(world, verdicts=1)
    await user.sends("please optimize double.py")
    await user.sees("verifier measuring", "forecast", "tiled 80.0 us 1.25x", "baseline 100.0 us, now 80.0 us")
    await user.sends("use wider tiles")
    await user.sees("no model to steer")
    await user.pilot.press("ctrl+c")
    release.set()
    await user.sees("double: improved", "1.25x", "/resume")

    await user.sends("/resume")
    await user.sees("2.50x (2.42 to 2.58)", "ready")
    assert sorted(world.judged("measure")) == ["us=40", "us=80", "wrong"]
    await user.sends("/kernels")
    await user.sees("2.50x certified", "wrong row 3 is off by 7")
    await user.sends("/diff")
    await user.sees("-us=80 +us=40")
    await user.sends("why is it faster?")
    await user.sees("takes 40.0 us, and the fastest baseline (compile) 100.0 us")

    Path("kernel.py").write_text("mine")
    await user.sends("/export")
    await user.sees("kernel.py exists")
    await user.sends("/export my kernels")
    await user.sees("Wrote my kernels/kernel.py")
    assert (Path("kernel.py").read_text(), Path("my kernels/kernel.py").read_text()) == ("mine", "us=40")
    assert json.loads(Path("my kernels/certificate.json").read_text())["kernel"] == "kernel.py"


@in_chat
async def test_an_error_in_a_run_is_shown_as_text_and_loses_nothing(user, world):
    def break_down():
        if world.calls:
            raise ValueError("x[mask] [/a/k.py] \x1b[2J")

    world.before_verdict = break_down
    await user.sends(CODE.replace("\n", "\r"))  # as terminals paste it
    await user.sees("ValueError: x[mask] [/a/k.py] ?[2J", "/resume goes on")
    assert next(Path("hotloop-runs").glob("op_*.py")).read_text() == CODE
    await user.sends("/code")
    await user.sees("tiled: measured us=80")
    world.before_verdict = lambda: None
    await user.sends("/resume")
    await user.sees("improved", "2.50x")
    assert world.judged("measure").count("us=80") == 1


@in_chat
async def test_bad_input_gets_its_cause(user):
    for text, cause in {
        "/no/such/[b]file.py": "/no/such/[b]file.py",
        "rmsnrm": "did you mean rmsnorm",
        "/frobnicate": "there is no /frobnicate",
        "/set effort huge": "'huge'",
        "/set colour red": "colour is not a setting",
        "/export": "no result yet",
        "/model yes": "write /model NAME",
        "[red]softmax[/] with a \x1b[31m mask": "> [red]softmax[/] with a ?[31m mask Without a model",
    }.items():
        await user.sends(text)
        await user.sees(cause, "ready")
    await user.pilot.press("/", "h", "tab", "enter")
    await user.sees("model.py a file", "/quit leave")
    await user.pilot.press("up")
    assert user.app.focused.text == "/help"


@in_chat
async def test_nothing_is_spent_until_the_suggestion_is_accepted(user, server):
    server.replies(server.says("It reads x[i] once."))
    await user.sends(f"/set api_base {server.url}")
    await user.sees("/model yes uses openai/gpt-5")
    await user.sends("double.py")
    await user.sees("improved", "ready")
    await user.sends("why?")
    await user.sees("takes 40.0 us")
    assert server.requests == [] and server.key not in user.screen

    await user.sends("/model yes")
    await user.sees("at most $2 a run")
    await user.sends("why is it faster?")
    await user.sees("It reads x[i] once.", "openai/gpt-5, $0.00")
    (request,) = server.requests
    assert "us=40" in json.dumps(request) and "why is it faster?" in json.dumps(request)
    assert user.app.conversation.cost.tokens == 150


@in_chat
async def test_a_described_op_runs_only_after_yes_and_can_be_steered(user, world, server):
    marked = CODE + "open('it-ran', 'w').close()\n"
    server.replies(server.says(f"Here:\n```python\n{marked}```"))
    await user.sends(f"/model openai/gpt-4o {server.url}")
    await user.sends("triple a matrix")
    await user.sees("return 2 * x", "Run it?", "yes runs the reference")
    await user.sends("no, double it")
    await user.until(lambda: len(server.requests) == 2)
    await user.sees("yes runs the reference")
    assert [turn["content"] for turn in server.requests[1]["messages"][1:]] == [
        "triple a matrix",
        marked,
        "no, double it",
    ]
    assert not Path("it-ran").exists()

    release = hold(world, verdicts=1)
    server.replies(server.says("```python\nclass ModelNew: us=20\n```"))
    await user.sends("yes")
    await user.sees("verifier measuring")
    await user.sends("keep rows in registers")
    await user.sends("why does it win?")
    await user.sees("The planner reads that", "I will answer")
    release.set()
    await user.until(lambda: "why does it win?" in json.dumps(server.requests[-1]))
    await user.sees("ready")
    assert Path("it-ran").exists()
    assert "keep rows in registers" in json.dumps(server.requests[2])
    assert not user.app.conversation.attempt.progress.unread_advice
