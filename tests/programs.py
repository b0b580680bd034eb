"""Small programs for the compiler's tests, and ways to run them."""

from dataclasses import replace

import torch

from hotloop.evals.benchmarks.coverage import first_choice, mismatch
from hotloop.evals.differential.compare import Function
from hotloop.tools import compiler
from hotloop.tools.codegen.host import load
from hotloop.tools.ir.interpret import interpret
from hotloop.tools.ir.text import parse
from hotloop.tools.target import H100, detect

# With one multiprocessor to fill, a small program gets the fusions that a large one would.
SMALL_GPU = replace(H100, cores=1)


def built_for(task):
    return first_choice(compiler.trace(*task.sketch(), task.dims), detect(task.device))


def draw(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [shape if isinstance(shape, torch.Tensor) else torch.randn(shape, generator=generator) for shape in shapes]


def lowered(function, *shapes, library=False):
    """A function's program, and tensors for its inputs."""
    inputs = draw(*shapes)
    start = compiler.trace(Function(function), inputs).start(library)
    return start.program, [inputs[argument.key] for argument in start.arguments]


def lowering_mismatch(trace, module, inputs):
    built = compiler.rebuild(trace, SMALL_GPU, compiler.Recipe(()))
    assert built.fallback_ops == ()
    return mismatch(built, module, inputs, lambda *tensors: interpret(parse(built.ir), tensors))


def triton_mismatch(interpreter, built, module, inputs):
    return mismatch(built, module, inputs, lambda *tensors: interpreter.run(built.source, tensors))


def gpu_mismatch(built, module, inputs, folder):
    run = load(built.source, folder).run
    return mismatch(built, module, inputs, lambda *tensors: [each.cpu() for each in run(*(x.cuda() for x in tensors))])
