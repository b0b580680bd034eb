"""flex_attention is loaded, given a truth and lowered, with its two functions as expressions."""

import math

import pytest
import torch
import torch.nn.functional as F
from programs import SMALL_GPU, Function, draw
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention
from torch.testing import assert_close

from hotloop.evals.benchmarks.coverage import first_choice
from hotloop.evals.differential.compare import run_here
from hotloop.tasks import TaskError, load_task
from hotloop.tasks.capture.live import from_live
from hotloop.tools import compiler
from hotloop.tools.ir.interpret import interpret
from hotloop.tools.judge.accuracy.shadow import Leaning
from hotloop.tools.judge.accuracy.truth import Truth
from hotloop.tools.judge.buffers.shared import Slot
from hotloop.tools.judge.worker.calling import Signature
from hotloop.tools.judge.worker.probe import probe
from hotloop.tools.moves import Attention
from hotloop.tools.target import H100

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")

TASK = """
import torch
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

fused = torch.compile(flex_attention)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.cap, self.window, here = 20.0, 50, torch.empty(0).device
        self.mask = {mask}

    def forward(self, q, k, v):
        return fused(q, k, v, lambda score, b, h, i, j: self.cap * torch.tanh(score / self.cap), self.mask)


def get_inputs():
    return [torch.randn(2, 2, 256, 64, dtype=torch.bfloat16) for _ in range(3)]


def get_init_inputs():
    return []
"""
WINDOW = "create_block_mask(lambda b, h, i, j: (i >= j) & (i - j < self.window), None, None, 256, 256, here)"
DOCUMENTS = torch.tensor([[0, 0, 0, 1, 1, 2, 2, 2, 2], [0, 1, 1, 1, 1, 1, 2, 3, 3]])


def documents(q, k, v, slopes, document):
    """The first token of each document sees nothing."""

    def visible(b, _h, i, j):
        return (document[b][i] == document[b, j]) & (i > j)

    def tilted(score, _b, h, i, j):
        return 5 * torch.tanh(score / 5) + slopes[h] * (j - i)

    mask = create_block_mask(visible, 2, None, 9, 9, q.device)
    out, aux = flex_attention(q.transpose(1, 2), k, v, tilted, mask, 0.3, True, return_aux=AuxRequest(lse=True))
    return out.transpose(1, 2).view(2, 9, -1), aux.lse


def causal(q, k, v):
    rows = q.shape[2]
    return flex_attention(q, k, v, block_mask=create_block_mask(lambda b, h, i, j: i >= j, 1, 1, rows, rows, q.device))


def task_file(folder, mask):
    (folder / "task.py").write_text(TASK.format(mask=mask))
    return str(folder / "task.py")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_kernels_give_what_eager_gives(device, interpreter):
    inputs = [x.to(device) for x in draw((2, 9, 4, 16), (2, 2, 9, 16), (2, 2, 9, 32), (4,), DOCUMENTS)]
    target, run = (SMALL_GPU, interpreter.run) if device == "cpu" else (H100, run_here)
    built = first_choice(compiler.trace(Function(documents), inputs), target)
    out, lse = run(built.source, [inputs[each.key] for each in built.arguments])
    assert built.fallback_ops == () and "div_rn" not in built.ir
    assert_close((out, lse), documents(*inputs), atol=1e-5, rtol=1e-5)
    assert not out[:, 0].any() and lse[:, :, 0].eq(-math.inf).all()


def test_it_may_become_a_call_of_fused_attention():
    inputs = [x.bfloat16() for x in draw(*[(1, 2, 9, 16)] * 3)]
    program = compiler.trace(Function(causal), inputs).lowered.program
    (move,) = Attention.sites(program)
    assert "is_causal=True" in str(move.apply(program).steps[0])
    assert_close(interpret(move.apply(program), inputs)[0], causal(*inputs), atol=0.02, rtol=0.02)


@pytest.mark.parametrize("leaning", [None, Leaning()])
def test_the_truth_is_in_float64_also_under_torch_compile(leaning):
    module, inputs = Function(torch.compile(causal)), draw(*[(1, 2, 9, 16)] * 3)
    signature = Signature.of(module, inputs)
    (found,) = Truth(signature, [Slot.like("y", inputs[0])], [], 1 << 30)(lambda _: module, inputs, "cpu", leaning)
    assert torch.equal(found, F.scaled_dot_product_attention(*(x.double() for x in inputs), is_causal=True).float())
    assert probe(module, signature, inputs, "cpu").flops == 2 * 2 * (2 * 9 * 9 * 16)


def test_what_the_two_functions_read_is_among_a_tasks_facts(tmp_path):
    facts = "".join(load_task(task_file(tmp_path, WINDOW), device="cpu").assumes.facts)
    assert all(f"'{name}'" in facts for name in ("cap", "window", "mask_mod", "kv_indices"))


@pytest.mark.parametrize(
    "mask",
    [
        "BlockMask.from_kv_blocks(torch.ones(1, 1, 2).int(), torch.tensor([[[[0, 1], [1, 0]]]]).int())",
        "create_block_mask(lambda b, h, i, j: j < 128 * (b + 1), None, None, 256, 256, here)",
        "create_block_mask(lambda b, h, i, j: j < 128 * (2 - h), None, None, 256, 256, here)",
    ],
)
def test_blocks_that_differ_from_their_mask_mod_are_refused(mask, tmp_path):
    with pytest.raises(TaskError, match="blocks differ from its mask_mod"):
        load_task(task_file(tmp_path, mask), device="cpu")


def test_a_live_function_is_refused_with_what_would_work(tmp_path):
    with pytest.raises(TaskError, match="put it in a file"):
        from_live(causal, draw(*[(1, 2, 9, 16)] * 3), tmp_path)
