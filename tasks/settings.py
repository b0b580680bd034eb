"""What a module's code may depend on beside its tensors. Exported kernels carry a copy of this function."""

import torch


def settings_of(module: torch.nn.Module) -> list[str]:
    """The layers of a module, and those of their attributes that are plain values."""

    def spell(value: object) -> str | None:
        if isinstance(value, list | tuple):
            items = [spell(item) for item in value]
            return None if None in items else f"[{','.join(map(str, items))}]"
        if value is None or isinstance(value, int | float | str | torch.dtype):
            return repr(value)
        return getattr(value, "__name__", None)

    facts = []
    for path, part in module.named_modules():
        facts.append(f"{path}:{type(part).__name__ if path else ''}({len(part._modules)})")
        for name, value in (vars(part) | part._parameters | part._buffers).items():
            if not name.startswith("_") and name != "training" and (text := spell(value)):
                facts.append(f"{path}.{name}={text}".removeprefix("."))
    return facts
