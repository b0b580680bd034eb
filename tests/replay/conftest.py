import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from hotloop.tools.replay import recording


@pytest.fixture(scope="session")
def hotloop():
    def run(*words, **options):
        command = [sys.executable, "-c", "from hotloop.cli import main; main()", *map(str, words)]
        return subprocess.run(command, capture_output=True, text=True, **options)

    return run


@pytest.fixture(scope="session")
def recorded(tmp_path_factory, hotloop):
    """One run of the program, which crashes at its very end."""
    home = tmp_path_factory.mktemp("program")
    program = Path(shutil.copy(Path(__file__).with_name("recorded_program.py"), home / "app.py"))
    done = hotloop("record", "--out", "rec", "--", sys.executable, "-m", "app", "crash", cwd=home)
    assert (home / "rec/recording.json").exists(), done.stderr
    spots = {spot.name: spot for spot in reversed(recording.load(home / "rec").hottest())}
    return SimpleNamespace(folder=home / "rec", program=program, done=done, spots=spots)


@pytest.fixture
def copy(recorded, tmp_path):
    return Path(shutil.copytree(recorded.folder, tmp_path / "rec", ignore=shutil.ignore_patterns("runs", "remix.json")))
