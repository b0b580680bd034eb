"""A model with the call that it is optimised for. Making that call leaves no trace on the model or on the arguments."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from hotloop.tasks import TaskError
from hotloop.tasks.arguments import tensors_in
from hotloop.tasks.gradients import GO_WITHOUT, forward_mode
from hotloop.tools.models.applied import own_forward
from hotloop.tools.models.matcher import Matcher
from hotloop.tools.models.ranges import SizeBucket, arguments_at
from hotloop.tools.models.sizes import SizedMatcher, Sizes
from hotloop.tools.partition import Function, dtype_name


@dataclass(frozen=True)
class Example:
    name: str
    model: nn.Module
    args: Sequence[Any] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    backward: bool = False
    autocast: str | None = None
    source: str = "model"  # Python that gives the model
    notes: Sequence[str] = ()  # for the report
    axes: Mapping[str, Mapping[int, str]] = field(default_factory=dict)  # that vary, in an example that hotloop made
    bucket: SizeBucket | None = field(default=None, kw_only=True)  # the sizes that its kernels are to serve

    def at(self, sizes: Sizes) -> Self:
        """With its arguments stretched or shrunk."""
        assert self.bucket
        args, kwargs = arguments_at(self.bucket.dims, sizes, self.args, self.kwargs)
        return replace(self, args=args, kwargs=kwargs, bucket=self.bucket.at(sizes))

    def variants(self) -> list[Self]:
        """A step of a transformers model makes other calls in a loop of one's own than under the Trainer, which keeps
        no cache and divides the loss by a count that it passes. These are the forms that this call is not in."""
        if not (self.backward and "labels" in self.kwargs and hasattr(self.model, "save_pretrained")):
            return []
        plain = {name: value for name, value in self.kwargs.items() if name not in ("use_cache", "num_items_in_batch")}
        trained = plain | {"num_items_in_batch": torch.tensor(2, device=self.device)}
        trained |= {"use_cache": False} if getattr(getattr(self.model, "config", None), "use_cache", False) else {}
        return [replace(self, kwargs=each) for each in (plain, trained) if each.keys() != self.kwargs.keys()]

    @cached_property
    def device(self) -> Any:
        tensors = [*self.model.parameters(), *tensors_in((self.args, dict(self.kwargs)))]
        if other := {each.device.type for each in tensors} - {"cpu", "cuda"}:
            raise TaskError(f"{self.name} has tensors on the device {other.pop()}, and hotloop runs on cpu or cuda")
        return "cuda" if any(each.is_cuda for each in tensors) else "cpu"

    def in_words(self) -> str:
        def word(value: Any) -> str:
            if isinstance(value, Tensor):
                return f"{dtype_name(value.dtype)}{list(value.shape)}"
            return repr(value) if isinstance(value, bool | int | float | None) else type(value).__name__

        return ", ".join([*map(word, self.args), *(f"{name}={word(value)}" for name, value in self.kwargs.items())])

    def usage(self, folder: Path) -> str:
        return f"model = hotloop.apply({self.source}, {str(folder)!r})"

    def under(self, matcher: Matcher | SizedMatcher | None = None) -> Function:
        return partial(matcher.call, own_forward(self.model)) if matcher else own_forward(self.model)

    @contextmanager
    def fresh(self) -> Iterator[tuple[Sequence[Any], dict[str, Any]]]:
        """Copies of the arguments, since a cache grows. Buffers and generators are put back afterwards."""
        given = (self.args, dict(self.kwargs))
        shared: dict[int, Any] = {id(each): each for each in (*self.model.modules(), *self.model.parameters())}
        shared |= {id(x): x.detach().requires_grad_() for x in tensors_in(given) if x.grad_fn}
        buffers = [(each, each.clone()) for each in self.model.buffers() if not each.is_inference()]
        with (
            torch.inference_mode(False),
            torch.random.fork_rng([torch.cuda.current_device()] if self.device == "cuda" else []),
        ):
            torch.default_generator.manual_seed(0)
            if self.device == "cuda":
                torch.cuda.manual_seed(0)
            try:
                yield copy.deepcopy(given, shared)
            finally:
                for buffer, before in buffers:
                    buffer.data.copy_(before)

    def forward(self, function: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        with forward_mode(self.backward, self.autocast, self.device):
            return function(*args, **kwargs)

    def step(self, function: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Tensor]:
        """The outputs and the gradients, by name. The loss is the first output of one element that needs a gradient.
        Without one, each output is its own cotangent."""
        result = self.forward(function, args, kwargs)
        leaves = torch.utils._pytree.tree_leaves_with_path(result)
        outputs = {f"output{torch.utils._pytree.keystr(path)}": x for path, x in leaves if isinstance(x, Tensor)}
        if not outputs:
            raise TaskError(f"{self.name} returns no tensor, or none in a tuple, list or dict")
        if not self.backward:
            return outputs
        named = [
            *self.model.named_parameters(),
            *((f"input {at}", x) for at, x in enumerate(tensors_in((args, kwargs)))),
        ]
        trained = {name: each for name, each in named if each.requires_grad}
        roots = [each for each in outputs.values() if each.requires_grad]
        if not (roots and trained):
            raise TaskError(f"{self.name}: no output depends on a tensor that needs a gradient; {GO_WITHOUT}")
        loss = [each for each in roots if each.numel() == 1][:1]
        cotangents = None if loss else [each.detach() for each in roots]
        found = torch.autograd.grad(loss or roots, [*trained.values()], cotangents, allow_unused=True)
        pairs = zip(trained, found, strict=True)
        gradients = {f"the gradient of {name}": each for name, each in pairs if each is not None}
        return {name: each.detach() for name, each in outputs.items()} | gradients

    def results(self, matcher: Matcher | SizedMatcher | None = None) -> dict[str, Tensor]:
        with self.fresh() as (args, kwargs):
            return self.step(self.under(matcher), args, kwargs)
