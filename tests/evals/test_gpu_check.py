import json

import pytest

from hotloop.evals.gpu_check import __main__ as gpu_check
from hotloop.tasks import load_task

PUBLISHED = [{"task": "won", "speedup": "2.0", "strategy": "a"}, {"task": "kept", "speedup": "0.9", "strategy": "b"}]


@pytest.mark.parametrize(
    ("speedup", "kept_us", "failing"),
    [(1.95, 112.0, []), (1.93, 112.0, ["won"]), (2.5, 120.0, ["kept"]), (2.0, None, ["kept"])],
)
def test_a_task_fails_three_percent_below_its_published_speed(tmp_path, speedup, kept_us, failing):
    common = {"baseline": "eager", "baselines_us": {"eager": 100.0}, "strategy": "a"}
    tasks = [
        {"task": "folder/won", "status": "improved", "speedup": speedup, **common},
        {"task": "kept", "status": "kept_baseline", "speedup": 1.0, "time_us": kept_us, **common},
    ]
    (tmp_path / "results.json").write_text(json.dumps({"tasks": tasks}))

    passed, table = gpu_check.compare(gpu_check.measured(tmp_path / "results.json"), PUBLISHED)

    assert [line.split()[0] for line in table.splitlines() if "FAILED" in line] == failing
    assert passed == (not failing)


def test_a_task_that_either_side_lacks_fails():
    assert not gpu_check.compare(PUBLISHED[:1], PUBLISHED)[0]
    assert not gpu_check.compare(PUBLISHED, PUBLISHED[:1])[0]


def test_its_dozen_tasks_load():
    assert len({load_task(spec, device="cpu").hash for spec in gpu_check.TASKS}) == 12


def test_without_a_gpu_it_says_so(monkeypatch, capsys):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr("sys.argv", ["gpu_check"])
    with pytest.raises(SystemExit, match="2"):
        gpu_check.main()
    assert "needs a GPU" in capsys.readouterr().err
