import io
import json
import signal
import threading
from contextlib import nullcontext

import pytest
import torch
from rich.console import Console
from typer.testing import CliRunner
from whole_models import OWN_OPS, Stack, llama, regions_of

import hotloop
from hotloop.agents.models import gains, lanes
from hotloop.agents.search.control import deferred_interrupt
from hotloop.agents.search.result import RegionResult, Result
from hotloop.cli import app
from hotloop.display.model_page import page_of
from hotloop.display.model_progress import RegionBoard
from hotloop.display.model_report import show_report
from hotloop.memory import events
from hotloop.tools.replay import recording as files
from hotloop.tools.replay.recording import Outcome, Remix, Winner

WINNER = Winner(origin="inductor", kernel=OWN_OPS)


def test_a_region_is_named_by_its_place_and_its_main_ops(tmp_path):
    _, regions = regions_of(Stack(depth=4), tmp_path, torch.randn(4, 8))
    assert "blocks.*: 2 linear, gelu, add, layer_norm" in [each.name for each in regions]


def test_the_display_follows_a_search_in_another_process(tmp_path):
    regions_of(Stack(), tmp_path, torch.randn(4, 8))
    recording, text = files.load(tmp_path), io.StringIO()
    spot, board = recording.hottest()[0], RegionBoard("model", Console(file=text, markup=False))
    (log := tmp_path / "runs" / spot.key / "events.jsonl").parent.mkdir(parents=True)
    line = events.AgentActed(agent="compiler", doing="compiling").model_dump_json() + "\n"
    log.write_text(line)  # an earlier command's
    board.follow(tmp_path, recording)
    log.write_text(line + line[:20])
    board.look()
    assert "searching" not in text.getvalue()
    log.write_text(line * 2)
    board.look()
    assert f"searching {spot.name}" in text.getvalue()
    won = Outcome(key=spot.key, name="", kind="region", share=1, status="improved", speedup=2, winner=WINNER)
    files.save(tmp_path, Remix(hardware="", precision="match", terms="", outcomes=[won]))
    board.look()
    assert text.getvalue().endswith(f"{spot.name}: 2.00x eager, Inductor's kernel\n")


def test_the_python_call_writes_the_page_too(tmp_path):
    result = hotloop.optimize(Stack(), kwargs={"x": torch.randn(4, 8)}, max_time=1e-3, out=tmp_path)
    assert result.stop_reason == "max_time" and "stopped early" in result.unraced and not result.usage
    assert "x=float32[4, 8]" in (tmp_path / "report.html").read_text()


def test_a_users_text_stays_text(capsys):
    text = "<img src=x>[red]\x1b[2J"
    stays = {"name": text, "line": f"{text}:7", "reason": text}
    regions = [RegionResult(key="a", share=0.5, inputs=text, **stays), RegionResult(**stays)]
    regions.append(RegionResult(key="b", share=0.5, replaced_by="compiler", speedup=2.0, eager_us=1.0, **stays))
    words = dict.fromkeys(("task", "reason", "example", "usage", "hardware", "folder"), text)
    result = Result(status="kept_baseline", stop_reason="finished", regions=regions, baselines_us={text: 1}, **words)
    page = page_of(result)
    assert "<img" not in page and "&lt;img" in page and 'x="50.00%" width="25.00%"' in page
    show_report(result)
    shown = capsys.readouterr().out
    assert "\x1b" not in shown and "[red]?[2J:7" in shown


@pytest.mark.parametrize("while_certifying", [False, True])
def test_ctrl_c_keeps_what_was_found_and_the_same_command_goes_on(while_certifying, tmp_path, monkeypatch):
    searched = []

    def search(folder, spot, *rest):
        searched.append(spot.key)
        if len(searched) == 2:
            with deferred_interrupt(threading.Event()) if while_certifying else nullcontext():
                signal.raise_signal(signal.SIGINT)
        return {"status": "improved", "speedup": 2.0, "winner": WINNER}

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(lanes, "remix_region", search)
    monkeypatch.setenv("HOTLOOP_COMPILE_BASELINE", "false")
    monkeypatch.setattr("hotloop.tools.models.wall_time.ROUNDS", 6)
    monkeypatch.setattr(
        gains, "prospects", lambda folder, recording, spots, *rest: [gains.Prospect(x, 1) for x in spots]
    )
    llama(layers=1).config.save_pretrained("model")
    command = ["optimize", "hf:model", "--device", "cpu", "--input", "seq=8", "--out", "run"]
    stopped = CliRunner().invoke(app, [*command, "--json"])
    assert stopped.exit_code == 130 and len(searched) == 2, stopped.stderr
    assert json.loads(stopped.stdout) == json.loads((tmp_path / "run" / "result.json").read_text())
    assert json.loads(stopped.stdout)["peak_bytes"] and "interrupted" in (tmp_path / "run" / "report.html").read_text()
    resumed = CliRunner().invoke(app, command)
    assert resumed.exit_code == 0 and "modeling_llama.py:" in resumed.stdout
    assert searched.count(searched[0]) == 1 and searched.count(searched[1]) == 2 - while_certifying
