"""Names that were released and have moved since. Each still works, for `import` and for `python -m`.

A name is `module` or `module:attribute`, below `hotloop`. A package's entry covers its modules. If an old attribute
belongs to a module that still exists, that module says `__getattr__ = forward(__name__)`.
"""

import importlib
import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import CodeType, ModuleType
from typing import Any

_BENCHMARKS = (
    *("cluster_bench", "coverage", "critic", "graph_race", "judge_bench", "lookup_bench", "overlap_bench"),
    *("policy_bench", "programs", "scaling_bench", "study", "warm_bench"),
)
_CHECKPOINTED = {
    "agents.result:Result": "agents.search.result:Result",
    "agents.state:Draft": "agents.search.state:Draft",
    "agents.state:Forecast": "agents.search.state:Forecast",
    "agents.state:Plan": "agents.search.state:Plan",
    "agents.state:State": "agents.search.state:State",
}
OLD_NAMES = {
    "agents.forecast": "agents.critic",
    "agents.game": "agents.policy",
    "agents.result": "agents.search.result",
    "agents.search:run_folder": "agents.search.optimize:run_folder",
    "agents.search:search": "agents.search.optimize:search",
    "agents.state": "agents.search.state",
    "evals.batch:run_batch": "evals.batch.driver:run_batch",
    **{f"evals.{name}": f"evals.benchmarks.{name}" for name in _BENCHMARKS},
    **_CHECKPOINTED,
}

# Old checkpoints name these classes, and LangGraph builds only those that it is told of.
OLD_CHECKPOINTED = [tuple(f"hotloop.{name}".split(":")) for name in _CHECKPOINTED]


def forward(module: str) -> Callable[[str], Any]:
    """The `__getattr__` that gives a module the attributes that it once had."""

    def attribute(name: str) -> Any:
        if new := OLD_NAMES.get(f"{module.removeprefix('hotloop.')}:{name}"):
            home, name = f"hotloop.{new}".split(":")
            return getattr(importlib.import_module(home), name)
        if (moved := _new_module(module)) and not name.startswith("__"):
            found = getattr(importlib.import_module(moved), name)
            if getattr(found, "__name__", None) != f"{moved}.{name}":  # a submodule has old names of its own
                return found
        raise AttributeError(f"module {module!r} has no attribute {name!r}")

    return attribute


def _new_module(module: str) -> str | None:
    parent, _, child = module.rpartition(".")
    if not module.startswith("hotloop."):
        return None
    if new := OLD_NAMES.get(module.removeprefix("hotloop.")):
        return f"hotloop.{new}"
    return (moved := _new_module(parent)) and f"{moved}.{child}"


class _Importer:
    """Imports an old name as an empty module that forwards to the new one, so no code is loaded twice."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        new = (moved := _new_module(name)) and importlib.util.find_spec(moved)
        if not new:
            return None
        loader: Any = self
        return ModuleSpec(name, loader, origin=new.origin, is_package=new.parent == new.name)

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = forward(module.__name__)

    def get_code(self, name: str) -> CodeType:
        """What `python -m` runs."""
        new: Any = importlib.util.find_spec(_new_module(name) or name)
        return new.loader.get_code(new.name)


def install() -> None:
    sys.meta_path.append(_Importer())
