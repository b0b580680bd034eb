"""Runs the reference once inside a worker, and notes what it does."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from hotloop.tools.judge.buffers import Slot
from hotloop.tools.judge.calling import Signature, flat_outputs
from hotloop.tools.judge.messages import Probe

# After an op with one of these in its name, a right kernel may leave most of an input unread.
_SELECTIVE = (
    *("slice", "select", "index", "gather", "take", "embedding", "diag", "tri", "split", "unbind", "strided", "unfold"),
    *("where", "masked", "conv", "pool", "sample", "pad", "loss", "_like", "new_", "search", "any", "all"),
)


class _Observer(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.names: set[str] = set()
        self.read: set[int] = set()
        self.flops = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.names.add(func.overloadpacket.__name__)
        if not func.is_view:
            dense = (x for x in tree_leaves(args) if isinstance(x, Tensor) and x.layout == torch.strided)
            self.read.update(x.data_ptr() for x in dense)
        self.flops += _flops(func, args, kwargs or {}, result)
        return result


def _flops(func: Any, args: Any, kwargs: Any, result: Any) -> int:
    """Only the roofline needs the count, so an op whose formula fails counts for nothing."""
    name = func.overloadpacket.__name__
    try:
        # torch has no formula for attention on the CPU, and before 2.13 its formula refuses grouped heads.
        if name.startswith("_scaled_dot_product") and "backward" not in name:
            query, key, value = args[:3]
            return 2 * query.shape[:-1].numel() * key.shape[-2] * (query.shape[-1] + value.shape[-1])
        formula = flop_registry.get(func.overloadpacket)
        return int(formula(*args, **kwargs, out_val=result)) if formula else 0
    except Exception:  # anyone may register a formula
        return 0


def probe(module: nn.Module, signature: Signature, inputs: Sequence[Tensor], device: str) -> Probe:
    def generators() -> Tensor:
        return torch.cat([torch.get_rng_state(), *([torch.cuda.get_rng_state()] if device == "cuda" else [])])

    versions, before = [x._version for x in inputs], generators()
    with torch.no_grad(), _Observer() as seen:
        result = module(*signature.bind(inputs))
    outputs = flat_outputs(result, device)
    if odd := [type(output).__name__ for output in outputs if not isinstance(output, Tensor)]:
        raise TypeError(f"forward returns a {odd[0]}; only tensors and numbers, in tuples, lists or dicts, are judged")
    names = ["the output"] if len(outputs) == 1 else [f"output {i}" for i in range(len(outputs))]
    dense = [torch.empty(output.shape, dtype=output.dtype, device="meta") for output in outputs]
    selective = any(word in name for name in seen.names for word in _SELECTIVE)
    read = (min(x.nbytes, x.untyped_storage().nbytes()) for x in inputs if x.data_ptr() in seen.read)
    return Probe(
        outputs=tuple(Slot.like(name, output) for name, output in zip(names, dense, strict=True)),
        written=tuple(i for i, x in enumerate(inputs) if x._version != versions[i]),
        read_bytes=0 if selective else sum(read),
        flops=seen.flops,
        convolves=any("convolution" in name for name in seen.names),
        random=not torch.equal(before, generators()),
    )
