"""Keeps temporaries channels-last once data is in that layout, so that nothing is transposed."""

from hotloop.tools.ir.call import CONVOLUTION, SPLIT_AXES, Call
from hotloop.tools.ir.nest import Buffer, Nest, Stmt
from hotloop.tools.ir.program import Program
from hotloop.tools.moves import Inline, Layout, SplitBias
from hotloop.tools.moves.library import is_convolution
from hotloop.tools.schedules.script import Script
from hotloop.tools.schedules.tensor_core import product_of

Order = tuple[int, ...]
_FEW_CHANNELS = 8


def split_biases(script: Script) -> Script:
    """The bias of a library's convolution is added by the nests that read its result, which saves a pass."""
    for step in list(script.program.steps):
        if isinstance(step, Call) and step.op == CONVOLUTION:
            script = script.attempt(SplitBias(step.targets[0]), Inline(step.targets[0])) or script
    return script


def start_channels_last(script: Script) -> Script:
    """For the images that cuDNN reads, which it would transpose itself, and those that our own convolutions write."""
    program = script.program
    for step in program.steps:
        if isinstance(step, Call) and step.op == CONVOLUTION and isinstance(image := step.arguments[0], str):
            name, channels = image, [1]
        elif isinstance(step, Nest) and (parts := product_of(step)) and is_convolution(program, parts):
            name, channels = parts.stmt.name, [1, 2]
        else:
            continue
        shape = program.buffers[name].shape
        if len(pixels := range(channels[-1] + 1, len(shape))) > 1 and shape[channels[-1]] >= _FEW_CHANNELS:
            script = script.attempt(Layout(name, (0, *pixels, *channels))) or script
    return script


def keep_channels_last(script: Script) -> Script:
    for step in list(script.program.steps):
        program = script.program
        if isinstance(step, Call):
            orders = {step.targets[0]: _of_call(program, step)}
        else:
            orders = {name: _of_statement(program, step, stmt) for name, stmt in step.writers.items()}
        for name, order in orders.items():
            if order != tuple(sorted(order)) and program.buffers[name].contiguous:
                script = script.attempt(Layout(name, order)) or script
    return script


def _pixels(buffer: Buffer) -> list[int]:
    """The dimensions that come after the channels in its shape, though they lie outside them in memory."""
    dims = [dim for dim, size in enumerate(buffer.shape) if size > 1]
    channels = min(dims, key=buffer.strides.__getitem__, default=0)
    return [dim for dim in dims if dim > channels > 0]


def _of_call(program: Program, call: Call) -> Order:
    """cuDNN's result is channels-last if the image or the weights are. It stays so when its channels are grouped."""
    if call.op not in (CONVOLUTION, SPLIT_AXES) or not call.writes:
        return ()
    operands = [program.buffers[name] for name in call.arguments[:2] if isinstance(name, str)]
    if not any(len(each.shape) > 3 and each.strides[1] == 1 and _pixels(each) for each in operands):
        return ()
    rank = len(program.buffers[call.targets[0]].shape)
    first = rank - len(operands[0].shape) + 2
    return (0, *range(first, rank), *range(1, first))


def _of_statement(program: Program, nest: Nest, stmt: Stmt) -> Order:
    """It follows the largest channels-last tensor that it reads."""
    found = [(program.buffers[load.name], load) for load in stmt.loads if _pixels(program.buffers[load.name])]
    for buffer, load in sorted(found, key=lambda pair: -pair[0].nbytes):
        axes = nest.loops_of(*(load.index[dim] for dim in _pixels(buffer)))
        pixels = [dim for dim, position in enumerate(stmt.index) if dim and nest.loops_of(position) & axes]
        channels = [dim for dim in range(1, len(stmt.index)) if dim not in pixels]
        if pixels and any(stmt.index[dim].variables for dim in channels):
            return (0, *pixels, *channels)
    return ()
