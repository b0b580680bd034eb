"""The program of a live module gives what the original gives: values, types, updates and shared memory."""

import collections
import copy
import dataclasses

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from hotloop.tasks import TaskError, from_live, results

Pair = collections.namedtuple("Pair", "first second")
COLUMNS, NOTHING = torch.arange(24.0).view(6, 4).T, torch.empty(0, 3)


@dataclasses.dataclass
class Scores:
    best: torch.return_types.max
    note: str = "it's"


def step(weight, gradient):
    weight.sub_(0.1 * gradient)


def twice(x):
    y = x + 1
    return y, y, y[0]


def mixed_precision(x):
    with torch.autocast("cpu", torch.bfloat16):
        with torch.autocast("cpu", enabled=False):
            wide = x @ x.T
        return wide, F.linear(wide, wide)


def gradients(x, w):
    with torch.enable_grad():
        x, w = x.detach().requires_grad_(), w.detach().requires_grad_()
        return Pair(*torch.autograd.grad(F.rms_norm(x, (6,), w).sin().sum(), (x, w)))


def choose(x):
    return torch.cond(x[0, 0] > 0, lambda x: x.sin() + torch.ones(6), torch.cos, (x,))


def drawn(*shapes):
    return [torch.randn(shape) for shape in shapes]


CASES = {
    "typed results": lambda: (lambda x: Pair(Scores(x.max(1)), [x.shape, x.dtype, None, 1.5]), drawn((4, 6))),
    "a named tuple as input": lambda: (lambda pair: pair.first - pair[1], [Pair(*drawn(3, 3))]),
    "views of the input": lambda: (lambda x: (x, x.T, x[1:], x.float(), x.clone(), x.T.contiguous()), drawn((4, 6))),
    "one result twice": lambda: (twice, drawn((4, 6))),
    "nothing returned": lambda: (step, drawn(5, 5)),
    "an empty input": lambda: (lambda x, past: torch.cat([past, x]), drawn((4, 6), (0, 6))),
    "constants": lambda: (lambda x: (COLUMNS + x, NOTHING + 1, x * complex(0, -2)), drawn((4, 6))),
    "lstm": lambda: (nn.LSTM(6, 5, 2, bidirectional=True), [*drawn((3, 2, 6)), tuple(drawn((4, 2, 5), (4, 2, 5)))]),
    "gru": lambda: (nn.GRU(6, 5, batch_first=True), drawn((2, 3, 6))),
    "lazy layers": lambda: (nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d()), drawn((4, 6))),
    "autocast": lambda: (mixed_precision, drawn((4, 6))),
    "sizes from values": lambda: (lambda x: (x[x > 0], (x > 0).nonzero(), x.round().unique()), drawn((4, 6))),
    "numbers from values": lambda: (lambda x: (x * (1 - x.max().item()), -x.argmax().item()), drawn((4, 6))),
    "cond, true": lambda: (choose, [torch.rand(4, 6) + 1]),
    "cond, false": lambda: (choose, [-torch.rand(4, 6)]),
    "gradients": lambda: (gradients, drawn((4, 6), 6)),
}


def memory(*nests):
    tensors = [leaf for leaf in results.leaves(nests) if torch.is_tensor(leaf) and leaf.numel()]
    starts = [tensor.untyped_storage().data_ptr() for tensor in tensors]
    return [(starts.index(start), x.stride(), x.storage_offset()) for start, x in zip(starts, tensors, strict=True)]


def assert_same(original, inputs, task):
    ours, theirs = task.draw("cpu"), copy.deepcopy(inputs)
    with torch.no_grad():
        got, want = task.build("cpu")(*ours), original(*theirs)
    assert type(got) is type(want) and results.outline((got, ours)) == results.outline((want, theirs))
    torch.testing.assert_close(results.leaves((got, ours)), results.leaves((want, theirs)))
    assert memory(got, ours) == memory(want, theirs)
    return got, want


@pytest.mark.parametrize("case", CASES)
def test_the_program_is_the_original(case, tmp_path):
    torch.manual_seed(0)
    original, inputs = CASES[case]()
    assert_same(original, inputs, from_live(original, inputs, tmp_path))


def test_a_language_model_returns_its_own_output_and_a_cache_that_it_can_go_on_from(tmp_path):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_hidden_layers=1)).eval()
    ids = torch.randint(0, 50, (2, 5))
    both = assert_same(model, [ids], from_live(model, [ids], tmp_path))
    caches = [next(each for each in output.values() if isinstance(each, transformers.Cache)) for output in both]
    torch.testing.assert_close(*(model(ids[:, :1], None, None, cache).logits for cache in caches))


def test_the_default_dtype_is_that_of_the_trace(tmp_path):
    def floats(counts):
        return torch.ones(2) / 10, counts / 3, torch.where(counts > 1, 0.1, 0.3), counts.float()

    counts = torch.tensor([1, 2])
    torch.set_default_dtype(torch.float64)
    try:
        task, want = from_live(floats, [counts], tmp_path), floats(counts)
    finally:
        torch.set_default_dtype(torch.float32)
    torch.testing.assert_close(task.build("cpu")(counts), want, rtol=0, atol=0)


def test_a_module_from_inference_mode_becomes_a_task(tmp_path):
    with torch.inference_mode():
        layer, inputs = nn.Linear(3, 2), drawn(3)
        task = from_live(layer, inputs, tmp_path)
    assert_same(layer, inputs, task)


@pytest.mark.gpu
def test_a_tensor_that_is_made_on_the_cpu_stays_there(tmp_path):
    x = torch.ones(3, device="cuda")
    task = from_live(lambda x: (x * torch.tensor(2.0), torch.ones(2), torch.ones(2, device="cuda")), [x], tmp_path)
    assert [each.device.type for each in task.build("cuda")(x)] == ["cuda", "cpu", "cuda"]


def test_a_branch_on_values_is_followed_unless_sizes_vary(tmp_path):
    def flip(x):
        return x * 2 if x.sum() > 0 else -x

    x = torch.rand(4)
    program = from_live(flip, [x], tmp_path).build("cpu")
    assert torch.equal(program(x + 1), (x + 1) * 2)
    with pytest.raises(RuntimeError, match="another path"):
        program(-x)
    with pytest.raises(TaskError, match=r"branches on a tensor's values.*test_ordinary_code.py, line \d+"):
        from_live(flip, [x], tmp_path, dims={"n": (2, 9)}, axes=[{0: "n"}])


def test_refusals_name_the_cause(tmp_path):
    x, counter = torch.ones(3), torch.zeros(1)

    def backward(x):
        with torch.enable_grad():
            x.detach().requires_grad_().sum().backward()

    for target, inputs, words in [
        (lambda x: x + counter[0].add_(1), [x], "writes to a tensor from outside|changes counter"),
        (lambda batch: batch.update(y=batch["x"] + 1), [{"x": x}], "changes a list or a dict"),
        (lambda x: (x, lambda: x), [x], "returns a function"),
        (backward, [x], "calls backward"),
        (torch.relu, [x.to_sparse()], "sparse"),
        (torch.relu, [x, object()], "an input is a object"),
    ]:
        with pytest.raises(TaskError, match=words):
            from_live(target, inputs, tmp_path)
    with torch.autocast("cpu"), pytest.raises(TaskError, match="autocast is on"):
        from_live(torch.relu, [x], tmp_path)
    (tmp_path / "file").touch()
    with pytest.raises(TaskError, match="cannot write the module's tensors"):
        from_live(torch.relu, [x], tmp_path / "file")
