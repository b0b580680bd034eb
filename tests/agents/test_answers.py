import pytest

from hotloop.agents.llm.answers import Answer, answer_in, plans_in
from hotloop.agents.search.external_code import knobs_of, with_knobs
from hotloop.tools.compiler import Illegal


def test_the_kernel_is_found_among_other_blocks():
    reply = "<think>```moves\nno\n```</think>```c\nint x;\n```\r\n"
    reply += "  ```Python\r\n  def run(x): ...\r\n  ```\nUse:\n```\nrun(1)\n```"
    assert answer_in(reply, None) == Answer("def run(x): ...\n", is_moves=False)


@pytest.mark.parametrize(
    ("parent", "cause"), [("a\na\n", "occur 2 times"), ("c\n", "occur 0 times"), (None, "no kernel")]
)
def test_an_edit_must_match_once(parent, cause):
    with pytest.raises(Illegal, match=cause):
        answer_in("<<<<<<< SEARCH\na\n=======\nb\n>>>>>>> REPLACE", parent)


def test_half_a_kernel_is_not_compiled():
    with pytest.raises(Illegal, match="ends inside a code block"):
        answer_in("```python\ndef run(x):\n    y = x\n", None)


def test_plans_are_distinct_and_may_name_a_parent():
    reply = "Slow.\n## Plan 1 from 0a1b2c\nFuse.\n\n**Plan 2:** Tile.\nWell.\n"
    reply += "### Plan 3 (from `0a1b2c`)\nFuse.\n## Plan 4\n"
    assert plans_in(reply) == [("0a1b2c", "Fuse."), ("", "Tile.\nWell.")]


def test_a_comment_marks_the_last_integer_before_it():
    text = "#define ROWS 4  // tune: 2, 8\nSplit('y2', 'k', 64)  # tune: 32,64\nEPS = 1.5  # tune: 1, 2\n"
    assert knobs_of("f", text).space == {"ROWS@1": (2, 4, 8), "Split@2": (32, 64)}
    assert with_knobs(text, {"ROWS@1": 8, "Split@2": 32}) == text.replace("S 4", "S 8").replace(" 64)", " 32)")


def test_triton_launch_settings_are_knobs_unless_triton_tunes_them():
    text = """import triton
@triton.jit
def add(x, n, BLOCK): ...
@triton.autotune([], [])
@triton.jit
def own(x): ...
def run(é):
    size = 256
    add[(cdiv(1024, size),)](é, 1024, size, num_stages=2)
    own[(1,)](é)
"""
    assert knobs_of("f", text).seeds == ({"size@8": 256, "num_stages@9": 2, "num_warps@9": 4},)
    tuned = with_knobs(text, {"size@8": 1024, "num_stages@9": 4, "num_warps@9": 8})
    assert tuned == text.replace("= 256", "= 1024").replace("num_stages=2", "num_stages=4, num_warps=8")
