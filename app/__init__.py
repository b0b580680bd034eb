"""hotloop turns a PyTorch op into a faster, verified kernel."""

import importlib
from typing import TYPE_CHECKING, Any

from hotloop import old_names

if TYPE_CHECKING:
    from hotloop.api import Optimized, optimize
    from hotloop.applying import apply
    from hotloop.tasks import TaskError

__all__ = ["Optimized", "TaskError", "apply", "optimize"]
_HOMES = {"TaskError": "hotloop.tasks", "apply": "hotloop.applying"}

old_names.install()


def __getattr__(name: str) -> Any:
    """Loads torch only for those who use it, which keeps `hotloop --help` and every worker's start quick."""
    if name not in __all__:
        raise AttributeError(f"module 'hotloop' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES.get(name, "hotloop.api")), name)
