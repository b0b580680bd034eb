import pytest
import torch

from hotloop.tasks import TaskError, load_task

FILE = """
from torch import arange, nn, rand, relu

Model = get_inputs = "not what these names usually mean"

def scale(x, factor=2.0, shift=0.0, *, sign=1):
    return sign * (x * factor + shift)

def pick(table, rows):
    return table[rows]

class Shift(nn.Module):
    def forward(self, x, factor=2.0, shift=0.0):
        return x * factor + shift

class Wide(nn.Linear):
    def __init__(self, width):
        super().__init__(width, width)

layer = Wide(3)

def make():
    return Wide(3), [rand(2, 3)]

def make_function():
    return relu, (rand(2, 3) - 0.5,)

def make_nothing():
    return Wide(3)
"""


@pytest.fixture
def load(write):
    return lambda name, *inputs, **options: load_task(
        f"{write('ops.py', FILE)}:{name}", device="cpu", inputs=inputs, **options
    )


def run(task):
    module, inputs = task.build("cpu", 1), task.draw("cpu", 1)
    return module, inputs, module(*inputs)


def test_a_function_gets_its_inputs_by_name(load):
    _, (x, *_), y = run(load("scale", "sign=-1", "shift=1.5", " x = BF16[1, 3, 5] "))
    assert (x.shape, x.dtype) == ((1, 3, 5), torch.bfloat16)
    assert torch.equal(y, -(x * 2 + 1.5))


def test_a_module_class_gets_defaults_for_the_gaps(load):
    _, (x, *_), y = run(load("Shift", "x=f32[4]:1..2", "shift=3"))
    assert x.min() >= 1 and x.max() <= 2
    assert torch.equal(y, x * 2 + 3)


def test_integers_keep_their_range_and_dtype(load):
    _, (table, rows), y = run(load("pick", "table=f32[7,2]", "rows=i64[200]:0..7", dtype="fp16"))
    assert (rows.min(), rows.max(), rows.dtype, y.dtype) == (0, 6, torch.int64, torch.float16)
    assert torch.equal(y, table[rows])


@pytest.mark.parametrize("spec", [("layer", "input=f32[2,3]"), ("make",)])
def test_an_instance_or_a_factory_keeps_its_state_names_and_builds_apart(load, spec):
    task = load(*spec)
    module, (x,), y = run(task)
    assert list(module.state_dict()) == ["weight", "bias"]
    torch.testing.assert_close(y, x @ module.weight.T + module.bias)
    assert task.build("cpu", 1).weight.data_ptr() != module.weight.data_ptr()


def test_a_factory_may_give_a_function(load):
    _, (x,), y = run(load("make_function"))
    assert torch.equal(y, x.relu())


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        (["absent"], "no function or module named 'absent'"),
        (["scale"], "needs x"),
        (["Wide", "input=f32[2,3]"], r"Wide\(\) needs width"),
        (["make_nothing"], r"must return \(module, inputs\)"),
        (["scale", "x=f32[2]", "y=f32[2]"], "no argument y"),
        (["scale", "x=f32[2]", "x=f32[2]"], "given twice"),
        (["scale", "f32[2]"], "write it like"),
        (["scale", "x=f32(2)"], "write it like"),
        (["scale", "x=f33[2]"], "no dtype 'f33'"),
        (["scale", "x=f32[seq,2]"], "'seq' is not a positive whole number"),
        (["scale", "x=f32[-1]"], "not a positive whole number"),
        (["scale", "x=i64[2]"], "need a range"),
        (["scale", "x=i64[2]:5..5"], "empty"),
        (["scale", "x=print(1)"], "write it like"),
    ],
)
def test_bad_specs_are_refused_with_their_cause(load, spec, words):
    with pytest.raises(TaskError, match=words):
        load(*spec)
