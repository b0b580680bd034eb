"""hotloop optimize hf:NAME_OR_FOLDER"""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from hotloop import flags
from hotloop.tasks import TaskError
from hotloop.tasks.dims import parse_dims, ranges_of
from hotloop.tasks.formats.inputs import float_dtype, parse_inputs
from hotloop.tools.models.pretrained import checkpoint

if TYPE_CHECKING:
    from hotloop.agents.search.options import Options
    from hotloop.agents.search.result import Result

NOT_FOR_MODELS = {
    "frozen_weights": "its regions take their weights as inputs",
    "cuda_graphs": "it is timed as its Python runs",
}


def optimize_pretrained(
    task: str, options: "Options", specs: Sequence[str], ranges: Sequence[str], out: Path | None, jobs: int | None
) -> "Result":
    """All that can be refused without torch is refused before it is imported."""
    started, dims = time.monotonic(), parse_dims(ranges)
    for name, why in NOT_FOR_MODELS.items():
        if getattr(options, name):
            raise TaskError(f"{flags.flag(name)} does not apply to a whole model, since {why}")
    if options.decode and options.mode == "train":
        raise TaskError("--decode runs the model in eval mode: leave out --mode")
    if dims and options.decode:
        raise TaskError("--decode has one batch size and one length of cache: leave out --dim")
    if options.dtype:
        float_dtype(options.dtype)
    parse_inputs(specs, [dim.name for dim in dims])
    found = checkpoint.find(task)

    from hotloop.display.model_progress import following

    with following(str(found)) as board:
        from hotloop.agents.models.buckets import optimize_sizes
        from hotloop.agents.models.pretrained import example_of
        from hotloop.agents.models.whole import Progress
        from hotloop.display.model_page import write_page

        call = example_of(found, options, specs, dims, board.say)
        board.note(f"inputs: {call.in_words()}", *call.notes)
        result = optimize_sizes(
            call, ranges_of(dims), call.axes, options, out, Progress(board.say, board.follow, started), jobs
        )
    write_page(result)
    return result
