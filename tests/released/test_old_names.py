import importlib
import pkgutil
import subprocess
import sys

import pytest

from hotloop.old_names import OLD_NAMES


@pytest.mark.parametrize("old", [name for name in OLD_NAMES if ":" in name])
def test_an_old_attribute_is_the_new_one(old):
    assert pkgutil.resolve_name(f"hotloop.{old}") is pkgutil.resolve_name(f"hotloop.{OLD_NAMES[old]}")


def test_a_moved_package_forwards_to_its_modules_without_loading_them_twice():
    from hotloop.agents.forecast import scores
    from hotloop.agents.game.env import KernelGame

    assert scores.score_log.__module__.startswith("hotloop.agents.critic")
    assert KernelGame.__module__.startswith("hotloop.agents.policy")


@pytest.mark.parametrize("name", ["hotloop.agents.game.nothing", "hotloop.evals.nothing", "hotloop.evals.study.main"])
def test_a_name_that_never_was_is_not_found(name):
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module(name)


def test_importing_hotloop_loads_nothing_else_of_it():
    code = "import sys, hotloop; print(*sorted(n for n in sys.modules if n.startswith(('hotloop', 'torch'))))"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert loaded.split() == ["hotloop", "hotloop.old_names"]


def test_python_m_runs_an_old_name():
    command = [sys.executable, "-m", "hotloop.evals.critic.ablate", "--help"]
    assert "--reports" in subprocess.run(command, capture_output=True, text=True, check=True).stdout
