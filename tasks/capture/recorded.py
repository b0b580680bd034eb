"""The tensors file of a live module: its state and example inputs, in safetensors."""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import nn

from hotloop.tasks.capture.nesting import is_named_tuple, named_tuple
from hotloop.tasks.errors import TaskError
from hotloop.tasks.results import MAX_DEPTH, class_key

FORMAT = "hotloop-tensors-1"


def store(
    folder: Path, state: Mapping[str, torch.Tensor], inputs: Sequence[Any], homes: Sequence[Path] = ()
) -> tuple[Path, str]:
    """Saves the file under a name that follows from its content. Gives its path and its hash."""
    scratch = folder.absolute() / f"tensors-{os.getpid()}.partial"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        save(scratch, state, inputs, homes)
        with scratch.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        return scratch.replace(scratch.with_name(f"tensors-{digest[:12]}.safetensors")), digest
    except (OSError, SafetensorError) as error:
        if os.path.exists(scratch):
            scratch.unlink()
        raise TaskError(f"cannot write the module's tensors to {folder}: {error}") from error


def save(path: Path, state: Mapping[str, torch.Tensor], inputs: Sequence[Any], homes: Sequence[Path] = ()) -> None:
    """`homes` has for each input, if all are tensors, a file with its storage as "bytes". None is then copied."""
    keys: dict[int, tuple[str, torch.Tensor]] = {}
    entries = [_describe(value, keys, 0) for value in inputs]
    for entry, tensor, home in zip(entries, inputs, homes, strict=False):
        start = tensor.storage_offset() * tensor.itemsize
        where = [os.path.relpath(home.resolve(), path.resolve().parent), start, start + _span(tensor).nbytes]
        entry["home"] = [*where, str(tensor.dtype).removeprefix("torch.")]
        keys.pop(id(tensor), None)
    layout = json.dumps({"format": FORMAT, "inputs": entries})
    tensors = {f"state.{name}": tensor for name, tensor in state.items()}
    tensors |= {key: _span(tensor) for key, tensor in keys.values()}
    copies = {key: tensor.detach().to("cpu", copy=True).contiguous() for key, tensor in tensors.items()}
    save_file(copies, path, metadata={"hotloop": layout})  # one key, since several are written in random order


def check_inputs(inputs: Sequence[Any]) -> None:
    """Refuses at once what `save` would."""
    for value in inputs:
        _describe(value, {}, 0)


def check_tensor(what: str, tensor: torch.Tensor) -> None:
    if type(tensor) not in (torch.Tensor, nn.Parameter) and hasattr(tensor, "__tensor_flatten__"):
        raise TaskError(f"{what} is a {type(tensor).__name__}; only plain tensors can be recorded")
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized or tensor.is_meta:
        raise TaskError(f"{what} is a sparse, nested, quantized or meta tensor; only dense values can be recorded")
    if tensor.dtype in (torch.complex32, torch.complex128):
        raise TaskError(f"{what} has the dtype {tensor.dtype}, which safetensors cannot hold")


def _describe(value: Any, keys: dict[int, tuple[str, torch.Tensor]], depth: int) -> dict[str, Any]:
    if depth > MAX_DEPTH:
        raise TaskError(f"an input is nested more than {MAX_DEPTH} deep, or holds itself")
    if isinstance(value, torch.Tensor):
        check_tensor("an input", value)
        key, _ = keys.setdefault(id(value), (f"input.{len(keys)}", value))
        return {"tensor": key, "shape": value.shape, "stride": value.stride()}
    if type(value) in (list, tuple):
        return {type(value).__name__: [_describe(item, keys, depth + 1) for item in value]}
    if is_named_tuple(value):
        return {"class": class_key(type(value)), "fields": [_describe(item, keys, depth + 1) for item in value]}
    if type(value) is dict and all(isinstance(key, str) for key in value):
        return {"dict": {key: _describe(item, keys, depth + 1) for key, item in value.items()}}
    if value is None or isinstance(value, bool | int | float | str):
        return {"value": value}
    advice = "pass tensors, numbers, or lists, tuples, named tuples and dicts (with text as keys) of them"
    raise TaskError(f"an input is a {type(value).__name__}: {advice}")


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


def _from_home(path: str, home: str, start: int, end: int, dtype: str) -> torch.Tensor:
    with safe_open(Path(path).parent / home, "pt") as file:
        data: torch.Tensor = file.get_tensor("bytes")  # mapped, and read only where it is used
    return data[start:end].view(getattr(torch, dtype)) if end > start else torch.empty(0, dtype=getattr(torch, dtype))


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
                        span = _from_home(path, *entry["home"]) if "home" in entry else file.get_tensor(key)
                        span = span.to(device, copy=True)
                        if vary and span.is_floating_point() and span.itemsize > 1:
                            span *= torch.empty_like(span).uniform_(0.5, 1.0)
                        tensors[key] = span.as_strided(shape, stride)
                    return tensors[key]
                case {"list": items}:
                    return [restore(item) for item in items]
                case {"tuple": items}:
                    return tuple(restore(item) for item in items)
                case {"class": key, "fields": items}:
                    return named_tuple(key, [restore(item) for item in items])
                case {"dict": items}:
                    return {key: restore(item) for key, item in items.items()}
            return entry["value"]

        return [restore(entry) for entry in layout["inputs"]]
