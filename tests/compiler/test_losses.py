import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from programs import SMALL_GPU, check_gradients, draw, with_backward
from torch.utils._python_dispatch import TorchDispatchMode

from hotloop.evals.differential.compare import Function
from hotloop.tasks import load_task
from hotloop.tasks.arguments import tensors_in
from hotloop.tools import compiler
from hotloop.tools.ir.interpret import interpret
from hotloop.tools.ir.text import parse
from hotloop.tools.moves import Chunk, Precompute
from hotloop.tools.target import H100

ROWS, WIDTH, CLASSES = 44, 16, 72
LABELS = (torch.arange(ROWS) * 7 % CLASSES).masked_fill(torch.arange(ROWS) % 5 == 0, -100)
HEAD = (ROWS, WIDTH), (CLASSES, WIDTH)


def with_z_loss(x, w, b, labels):
    logits = 30 * torch.tanh(F.linear(x, w, b).float().view(-1, CLASSES) / 30)
    return F.cross_entropy(logits, labels, label_smoothing=0.1) + 1e-2 * logits.logsumexp(-1).square().mean()


def distilled(x, w, teacher_x, teacher_w):
    target = (teacher_x @ teacher_w.T).detach().float().log_softmax(-1)
    return F.kl_div((x @ w.T).float().log_softmax(-1), target, reduction="batchmean", log_target=True)


LOSSES = {
    "mean": (lambda x, w, labels: F.cross_entropy((x @ w.T).float(), labels), *HEAD, LABELS),
    "of_each_row": (lambda x, w, labels: F.cross_entropy((x @ w.T).float(), labels, reduction="none"), *HEAD, LABELS),
    "batched": (with_z_loss, (4, ROWS // 4, WIDTH), HEAD[1], (CLASSES,), LABELS),
    "distilled": (distilled, *HEAD, *HEAD),
}


def chunked(function, *shapes, scale=1, **knobs):
    inputs = [(x * scale).bfloat16() if x.is_floating_point() else x for x in draw(*shapes)]
    trace = with_backward(Function(function), inputs)
    seed = compiler.strategies(trace, SMALL_GPU, 3e-3)[0].seeds[0]
    return compiler.build(trace, SMALL_GPU, {**seed, "chunks": 3, **knobs}), Function(function), inputs


@pytest.mark.parametrize(("name", "quick"), [*((name, 1) for name in LOSSES), ("mean", 0)])
def test_a_loss_in_chunks_has_no_whole_logits(name, quick, interpreter):
    built, *task = chunked(*LOSSES[name], scale=0.5, one_scale=quick, defer=quick)
    program = parse(built.ir)
    assert max(program.buffers[each].numel for each in program.stored) < ROWS * CLASSES
    assert any(move.startswith("Precompute") for move in built.recipe.moves) == (name != "of_each_row")
    check_gradients(built, *task, partial(interpreter.run, built.source))


def test_a_lone_last_row_joins_the_chunk_before_it(interpreter):
    built, *task = chunked(LOSSES["mean"][0], (7, 4), (CLASSES, 4), LABELS[1:8], scale=0.5)
    assert any(move.startswith("Chunk") for move in built.recipe.moves)
    check_gradients(built, *task, partial(interpreter.run, built.source))


def test_a_means_share_is_not_rounded_into_every_row():
    """Bfloat16 errs on 1/15 by a third of a percent."""
    x, w, labels = draw((16, 12), (2048, 12), torch.arange(16).masked_fill(torch.arange(16) == 3, -100))
    built, module, inputs = chunked(LOSSES["mean"][0], x, w, labels, scale=0.1, chunks=2, defer=1)
    exact = [each.float().requires_grad_() for each in inputs[:2]]
    truth = torch.autograd.grad(module(*exact, labels), exact)
    found = interpret(parse(built.ir), inputs, [torch.ones(())])[2:]
    for ours, true in zip(found, truth, strict=True):
        assert abs((ours * true).sum() / true.square().sum() - 1) < 2e-3
    ignored = interpret(parse(built.ir), [*inputs[:2], torch.full((16,), -100)], [torch.ones(())])[2:]
    assert not any(each.any() for each in ignored)


def test_confident_rows_get_no_gradient_from_rounding_their_logits(interpreter):
    x, w = (each.bfloat16() for each in draw((ROWS, WIDTH), (CLASSES + 1, WIDTH)))
    labels = (x @ w[1:].T).argmax(1)
    built, _, inputs = chunked(LOSSES["mean"][0], x * 8, w[1:], labels, chunks=1, bare="ours")
    gradient = interpreter.run(built.source, inputs, [torch.ones(())])[2]
    top = (inputs[0] @ inputs[1].T).float().topk(2).values
    confident = top[:, 0] - top[:, 1] > 12
    assert confident.any() and gradient[confident].abs().max() < 1e-5


def test_a_backward_that_is_not_linear_is_not_precomputed():
    class Clipped(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x * 1)
        backward = staticmethod(lambda _, gradient: gradient.clamp(-1, 1))

    program = with_backward(Function(lambda x: Clipped.apply(x).sin().sum()), draw((4, 5))).lowered.program
    with pytest.raises(compiler.Illegal, match="not linear"):
        Precompute("grad_x").apply(program)


def test_rows_that_need_all_others_are_not_chunked():
    program = compiler.trace(Function(lambda x, w: (x @ w).softmax(0).sum(1)), draw((6, 4), (4, 5))).lowered.program
    with pytest.raises(compiler.Illegal, match="neither keeps the rows nor sums"):
        Chunk("mm_dot", 2).apply(program)


class Peak(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.alive, self.most = weakref.WeakSet(), 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if result.untyped_storage() not in [x.untyped_storage() for x in tensors_in(args)]:
            self.alive.add(result.untyped_storage())
        self.most = max(self.most, sum(each.nbytes() for each in self.alive))
        return result


def test_a_language_models_head_holds_little_more_than_two_gradients():
    task = load_task("workloads/train/linear_cross_entropy", device="cpu", size="cuda", backward=True)
    (module, inputs), trace = task.sketch(), compiler.trace_task(task)
    seed = compiler.strategies(trace, H100, 3e-3)[0].seeds[0]
    built = compiler.build(trace, H100, seed)
    exec("".join(each.text(lambda _: "pass") for each in built.module.host), host := {"torch": torch})
    with torch.no_grad(), Peak() as peak:
        loss, kept = host["run_forward"](*inputs, module.head.weight)
        host["run_backward"](kept, loss)
    assert 2 * module.head.weight.nbytes <= peak.most < 2.4 * module.head.weight.nbytes
    assert len(compiler.build(trace, H100, {**seed, "chunks": 16}).module.kernels) <= len(built.module.kernels) + 1
