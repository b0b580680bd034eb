"""Under autograd, torch picks a fused kernel before a truth sees the op. This keeps to those that have float64."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from hotloop.tasks.attention import PARAMETERS, by_heads

# cuDNN and oneDNN hand the backward of these an opaque workspace.
_OPAQUE = ("lstm", "gru", "rnn_tanh", "rnn_relu", "batch_norm", "instance_norm")


@contextmanager
def portable() -> Iterator[None]:
    with sdpa_kernel(SDPBackend.MATH), _Portable():
        yield


class _Portable(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "").partition(".")[0]
        if name == "scaled_dot_product_attention":
            return _by_heads(**dict(zip(PARAMETERS, args, strict=False)), **kwargs)
        with _without_libraries() if name in _OPAQUE else nullcontext():
            return func(*args, **kwargs)


@contextmanager
def _without_libraries() -> Iterator[None]:
    backends: tuple[Any, Any] = (torch.backends.cudnn, torch.backends.mkldnn)
    before = [backend.enabled for backend in backends]
    try:
        for backend in backends:
            backend.enabled = False
        yield
    finally:
        for backend, enabled in zip(backends, before, strict=True):
            backend.enabled = enabled


def _by_heads(query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, **options: Any) -> Tensor:
    def attend(*operands: Any) -> Tensor:
        with sdpa_kernel(SDPBackend.MATH):
            return scaled_dot_product_attention(*operands, **options)

    return by_heads(attend, (query, key, value, attn_mask))
