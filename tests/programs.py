"""Small programs for the compiler's tests, and ways to run them."""

import copy
from dataclasses import replace

import torch

from hotloop.evals.benchmarks.coverage import first_choice, mismatch
from hotloop.evals.differential.compare import Function
from hotloop.tasks.arguments import tensors_in
from hotloop.tasks.execute import named_state
from hotloop.tasks.masks import with_masks
from hotloop.tools import compiler
from hotloop.tools.codegen.host import load
from hotloop.tools.ir.interpret import interpret
from hotloop.tools.ir.text import parse
from hotloop.tools.target import H100, detect

# With one multiprocessor to fill, a small program gets the fusions that a large one would.
SMALL_GPU = replace(H100, cores=1)
DROPOUT_SEED = 2**61 + 12345


def built_for(task):
    return first_choice(compiler.trace_task(task), detect(task.device))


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


def with_backward(module, inputs, dims=()):
    """A trace with the gradient of every float input and trainable weight."""
    floats = [place for place, x in enumerate(inputs) if isinstance(x, torch.Tensor) and x.is_floating_point()]
    weights = [name for name, weight in module.named_parameters() if weight.requires_grad]
    return compiler.trace(module, inputs, dims, (*floats, *weights))


def check_gradients(built, module, inputs, run):
    """`run` takes the arguments and the cotangents, and gives all of the program's outputs. Each may err against
    float64 by a few times what eager does."""
    with torch.no_grad():
        results = tensors_in(copy.deepcopy(module)(*(x.clone() for x in inputs)))
    chance, taking = torch.Generator().manual_seed(1), built.backward.outputs
    cotangents = [torch.empty_like(results[at]).normal_(generator=chance) for at in taking]

    def step(dtype):
        twin = copy.deepcopy(module).to(dtype)
        given = [x.to(dtype, copy=True).requires_grad_() if x.is_floating_point() else x for x in inputs]
        outputs = tensors_in(with_masks(twin, DROPOUT_SEED)(*given))
        assert taking == tuple(at for at, each in enumerate(outputs) if each.requires_grad)
        torch.autograd.backward(
            [outputs[at] for at in taking], [x.to(outputs[at]) for x, at in zip(cotangents, taking, strict=True)]
        )
        leaves = {**dict(enumerate(given)), **named_state(twin)}
        gradients = {key: leaf.grad for key, leaf in leaves.items() if leaf.grad is not None}
        return gradients | {f"output {at}": each for at, each in enumerate(outputs)}

    eager, truth, tensors = step(None), step(torch.float64), {**dict(enumerate(inputs)), **named_state(module)}
    tensors[compiler.SEED.key] = torch.tensor(DROPOUT_SEED)
    got = run([tensors[each.key].detach().clone() for each in built.arguments], cotangents)
    ours = {argument.key: got[len(results) + at] for argument, at in built.backward.gradients.items()}
    ours |= {f"output {at}": got[at] for at in range(len(results))}
    assert ours.keys() == truth.keys()
    for key, value in ours.items():
        assert (value.shape, value.dtype) == (eager[key].shape, eager[key].dtype), key
        error, noise = ((each.double() - truth[key]).norm() for each in (value, eager[key]))
        floor = (4e-6 if value.itemsize > 2 else 2e-3) * truth[key].double().norm()
        assert error <= max(2 * noise, floor), f"{key}: {error:.3g}, and eager {noise:.3g}"
