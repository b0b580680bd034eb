import json
import re
import shutil
import tempfile

import pytest
from judge.corpus.gradients import RIGHT_GRADIENTS
from judge.corpus.tasks import LAUNCH, OPS, Kernel, c_relu
from typer.testing import CliRunner

from hotloop.cli import app
from hotloop.tools.judge import Certificate

RIGHT = Kernel("", "relu", LAUNCH, prelude=c_relu()).source


@pytest.fixture
def verify(tmp_path, monkeypatch, sandbox):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    settings = {"COMPILE_BASELINE": "false", "EFFORT": "quick", "DEVICE": "cpu", "SANDBOX": sandbox}
    for name, value in settings.items():
        monkeypatch.setenv(f"HOTLOOP_{name}", value)
    (tmp_path / "task.py").write_text(OPS["relu"].source)
    (tmp_path / "kernel.py").write_text(RIGHT)
    return lambda *arguments: CliRunner().invoke(app, ["verify", *arguments])


def test_a_certificate_moves_with_its_kernel_and_is_checked_again(verify, tmp_path):
    first = verify("task.py", "kernel.py", "--json", "--out", "certificate.json")
    (tmp_path / "moved").mkdir()
    shutil.move("certificate.json", "moved")
    (tmp_path / "moved/kernel.py").write_bytes(b"\xef\xbb\xbf" + RIGHT.replace("\n", "\r\n").encode())
    (tmp_path / "kernel.py").unlink()
    again = verify("moved/certificate.json", "--json", "--out", "again.json")

    for result in (first, again):
        fields = json.loads(result.stdout)
        assert (result.exit_code, fields["accepted"], fields["custom_kernel"]) == (0, True, True)
        assert fields["speedup"] > 0
    old, new = Certificate.load("moved/certificate.json"), Certificate.load("again.json")
    assert (old.kernel_hash, old.task_hash) == (new.kernel_hash, new.task_hash)
    assert old.case_seed != new.case_seed
    assert [case.name for case in old.verdict.cases] == ["own", "signed", "scaled", "offset", "rows", "outliers"]

    (tmp_path / "moved/kernel.py").write_text(RIGHT + "# edited\n")
    edited = verify("moved/certificate.json")
    assert (edited.exit_code, "not the kernel that was certified" in edited.stderr) == (2, True)

    text = (tmp_path / "again.json").read_text()
    (tmp_path / "again.json").write_text(text.replace("torch.relu(x)", "x"))
    assert "was edited" in verify("again.json").stderr


def test_other_strides_are_named_and_the_times_divide_to_the_ratio(verify, tmp_path):
    (tmp_path / "kernel.py").write_text(Kernel("", "relu", "return x.t().contiguous().relu().t()").source)

    result = verify("task.py", "kernel.py", "--out", "certificate.json")

    ours, theirs, ratio = map(float, re.search(r"([\d.]+) us against ([\d.]+) us, ([\d.]+)x", result.stdout).groups())
    assert result.exit_code == 0
    assert theirs / ours == pytest.approx(ratio, abs=0.01)
    assert f"warning: {Certificate.load('certificate.json').verdict.warnings[0]}" in result.stdout
    assert "strides (1, 25)" in result.stdout


def test_a_wrong_kernel_exits_1_and_its_text_stays_text(verify, tmp_path):
    (tmp_path / "kernel.py").write_text(Kernel("", "relu", r"raise ValueError('x[mask] \x1b[2J')").source)

    result = verify("task.py", "kernel.py")

    assert result.exit_code == 1
    assert "rejected (error)" in result.stdout
    assert "x[mask] ?[2J" in result.stdout


@pytest.mark.parametrize(
    ("arguments", "content", "says"),
    [
        (["task.py"], b"", "a task and a kernel"),
        (["task.py", "absent.py"], b"", "no such file"),
        (["absent.py", "kernel.py"], b"", "absent.py"),
        (["task.py", "file.json"], b"\xff\xfe", "not UTF-8"),
        (["task.py", "kernel.py", "--out", "absent/certificate.json"], b"", "folder that exists"),
        (["absent.json"], b"", "cannot read"),
        (["file.json"], b"{", "not a certificate"),
        (["file.json"], b"[]", "not a certificate"),
        (["file.json"], b"[" * 100_000, "not a certificate"),
        (["file.json"], b'{"version": 2}', "version 2"),
        (["file.json", "--precision", "half"], b"", "fixes its own precision"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_exits_2_with_its_cause(verify, tmp_path, arguments, content, says):
    (tmp_path / "file.json").write_bytes(content)

    result = verify(*arguments)

    assert (result.exit_code, result.stdout) == (2, "")
    assert says in result.stderr


@pytest.mark.parametrize("command", [["verify", "task.py", "kernel.py"], ["optimize", "task.py"], ["batch", "task.py"]])
def test_cuda_graphs_are_refused_on_a_cpu(verify, command):
    result = CliRunner().invoke(app, [*command, "--cuda-graphs", "--out", "out"])

    assert result.exit_code == 2 and "CUDA graphs need an NVIDIA GPU" in result.stderr


def test_a_function_is_verified_with_its_backward_and_its_certificate_keeps_that(verify, tmp_path):
    kernel = next(each for each in RIGHT_GRADIENTS if each.op == "grad_loss")
    (tmp_path / "task.py").write_text(OPS[kernel.op].source)
    (tmp_path / "kernel.py").write_text(kernel.source)
    first = verify("task.py", "kernel.py", "--backward", "--autocast", "bf16", "--max-memory", "1kB", "--out", "c.json")
    assert first.exit_code == 0 and "forward plus backward, autocast to bfloat16" in first.stdout
    assert re.search(r"peak memory .* MiB against .* for eager, which is over --max-memory", first.stdout)
    fields = json.loads(verify("c.json", "--json").stdout)
    assert fields["accepted"] and fields["backward"] and fields["baseline_peak_bytes"] > 100 * 32 * 4
    passed = {case["name"] for case in fields["cases"] if case["status"] == "passed"}
    assert {"no_grad", "two forwards", "retain_graph"} < passed and "gradients" not in fields["not_checked"]
