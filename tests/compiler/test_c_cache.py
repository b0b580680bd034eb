import subprocess
import sys

import pytest
import torch

from hotloop.tools import compiler
from hotloop.tools.codegen.c import runtime
from hotloop.tools.target import H100

SOURCE = "int answer(void) { return 42; }"
# The text that each kernel.py holds, in a process that a damaged library may kill.
DAMAGE_AND_LOAD = """
import random, sys, types
sys.modules["torch"] = types.SimpleNamespace(Tensor=None)
exec(open(sys.argv[1]).read())
entry = _build(sys.argv[2])
whole = entry.read_bytes()
other = _build(sys.argv[2].replace("42", "41")).read_bytes()
for damaged in (whole[:2000], b"", random.Random(0).randbytes(len(whole)), whole.replace(b"\\x2a", b"\\x2b"), other):
    entry.write_bytes(damaged)
    assert _build(sys.argv[2]).read_bytes() == whole
entry.write_bytes(whole[:2000])
print(_load(sys.argv[2]).answer())
"""


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOTLOOP_HOME", str(tmp_path))


def test_a_damaged_library_is_built_again():
    run = subprocess.run([sys.executable, "-c", DAMAGE_AND_LOAD, runtime.__file__, SOURCE], capture_output=True)
    assert run.stdout == b"42\n", run.stderr


def test_a_whole_library_is_not(monkeypatch):
    entry = runtime._build(SOURCE)
    monkeypatch.setattr(runtime, "_compile", None)
    assert runtime._build(SOURCE) == entry


def test_a_kernel_runs_when_its_place_in_the_cache_cannot_be_written():
    runtime._cache_entry(SOURCE, runtime._compile_command()).mkdir(parents=True)
    assert runtime._load.__wrapped__(SOURCE).answer() == 42


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # from Triton's half-read kernel
def test_a_damaged_entry_of_tritons_is_built_again(tmp_path, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache" / "triton"))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "cache" / "inductor"))
    monkeypatch.setattr("hotloop.sandbox.caches.SETTLED_S", -1.0)
    trace = compiler.trace(torch.nn.ReLU(), [torch.empty(256)])
    unit = compiler.build(trace, H100, compiler.strategies(trace, H100, 1e-6)[0].seeds[0]).unit()
    first = compiler.precompile(unit, H100)
    assert first.stats["registers"] > 0
    (metadata,) = tmp_path.glob("cache/triton/*/[!_]*.json")
    metadata.write_text("")
    assert compiler.precompile(unit, H100) == first
