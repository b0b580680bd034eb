import pytest

from hotloop.agents.model_writer import kernel_in


def answer(text):
    return f"Here it is.\n```python\nclass ModelNew: ...  # {text}\n```\n"


def prompts(server):
    return [request["messages"][-1]["content"] for request in server.requests]


@pytest.fixture
def search(world, server):
    world.offer(a=["us=50"])
    return lambda **options: world.search(model="openai/gpt-4o", api_base=server.url, **options)


def test_the_model_starts_from_the_best_kernel_and_its_code_is_never_trusted(world, server, search):
    server.replies(server.says(answer("us=10")))
    result = search()

    assert (result.origin, result.speedup, result.tokens) == ("model", 10.0, 300)
    assert all(
        "us=50" in prompt and "return 2 * x" in prompt and "float32[4, 8]" in prompt for prompt in prompts(server)
    )
    assert len(set(prompts(server))) == 2
    assert not any("ModelNew" in source for source in world.compiled)

    world.calls.clear()
    assert world.search().origin == "memory"
    assert {trusted for _, text, trusted in world.calls if "ModelNew" in text} == {False}


@pytest.mark.parametrize(
    ("first", "feedback"),
    [(answer("us=5 wrong"), "off by 7"), (answer("us=5 subtle"), "off by 7"), ("No.", "no ```python block")],
)
def test_a_bad_answer_is_repaired_from_its_verdict(server, search, first, feedback):
    server.script = lambda request: server.says(answer("us=20") if feedback in str(request) else first)
    assert search().speedup == 5.0


def test_repairs_are_bounded_and_a_poor_model_costs_no_speed(server, search):
    server.script = lambda request: server.says(answer(f"us=1 wrong {len(server.requests)}"))
    result = search()
    assert (result.origin, result.speedup, result.stop_reason) == ("compiler", 2.0, "finished")
    assert len(server.requests) == 4


def test_a_wrong_key_keeps_the_results_and_the_run_goes_on_with_a_right_one(world, server, search):
    server.replies(server.fails(401, "bad key"))
    stopped = search()
    assert (stopped.speedup, stopped.stop_reason, stopped.usd) == (2.0, "model_refused", 0.0)

    server.replies(server.says(answer("us=10")))
    assert search().speedup == 10.0
    assert world.judged("measure").count("us=50") == 1


def test_a_spent_cap_is_not_spent_again_by_the_same_command(server, search):
    server.script = lambda request: server.says(answer("us=25"), completion_tokens=request["max_tokens"])
    for _ in range(2):
        result = search(max_usd=0.05)
        assert (result.speedup, result.stop_reason, len(server.requests)) == (4.0, "max_usd", 1)
        assert 0.04 < result.usd <= 0.05


def test_an_overlong_prompt_is_asked_again_without_the_parent(server, search):
    too_long = server.fails(400, "This model's maximum context length is 8 tokens")
    server.script = lambda request: too_long if "us=50" in str(request) else server.says(answer("us=10"))
    assert search().speedup == 10.0


def test_the_kernel_is_found_among_other_blocks():
    reply = "```c\nint x;\n```\r\n```Python\r\nclass ModelNew: ...\r\n```\nUse:\n```python\nModelNew()\n```"
    assert kernel_in(reply) == "class ModelNew: ...\n"
    with pytest.raises(ValueError, match="does not parse"):
        kernel_in("```python\nclass ModelNew(:\n```")
