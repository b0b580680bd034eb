import pytest
import torch
import torch.nn.functional as F

from hotloop.tasks import expand, load_task, suite_names


def test_the_suite_expands_to_its_names():
    assert {"gelu", "bias_gelu", "rmsnorm", "softmax"} <= set(expand("suite"))


@pytest.mark.parametrize("name", suite_names())
def test_each_op_is_finite_varies_with_its_inputs_and_grows_with_its_size(name):
    tasks = [load_task(name, device="cpu", size=size) for size in ("tiny", "cpu", "cuda")]
    tiny, cpu, cuda = (sum(tensor.numel() for tensor in task.draw("meta")) for task in tasks)
    assert tiny < 10_000 < cpu < cuda
    first, second = (tasks[0].build("cpu")(*tasks[0].draw("cpu", seed)) for seed in (0, 1))
    assert first.isfinite().all()
    assert not torch.equal(first, second)


@pytest.mark.parametrize(
    ("name", "known"),
    [
        ("gelu", lambda module, x: F.gelu(x, approximate="tanh")),
        ("bias_gelu", lambda module, x: F.gelu(x + module.bias, approximate="tanh")),
        ("mish", lambda module, x: F.mish(x)),
        ("rmsnorm", lambda module, x: F.rms_norm(x, x.shape[-1:], eps=1e-6)),
        ("attention", lambda module, *qkv: F.scaled_dot_product_attention(*qkv)),
    ],
)
def test_ops_that_are_written_out_match_torchs_own(name, known):
    task = load_task(name, device="cpu", size="tiny")
    module, inputs = task.build("cpu"), task.draw("cpu")
    torch.testing.assert_close(module(*inputs), known(module, *inputs))


@pytest.mark.gpu
def test_inputs_are_drawn_on_the_gpu_from_the_seed():
    task = load_task("cross_entropy", device="cuda", size="tiny")
    logits, labels = task.draw("cuda", 5)
    assert logits.is_cuda and labels.is_cuda
    assert torch.equal(logits, task.draw("cuda", 5)[0])
    assert not torch.equal(logits, task.draw("cuda", 6)[0])
