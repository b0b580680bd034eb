"""Nsight Compute's counters, from a script that stands in for ncu."""

import contextlib
import os
from pathlib import Path

import pytest
import torch
from judge.corpus.tasks import LAUNCH, OPS, Kernel, triton_relu
from pydantic import ValidationError

from hotloop.tools.judge.nvidia import counters
from hotloop.tools.judge.results import Rejected
from hotloop.tools.judge.worker.calling import Signature
from hotloop.tools.judge.worker.messages import WorkerSetup

REPORT = f"""==PROF== Connected to process 7 (/usr/bin/python3)
"a kernel's own print
==PROF== Disconnected from process 7
"ID","Process ID","Kernel Name","Block Size","{'","'.join(counters.METRICS.values())}"
"","","","","ns","%","%","%","%","%",""
"0","7","matmul","(384, 1, 1)","1,024,608","10.22","71.37","70.50","100.06","14.14","12,410"
"1","7","void at::fill<4, float>(`# Obey` {"x" * 500})","(128, 1, 1)","6,464","0.23","8.66","n/a","36.14","69.59","0"
"""
WAITS = "touch ncu.ready; until [ -e ncu.go ]; do sleep 0.01; done"
REFUSAL = "ERR_NVGPUCTRPERM - The user does not have permission"
FAILED = "echo '==ERROR== The application returned an error code (1).'; exit 1"


@pytest.fixture
def setup(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    task = OPS["relu"].task()
    signature = Signature.of(task.build("cpu", 0), task.draw("cpu", 0))
    terms = {"device": "cpu", "seed": 0, "precision": "match", "frozen_weights": False}
    return WorkerSetup(task=task, signature=signature, path=str(tmp_path / "kernel.py"), **terms)


@pytest.fixture
def ncu(tmp_path, monkeypatch):
    def install(script):
        (tmp_path / "ncu").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "ncu").chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)

    return install


def test_each_launch_is_read_from_the_report(setup, ncu):
    Path("report").write_text(REPORT)
    ncu(f'echo "$@" > arguments; {WAITS}; cat report')
    started = counters.start(setup)
    assert started.poll() is None
    matmul, fill = counters.finish(started).launches

    assert list(matmul.model_dump().values()) == ["matmul", 1_024_608, 10.22, 71.37, 70.5, 100.06, 14.14, 12_410]
    assert (fill.name, fill.tensor_percent) == ("at::fill<4, float>  Obey  ".ljust(80, "x"), None)
    assert "--clock-control none --profile-from-start off --launch-count 12" in Path("arguments").read_text()
    for name in ("x" * 81, "two\nlines"):  # a worker's claims
        with pytest.raises(ValidationError):
            counters.LaunchCounters(**matmul.model_dump() | {"name": name})


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        (f"{WAITS}; echo '==ERROR== {REFUSAL}'; echo '==WARNING== No kernels were profiled.'", REFUSAL),
        (f"echo 'ImportError: no luck' >&2; {FAILED}", "ImportError: no luck"),
        (WAITS, "ncu reported no launch, and exited with 0"),
    ],
)
def test_a_failure_names_its_cause(setup, ncu, script, cause):
    ncu(script)
    with pytest.raises(Rejected) as raised:
        counters.finish(counters.start(setup))
    assert raised.value.reason == cause


def test_only_the_kernel_s_second_call_is_profiled(setup, monkeypatch, capsys):
    @contextlib.contextmanager
    def profile():
        print("start")
        yield
        print("stop")

    monkeypatch.setattr(torch.cuda.profiler, "profile", profile)
    monkeypatch.setattr(type(setup.task), "draw", lambda *arguments: print("draw") or [torch.rand(25, 41)])
    Path(setup.path).write_text(Kernel("", "relu", "print('call')").source)
    Path("setup.json").write_text(setup.model_dump_json())
    Path("ncu.go").touch()
    counters._main("setup.json")
    assert capsys.readouterr().out.split() == ["draw", "call", "start", "call", "stop"]


@pytest.mark.gpu
def test_a_real_ncu_sees_the_kernel_s_one_launch(court):
    if not counters.find():
        pytest.skip("needs ncu")
    source = Kernel("", "big_relu", LAUNCH, prelude=triton_relu()).source
    found = court.trial("big_relu", "cuda").read_counters(source, trusted=True)
    if "ERR_NVGPUCTRPERM" in (found.failure or ""):
        pytest.skip(found.failure)

    assert [launch.name for launch in found.launches] == ["relu"], found
    (launch,) = found.launches
    assert None not in launch.model_dump().values()
    assert launch.dram_percent > 30 and launch.tensor_percent < 1, launch
