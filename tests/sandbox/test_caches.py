import _ctypes
import os
from pathlib import Path

import pytest

from hotloop.sandbox.caches import drop_damaged

LIBRARY = Path(getattr(_ctypes, "__file__", "/bin/sh")).read_bytes()
FILES = {
    "inductor/ab/graph.py": b"def call(args):\n    return args\n",
    "inductor/ab/kernel.so": LIBRARY,
    "triton/KEY/kernel.cubin": LIBRARY,
    "triton/KEY/kernel.json": b'{"name": "kernel"}',
    "triton/KEY/kernel.ptx": "// caf\xe9\n".encode() * 2000,
    "triton/OTHER/kernel.json": b"{}",
    "inductor/locks/a.lock": b"",
}


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HOTLOOP_HOME", str(tmp_path))
    for name, data in FILES.items():
        write(tmp_path / "cache" / name, data)
    return tmp_path / "cache"


def write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    os.utime(path, (0, 0))


def left(cache):
    return {name for name in FILES if (cache / name).exists()}


@pytest.mark.parametrize("name", list(FILES)[:5])
@pytest.mark.parametrize("data", [b"", bytes(5000), bytes(range(128, 256)) * 40])
def test_only_the_damaged_entry_goes(cache, name, data):
    write(cache / name, data)
    assert drop_damaged("") == [cache / name]
    assert left(cache) == {each for each in FILES if each != name and not ("KEY" in name and "KEY" in each)}


def test_a_library_that_is_cut_short_goes_unless_it_is_still_being_written(cache):
    library = cache / "inductor/ab/kernel.so"
    library.write_bytes(LIBRARY[:-100])
    assert drop_damaged("") == []
    os.utime(library, (0, 0))
    assert drop_damaged("") == [library]


def test_python_that_failed_to_import_goes(cache):
    assert drop_damaged("it failed for another reason") == []
    assert drop_damaged(f"Failed to import {cache}/inductor/ab/graph.py") == [cache / "inductor/ab/graph.py"]
