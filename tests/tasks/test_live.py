import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from hotloop.tasks import Task, TaskError, from_live


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(5, 5), nn.BatchNorm1d(5), nn.Dropout(0.5))
        self.tied = nn.Linear(5, 5, bias=False)
        self.tied.weight = self.layers[0].weight
        self.register_buffer("table", torch.randn(5), persistent=False)
        self.offset = torch.randn(5)

    def forward(self, x, extras, factor):
        h = self.tied(self.layers(x)) + self.table + self.offset + torch.arange(5, device=x.device)
        with torch.no_grad():
            first, second = h.float().masked_fill(extras["mask"], float("-inf")).chunk(2)
        return {"halves": (first * factor, second * torch.tensor([1.0, 2, 3, 4, 5]))}


def crossed(task):
    return Task.model_validate_json(task.model_dump_json())


def test_a_live_module_crosses_as_text_and_safetensors_and_is_left_alone(tmp_path):
    module, inputs = Block(), [torch.randn(5, 4).T, {"mask": torch.rand(4, 5) < 0.3}, 1.5]
    before = copy.deepcopy(module)
    task = crossed(from_live(module, inputs, tmp_path))
    torch.testing.assert_close(module.state_dict(), before.state_dict())
    assert module.layers[2].p == 0.5
    assert [path.suffix for path in tmp_path.iterdir()] == [".safetensors"]

    before.layers[2].p = 0.0
    rebuilt, drawn = task.build("cpu"), task.draw("cpu")
    assert drawn[0].stride() == (1, 4)
    torch.testing.assert_close(rebuilt(*drawn), before(*inputs))
    torch.testing.assert_close(rebuilt.state_dict(), before.state_dict())
    assert rebuilt.tied.weight is rebuilt.get_submodule("layers.0").weight
    assert set(task.mutates) == {f"layers.1.{name}" for name in ("running_mean", "running_var", "num_batches_tracked")}
    assert task.dropout and task.reads_mode
    assert task.build("meta")(*task.draw("meta"))["halves"][0].shape == (2, 5)


def test_other_seeds_give_new_values_of_the_same_sign_and_keep_integers(tmp_path):
    x, rows = torch.randn(6, 3), torch.tensor([5, 0])
    task = from_live(lambda x, rows: F.dropout(x[rows], 0.5), (x, rows), tmp_path)
    other, same_rows = task.draw("cpu", 7)
    assert not torch.equal(other, x)
    assert torch.equal(other.sign(), x.sign())
    assert torch.equal(task.build("cpu").double()(other.double(), same_rows), other[rows].double())


def test_dtype_and_mode_apply_to_the_task_only(tmp_path):
    module = nn.BatchNorm1d(3)
    task = from_live(module, torch.randn(4, 3), tmp_path, dtype="bf16", mode="eval")
    (x,) = task.draw("cpu")
    assert (module.training, module.weight.dtype, x.dtype, task.mutates) == (True, torch.float32, torch.bfloat16, ())
    torch.testing.assert_close(task.build("cpu")(x), x)


def test_the_hash_follows_the_tensors_and_not_the_folder(tmp_path):
    x = torch.randn(3)
    first, again, other = (
        from_live(torch.relu, [each], tmp_path / name) for name, each in zip("abc", [x, x, -x], strict=True)
    )
    assert first.hash == again.hash != other.hash


def test_what_cannot_be_captured_is_refused_with_its_cause(tmp_path):
    x, outside = torch.randn(3), torch.randn(5000)
    for target, inputs, words in [
        (3, [x], "expected a module or a function"),
        (torch.relu, {"x": x}, "list of arguments"),
        (torch.relu, [], "no tensor"),
        (lambda x: x @ torch.ones(4), [x], "raised"),
        (lambda x: x.sum() * outside, [x], "pass it as an input"),
    ]:
        with pytest.raises(TaskError, match=words):
            from_live(target, inputs, tmp_path)


def test_a_cut_off_tensors_file_is_refused(tmp_path):
    task = from_live(torch.relu, torch.randn(300), tmp_path)
    (file,) = tmp_path.iterdir()
    file.write_bytes(file.read_bytes()[:-10])
    with pytest.raises(TaskError, match=file.name):
        task.draw("cpu")
