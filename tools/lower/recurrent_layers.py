"""Traces an LSTM, a GRU or an RNN in the time of one step. For fake tensors, torch would run every step in Python."""

from functools import cache
from typing import Any

import torch
from torch import Tensor, fx
from torch._subclasses.fake_tensor import is_fake
from torch.overrides import TorchFunctionMode

from hotloop.tools.lower.contractions import RECURRENT

_NAMES = {getattr(torch, name): name for name in RECURRENT}
_STAND_INS: dict[Any, Any] = {}  # torch's op for each of ours


class AsOneStep(TorchFunctionMode):
    """Puts an op in each one's place that torch cannot see into. It has no gradient and no rule for autocast."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        unpacked = len(args) == 9 and isinstance(args[3], bool)
        if unpacked and func in _NAMES and is_fake(args[0]) and not torch.is_autocast_enabled(args[0].device.type):
            func = _stand_in(_NAMES[func])
        return func(*args, **(kwargs or {}))


def put_back(graph: fx.Graph) -> None:
    for node in graph.nodes:
        if node.op == "call_function" and node.target in _STAND_INS:
            node.target = _STAND_INS[node.target]


@cache
def _stand_in(name: str) -> Any:
    original = getattr(torch.ops.aten, name).input

    def like(x: Tensor, *rest: Any) -> tuple[Tensor, ...]:
        axis = int(rest[-1])  # of time
        output, *states = original(x.narrow(axis, 0, 1), *rest)
        return output.new_empty((x.shape[axis], x.shape[1 - axis], output.shape[2])).transpose(0, axis), *states

    torch.library.define(f"hotloop::{name}", "(" + str(original._schema).partition("(")[2])
    torch.library.impl(f"hotloop::{name}", "default", original)
    torch.library.register_fake(f"hotloop::{name}", like)
    _STAND_INS[op := getattr(torch.ops.hotloop, name).default] = original
    return op
