import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hotloop.tasks import TaskError, from_live, load_task
from hotloop.tasks.dims import BUCKET_RATIO, buckets, dims_from, parse_dims, probes

FILE = """
import torch

rows, width = 4, 6

def scale(x, w):
    return x * w

class Model(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(width))

    def forward(self, x, *rest):
        return x * self.weight

def get_inputs():
    return [torch.rand(rows, width){more}]

def get_init_inputs():
    return [width]
"""


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.integers(1, 10**5), st.integers(0, 10**5))
def test_buckets_cover_the_range_once_and_are_probed_at_their_edges(low, more):
    pieces = [dim for (dim,) in buckets(dims_from({"n": (low, low + more)}))]
    assert [dim.low for dim in pieces] == [low, *(dim.high + 1 for dim in pieces[:-1])]
    assert pieces[-1].high == low + more
    for dim in pieces:
        sizes = [point.size for (point,) in probes([dim])]
        assert dim.high == dim.size < BUCKET_RATIO * max(dim.low, 3)
        assert (sizes[0], sizes[-1], sorted(set(sizes))) == (dim.low, dim.high, sizes)
        assert dim.low == dim.high or (dim.low > 1 and any(size % 2 for size in sizes))


def test_a_size_names_an_axis_of_an_input_spec(write):
    spec = write("task.py", FILE.format(more="")) + ":scale"
    task = load_task(spec, device="cpu", inputs=["x=f32[2, seq, 3]", "w=f32[seq,1]"], dims=[" seq = 1 : 100 "])
    assert task.dims[0].axes == ((0, 1), (1, 0))
    assert [tuple(each.shape) for each in task.sized((task.dims[0].at(7),)).draw("cpu")] == [(2, 7, 3), (7, 1)]


def test_a_size_may_be_a_global_of_the_file_which_keeps_its_own_value(write):
    path = write("task.py", FILE.format(more=""))
    task, plain = load_task(path, device="cpu", dims=["rows=2:50"]), load_task(path, device="cpu")
    assert [tuple(each.draw("cpu")[0].shape) for each in (task, plain)] == [(50, 6), (4, 6)]
    assert task.hash != plain.hash


@pytest.mark.parametrize(
    ("more", "dim", "cause"),
    [
        ("", "depth=1:8", "no input has a size that follows depth"),
        ("", "width=2:8", "the reference"),
        (", torch.rand(2 * rows)", "rows=1:8", "axis 0 of input 1 changes with rows, but is not equal"),
        (", rows", "rows=1:8", "more than the sizes"),
    ],
)
def test_a_size_that_the_task_cannot_follow_is_refused(write, more, dim, cause):
    with pytest.raises(TaskError, match=cause):
        load_task(write("task.py", FILE.format(more=more)), device="cpu", dims=[dim])


@pytest.mark.parametrize(
    ("specs", "cause"),
    [
        (["seq"], "like seq=1:8192"),
        (["seq=1..8"], "like seq=1:8192"),
        (["seq=0:8"], "from 1 to"),
        (["seq=9:8"], "in order"),
        (["for=1:8"], "cannot name a size"),
        (["a=1:8", "a=1:9"], "twice"),
        (["a=1:8192", "b=1:8192"], "25 buckets"),
    ],
)
def test_a_malformed_range_is_refused(specs, cause):
    with pytest.raises(TaskError, match=cause):
        parse_dims(specs)


def test_a_live_function_is_traced_for_the_whole_range(tmp_path):
    def pairs(x):
        return x.reshape(x.shape[0] * 2, 2).sum(0) * x.shape[0] ** -0.5

    task = from_live(pairs, [torch.rand(3, 4)], tmp_path, dims={"n": (1, 20)}, axes=[{-2: "n"}])
    for size in (1, 9, 20):
        (x,) = task.sized((task.dims[0].at(size),)).draw("cpu")
        assert x.shape == (size, 4)
        torch.testing.assert_close(task.build("cpu")(x), pairs(x))


@pytest.mark.parametrize(("axes", "cause"), [([], "which axes"), ([{2: "n"}], "no axis 2"), ([{0: "m"}], "no range")])
def test_a_live_functions_axes_must_fit(tmp_path, axes, cause):
    with pytest.raises(TaskError, match=cause):
        from_live(torch.relu, [torch.rand(3, 4)], tmp_path, dims={"n": (1, 20)}, axes=axes)
