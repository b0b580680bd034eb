import os

import pytest


@pytest.fixture(autouse=True)
def clean_settings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in os.environ:
        if name.startswith("HOTLOOP_") and name != "HOTLOOP_HOME":
            monkeypatch.delenv(name)
