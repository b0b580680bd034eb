import importlib.util
import textwrap
import uuid

import pytest

from hotloop.tools.compiler import Argument, Built, Recipe
from hotloop.tools.export import kernel_source


@pytest.fixture
def built():
    def built(source, *keys, returns="out[0]"):
        arguments = tuple(Argument("input" if isinstance(key, int) else "state", key) for key in keys)
        return Built(Recipe(()), "", textwrap.dedent(source), arguments, returns, (), (), False, {})

    return built


@pytest.fixture
def import_file():
    def import_file(path):
        spec = importlib.util.spec_from_file_location(f"exported_{uuid.uuid4().hex}", path)
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module

    return import_file


@pytest.fixture
def export(tmp_path, import_file):
    def export(task, built):
        path = tmp_path / f"kernel_{uuid.uuid4().hex}.py"
        path.write_text(kernel_source(task, built))
        return import_file(path)

    return export
