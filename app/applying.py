"""hotloop.apply: puts what a run found into a live model. It imports nothing of the search, to start quickly."""

import importlib.util
import json
import linecache
import logging
import os
import sys
import time
import warnings
from pathlib import Path
from typing import Any, TypeVar

from torch import nn

from hotloop.tasks import TaskError
from hotloop.tools.models import applied
from hotloop.tools.models.matcher import Declined
from hotloop.tools.replay import recording as files
from hotloop.tools.replay.recording import Plan

Model = TypeVar("Model", bound=nn.Module)

log = logging.getLogger("hotloop")


def apply(model: Model, folder: str | os.PathLike[str]) -> Model:
    """Puts the kernels of a run's folder into the model, and returns it. The folder holds code, which this runs."""
    checked(model)
    path = Path(folder)
    if not files.path_of(path, Plan).exists() and (path / "result.json").is_file():
        try:
            improved = json.loads((path / "result.json").read_bytes())["status"] == "improved"
            source = (path / "kernel.py").read_bytes() if improved else None
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise TaskError(f"{path} is damaged: {error}") from None
        return apply_kernel(path / "kernel.py", source, model) if source else model
    return apply_plan(read_plan(path), model)


def checked(model: Any) -> Any:
    if not isinstance(model, nn.Module):
        raise TaskError(f"expected an nn.Module, not a {type(model).__name__}")
    return model


def read_plan(folder: Path) -> Plan:
    if not (plan := files.read(folder, Plan)):
        cause = "it has no plan.json or result.json" if folder.is_dir() else "there is no such folder"
        raise TaskError(f"{folder} is not the folder of a finished run: {cause}")
    return plan


def apply_plan(plan: Plan, model: Model) -> Model:
    matching = applied.regions_with_weights(plan, model)
    message = f"{len(matching)} of the run's {len(plan.regions)} regions match this {type(model).__name__}"
    if len(matching) < len(plan.regions):
        warnings.warn(f"{message}. The others have weights that it lacks.", RuntimeWarning, stacklevel=3)
    log.info(message)
    target: Any = model
    if plan.decode:  # a wrapper, such as PEFT's, calls the `generate` of the model inside it
        target = next((each for each in model.modules() if type(each).__name__ == plan.decode.architecture), None)
        if target is None:
            message = (
                f"the run decodes with a {plan.decode.architecture}, so this {type(model).__name__} stays as it is"
            )
            warnings.warn(message, RuntimeWarning, stacklevel=3)
            return model
    applied.install_plan(target, plan.model_copy(update={"regions": matching}))
    return model


def apply_kernel(path: Path, source: bytes, model: Model) -> Model:
    """For a run that made one kernel of the whole module. Its drop-in checks a twin that has no forward of ours."""
    kind = drop_in_class(path, source)
    if not hasattr(kind, "from_module"):
        raise TaskError(f"{path} was not exported by hotloop, so it cannot share a live model's weights")
    drop_ins: dict[int, tuple[nn.Module, Any]] = {}

    def call(own: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (live := getattr(own, "__self__", None)) is None:
            return own(*args, **kwargs)
        if id(live) not in drop_ins:  # a deep copy of the model gets its own
            drop_ins[id(live)] = (twin := applied.twin_of(live)), applied.declining(kind.from_module(twin))
            vars(drop_ins[id(live)][1])["_live_module"] = own
        twin, drop_in = drop_ins[id(live)]
        vars(twin).update(vars(live))
        del vars(twin)["forward"]
        try:
            return drop_in.forward(*args, **kwargs)
        except Declined as declined:
            log.debug("%s runs its own code: %s", type(live).__name__, declined)
        return own(*args, **kwargs)

    applied.install(model, call)
    return model


def drop_in_class(path: Path, source: bytes) -> Any:
    spec = importlib.util.spec_from_file_location(f"hotloop_kernel_{time.monotonic_ns()}", path)
    assert spec and spec.loader
    namespace = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    text = source.decode()  # Triton and torch.save read it back, and the file may be a later run's by now
    linecache.cache[str(path)] = (len(text), None, text.splitlines(keepends=True), str(path))
    exec(compile(source, path, "exec"), vars(namespace))  # a .pyc could be an earlier kernel's
    return namespace.ModelNew
