"""Under autograd, torch picks a fused kernel before a truth sees the op. This keeps to those that have float64."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

_MOST_SCORES = 1 << 27  # at once. Attention's backward holds four tensors of that many float64 values
# cuDNN and oneDNN hand the backward of these an opaque workspace.
_OPAQUE = ("lstm", "gru", "rnn_tanh", "rnn_relu", "batch_norm", "instance_norm")
_OPERANDS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")


@contextmanager
def portable() -> Iterator[None]:
    with sdpa_kernel(SDPBackend.MATH), _Portable():
        yield


class _Portable(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "").partition(".")[0]
        if name == "scaled_dot_product_attention":
            return _by_heads(**dict(zip(_OPERANDS, args, strict=False)), **kwargs)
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
    """A few heads at a time, whose scores are computed again in backward."""

    def attend(*operands: Any) -> Tensor:
        with sdpa_kernel(SDPBackend.MATH):
            return scaled_dot_product_attention(*operands, **options)

    operands = (query, key, value, attn_mask)
    heads = [x.shape[-3] if x is not None and x.dim() > 2 else 1 for x in operands]
    groups = min((count for count in heads if count > 1), default=1)
    wanted = -(-query.shape[:-1].numel() * key.shape[-2] // _MOST_SCORES)
    parts = next((count for count in range(max(1, wanted), groups) if groups % count == 0), groups)
    if parts == 1 or any(count > 1 and count % groups for count in heads):
        return attend(*operands)
    pieces = [
        x.chunk(parts, -3) if x is not None and count > 1 else [x] * parts
        for x, count in zip(operands, heads, strict=True)
    ]
    return torch.cat(
        [
            checkpoint(attend, *each, use_reentrant=False, preserve_rng_state=False)
            for each in zip(*pieces, strict=True)
        ],
        -3,
    )
