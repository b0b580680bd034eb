"""The tensors file of a live module: its state and example inputs, in safetensors."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import nn

from hotloop.tasks.errors import TaskError

FORMAT = "hotloop-tensors-1"


def save(path: Path, state: Mapping[str, torch.Tensor], inputs: Sequence[Any]) -> None:
    tensors = {f"state.{name}": tensor for name, tensor in state.items()}
    keys: dict[int, str] = {}

    def describe(value: Any) -> dict[str, Any]:
        if isinstance(value, torch.Tensor):
            key = keys.setdefault(id(value), f"input.{len(keys)}")
            tensors[key] = _span(value)
            return {"tensor": key, "shape": value.shape, "stride": value.stride()}
        if type(value) in (list, tuple):
            return {type(value).__name__: [describe(item) for item in value]}
        if type(value) is dict and all(isinstance(key, str) for key in value):
            return {"dict": {key: describe(item) for key, item in value.items()}}
        if value is None or isinstance(value, bool | int | float | str):
            return {"value": value}
        raise TaskError(f"an input is a {type(value).__name__}: pass tensors, numbers, or lists and dicts of them")

    layout = json.dumps({"format": FORMAT, "inputs": [describe(value) for value in inputs]})
    copies = {key: tensor.detach().to("cpu", copy=True).contiguous() for key, tensor in tensors.items()}
    save_file(copies, path, metadata={"hotloop": layout})  # one key, since several are written in random order


def _span(tensor: torch.Tensor) -> torch.Tensor:
    """All the memory from a view's first element to its last, so that any strides can be restored."""
    length = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.detach().as_strided((length if tensor.numel() else 0,), (1,))


def load_state(path: str, module: nn.Module) -> None:
    with safe_open(path, "pt") as file, torch.no_grad():
        for key in file.keys():  # noqa: SIM118
            if key.startswith("state."):
                owner, _, name = key.removeprefix("state.").rpartition(".")
                getattr(module.get_submodule(owner), name).copy_(file.get_tensor(key))


def load_inputs(path: str, device: str, vary: bool) -> list[Any]:
    """The example inputs. `vary` shrinks each float by a random factor, which keeps signs, zeros and upper bounds."""
    with safe_open(path, "pt") as file:
        layout = json.loads((file.metadata() or {}).get("hotloop", "{}"))
        if layout.get("format") != FORMAT:
            raise TaskError(f"{path} is not in the format {FORMAT}")
        tensors: dict[str, torch.Tensor] = {}

        def restore(entry: dict[str, Any]) -> Any:
            match entry:
                case {"tensor": key, "shape": shape, "stride": stride}:
                    if key not in tensors:
                        span = file.get_tensor(key).to(device, copy=True)
                        if vary and span.is_floating_point() and span.itemsize > 1:
                            span *= torch.empty_like(span).uniform_(0.5, 1.0)
                        tensors[key] = span.as_strided(shape, stride)
                    return tensors[key]
                case {"list": items}:
                    return [restore(item) for item in items]
                case {"tuple": items}:
                    return tuple(restore(item) for item in items)
                case {"dict": items}:
                    return {key: restore(item) for key, item in items.items()}
            return entry["value"]

        return [restore(entry) for entry in layout["inputs"]]
