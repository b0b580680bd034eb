from pathlib import Path

import pytest

import hotloop
from hotloop.agents.search.options import Options
from hotloop.backend import backend
from hotloop.chat.choices import Choices
from hotloop.flags import SETTINGS
from hotloop.settings import load_settings
from hotloop.tasks import TaskError

TOML = 'effort = "deep"\nseed = 1\nmax-time = "1h30m"\nprecision = "tf32"\n'


def test_a_flag_beats_the_environment_which_beats_the_file(monkeypatch):
    Path("hotloop.toml").write_text(TOML)
    monkeypatch.setenv("HOTLOOP_EFFORT", "quick")
    monkeypatch.setenv("HOTLOOP_SEED", "2")
    monkeypatch.setenv("HOTLOOP_PRECISION", "")
    options = load_settings(seed=0, effort=None)
    assert (options.seed, options.effort, options.precision, options.max_time) == (0, "quick", "tf32", 5400)


@pytest.mark.parametrize("text", ["\ufeff" + TOML, TOML.replace("\n", "\r\n"), TOML.replace(" ", "\t")])
def test_the_file_may_be_saved_in_any_usual_way(text):
    Path("hotloop.toml").write_bytes(text.encode())
    assert load_settings().effort == "deep"


@pytest.mark.parametrize(("text", "seconds"), [("90", 90), ("1.5m", 90), ("2m 5s", 125), (" 10M ", 600)])
def test_durations(text, seconds):
    assert load_settings(max_time=text).max_time == seconds


@pytest.mark.parametrize(
    ("toml", "flags", "message"),
    [
        ("efort = 'deep'", {}, "efort in hotloop.toml is not a setting"),
        ("effort = deep", {}, "cannot read hotloop.toml.*line 1"),
        ("effort = 'huge'", {}, "effort in hotloop.toml is 'huge'.*'quick'"),
        ("", {"max_time": "10 ms"}, "--max-time is '10 ms': write a duration"),
        ("", {"max_time": "0s"}, "--max-time"),
        ("", {"max_usd": float("nan")}, "--max-usd"),
    ],
)
def test_a_bad_setting_is_named_with_its_source(toml, flags, message):
    Path("hotloop.toml").write_text(toml)
    with pytest.raises(TaskError, match=message):
        load_settings(**flags)


@pytest.mark.parametrize(
    ("given", "cause"), [({"max_time": "soon"}, "is 'soon': write a duration"), ({"max_tme": 1}, "is not a setting")]
)
def test_outside_the_command_line_a_setting_is_named_as_it_was_written(given, cause):
    (name,) = given
    for call, where in [
        (lambda: backend(None, [], options=given), f"options['{name}']"),
        (lambda: hotloop.optimize(abs, [], **given), f"the argument {name}"),
        (lambda: Choices().set(**given), name),
    ]:
        with pytest.raises(TaskError) as raised:
            call()
        assert str(raised.value).startswith(f"{where} {cause}")


def test_a_bad_variable_is_named(monkeypatch):
    monkeypatch.setenv("HOTLOOP_SEED", "many")
    with pytest.raises(TaskError, match="HOTLOOP_SEED is 'many'"):
        load_settings()


def test_every_flag_in_the_table_is_a_setting_and_only_two_settings_lack_one():
    assert SETTINGS.keys() <= Options.model_fields.keys()
    assert Options.model_fields.keys() - SETTINGS.keys() == {"compile_baseline", "planner_api_base"}
