import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from hotloop.agents.llm import client as llm
from hotloop.agents.llm.client import Client, NoReply, PromptTooLong, check_model
from hotloop.agents.search.budget import Budget, Stopped, spent
from hotloop.agents.search.options import Options
from hotloop.memory.events import EventLog
from hotloop.tasks import TaskError

HELLO = [{"role": "user", "content": "hello"}]
REPLY_USD = 100 * 2.5e-6 + 50 * 10e-6  # gpt-4o's list price


@pytest.fixture
def connect(server, tmp_path):
    def connect(model="openai/gpt-4o", interrupt=None, **caps):
        log = EventLog(tmp_path / "events.jsonl", "run")
        budget = Budget(Options(**caps), log, interrupt or threading.Event(), time.monotonic())
        return Client(model, server.url, budget, log), log

    return connect


def test_a_reply_is_logged_with_its_cost_and_paid_for_once(server, connect):
    server.replies(server.says("hi"))
    for _ in range(2):
        client, log = connect()
        assert client.ask("q", HELLO) == "hi"
    assert len(server.requests) == 1
    assert log.events[0].messages == HELLO
    assert (spent(log.events).tokens, spent(log.events).usd) == (150, pytest.approx(REPLY_USD))


@pytest.mark.parametrize(("content", "reason"), [(None, "length"), ("", "stop"), ("half an ans", "error")])
def test_an_empty_or_cut_reply_is_billed_and_asked_again(server, connect, content, reason):
    server.replies(server.says(content, reason), server.says("whole"))
    client, log = connect()
    assert client.ask("q", HELLO) == "whole"
    assert spent(log.events).usd == pytest.approx(2 * REPLY_USD)


@pytest.mark.parametrize("reply", [(429, "slow down"), (503, "busy"), b"<html>", b"{}"])
def test_a_lasting_fault_makes_exactly_three_requests(server, connect, reply):
    server.replies((200, reply) if isinstance(reply, bytes) else server.fails(*reply))
    client, _ = connect()
    with pytest.raises(NoReply):
        client.ask("q", HELLO)
    assert (len(server.requests), client.stop_reason) == (3, None)


@pytest.mark.parametrize(
    ("status", "message", "fix"), [(401, "Incorrect key {}", "key is wrong"), (429, "insufficient_quota", "billing")]
)
def test_a_wrong_key_or_spent_quota_stops_all_calls(server, connect, tmp_path, status, message, fix):
    server.replies(server.fails(status, message.format(server.key)))
    client, log = connect()
    for question in "ab":
        with pytest.raises(NoReply):
            client.ask(question, [{"role": "user", "content": f"my key is {server.key}"}])
    assert (len(server.requests), client.stop_reason) == (1, "model_refused")
    assert fix in log.events[-1].text
    assert server.key not in (tmp_path / "events.jsonl").read_text()


def test_a_server_that_is_not_there_stops_all_calls_with_the_fix(server, connect):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        server.url = f"http://127.0.0.1:{deaf.getsockname()[1]}/v1"
        client, log = connect()
        with pytest.raises(NoReply):
            client.ask("q", HELLO)
    assert client.stop_reason == "model_refused"
    assert "check --api-base" in log.events[-1].text


def test_a_prompt_that_is_too_long_is_not_sent_again(server, connect):
    server.replies(server.fails(400, "This model's maximum context length is 8 tokens"))
    with pytest.raises(PromptTooLong):
        connect()[0].ask("q", HELLO)
    assert len(server.requests) == 1


def test_a_stalled_call_times_out_and_prints_nothing(server, connect, monkeypatch, capfd):
    monkeypatch.setattr(llm, "TIMEOUT_S", 0.2)
    server.script = server.stalls
    with pytest.raises(NoReply, match=r"(?i)timed out|timeout"):
        connect()[0].ask("q", HELLO)
    assert capfd.readouterr().out == ""


def test_ctrl_c_abandons_a_call_and_its_booking_survives(server, connect):
    interrupt = threading.Event()
    server.script = lambda request: interrupt.set() or server.stalls(request)
    with pytest.raises(Stopped, match="interrupted"):
        connect(interrupt=interrupt)[0].ask("q", HELLO)
    assert spent(connect()[1].events).tokens > server.requests[0]["max_tokens"]


@pytest.mark.parametrize(("cap", "limit", "unit"), [("max_usd", 0.4, "usd"), ("max_tokens", 40_000, "tokens")])
def test_caps_hold_across_parallel_calls_and_resumes(server, connect, cap, limit, unit):
    server.script = lambda request: server.says("hi", prompt_tokens=9, completion_tokens=request["max_tokens"])
    for resume in range(2):
        client, log = connect(**{cap: limit})

        def ask(number, client=client, resume=resume):
            with suppress(NoReply):
                client.ask(f"{resume}-{number}", HELLO)

        with ThreadPoolExecutor(6) as threads:
            list(threads.map(ask, range(6)))
        assert 0.95 * limit < getattr(spent(log.events), unit) <= limit
        assert (client.stop_reason, len(server.requests)) == (cap, 3)


def test_a_dollar_cap_binds_even_where_the_price_is_unknown(server, connect):
    server.script = lambda request: server.says("hi", prompt_tokens=9, completion_tokens=request["max_tokens"])
    client, log = connect("openai/home-made", max_usd=0.1)
    assert client.ask("a", HELLO) == "hi"
    with pytest.raises(NoReply, match="max_usd"):
        client.ask("b", HELLO)
    assert not spent(log.events).priced


def test_a_model_without_a_provider_is_bad_input():
    with pytest.raises(TaskError, match="openai/home-made"):
        check_model("home-made", None)


@pytest.mark.filterwarnings("ignore:Item .* on TypedDict")  # from litellm's own types
def test_anthropic_is_asked_to_cache_the_system_message(server, connect, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", server.key)
    reply = {"content": [{"type": "text", "text": "hi"}], "stop_reason": "end_turn", "model": "claude-sonnet-4-5"}
    server.replies((200, reply | {"usage": {"input_tokens": 9, "output_tokens": 1}}))
    client, _ = connect("anthropic/claude-sonnet-4-5")
    assert client.ask("q", [{"role": "system", "content": "rules"}, *HELLO]) == "hi"
    assert server.requests[0]["system"] == [{"type": "text", "text": "rules", "cache_control": {"type": "ephemeral"}}]
