"""Dropout's masks and sampling's numbers, which follow from one seed, so that a kernel and its reference get the same.

docs/contracts.md defines them for other people's kernels. A kernel that is out in the world depends on every constant.
"""

import re
import sys
import traceback
from collections.abc import Callable, Sequence
from functools import cache, partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes

from hotloop.tasks import attention
from hotloop.tasks.errors import TaskError

SEEDS = 2**62
LEVELS = 2**24  # a rate is rounded to a multiple of one over this
SAMPLERS = re.compile(r"\b(rand|rand_like|uniform_?|exponential_?|multinomial|gumbel_softmax)\b")
_AT_ONCE = 1 << 24  # elements of a mask, each of which takes several int64 values meanwhile
_LOW = 0xFFFFFFFF
_OPS = ("dropout", "dropout_", "feature_dropout", "feature_dropout_", "native_dropout")
_IN_PYTHON = ("dropout", "dropout1d", "dropout2d", "dropout3d", "multi_head_attention_forward", "gumbel_softmax")
_MADE_LIKE: dict[str, Callable[..., Tensor]] = {"rand": torch.empty, "rand_like": torch.empty_like}
_FILLS = {"uniform": ("self", "from", "to"), "exponential": ("self", "lambd")}  # with their parameters


def draw_seed(device: str | torch.device, generator: torch.Generator | None = None) -> Tensor:
    return torch.randint(SEEDS, (), device=device, generator=generator)


def level(key: Tensor, index: Tensor) -> Tensor:
    """An element's integer below LEVELS. `key` is the seed plus the number of the draw, and both tensors are int64."""
    key = key * (0x9E3779B97F4A7C15 - 2**64)  # SplitMix64, once for all elements
    key = (key ^ (key >> 30 & 2**34 - 1)) * (0xBF58476D1CE4E5B9 - 2**64)
    key = (key ^ (key >> 27 & 2**37 - 1)) * (0x94D049BB133111EB - 2**64)
    key = key ^ (key >> 31 & 2**33 - 1)
    high = (index >> 32) * 0x85EBCA6B
    x = (index * 0x9E3779B1 + high + key) & _LOW
    x = (x ^ x >> 16) * 0x21F0AAAD & _LOW
    x = (x ^ x >> 15 ^ high ^ key >> 32) * 0x735A2D97 & _LOW
    return x >> 8


def survives(key: Tensor, index: Tensor, threshold: Tensor | int) -> Tensor:
    return level(key, index) >= threshold


def uniform(key: Tensor, index: Tensor) -> Tensor:
    return level(key, index).float() / LEVELS


def threshold_of(rate: float) -> int:
    return round(rate * LEVELS)


def scale_of(rate: float) -> float:
    return 1 / (1 - rate) if rate < 1 else 0.0


def mask_shape(shape: Sequence[Any], channels: bool) -> tuple[Any, ...]:
    return (*shape[:2], *(1,) * (len(shape) - 2)) if channels else tuple(shape)


def mask(key: int, shape: Sequence[int], rate: float, device: torch.device) -> Tensor:
    return _drawn(partial(survives, threshold=threshold_of(rate)), key, shape, torch.bool, device)


def _drawn(
    element: Callable[[Tensor, Tensor], Tensor],
    key: int,
    shape: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
) -> Tensor:
    """No mode sees it made: it is no part of the reference."""
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        found = torch.empty(shape, dtype=dtype, device=device)
        for start in range(0, 0 if found.is_meta else found.numel(), _AT_ONCE):
            part = found.view(-1)[start : start + _AT_ONCE]
            part.copy_(element(torch.tensor(key, device=device), torch.arange(start, start + len(part), device=device)))
    return found


class Draws(TorchFunctionMode):
    """Stands in for the dropouts and samplers of one forward, and numbers them from 0. One that drops or draws nothing
    gets no number."""

    count = samplers = 0

    def __init__(self) -> None:
        super().__init__()
        self._around = _checkpoint_frames()  # a checkpoint around the whole forward draws the same seed again

    def numbers(self, like: Tensor, site: int) -> Tensor:
        """Uniform ones in float32, of that shape."""
        raise NotImplementedError

    def winner(self, weights: Tensor, ratios: Tensor) -> Tensor:
        """The position of each row's greatest ratio. It fails unless the weights are valid."""
        raise NotImplementedError

    def drop(self, x: Tensor, site: int, rate: float, channels: bool) -> Tensor:
        raise NotImplementedError

    def attend(self, operands: attention.Operands, site: int, rate: float, **options: Any) -> Tensor:
        raise NotImplementedError

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "").removesuffix(".default")
        if name in _IN_PYTHON and func is getattr(functional, name):
            with self:
                return _opened(func)(*args, **kwargs)
        is_torchs = getattr(func, "_qualified_op_name", getattr(func, "_name", "aten::")).startswith("aten::")
        if is_torchs and name in _OPS:
            given = dict(zip(("input", "p", "train"), args, strict=False)) | kwargs
            x, rate = given.get("input", given.get("self")), given["p"]
            if given["train"] in (True, None) and 0 < rate <= 1 and 0 not in x.shape:
                return self._dropped(name, x, float(rate))
        if is_torchs and name == "scaled_dot_product_attention":
            given = {"attn_mask": None} | dict(zip(attention.PARAMETERS, args, strict=False)) | kwargs
            operands, rate = tuple(map(given.pop, attention.PARAMETERS[:4])), given.pop("dropout_p", 0)
            if 0 < rate <= 1 and not any(0 in x.shape for x in operands[:3]):
                return self._attended(operands, float(rate), given)
        if is_torchs and getattr(func, "__module__", "") != "torch.nn.init":
            sampled = self._sampled(name, args, {key: value for key, value in kwargs.items() if value is not None})
            if sampled is not None:
                return sampled
        return func(*args, **kwargs)

    def _sampled(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor | None:
        """None for anything but a sampler with a rule, on torch's own generator."""
        if "generator" in kwargs or "out" in kwargs or kwargs.get("requires_grad"):
            return None
        if name in _MADE_LIKE:
            return self._filled("uniform", _MADE_LIKE[name](*args, **kwargs), {})
        if (kind := name.removesuffix("_")) in _FILLS:
            given = dict(zip(_FILLS[kind], args, strict=False)) | kwargs
            return self._filled(kind, torch.empty_like(given["self"]) if kind == name else given["self"], given)
        if name == "multinomial":
            given = dict(zip(("input", "num_samples"), args, strict=False)) | kwargs
            weights = given["self" if "self" in given else "input"]
            if given["num_samples"] == 1 and weights.ndim in (1, 2) and _can_fill(weights):
                return self.winner(weights.detach(), weights.detach() / self._exponential(weights))
        return None

    def _filled(self, kind: str, x: Tensor, given: dict[str, Any]) -> Tensor | None:
        low, high, rate = given.get("from", 0), given.get("to", 1), given.get("lambd", 1)
        if not (_can_fill(x) and low <= high and rate > 0):
            return None
        if kind == "exponential":
            return x.copy_(self._exponential(x) if rate == 1 else self._exponential(x) / rate)
        found = self._uniform(x)
        found = found.clamp(max=1 - torch.finfo(x.dtype).eps / 2) if x.itemsize < 4 else found
        return x.copy_(found if (low, high) == (0, 1) else low + found * (high - low))

    def _uniform(self, like: Tensor) -> Tensor:
        self.samplers += 1
        return self.numbers(like, self._next_site())

    def _exponential(self, like: Tensor) -> Tensor:
        """Never zero or infinite, since code divides by it."""
        return -self._uniform(like).clamp(min=1 / LEVELS).log()

    def _dropped(self, name: str, x: Tensor, rate: float) -> Any:
        drop = partial(self.drop, site=self._next_site(), rate=rate, channels=name.startswith("feature"))
        if name == "native_dropout":
            return drop(x), drop(torch.ones_like(x)) != 0
        return x.copy_(drop(x)) if name.endswith("_") else drop(x)

    def _attended(self, operands: attention.Operands, rate: float, options: dict[str, Any]) -> Tensor:
        """Autocast has not seen the call yet."""
        site, device = self._next_site(), operands[0].device.type
        if device == "meta" or not torch.is_autocast_enabled(device):
            return self.attend(operands, site, rate, **options)
        dtype, castable = torch.get_autocast_dtype(device), (torch.float32, torch.float16, torch.bfloat16)
        operands = tuple(x.to(dtype) if x is not None and x.dtype in castable else x for x in operands)
        with torch.autocast(device, enabled=False):
            return self.attend(operands, site, rate, **options)

    def _next_site(self) -> int:
        if _checkpoint_frames() > self._around:  # its backward would draw another mask
            raise TaskError(
                "forward samples or applies dropout inside a checkpoint; put that around the drop-in instead"
            )
        self.count += 1
        return self.count - 1


def _checkpoint_frames() -> int:
    frames = traceback.walk_stack(sys._getframe())
    return sum(frame.f_globals.get("__name__") == "torch.utils.checkpoint" for frame, _ in frames)


def _can_fill(x: Tensor) -> bool:
    return x.is_floating_point() and 0 not in x.shape


class Masked(Draws):
    """With the numbers of one seed, in torch's ops. With `fused`, attention rounds where a fused kernel does."""

    def __init__(self, seed: int, fused: bool = False) -> None:
        super().__init__()
        self._seed, self._fused = seed, fused

    def numbers(self, like: Tensor, site: int) -> Tensor:
        return _drawn(uniform, self._seed + site, like.shape, torch.float32, like.device)

    def winner(self, weights: Tensor, ratios: Tensor) -> Tensor:
        """The host checks, since a failed assertion would end the process's use of a GPU."""
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            if not (weights.is_meta or (((weights >= 0) & weights.isfinite()).all() and (weights > 0).any(-1).all())):
                raise RuntimeError("multinomial needs finite weights that are not negative, and one above 0 in a row")
        return ratios.argmax(-1, keepdim=True)

    def drop(self, x: Tensor, site: int, rate: float, channels: bool) -> Tensor:
        return x * mask(self._seed + site, mask_shape(x.shape, channels), rate, x.device) * scale_of(rate)

    def attend(self, operands: attention.Operands, site: int, rate: float, **options: Any) -> Tensor:
        query, key = operands[:2]
        heads = (*key.shape[:-3], 1) if options.get("enable_gqa") else key.shape[:-2]
        shape = (*torch.broadcast_shapes(query.shape[:-2], heads), query.shape[-2], key.shape[-2])

        def part(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, kept: Tensor) -> Tensor:
            return attention.written_out(
                query, key, value, bias, lambda weights: weights * kept * scale_of(rate), wide=self._fused, **options
            )

        output = attention.by_heads(part, (*operands, mask(self._seed + site, shape, rate, query.device)))
        return attention.laid_out_as(query, output) if query.is_cuda else output


def with_masks(function: Callable[..., Any], seed: int | None, fused: bool = False) -> Callable[..., Any]:
    """The function itself, if there is no seed."""
    if seed is None:
        return function

    def call(*inputs: Any) -> Any:
        with Masked(seed, fused):
            return function(*inputs)

    return call


@cache
def _opened(function: FunctionType) -> FunctionType:
    """One of torch's Python functions, such that a mode sees the calls inside it and not the whole."""
    unseen = dict.fromkeys(("has_torch_function", "has_torch_function_unary"), lambda _: False)
    return FunctionType(function.__code__, function.__globals__ | unseen, argdefs=function.__defaults__)
