"""The machine that a kernel is built for."""

import platform
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

Device = Literal["cpu", "cuda"]


@dataclass(frozen=True)
class Target:
    device: Device
    name: str  # measurements are comparable only between equal names
    arch: str  # sm_90, gfx942, x86_64, aarch64
    cores: int  # multiprocessors, or CPU threads
    shared_bytes: int = 0  # the most shared memory that one GPU program may take


H100 = Target("cuda", "NVIDIA H100 80GB HBM3", "sm_90", 132, 232_448)
MI300X = Target("cuda", "AMD Instinct MI300X", "gfx942", 304, 65_536)


def detect(device: Device) -> Target:
    import torch

    if device == "cpu":
        return Target("cpu", _processor(), platform.machine(), torch.get_num_threads())
    card = torch.cuda.get_device_properties(torch.cuda.current_device())
    arch = card.gcnArchName.split(":")[0] if torch.version.hip else f"sm_{card.major}{card.minor}"
    shared_bytes = getattr(card, "shared_memory_per_block_optin", card.shared_memory_per_block)
    return Target("cuda", card.name, arch, card.multi_processor_count, shared_bytes)


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor() or platform.machine())
