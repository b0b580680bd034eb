"""A product whose rows go into a loss, as a language model's head does, in chunks of rows with no whole logits."""

from hotloop.tools.ir.passes import gradients, in_backward, saved
from hotloop.tools.ir.program import Program, fresh
from hotloop.tools.moves import Chunk, Inline, Precompute, Rematerialize
from hotloop.tools.schedules.fusing import drop_copies
from hotloop.tools.schedules.script import Knobs, Script
from hotloop.tools.schedules.tensor_core import product_of

CHUNK_ROWS = 2048  # enough that adding to the weight's gradient is a small part of its product
_TILE_ROWS = 128


def logits_of(program: Program) -> str | None:
    """The forward's largest product, if it is larger than its operands and than all that the forward returns."""
    products = (nest for nest in program.nests if product_of(nest) and not in_backward(program, nest))
    nest = max(products, key=lambda nest: program.buffers[nest.stmts[0].name].numel, default=None)
    if not (nest and program.cotangents and len(shape := program.buffers[nest.stmts[0].name].shape) == 2):
        return None
    others = max(program.buffers[name].numel for name in nest.reads)
    returned = sum(program.buffers[name].numel for name in program.cotangents)
    return nest.stmts[0].name if others < shape[0] * shape[1] and returned <= 4 * shape[0] else None


def chunked(script: Script, knobs: Knobs) -> Script:
    """With the knob `chunks`. A loss that is one number has its gradients made beside it, which takes three products.
    Otherwise the backward makes the logits again, which takes four."""
    count = int(knobs.get("chunks", 1))
    if count < 2 or not (logits := logits_of(script.program)):
        return script
    rows = -(-script.program.buffers[logits].shape[0] // count)
    rows += -rows % _TILE_ROWS if rows > _TILE_ROWS else 0
    library = knobs.get("chunk_sums") == "library"
    early = (Precompute(name, even=True) for name in gradients(script.program)[:1])
    if ahead := script.attempt(*early, Chunk(logits, rows, library)):
        script = drop_copies(ahead)
        for name in saved(script.program):  # a running sum is saved as it is, and scaled once
            script = script.attempt(Inline(name)) or script
        return script
    again = fresh(f"{logits}_again", script.program.buffers)
    return script.attempt(Rematerialize(logits), Chunk(again, rows, library)) or script
