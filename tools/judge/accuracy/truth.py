"""Runs the reference for a truth: whole, in slices of the batch, or on the host."""

import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from types import EllipsisType
from typing import Any

import torch
from torch import Tensor, nn

from hotloop.tasks.flex import unfused
from hotloop.tasks.masks import with_masks
from hotloop.tools.judge.accuracy import shadow
from hotloop.tools.judge.accuracy.float64 import Float64, widen
from hotloop.tools.judge.accuracy.portable import portable
from hotloop.tools.judge.accuracy.shadow import Leaning
from hotloop.tools.judge.buffers.shared import Slot
from hotloop.tools.judge.worker.calling import Signature, flat_outputs
from hotloop.tools.judge.worker.step import GRADIENT, Step, is_gradient

_SLICE_BYTES = 1 << 30  # of float64 inputs and outputs
_SLOW_S = 0.08


def _stored(dtype: torch.dtype) -> torch.dtype:
    """Truth is kept in float32 unless the result is wider. That costs half an ulp, against a floor of 32."""
    return torch.float32 if dtype.is_floating_point and dtype != torch.float64 else dtype


class _Around(nn.Module):
    """Keeps the truth's weights in place during backward too, where a checkpoint reads them again."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, step: Step) -> Any:
        return step()


class Truth:
    """Gives the outputs and gradients, followed by the arguments that the reference changes."""

    def __init__(self, signature: Signature, outputs: Sequence[Slot], mutated: Sequence[int], whole_bytes: int) -> None:
        self._signature = signature
        self._outputs = outputs
        self._mutated = mutated
        self._forward_count = sum(not is_gradient(slot) for slot in outputs)
        self._bytes = 2 * sum(slot.nbytes for slot in [*signature.inputs, *outputs])
        self._large = self._bytes > whole_bytes
        self._batched: list[int] | None = None
        self._seconds: dict[bool, float] = {}  # by whether cuDNN was used
        self._taken_bytes: int | None = None  # by a backward pass
        self._leaning: Leaning | None = None
        self._seed: int | None = None
        self._bounds: AbstractContextManager[Any] = nullcontext()

    def need_bytes(self, shadowed: bool) -> int:
        """A guess at the device memory that one call takes. What a backward pass saves must be measured."""
        if self._signature.gradients:
            return 1 << 60 if self._taken_bytes is None else self._taken_bytes * 5 // 4
        weights = 2 * sum(slot.nbytes for slot in self._signature.state)
        kept = 2 * sum(slot.nbytes for slot in self._outputs)
        return (1 + shadowed) * (weights + kept + (8 * _SLICE_BYTES if self._batched else 3 * self._bytes))

    def __call__(
        self,
        build: Callable[[str], nn.Module],
        arguments: Sequence[Tensor],
        device: str,
        leaning: Leaning | None = None,
        bounds: AbstractContextManager[Any] | None = None,
        on_host: bool = True,
        seed: int | None = None,
    ) -> list[Tensor]:
        """`build` gives the reference on a device. Its own parameters are not used.

        With a leaning this is the second truth, and without one plain float64. `on_host` allows that last resort.
        `seed` is that of dropout and sampling.
        """
        self._leaning, self._bounds, self._seed = leaning, bounds or nullcontext(), seed
        try:
            return self._wherever_it_fits(build, arguments, device, on_host)
        finally:
            self._leaning = None

    def _wherever_it_fits(
        self, build: Callable[[str], nn.Module], arguments: Sequence[Tensor], device: str, on_host: bool
    ) -> list[Tensor]:
        while True:
            try:
                return self._measured(build(device), arguments, device)
            except torch.OutOfMemoryError:
                self._taken_bytes = None
                if self._large and not on_host:
                    raise
                if self._large:
                    break
                self._large = True  # so the second try is in slices
        torch.cuda.empty_cache()
        results = self.whole(build("cpu"), [argument.cpu() for argument in arguments])
        return [result.to(device) for result in results]

    def _measured(self, module: nn.Module, arguments: Sequence[Tensor], device: str) -> list[Tensor]:
        if device == "cpu" or not self._signature.gradients:
            return self._on_device(module, arguments, device)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        results = self._on_device(module, arguments, device)
        self._taken_bytes = max(self._taken_bytes or 0, torch.cuda.max_memory_allocated() - before)
        return results

    def _on_device(self, module: nn.Module, arguments: Sequence[Tensor], device: str) -> list[Tensor]:
        if self._large and self._batched is None:
            self._batched = self._find_batched(module, arguments)
        compute = self._sliced if self._batched else self.whole
        if device == "cpu" or self._leaning:  # which measures eager's noise, so needs eager's cuDNN
            return compute(module, arguments)
        # Few of cuDNN's float64 convolutions are tuned. Where one is slow, torch's own gets a try.
        cudnn = self._seconds.get(True, 0.0) <= max(_SLOW_S, self._seconds.get(False, 0.0))
        before, start = torch.backends.cudnn.enabled, time.perf_counter()
        torch.backends.cudnn.enabled = cudnn
        try:
            results = compute(module, arguments)
            torch.cuda.synchronize()
        finally:
            torch.backends.cudnn.enabled = before
        self._seconds[cudnn] = time.perf_counter() - start
        return results

    def _prepared(self, argument: Tensor) -> Tensor:
        """A new object: cuDNN's recurrent layers point the weights that they are given at other memory."""
        return argument[...] if self._leaning else widen(argument[...])

    def _forward(self, module: nn.Module, tensors: Sequence[Tensor], rows: slice | EllipsisType | None) -> list[Tensor]:
        """`rows` says which of a kernel's results belong to these tensors, if any do."""
        signature, count, leaning = self._signature, len(self._signature.inputs), self._leaning
        if not leaning:
            signature = signature.model_copy(update={"autocast": None})
        if signature.gradients:
            named = zip(signature.slots, tensors, strict=True)
            tensors = [tensor.detach().requires_grad_(slot.name in signature.gradients) for slot, tensor in named]
        state = {slot.name: tensor for slot, tensor in zip(signature.state, tensors[count:], strict=True)}
        written = [tensors[index] for index in self._mutated]
        device = str(tensors[0].device) if tensors else "cpu"
        step = Step(with_masks(module, self._seed), signature, tensors[:count], state, device.partition(":")[0])

        def forward() -> Any:
            weights = {f"module.{name}": tensor for name, tensor in state.items()}
            return torch.func.functional_call(_Around(module), weights, (step,))

        with torch.no_grad(), unfused(), self._bounds, portable() if signature.gradients else nullcontext():
            if leaning:
                theirs = [result[rows] for result in leaning.theirs[: self._forward_count]] if rows else []
                found = shadow.run(forward, device, written, leaning, theirs)
            else:
                with Float64():
                    result = forward()
                found = [*flat_outputs(result, device), *written]
        return [each.detach() for each in found]

    def whole(self, module: nn.Module, arguments: Sequence[Tensor]) -> list[Tensor]:
        tensors = [self._prepared(t.clone() if i in self._mutated else t) for i, t in enumerate(arguments)]
        # Made afterwards, each would keep one of backward's huge blocks from going back to the device.
        kept = [
            torch.empty(slot.shape, dtype=_stored(slot.torch_dtype), device=arguments[0].device)
            for slot in self._outputs
            if self._signature.gradients
        ]
        results = self._forward(module, tensors, ...)
        del tensors
        if kept and [each.shape for each in kept] == [each.shape for each in results]:
            return [target.copy_(result) for target, result in zip(kept, results, strict=True)]
        dtypes = [slot.torch_dtype for slot in self._outputs] + [arguments[i].dtype for i in self._mutated]
        # Always a copy: a result may be a view of the shared buffers, which are about to be overwritten.
        return [
            result.to(_stored(dtype), memory_format=torch.contiguous_format, copy=True)
            for result, dtype in zip(results, dtypes, strict=True)
        ]

    def _sliced(self, module: nn.Module, arguments: Sequence[Tensor]) -> list[Tensor]:
        batched = self._batched or []
        rows, device = self._outputs[0].shape[0], arguments[0].device
        summed, stored = self._summed(batched), [_stored(slot.torch_dtype) for slot in self._outputs]
        results = [
            torch.zeros(slot.shape, dtype=widen(dtype) if is_sum else dtype, device=device)
            for slot, dtype, is_sum in zip(self._outputs, stored, summed, strict=True)
        ]
        shared = [t if i in batched else self._prepared(t) for i, t in enumerate(arguments)]
        step = max(1, rows * _SLICE_BYTES // self._bytes)
        for start in range(0, rows, step):
            part = slice(start, start + step)
            tensors = [self._prepared(t[part]) if i in batched else t for i, t in enumerate(shared)]
            for result, piece, is_sum in zip(results, self._forward(module, tensors, part), summed, strict=True):
                if is_sum:
                    result += piece
                else:
                    result[part] = piece
        return [result.to(dtype) for result, dtype in zip(results, stored, strict=True)]

    def _summed(self, batched: Sequence[int]) -> list[bool]:
        """For each result, whether it is the gradient of something that all slices share."""
        by_rows = {GRADIENT + self._signature.inputs[index].name for index in batched}
        return [is_gradient(slot) and slot.name not in by_rows for slot in self._outputs]

    def _find_batched(self, module: nn.Module, arguments: Sequence[Tensor]) -> list[int]:
        """The inputs whose rows give the outputs' rows independently, if any do. A mask differs from row to row."""
        lengths = {slot.shape[0] if slot.shape else 0 for slot in self._outputs[: self._forward_count]}
        if self._mutated or self._seed is not None or len(lengths) != 1 or min(lengths) < 4:
            return []
        matching = [i for i, slot in enumerate(self._signature.inputs) if slot.shape[:1] == (min(lengths),)]
        cotangents = matching[len(matching) - len(self._signature.cotangents) :]
        for batched in (matching, sorted({*matching[:1], *cotangents})):
            if batched and self._independent(module, arguments, batched):
                return batched
        return []

    def _independent(self, module: nn.Module, arguments: Sequence[Tensor], batched: list[int]) -> bool:
        """Three rows together must give what they give apart. They are made unlike, or batch statistics would agree."""
        random = torch.Generator(arguments[0].device).manual_seed(0)
        wide = [self._prepared(t[:3].clone() if i in batched else t) for i, t in enumerate(arguments)]
        for rows in (wide[i] for i in batched if wide[i].is_floating_point()):
            for row, scale in zip(rows, (1.0, 3.0, 9.0), strict=True):
                row.copy_(scale * torch.randn(row.shape, generator=random, device=row.device))

        def on(part: slice) -> list[Tensor]:
            return self._forward(module, [t[part] if i in batched else t for i, t in enumerate(wide)], None)

        try:
            together, count = on(slice(0, 3)), self._forward_count
            pieces = zip(on(slice(0, 1)), on(slice(1, 3)), self._summed(batched), strict=True)
            apart = [first + rest if is_sum else torch.cat([first, rest]) for first, rest, is_sum in pieces]
            if count < len(together):  # as one, since a gradient may be nothing but rounding error
                gradients = (torch.cat([x.flatten() for x in each[count:]]) for each in (together, apart))
                if not _same(*gradients):
                    return False
            outputs = zip(self._outputs[:count], together, apart, strict=False)
            return all(one.shape == (3, *slot.shape[1:]) and _same(one, other) for slot, one, other in outputs)
        except Exception:  # the reference is the user's code, and may refuse another batch size in any way
            return False


def _same(a: Tensor, b: Tensor) -> bool:
    """Constant or NaN rows are no evidence."""
    a, b = a.double(), b.double()
    return a.shape == b.shape and bool(a.std() > 0) and bool((a - b).abs().max() <= 1e-11 * a.abs().max())
