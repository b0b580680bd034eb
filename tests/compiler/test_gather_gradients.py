from functools import partial

import pytest
import torch
import torch.nn.functional as F
from programs import SMALL_GPU, check_gradients, draw, with_backward
from torch import nn

from hotloop.evals.benchmarks.coverage import first_choice
from hotloop.evals.differential.compare import Function
from hotloop.tasks.dims import Dim
from hotloop.tools.codegen.host import load, run_all
from hotloop.tools.ir.interpret import interpret
from hotloop.tools.ir.text import parse
from hotloop.tools.lower import gather_gradients
from hotloop.tools.target import H100, detect

# Row 2 is so common that it fills whole chunks, with loose positions on both sides. Row 5 is never read.
ROWS = torch.tensor([2, 2, 0, 2, 2, 6, 2, 2, 1, 2, 3] * 7).view(7, 11)
PROGRAMS = {
    "embedding": (lambda w, rows: F.embedding(rows, w, padding_idx=1) * 3, (7, 5), ROWS),
    "common_padding": (lambda w, rows: F.embedding(rows, w, padding_idx=2), (7, 5), ROWS),
    "by_frequency": (lambda w, rows: F.embedding(rows, w, scale_grad_by_freq=True), (7, 5), ROWS.int()),
    "tied": (lambda w, rows: F.embedding(rows, w).tanh() @ w.T, (40, 16), ROWS),
    "index_select": (lambda x, rows: x.index_select(1, rows), (2, 7, 3), ROWS.flatten()),
    "two_indices": (lambda x, rows: x[rows - 7, :, rows[0] % 2], (7, 3, 2), ROWS),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_gathered_rows_are_summed_by_a_kernel_after_a_sort(name, interpreter, monkeypatch):
    monkeypatch.setattr(gather_gradients, "_FEW_COMPARISONS", 0)
    function, *shapes = PROGRAMS[name]
    module, inputs = Function(function), draw(*shapes)
    built = first_choice(with_backward(module, inputs), SMALL_GPU)
    assert built.fallback_ops == () and "aten.sort.stable" in built.library_ops
    check_gradients(built, module, inputs, partial(interpreter.run, built.source))


@pytest.mark.parametrize("name", ["index_select", "two_indices"])
def test_a_small_table_needs_no_sort(name):
    function, *shapes = PROGRAMS[name]
    module, inputs = Function(function), draw(*shapes)
    built = first_choice(with_backward(module, inputs), SMALL_GPU)
    assert built.fallback_ops == built.library_ops == ()
    check_gradients(built, module, inputs, partial(interpret, parse(built.ir)))


def test_a_large_gradient_is_written_once_by_loops_that_data_bounds():
    module = nn.Embedding(50_257, 768, dtype=torch.bfloat16, device="meta")
    built = first_choice(with_backward(module, [torch.empty(8, 1024, dtype=torch.int64, device="meta")]), H100)
    program = parse(built.ir)
    assert [name for name in program.stored if program.buffers[name].numel >= 50_257 * 768] == ["weight", "grad_weight"]
    assert built.source.count("in range(bound") == 2


def test_one_kernel_serves_any_number_of_tokens_and_a_cpu_keeps_torchs(tmp_path):
    module = nn.Embedding(7, 5)
    trace = with_backward(module, [ROWS], [Dim(name="seq", low=2, high=11, size=11, axes=((0, 1),))])
    in_c, in_triton = first_choice(trace, detect("cpu")), first_choice(trace, SMALL_GPU)
    assert in_c.library_ops == ("aten.embedding_dense_backward.default",) and not in_triton.fallback_ops
    check_gradients(in_c, module, [ROWS], partial(run_all, load(in_c.source, tmp_path)))
    for length in (2, 9):
        check_gradients(in_triton, module, [ROWS[:, :length].contiguous()], partial(interpret, parse(in_triton.ir)))
