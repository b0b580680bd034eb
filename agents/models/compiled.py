"""torch.compile of a whole model, as a baseline."""

import threading

import torch

from hotloop.agents.search.control import ended_by_interrupt
from hotloop.tools.models.applied import release_memory
from hotloop.tools.models.example import Example
from hotloop.tools.partition import Function


class CompiledBaseline(threading.Thread):
    """Compiles the model and makes its first call, beside the searches or after them."""

    def __init__(self, call: Example, forward: Function | None = None) -> None:
        super().__init__(daemon=True)
        self._call, self._failure, self._crowded = call, "", False
        self._gpu = torch.cuda.current_device() if call.device == "cuda" else -1
        self._forward = forward or torch.compile(call.under(), dynamic=False)

    def run(self) -> None:
        try:
            with torch.cuda.device(self._gpu), self._call.fresh() as (args, kwargs):
                self._call.step(self._forward, args, kwargs)
        except Exception as error:  # it is a baseline, and the result says that it is missing
            self._crowded = "out of memory" in str(error)
            self._failure = f"torch.compile fails on this model: {str(error).partition(chr(10))[0]}"
        release_memory(self._call.device)

    def finish(self, baselines: dict[str, Function], wait: bool, pressed: threading.Event) -> str:
        """Adds it to the baselines, or says why not."""
        if self.ident:
            self.join()
        if self._crowded or not self.ident:  # the searches took the memory, and have ended by now
            self._failure = ""
            if wait:
                with ended_by_interrupt(pressed):
                    self.run()
            if pressed.is_set() or not wait:
                return "torch.compile was not raced, as the run was stopped early"
        if not self._failure:
            baselines["compile"] = self._forward
        return self._failure
