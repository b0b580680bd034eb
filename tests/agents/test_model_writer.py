"""The search with a model on a loopback server. The compiler and the judge are scripted."""

import json
import threading
import time
from pathlib import Path

import pytest

from hotloop.agents.llm import client
from hotloop.agents.llm.questions import ask_about
from hotloop.agents.search import external_code
from hotloop.agents.search.control import Control
from hotloop.agents.search.options import Options
from hotloop.tasks import TaskError
from hotloop.tools.judge.nvidia.counters import Counters
from hotloop.tools.target import Target

PLANS = "Memory-bound.\n## Plan 1\nUse wider loads.\n## Plan 2\nSkip the zeros."


def answer(text):
    return f'Here it is.\n```python\ndef run(x):\n    return "{text}"\n```\n'


def prompts(server, role):
    texts = [request["messages"][-1]["content"] for request in server.requests]
    return [text for text in texts if f"You are {role}" in text]


@pytest.fixture
def writers(server):
    """Scripts the writers from their prompts. The planner always gives PLANS."""

    def writers(reply):
        def script(request):
            prompt = request["messages"][-1]["content"]
            said = PLANS if "You are the planner" in prompt else reply(prompt)
            return server.says(said) if isinstance(said, str) else said

        server.script = script

    return writers


@pytest.fixture
def search(world, server):
    world.offer(a=["us=50"])
    return lambda **options: world.search(**{"model": "openai/gpt-4o", "api_base": server.url, **options})


def test_plans_reach_the_writers_whose_code_is_guarded_and_never_trusted(world, server, writers, search):
    writers(lambda prompt: answer("us=10" if "wider loads" in prompt else "us=25"))
    result = search()

    assert (result.origin, result.speedup, result.tokens) == ("model", 10.0, 450)
    assert (result.model_added.speedup, result.model_added.share_right) == (5.0, 1.0)
    for prompt in prompts(server, "the planner") + prompts(server, "a writer"):
        assert all(part in prompt for part in ("us=50", "return 2 * x", "float32[4, 8]", "y[i] = 2 * x[i]", "2.00x"))
    assert len({request["messages"][0]["content"] for request in server.requests}) == 1
    assert "`Split(at, loop, factor)`: m:100" in server.requests[0]["messages"][0]["content"]
    assert "Layout((4, 8), (8, 1), torch.float32)" in Path(result.kernel).read_text()
    assert not any("def run" in source for source in world.compiled)

    world.calls.clear()
    assert world.search().origin == "memory"
    assert {trusted for _, text, trusted in world.calls if "def run" in text} == {False}


def test_parallel_writers_take_turns_to_parse_code(writers, search, monkeypatch):
    """Python 3.11.5 to 3.11.7 raise SystemError when two threads parse at once."""
    code_of, inside, alone = external_code.code_of, threading.Lock(), []

    def slowly(candidate, run):
        alone.append(first := inside.acquire(blocking=False))
        if first:
            time.sleep(0.03)
            inside.release()
        return code_of(candidate, run)

    monkeypatch.setattr(external_code, "code_of", slowly)
    writers(lambda prompt: answer("us=10"))
    assert search().speedup == 10.0
    assert len(alone) >= 4 and all(alone)


def test_a_model_s_code_is_not_run_while_it_is_wrapped(writers, search, tmp_path):
    writers(lambda prompt: f"```python\nopen({str(tmp_path / 'ran')!r}, 'w')\ndef run(x): return 'us=10'\n```")
    assert search().speedup == 10.0
    assert not (tmp_path / "ran").exists()


def test_moves_go_through_the_compiler_and_a_refusal_goes_back_to_the_model(world, writers, search):
    writers(lambda prompt: f"```moves\n{'us=20' if 'do not fit' in prompt else 'illegal'}\n```")
    result = search()
    assert (result.origin, result.speedup) == ("model", 5.0)
    assert ("certify", "us=20", True) in world.calls


def test_an_edit_repairs_the_rejected_kernel(writers, search):
    edit = '<<<<<<< SEARCH\n    return "us=20 wrong"\n=======\n    return "us=20"\n>>>>>>> REPLACE'
    writers(lambda prompt: edit if "off by 7" in prompt else answer("us=20 wrong"))
    assert search().speedup == 5.0


@pytest.mark.parametrize(
    ("first", "feedback"),
    [(answer("us=60 subtle"), "off by 7"), ("No.", "no ```python block"), ("```\ndef run(:\n```", "does not parse")],
)
def test_a_bad_answer_is_repaired_from_its_verdict(writers, search, first, feedback):
    writers(lambda prompt: answer("us=20") if feedback in prompt else first)
    result = search()
    assert result.speedup == 5.0
    assert (result.model_added.kernels, result.model_added.right, result.model_added.plans_right) == (4, 2, 2)


def test_a_kernel_is_ranked_at_its_tuned_time(server, writers, search):
    tunable = '```python\ndef run(x):\n    return """\n    us=80 # tune: 10, 80\n    """\n```'
    writers(lambda prompt: tunable if "wider loads" in prompt else "```moves\nus=45  # tune: 40, 45\n```")
    assert search(effort="normal").speedup == 10.0
    second = prompts(server, "the planner")[1]
    assert "Use wider loads.\n  Outcome: 10.0 us" in second
    assert second.index("Written by the model: 10.0 us") < second.index("Written by the compiler: 40.0 us")
    assert "for ideas only\nWritten by the compiler: 40.0 us" in prompts(server, "a writer")[-1]


def test_on_a_gpu_a_slowed_rival_does_not_displace_the_keyless_kernel(world, writers, search, monkeypatch):
    def slowed_for_strangers(path, trusted):
        certificate = certify(path, trusted)
        verdict = certificate.verdict.model_copy(update={} if trusted else {"speedup": 3.0})
        return certificate.model_copy(update={"verdict": verdict})

    world.target, certify = Target("cuda", "Test GPU", "sm_90", 132), world.certify
    world.read_counters = lambda source, trusted: Counters()
    writers(lambda prompt: answer("us=70"))
    monkeypatch.setattr(world, "certify", slowed_for_strangers)
    result = search()
    assert (result.origin, result.speedup, result.model_added.speedup) == ("compiler", 2.0, pytest.approx(50 / 70))


def test_a_flattering_first_timing_does_not_displace_the_keyless_kernel(world, writers, search, monkeypatch):
    writers(lambda prompt: answer("us=70"))
    measure = world.measure
    monkeypatch.setattr(world, "measure", lambda source, trusted: measure(source.replace("us=70", "us=7"), trusted))
    result = search()
    assert (result.origin, result.speedup, result.model_added.speedup) == ("compiler", 2.0, pytest.approx(50 / 70))


@pytest.mark.parametrize("fault", ["wrong", "rate limit", "stall", "empty", "cut off", "not json", "prose"])
def test_no_fault_of_the_model_ends_the_run_or_costs_speed(server, search, monkeypatch, fault):
    monkeypatch.setattr(client, "TIMEOUT_S", 0.1 if fault == "stall" else 60)
    reply = {
        "wrong": server.says(answer("us=1 wrong")),
        "rate limit": server.fails(429, "slow down"),
        "empty": server.says(""),
        "cut off": server.says(answer("us=1"), "length"),
        "not json": (200, b"<html>"),
        "prose": server.says("I would rather not."),
    }.get(fault)
    server.script = lambda request: reply or server.stalls(request)
    result = search()
    assert (result.origin, result.speedup, result.stop_reason) == ("compiler", 2.0, "finished")
    assert result.model_added.right == 0
    assert len(server.requests) <= 5 * (1 if fault in ("wrong", "prose") else client.ATTEMPTS)


@pytest.mark.parametrize(("status", "text", "fix"), [(401, "bad key", "key"), (429, "insufficient_quota", "billing")])
def test_a_refusal_keeps_the_results_and_the_run_goes_on_once_it_is_fixed(world, server, search, status, text, fix):
    server.replies(server.says(PLANS), server.fails(status, text))
    stopped = search()
    assert (stopped.speedup, stopped.stop_reason, stopped.tokens) == (2.0, "model_refused", 150)
    assert fix in world.events("notice")[-1].text

    server.replies(server.says(answer("us=10")))
    assert search().speedup == 10.0
    assert (world.judged("measure").count("us=50"), len(prompts(server, "the planner"))) == (1, 1)


def test_a_spent_cap_is_not_spent_again_by_the_same_command(server, search):
    server.script = lambda request: server.says(PLANS, completion_tokens=request["max_tokens"])
    for _ in range(2):
        result = search(max_usd=0.07)
        assert (result.speedup, result.stop_reason, len(server.requests)) == (2.0, "max_usd", 1)
        assert 0.042 < result.usd <= 0.07  # the rest was set aside for the prompt


def test_an_overlong_prompt_is_asked_again_without_the_parent(server, writers, search):
    too_long = server.fails(400, "This model's maximum context length is 8 tokens")
    writers(lambda prompt: too_long if "us=50" in prompt else answer("us=10"))
    assert search().speedup == 10.0


def test_each_role_has_its_model(server, writers, search):
    writers(lambda prompt: answer("us=10"))
    search(planner_model="openai/gpt-4o-mini")
    assert [request["model"] for request in server.requests] == ["gpt-4o-mini", "gpt-4o", "gpt-4o"]


def test_words_in_mid_run_reach_the_planner_and_buy_a_round(world, server, writers, search):
    control = Control()

    def reply(prompt):
        if "wider loads" in prompt and "no atomics" not in prompt:
            control.steer("no atomics, please")
        return answer("us=10")

    writers(reply)
    search(control=control)
    assert ["no atomics" in prompt for prompt in prompts(server, "the planner")] == [False, True]
    assert [event.text for event in world.events("steered")] == ["no atomics, please"]


def test_a_caller_stops_the_run_and_asks_about_it_within_the_cap(world, server, writers, search, caplog):
    control = Control()
    writers(lambda prompt: control.stop() or server.stalls(prompt))
    stopped = search(control=control)
    assert (stopped.stop_reason, stopped.speedup) == ("interrupted", 2.0)
    assert not [record for record in caplog.records if record.name == "concurrent.futures"]

    server.replies(server.says("It fuses."))
    options = Options(model="openai/gpt-4o", api_base=server.url)
    assert ask_about(world.folder, "Why is it faster?", options) == "It fuses."
    assert all(part in str(server.requests[-1]) for part in ("Why is it faster?", "a: 50.0 us", "us=50"))
    with pytest.raises(TaskError, match="max_tokens"):
        ask_about(world.folder, "And then?", options.model_copy(update={"max_tokens": stopped.tokens}))

    writers(lambda prompt: answer("us=10"))
    assert (search().speedup, len(prompts(server, "the planner"))) == (10.0, 1)


def test_a_later_run_learns_what_worked_and_what_failed(server, writers, search):
    writers(lambda prompt: answer("us=10" if "wider loads" in prompt else "us=5 wrong"))
    search()
    search()
    first, second = prompts(server, "the planner")
    assert "Lessons" not in first
    assert "double: Use wider loads. => 10.0 us, 10.00x the baseline, 5.00x its parent" in second
    assert "double: Skip the zeros. => wrong: row 3 is off by 7" in second


def test_a_log_is_replayed_as_a_model(world, server, writers, search):
    writers(lambda prompt: answer("us=20" if "rejected" in prompt else "us=20 wrong"))
    first = search()
    world.memory = None
    server.requests.clear()
    again = search(model=f"replay:{world.folder / 'events.jsonl'}")
    assert (again.speedup, again.model_added, again.tokens, server.requests) == (5.0, first.model_added, 0, [])
    with pytest.raises(TaskError, match="no reply to replay"):
        search(model=f"replay:{world.folder / 'result.json'}")


def test_replies_can_come_as_files(world, monkeypatch):
    monkeypatch.setattr(client, "load_litellm", None)
    world.offer(a=["us=50"])

    def reply(prompt, text, encoding="utf-8"):
        Path(prompt.replace(".prompt.", ".reply.")).write_text(text, encoding=encoding, newline="\r\n")

    result = world.search(model="files")
    assert (result.stop_reason, result.speedup, len(result.prompts)) == ("awaiting_replies", 2.0, 1)
    reply(result.prompts[0], PLANS, "utf-8-sig")
    first, second = world.search(model="files").prompts
    assert "Skip the zeros." in Path(second).read_text()
    reply(first, answer("us=20"), "utf-16")
    result = world.search(model="files")
    assert (result.speedup, result.prompts) == (5.0, [second])
    reply(second, answer("us=10"))
    result = world.search(model="files")
    assert (result.speedup, result.stop_reason, result.prompts) == (10.0, "finished", [])
    assert world.judged("measure").count("us=50") == 1
    assert len(world.events("model_replied")) == 3
    assert json.loads((world.folder / "result.json").read_text())["model_added"]["plans_right"] == 2
    assert world.search(model="files").stop_reason == "awaiting_replies"  # a new run takes no old reply


OWN = """import triton

@triton.jit
def double(x, BLOCK): ...

class ModelNew:
    def forward(self, x):
        double[(1,)](x, BLOCK=3)  # us=30
"""


def test_the_user_s_triton_kernel_is_tuned_with_no_key_and_comes_back_as_a_diff(world, monkeypatch):
    world.offer(a=["us=50"])
    verdict = world._verdict

    def more_warps_are_faster(stage, source, trusted, wrong):
        return verdict(stage, source.replace("us=30", "us=20") if "num_warps=8" in source else source, trusted, wrong)

    monkeypatch.setattr(world, "_verdict", more_warps_are_faster)
    result = world.search(own_kernel=OWN, effort="deep")
    assert (result.origin, result.speedup, result.model_added) == ("user", 5.0, None)
    changes = [line for line in Path(result.diff).read_text().splitlines()[2:] if line[0] in "+-"]
    assert changes[0] == "-        double[(1,)](x, BLOCK=3)  # us=30"
    assert len(changes) == 2 and "num_warps=8" in changes[1]
    assert not any(trusted for _, text, trusted in world.calls if "triton" in text)


def test_the_user_s_kernel_is_a_parent_even_when_it_is_not_the_fastest(writers, search):
    edit = "<<<<<<< SEARCH\nclass ModelNew:  # us=90\n=======\nclass ModelNew:  # us=10\n>>>>>>> REPLACE"
    writers(lambda prompt: edit)
    result = search(own_kernel="class ModelNew:  # us=90\n    ...\n")
    assert Path(result.kernel).read_text() == "class ModelNew:  # us=10\n    ...\n"
