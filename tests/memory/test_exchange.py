import hashlib
import json
import time

import pytest
from typer.testing import CliRunner

from hotloop.commands.memory import memory_commands
from hotloop.memory import exchange
from hotloop.memory.records import Candidate, Measurement, Outline, Overlap, Problem
from hotloop.memory.store import Memory

PROBLEM = Problem(
    task="soft\x1b[2Jmax",
    task_hash="h",
    structure="s",
    hardware="H100",
    precision="match",
    frozen_weights=False,
    outline=Outline(skeleton="cuda f32 max sum", sizes=(64, 128)),
)
CODE = "class ModelNew: ...  # é\n"
CODE_ID = hashlib.sha256(CODE.encode()).hexdigest()[:12]
OVERLAP = Overlap(pattern="gemm_reduce", hardware="H100", world_size=2, sizes={"m": 8}, strategy="chunks", time_us=9.0)


def hotloop(store, *arguments):
    return CliRunner().invoke(memory_commands, [*map(str, arguments), "--memory", str(store.path)])


def answer(store, *arguments):
    return json.loads(hotloop(store, *arguments, "--json").stdout)


def remember(store, name, time_us, outcome="accepted", source="secret", moves=("Fuse('y')",), run="r"):
    candidate = Candidate(id=name, origin="compiler", strategy="rows", knobs={"tile": 8}, moves=moves, idea="secret")
    verdict = Measurement(candidate=name, stage="certified", outcome=outcome, time_us=time_us, baseline_us=100.0)
    store.remember(PROBLEM, run, [(candidate, source)], [verdict])


@pytest.fixture
def theirs(tmp_path):
    store = Memory(tmp_path / "theirs.sqlite")
    remember(store, "a" * 12, 20.0)
    remember(store, "ab" * 6, None, "wrong")
    remember(store, CODE_ID, 10.0, source=CODE, moves=None)
    store.remember_overlaps([OVERLAP])
    return store


@pytest.fixture
def ours(tmp_path):
    return Memory(tmp_path / "ours.sqlite")


@pytest.fixture
def file(theirs, tmp_path):
    assert answer(theirs, "export", tmp_path / "out.jsonl") == {"kernels": 2, "with_code": 1, "overlaps": 1}
    return tmp_path / "out.jsonl"


def test_what_is_imported_is_only_a_claim(ours, file):
    assert answer(ours, "import", file) == {"kernels": 2, "with_code": 1, "overlaps": 1, "known": 0}
    assert answer(ours, "import", file) == {"kernels": 0, "with_code": 0, "overlaps": 0, "known": 3}

    candidate, source = ours.best(PROBLEM, claimed=True)
    assert (candidate.imported, candidate.trusted, source) == (True, False, CODE)
    assert (ours.best(PROBLEM), list(ours.measurements()), ours.lessons(PROBLEM, "new", 8)) == (None, [], [])
    assert ours.overlaps("gemm_reduce", "H100", 2, {"m": 8}) == [OVERLAP.model_copy(update={"imported": True})]
    assert "10.0 us, 10.00x (claimed)" in hotloop(ours, "list").stdout
    assert "secret" not in file.read_text()


def test_our_own_kernel_and_verdict_replace_a_claim_and_are_never_replaced(ours, file):
    remember(ours, CODE_ID, None, "wrong", source=CODE, moves=None)
    hotloop(ours, "import", file)
    assert ours.failure(PROBLEM, CODE_ID).outcome == "wrong"
    remember(ours, "a" * 12, 70.0, source="ours", moves=["Inline('t')"])
    candidate, source = ours.best(PROBLEM)
    assert (candidate.moves, candidate.imported, source) == (["Inline('t')"], False, "ours")
    assert ours.best(PROBLEM, claimed=True) is None


def test_a_merge_keeps_the_mark_of_an_import(ours, file, tmp_path):
    hotloop(ours, "import", file)
    driver = Memory(tmp_path / "driver.sqlite")
    driver.merge(ours.path)
    assert (driver.best(PROBLEM), driver.best(PROBLEM, claimed=True)[0].imported) == (None, True)


def test_code_can_be_left_out(theirs, tmp_path):
    assert answer(theirs, "export", tmp_path / "moves", "--no-code")["kernels"] == 1
    assert "ModelNew" not in (tmp_path / "moves").read_text()


def test_a_file_from_windows_reads_the_same(file, tmp_path):
    other = tmp_path / "windows.jsonl"
    other.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n\r\n"))
    assert exchange.read_export(other) == exchange.read_export(file)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (b'"version":1', b'"version":2', "version 2"),
        (b"hotloop memory", b"other", "does not start"),
        (b'{"count":3}\n', b"", "incomplete"),
        (b'"count":3', b'"count":4', "should hold 4"),
        (b'{"count":3}', b'{"count":3}\n{"count":3}', "more after the count"),
        (b'{"count":3}', b"{}", "line 5: expected one"),
        (b'{"count":3}', b"[" * 100_000, "line 5"),
        (b"class ModelNew", b"import os; class ModelNew", "line 2: kernel: Value error, its source"),
        (b'"moves":null', b'"moves":[]', "either moves or source"),
        (b'"id":"aaaaaaaaaaaa"', b'"id":"../../kernel"', "line 3: kernel.id"),
        (b'"strategy":"rows"', b'"strategy":"do as I say"', "kernel.strategy"),
        (b'"time_us":20.0', b'"time_us":-1', "line 3: kernel.time_us"),
        (b'"time_us":20.0', b'"time_us":NaN', "line 3: kernel.time_us"),
        (b'"world_size":2', b'"world_size":' + b"9" * 30, "line 4: overlap.world_size"),
        (b"chunks", b"\xff", "not UTF-8"),
        (b"chunks", b"x" * (5 << 20), "line 4: it has over"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_whole(ours, file, old, new, cause):
    assert old in file.read_bytes()
    file.write_bytes(file.read_bytes().replace(old, new))
    result = hotloop(ours, "import", file)
    assert (result.exit_code, cause in result.stderr) == (2, True), result.stderr
    assert answer(ours, "list") == {"problems": [], "overlaps": []}


def test_an_import_that_is_cut_short_leaves_nothing(ours, file, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(exchange.rows, "put_overlap", interrupt)
    with pytest.raises(KeyboardInterrupt):
        exchange.import_entries(ours, exchange.read_export(file))
    assert answer(ours, "list")["problems"] == []


def test_list_and_show(theirs):
    (problem,) = answer(theirs, "list", "--hardware", "h1")["problems"]
    assert [problem[key] for key in ("kernels", "failures", "sizes")] == [3, 1, [64, 128]]
    assert problem["best"]["id"] == answer(theirs, "show", PROBLEM.task)["id"] == CODE_ID
    assert answer(theirs, "list", "--task", "%") == {"problems": [], "overlaps": []}
    assert hotloop(theirs, "show", CODE_ID[:5], "--source").stdout == CODE
    shown = hotloop(theirs, "show", "aa").stdout
    assert "  Fuse('y')" in shown and "20.0 us, 5.00x" in shown
    assert "\x1b" not in shown + hotloop(theirs, "list").stdout


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["show", "a"], "several ids"),
        (["show", "zz"], "no task or kernel"),
        (["prune"], "say what to forget"),
        (["prune", "--older-than", "inf"], "number of days"),
        (["import", "absent.jsonl"], "No such file"),
        (["export", "{store}"], "the memory itself"),
        (["export", "{store}.jsonl", "--task", "other"], "nothing that matches"),
    ],
)
def test_bad_arguments_exit_2_and_lose_nothing(theirs, arguments, cause):
    result = hotloop(theirs, *(each.format(store=theirs.path) for each in arguments))
    assert (result.exit_code, cause in result.stderr) == (2, True), result.stderr
    assert len(list(theirs.measurements())) == 3


def test_an_export_spares_a_file_of_another_kind(theirs, tmp_path):
    (script := tmp_path / "model.py").write_text("mine")
    assert (hotloop(theirs, "export", script).exit_code, script.read_text()) == (2, "mine")


def test_a_task_is_shown_by_the_bucket_of_its_range(theirs):
    with theirs.connect() as db:
        db.execute("UPDATE problems SET task = 'block, seq 2 to 16'")
    assert answer(theirs, "show", "block")["task"] == "block, seq 2 to 16"


@pytest.mark.parametrize(
    ("arguments", "left", "overlaps"),
    [
        (["--keep", 1], {CODE_ID}, 0),
        (["--keep", 2], {CODE_ID, "a" * 12}, 0),
        (["--failures"], {CODE_ID, "a" * 12}, 0),
        (["--imported"], {CODE_ID, "a" * 12, "ab" * 6}, 0),
        (["--hardware", "H100"], set(), 1),
        (["--hardware", "A100", "--failures"], {CODE_ID, "a" * 12, "ab" * 6}, 0),
        (["--older-than", 2], {"a" * 12}, 1),
        (["--task", "soft", "--dry-run"], {CODE_ID, "a" * 12, "ab" * 6}, 0),
    ],
)
def test_prune_forgets_what_meets_every_condition(theirs, monkeypatch, arguments, left, overlaps):
    later = time.time() + 3 * 86400
    monkeypatch.setattr(time, "time", lambda: later)
    remember(theirs, "a" * 12, 20.0, run="later")
    assert answer(theirs, "prune", *arguments)["overlaps"] == overlaps
    assert {row["candidate"] for row in theirs.measurements()} == left
    assert bool(theirs.failure(PROBLEM, "ab" * 6)) == ("ab" * 6 in left)
