"""The Task: one PyTorch op with its inputs, as plain data that can cross to a worker."""

from __future__ import annotations

import hashlib
import uuid
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal

from pydantic import BaseModel, ConfigDict

from hotloop.tasks.dims import Dim
from hotloop.tasks.errors import TaskError, blame

if TYPE_CHECKING:
    from types import ModuleType

    from torch import nn

Mode = Literal["train", "eval"]
Dtype = Literal["float32", "float16", "bfloat16", "float64"]

_OBSERVED = {"mutates", "statistics", "dropout", "seeded", "reads_mode", "training", "settings", "assumes"}
_NOT_IDENTITY = {"name", "device", "path", "tensors", *_OBSERVED}
_OPTIONAL = ("dims", "gradients", "autocast")  # a task without them keeps the hash that it had before they existed


class Assumptions(BaseModel):
    """What must hold, beside the layouts of the tensors, for a kernel to stand in for a call."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    facts: tuple[str, ...] = ()  # what forward reads, as the nodes of tasks/reads/check.py
    refusal: str = ""  # why no kernel can stand in for it
    settles: bool = False  # its first call sets it up, as with a lazy layer or a cache
    memoises: bool = False  # that call leaves tensors in a dict, or in a functools.cache
    drops: bool = False  # it calls one of torch's functions to apply dropout that is switched off
    switches: tuple[tuple[str, bool], ...] = ()  # torch's functions that forward asks about autograd, and the answers
    asks_gradients: bool = False  # with gradients on, forward asks a tensor whether it needs one
    default_dtype: str = "torch.float32"
    positional: tuple[str, ...] = ()  # forward's parameters
    keywords: tuple[str, ...] = ()
    defaults: tuple[tuple[str, str], ...] = ()  # those that are literals


class Task(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    version: Literal[1] = 1
    name: str
    source: str  # a self-contained Python module that defines the three names below
    constructor: str = "Model"  # called with the init inputs, gives the reference module
    get_init_inputs: str | None = "get_init_inputs"
    get_inputs: str | None = "get_inputs"  # None: the inputs are those of the tensors file
    device: Literal["cpu", "cuda"] = "cpu"  # what it is to be optimised for
    path: str | None = None  # the file that it was read from
    mode: Mode | None = None  # None: every submodule keeps the mode that it was built in
    dtype: Dtype | None = None  # None: every tensor keeps the dtype that the source gives it
    tensors: str | None = None  # a safetensors file with a live module's state and example inputs
    data_hash: str = ""  # of the tensors that the task reads from files
    mutates: tuple[int | str, ...] = ()  # positions among the flattened inputs, and dotted names of the state
    statistics: tuple[str, ...] = ()  # those of the buffers that a norm writes without telling autograd
    dropout: bool = False  # the original has dropout, which is switched off here
    seeded: bool = False  # it samples, or has a backward and dropout that stays on, by the rules of masks.py
    reads_mode: bool = True  # False when no code of the module looks at `training`
    training: tuple[str, ...] = ()  # the layers that are in train mode; "" is the module itself
    settings: tuple[str, ...] = ()  # in older certificates, where `assumes` is now
    assumes: Assumptions | None = None  # None until the task is rehearsed
    dims: tuple[Dim, ...] = ()  # sizes that vary from call to call
    gradients: tuple[int | str, ...] = ()  # what a backward pass is for, named as in `mutates`; none: there is none
    autocast: Literal["bfloat16", "float16"] | None = None  # forward runs under torch.autocast
    world_size: int = 1
    oracle: Literal["float64", "original"] = "float64"
    tolerance: float | None = None  # stated relative error, for the oracle "original"

    @property
    def hash(self) -> str:
        """Changes with anything that can change the answer, and not with where the files lie."""
        unset = (name for name in _OPTIONAL if not getattr(self, name))
        identity = self.model_dump_json(exclude={*_NOT_IDENTITY, *unset})
        return hashlib.sha256(identity.encode()).hexdigest()

    def sized(self, dims: tuple[Dim, ...]) -> Task:
        return self.model_copy(update={"dims": dims})

    def namespace(self) -> ModuleType:
        """The source, run once in each process."""
        from hotloop.tasks.execute import execute

        with blame(f"{self.name}: importing the task"):
            return execute(self.source, self.path, bool(self.gradients))

    def init_inputs(self) -> list[Any]:
        """The constructor's arguments. They never change with a seed, since a kernel bakes them in."""
        from hotloop.tasks.execute import seeded

        with seeded("cpu", 0):
            return self._call_for_list(self.get_init_inputs) if self.get_init_inputs else []

    def build(self, device: str, seed: int = 0, constructor: Callable[..., nn.Module] | None = None) -> nn.Module:
        """The reference, or a candidate's `constructor` given the same arguments, seed, dtype and mode.

        What a candidate's constructor raises passes through. A candidate never gets the state of the tensors file.
        """
        from torch import nn

        from hotloop.tasks.capture import recorded
        from hotloop.tasks.execute import seeded

        arguments = self.init_inputs()
        if constructor is not None:
            with seeded(device, seed):
                module = constructor(*arguments)
            if hasattr(module, "being_judged"):  # one of our exported kernels
                module.being_judged = True  # type: ignore[assignment]
                self.prepare(module._live_module, device)  # type: ignore[arg-type]
            return self._initialised(self.prepare(module, device), device, seed)
        reference = getattr(self.namespace(), self.constructor)
        with blame(f"{self.name}: building {self.constructor}"):
            with seeded(device, seed):
                module = reference(*arguments)
            if not isinstance(module, nn.Module):
                raise TaskError(f"{self.name}: {self.constructor} gave a {type(module).__name__}, not an nn.Module")
            if self.tensors and device != "meta":
                recorded.load_state(self.tensors, module)
            return self._initialised(self.prepare(module, device), device, seed)

    def prepare(self, module: nn.Module, device: str) -> nn.Module:
        """Give a module the task's device, dtype and mode, and switch off the dropout that kernels lack, in place."""
        from hotloop.tasks.dropout import switch_off
        from hotloop.tasks.execute import place_module

        place_module(module, device, self.dtype)
        if self.mode:
            module.train(self.mode == "train")
        switch_off(module, bool(self.gradients))
        return module

    def draw(self, device: str, seed: int = 0) -> list[Any]:
        """Arguments for forward, made on the device. None of them requires a gradient."""
        from hotloop.tasks.execute import place

        return place(self.examples(device, seed), device, self.dtype)

    def examples(self, device: str, seed: int = 0) -> list[Any]:
        """The arguments just as the source gives them."""
        from hotloop.tasks import axes
        from hotloop.tasks.capture import recorded
        from hotloop.tasks.execute import seeded, with_globals

        with seeded(device, seed):
            if self.get_inputs:
                with with_globals(self.namespace(), {dim.name: dim.size for dim in self.dims}):
                    inputs = self._call_for_list(self.get_inputs)
            else:
                with blame(f"{self.name}: reading {self.tensors}"):
                    inputs = recorded.load_inputs(str(self.tensors), device, vary=seed != 0)
                    inputs = axes.resized(inputs, self.dims)
        return inputs

    def sketch(self) -> tuple[nn.Module, list[Any]]:
        """The reference and its inputs for their shapes alone: on the meta device, unless making them needs values."""
        task = self
        if self.assumes and self.assumes.memoises and not self.tensors:
            # A kernel cannot take what a memo holds, so it computes it. A trace leaves tensors without values there,
            # which must not reach the reference: the changed text gets globals of its own.
            task = self.model_copy(update={"assumes": None, "source": f"{self.source}\n# {uuid.uuid4()}\n"})
        try:
            return task.build("meta"), task.draw("meta")
        except TaskError:
            return task.build(self.device), task.draw(self.device)

    def _initialised(self, module: nn.Module, device: str, seed: int) -> nn.Module:
        from hotloop.tasks.execute import first_call, lazy_layers, seeded

        if lazy_layers(module) or (self.assumes and self.assumes.settles and not self.tensors):
            inputs = self.draw(device)
            with seeded(device, seed):
                first_call(module, inputs)
        return module

    def _call_for_list(self, function: str) -> list[Any]:
        with blame(f"{self.name}: {function}()"):
            values = getattr(self.namespace(), function)()
        if not isinstance(values, list | tuple):
            raise TaskError(f"{self.name}: {function}() must return a list, not a {type(values).__name__}")
        return list(values)
