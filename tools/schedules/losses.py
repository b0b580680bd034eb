"""A product whose rows go into a loss, as a language model's head does, in chunks of rows with no whole logits."""

import math

from hotloop.tools.ir.nest import Nest, fresh
from hotloop.tools.ir.passes import gradients, in_backward, saved
from hotloop.tools.ir.program import Program
from hotloop.tools.moves import Chunk, Inline, Precompute, Rematerialize
from hotloop.tools.schedules.fusing import drop_copies
from hotloop.tools.schedules.script import Knobs, Script
from hotloop.tools.schedules.tensor_core import product_of

CHUNK_ROWS = 2048  # enough that adding to the weight's gradient is a small part of its product
_TILE_ROWS = 128
_FAR_MORE, _LARGE_PASS = 32, 1 << 24
_SHORT = 0.25  # of a chunk: the one that is saved, and so lies beside both the sum and the gradient


def logits_of(program: Program) -> str | None:
    """The forward's largest product, if it is larger than its operands and than all that the forward returns."""
    products = (nest for nest in program.nests if product_of(nest) and not in_backward(program, nest))
    nest = max(products, key=lambda nest: program.buffers[nest.stmts[0].name].numel, default=None)
    if not (nest and program.cotangents and len(shape := program.buffers[nest.stmts[0].name].shape) == 2):
        return None
    others = max(program.buffers[name].numel for name in nest.reads)
    returned = sum(program.buffers[name].numel for name in program.cotangents)
    return nest.stmts[0].name if others < shape[0] * shape[1] and returned <= 4 * shape[0] else None


def in_chunks(knobs: Knobs) -> bool:
    return int(knobs.get("chunks", 1)) > 1


def stays_apart(producer: Nest, consumer: Nest, knobs: Knobs) -> bool:
    """A pass over a chunk takes in no work by rows. That would leave it few programs, and put it ahead of the loss,
    which must read the logits before the pass overwrites them."""
    fewer, more = sorted((producer.points, consumer.points))
    return in_chunks(knobs) and more > max(_FAR_MORE * fewer, _LARGE_PASS) and not product_of(producer)


def chunked(script: Script, knobs: Knobs) -> Script:
    """With the knob `chunks`. A loss that is one number has its gradients made beside it, which takes three products.
    Otherwise the backward makes the logits again, which takes four."""
    count = int(knobs.get("chunks", 1))
    if count < 2 or not (logits := logits_of(script.program)):
        return script
    length, one_scale = script.program.buffers[logits].shape[0], bool(knobs.get("one_scale"))
    early = (Precompute(name, even=True) for name in gradients(script.program)[:1])
    defer = bool(knobs.get("defer")) and not script.program.writers(script.program.inputs)
    if ahead := script.attempt(*early, Chunk(logits, _rows(length, count - (1 - _SHORT) * defer), one_scale, defer)):
        return _scaled_once(drop_copies(ahead), defer)
    again = Chunk(fresh(f"{logits}_again", script.program.buffers), _rows(length, count), one_scale)
    return script.attempt(Rematerialize(logits), again) or script


def _rows(length: int, chunks: float) -> int:
    rows = math.ceil(length / chunks)
    return rows + -rows % _TILE_ROWS if rows > _TILE_ROWS else rows


def _scaled_once(script: Script, defer: bool) -> Script:
    """A running sum is saved as it is. With `defer` the last chunk's product waits for the backward, where its
    epilogue does the scaling that would else be a pass of its own."""
    for name in saved(script.program):
        script = script.attempt(Inline(name)) or script
    for name in saved(script.program) if defer else ():
        if any(isinstance(step, Nest) and product_of(step) for step in script.program.writers([name])):
            script = script.attempt(Rematerialize(name)) or script
    return script
