import shutil
import subprocess
import sys
from pathlib import Path

import pytest

TESTS = """
import pytest

def test_inside(): pytest.skip("needs a program")

@pytest.mark.skipif(True, reason="needs another")
def test_marked(): pass

@pytest.mark.skipif(True, reason="the replies were written for AVX-512")
def test_expected(): pass

@pytest.mark.gpu
@pytest.mark.skip
def test_gpu(): pass
"""


@pytest.mark.parametrize(
    ("flags", "summary"), [([], "5 skipped"), (["--strict-skips"], "1 failed, 2 skipped, 2 errors")]
)
def test_only_ci_fails_on_a_skip_that_it_does_not_expect(tmp_path, flags, summary):
    shutil.copy(Path(__file__).with_name("conftest.py"), tmp_path)
    (tmp_path / "pytest.ini").write_text("[pytest]\nmarkers = gpu\n")
    (tmp_path / "test_some.py").write_text(TESTS)
    (tmp_path / "test_whole.py").write_text("import pytest\npytest.importorskip('no_such_package')\n")
    command = [sys.executable, "-m", "pytest", "-q", "--continue-on-collection-errors", *flags]
    bare = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}

    assert f"{summary} in" in subprocess.run(command, cwd=tmp_path, env=bare, capture_output=True, text=True).stdout
