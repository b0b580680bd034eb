"""Liger-Kernel as a rival on the model's own weights."""

import copy
import sys
from importlib.util import find_spec
from typing import Any

from torch import nn

from hotloop.tools.partition import Function


def rivals_of(model: Any) -> dict[str, Function]:
    """Liger also patches the model's Python module, so those patches are in place only while the rival runs."""
    if not find_spec("liger_kernel"):
        return {}
    from liger_kernel.transformers import monkey_patch

    if model.config.model_type not in monkey_patch.MODEL_TYPE_TO_APPLY_LIGER_FN:
        return {}
    names = vars(sys.modules[type(model).__module__])
    twin: nn.Module = copy.deepcopy(model, {id(each): each for each in (*model.parameters(), *model.buffers())})
    plain = dict(names)
    monkey_patch._apply_liger_kernel_to_instance(model=twin)
    patched = dict(names)
    names.update(plain)

    def forward(*args: Any, **kwargs: Any) -> Any:
        names.update(patched)
        try:
            return twin(*args, **kwargs)
        finally:
            names.update(plain)

    return {"liger": forward}
