import pytest

from hotloop.tools.codegen.triton.interpreter import Interpreter


@pytest.fixture(scope="session")
def interpreter():
    with Interpreter() as running:
        yield running
