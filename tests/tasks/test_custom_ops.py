"""Ops that the user's program registers. Each test has its own namespace, since an op lasts as long as the process."""

import importlib
import subprocess
import sys
import textwrap

import pytest
import torch

from hotloop.tasks import TaskError, from_live, load_task

HELPERS = """
import numpy as np
from math import sqrt

OFFSETS = np.arange(3, dtype="float32")


class Gain:
    def of(self, x):
        return x * sqrt(4)


def shifted(x):
    return np.tanh(x) + OFFSETS
"""

OPS = """
import functools

import torch
from torch.library import Library, impl

import NAME_helpers
from NAME_helpers import Gain

calls = []


@torch.library.custom_op("NAME::through_numpy", mutates_args=())
def through_numpy(x: torch.Tensor, power: int = 2) -> torch.Tensor:
    calls.append(1)
    return torch.ops.NAME.scaled(torch.from_numpy(NAME_helpers.shifted(x.numpy()))) ** power


through_numpy.register_fake(lambda x, power=2: torch.empty_like(x))


@functools.lru_cache
def gain():
    return Gain()


def scaling(factor):
    return lambda x: gain().of(x) * factor


others = [scaling(5.0), scaling(3.0), scaling(7.0)]
torch.library.define("NAME::scaled", "(Tensor x) -> Tensor")
torch.library.impl("NAME::scaled", "cpu", others[1])
torch.library.register_fake("NAME::scaled")(torch.empty_like)

library = Library("NAME", "DEF")
library.define("bump.by(Tensor(a!) x, *, float amount) -> ()")
library.impl("bump.by", lambda x, *, amount: None, "Meta")
BUMP = torch.ops.NAME.bump.by


@impl(library, "bump.by", "CPU")
def bump(x, *, amount):
    x.numpy()[...] += amount


class Model(torch.nn.Module):
    def forward(self, x, count):
        BUMP(count[1:], amount=0.5)
        return through_numpy(x).sigmoid() * torch.ops.NAME.scaled(x)


def get_inputs():
    return [torch.randn(4, 3), torch.zeros(2)]
"""


@pytest.fixture
def name(request, tmp_path, monkeypatch):
    name = "".join(char for char in request.node.name if char.isalnum())
    (tmp_path / f"{name}.py").write_text(OPS.replace("NAME", name))
    (tmp_path / f"{name}_helpers.py").write_text(HELPERS)
    monkeypatch.syspath_prepend(tmp_path)
    return name


def assert_right(module, factor=3.0):
    x, count = torch.linspace(-1, 1, 12).view(4, 3), torch.zeros(2)
    want = (((x.tanh() + torch.arange(3)) * 2 * factor) ** 2).sigmoid() * x * 2 * factor
    torch.testing.assert_close((module(x, count), count), (want, torch.tensor([0, 0.5])))


def imported(source):
    namespace = {"__name__": "kernel"}
    exec(source, namespace)
    return namespace["Model"]()


def test_a_live_modules_ops_run_in_a_process_that_lacks_them(name, tmp_path):
    own = importlib.import_module(name)
    task = from_live(own.Model(), own.get_inputs(), tmp_path)
    assert f"torch.ops.{name}.through_numpy(x" in task.source and task.mutates == (1,)
    own.calls.clear()
    assert_right(task.build("cpu"))
    assert own.calls == [1]

    check = f"""
        from hotloop.tasks import Task
        import sys, torch
        task = Task.model_validate_json(sys.stdin.read())
        copy, (x, count) = task.build("cpu"), task.draw("cpu")
        assert task.build("meta")(*task.draw("meta")).shape == (4, 3)
        version, got = count._version, copy(x, count)
        assert count._version > version and count[1] == 0.5
        sys.path.append({str(tmp_path)!r})
        import {name} as own
        torch.testing.assert_close(got, own.Model()(x, count))
        copy(x, count)
        assert own.calls == [1, 1]
    """
    command = [sys.executable, "-c", textwrap.dedent(check)]
    done = subprocess.run(command, input=task.model_dump_json(), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("own_first", [True, False])
def test_a_files_ops_give_way_to_the_users_own_in_either_order(name, tmp_path, own_first):
    if own_first:
        importlib.import_module(name)
    task = load_task(tmp_path / f"{name}.py", device="cpu")
    repeated = imported(task.source)
    assert_right(repeated)
    assert own_first or task.mutates == (1,)
    own = importlib.import_module(name)
    own.calls.clear()
    for module in (task.build("cpu"), repeated, imported(task.source), own.Model()):
        assert_right(module)
    assert len(own.calls) == 4
    assert type(task.namespace().through_numpy) is type(own.through_numpy)


def test_two_tasks_may_give_one_name_to_different_ops(name, tmp_path):
    (tmp_path / "other.py").write_text(OPS.replace("NAME", name).replace("scaling(3.0)", "scaling(0.1)"))
    first, second = (load_task(tmp_path / f"{each}.py", device="cpu") for each in (name, "other"))
    assert_right(first.build("cpu"))
    assert_right(second.build("cpu"), 0.1)


def test_an_installed_packages_op_is_imported(tmp_path, monkeypatch):
    packages = tmp_path / "site-packages"
    packages.mkdir()
    (packages / "installed.py").write_text(OPS.replace("NAME", "installed"))
    (packages / "installed_helpers.py").write_text(HELPERS)
    monkeypatch.syspath_prepend(packages)
    own = importlib.import_module("installed")
    source = from_live(own.Model(), own.get_inputs(), tmp_path).source
    assert "\nimport installed\n" in source and "op_copies" not in source


def test_an_op_that_cannot_be_copied_is_refused_with_the_cause(tmp_path):
    def make(table):
        @torch.library.custom_op("refused::lookup", mutates_args=())
        def lookup(x: torch.Tensor) -> torch.Tensor:
            return table(x)

        return lookup

    lookup = make(torch.nn.Tanh())
    with pytest.raises(TaskError, match="fake"):
        from_live(lambda x: lookup(x), [torch.ones(2)], tmp_path)
    lookup.register_fake(lambda x: torch.empty_like(x))
    with pytest.raises(TaskError, match="refused::lookup, but its code uses table, a Tanh"):
        from_live(lambda x: lookup(x), [torch.ones(2)], tmp_path)


TRITON = """
import subprocess, sys
import torch, triton, triton.language as tl
from torch.library import triton_op, wrap_triton
from hotloop.tasks import from_live

SHIFT = tl.constexpr(3.0)


@triton.jit
def shifted(x):
    return x + SHIFT


@triton.jit
def kernel(source, target, count, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + places, shifted(tl.load(source + places, places < count)), places < count)


@triton_op("mine::shift", mutates_args=())
def shift(x: torch.Tensor) -> torch.Tensor:
    out = torch.empty_like(x)
    wrap_triton(kernel)[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x, out, x.numel(), BLOCK=16)
    return out


task = from_live(lambda x: shift(x) * 2, [torch.arange(40.0, device="cuda")], sys.argv[1])
check = '''
import sys, torch
from hotloop.tasks import Task
task = Task.model_validate_json(sys.stdin.read())
(x,), copy = task.draw("cuda"), task.build("cuda")
assert torch.equal(copy(x), (x + 3) * 2) and torch.equal(copy(x.double()), (x.double() + 3) * 2)
assert torch.equal(torch.compile(copy, fullgraph=True, backend="aot_eager")(x), (x + 3) * 2)
'''
subprocess.run([sys.executable, "-c", check], input=task.model_dump_json(), text=True, check=True)
"""


@pytest.mark.gpu
def test_a_triton_op_of_the_main_script_is_copied_with_its_kernels(tmp_path):
    (tmp_path / "script.py").write_text(TRITON)
    done = subprocess.run([sys.executable, tmp_path / "script.py", tmp_path], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
