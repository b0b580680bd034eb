"""Lets a Triton kernel run in a worker that has no GPU."""

import functools
import os
import sys
from collections.abc import Callable
from typing import Any

from hotloop.tools import interpreted_numbers

launches = 0


@functools.cache
def switch_on() -> None:
    os.environ["TRITON_INTERPRET"] = "1"
    # Triton's own library functions took their form at import, which was before this worker forked.
    native = sys.modules.get("triton._C")
    for name in [name for name in sys.modules if name.partition(".")[0] == "triton"]:
        if not name.startswith("triton._C"):
            del sys.modules[name]
    import triton
    from triton.runtime.autotuner import Autotuner
    from triton.runtime.interpreter import GridExecutor

    if native:
        triton._C = native
    interpreted_numbers.mend()
    launch = GridExecutor.__call__

    def counted(*args: Any, **kwargs: Any) -> Any:
        global launches
        launches += 1
        return launch(*args, **kwargs)

    def run_once(kernel: Callable[[], object], quantiles: object) -> list[float]:
        kernel()
        return [1.0, 1.0, 1.0]

    GridExecutor.__call__ = counted
    Autotuner.do_bench = staticmethod(run_once)  # the real one asks for a GPU
