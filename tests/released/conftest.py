"""What commit ae9b6be wrote (see write_fixtures.py), as it would have written it in this folder, on this processor."""

import hashlib
import json
import sqlite3
import sys
import tarfile
from contextlib import closing
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

from hotloop.cli import app
from hotloop.tools.target import detect

ROOT = "/tmp/hotloop-released"
KEYED_BY_DATA = ("phases", "seconds", "_us", "counts", "dropped")


class Released:
    def __init__(self, folder):
        self.folder = folder
        with tarfile.open(Path(__file__).with_name("ae9b6be.tar.xz")) as archive:
            archive.extraction_filter = getattr(tarfile, "data_filter", None)
            archive.extractall(folder)
        self.interface = self.json("interface.json")
        there, here = self.interface["target"], detect("cpu")
        for path in folder.rglob("*.json*"):
            path.write_text(path.read_text().replace(ROOT, str(folder)).replace(there["name"], here.name))
        with closing(sqlite3.connect(folder / "memory.sqlite")) as db, db:
            for table, column in (("problems", "hardware"), ("overlaps", "hardware"), ("overlaps", "record")):
                db.execute(f"UPDATE {table} SET {column} = replace({column}, ?, ?)", (there["name"], here.name))
        task_hash = self.json("finished/result.json")["task_hash"]
        old, new = (self.thread(task_hash, each) for each in (there, there | {"name": here.name, "arch": here.arch}))
        for run in ("stopped", "killed"):
            with closing(sqlite3.connect(folder / run / "checkpoints.sqlite")) as db, db:
                for table in ("checkpoints", "writes"):
                    assert db.execute(f"UPDATE {table} SET thread_id = ? WHERE thread_id = ?", (new, old)).rowcount

    def json(self, name):
        return json.loads((self.folder / name).read_text())

    def thread(self, task_hash, target):
        """The name of a quick run's checkpoints, which must be the same today for the run to resume."""
        settings = self.json("finished/result.json")["settings"]
        identity = {name: value for name, value in settings.items() if not name.startswith("max_")} | {"device": None}
        described = f"Target({', '.join(f'{name}={value!r}' for name, value in target.items())})"
        return hashlib.sha256(json.dumps([3, task_hash, described, identity, None]).encode()).hexdigest()[:16]

    def hotloop(self, command, like=None):
        """Runs a command. It must print every field that ae9b6be printed for it, or for the command `like`."""
        ended = CliRunner().invoke(app, [sys.executable if word == "python" else word for word in command.split()])
        assert ended.exit_code == 0, f"{ended.output}\n{ended.exception!r}"
        printed = json.loads(ended.stdout)
        (earlier,) = (value for key, value in self.json("printed.json").items() if key.startswith(like or command))
        assert not [*self.lacks(printed, earlier)]
        return printed

    def lacks(self, new, old, path=""):
        """The fields of `old` that `new` has lost. Those keyed by data, such as seconds by phase, may come and go."""
        if isinstance(old, dict) and isinstance(new, dict) and not path.endswith(KEYED_BY_DATA):
            for key, value in old.items():
                yield from self.lacks(new[key], value, f"{path}.{key}") if key in new else [f"{path}.{key}"]
        elif isinstance(old, list) and isinstance(new, list) and old and new:
            yield from self.lacks(new[0], old[0], path)


@pytest.fixture(scope="module", autouse=True)
def as_it_was_run():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMP_NUM_THREADS", "1")
        patch.setenv("HOTLOOP_COMPILE_BASELINE", "false")
        patch.setenv("HOTLOOP_DEVICE", "cpu")
        yield
    torch.set_num_threads(threads)


@pytest.fixture
def released(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Released(tmp_path)
