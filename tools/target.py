"""The machine that a kernel is built for, and the facts about each kind of GPU."""

import platform
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

Device = Literal["cpu", "cuda"]


@dataclass(frozen=True)
class Gpu:
    """What follows from a GPU's architecture. Amounts are those of one multiprocessor."""

    backend: Literal["cuda", "hip"]  # Triton's
    warp_size: int
    megakernels: bool  # their waits and their assembly are NVIDIA's
    generation: str = ""
    tma: bool = False
    quick_math: bool = False  # whether it has tanh as one instruction
    quick_doubles: bool = False  # whether it compares float64 as fast as integers
    eight_bit_dots: tuple[str, ...] = ("i8",)  # the formats in which its tensor cores take 8 bits
    registers: int = 1 << 16
    warps: int = 64
    sector_bytes: int = 32  # the least that memory delivers
    tensor_flops_per_cycle: int = 1024  # dense, in half precision
    bytes_per_us: float = 23e3  # these two were measured on an H100, the second with float32 split for tensor cores
    flops_per_us: float = 2e6


NVIDIA, AMD = Gpu("cuda", 32, megakernels=True), Gpu("hip", 64, megakernels=False)
_RECENT = replace(NVIDIA, tma=True, quick_math=True, eight_bit_dots=("i8", "f8"))
GPUS = {
    "sm_80": replace(
        NVIDIA,
        generation="Ampere",
        quick_doubles=True,
        quick_math=True,
        tensor_flops_per_cycle=2048,
    ),
    "sm_90": replace(_RECENT, generation="Hopper", quick_doubles=True, tensor_flops_per_cycle=4096),
    "sm_100": replace(_RECENT, generation="Blackwell", tensor_flops_per_cycle=8192),
    "sm_103": replace(_RECENT, generation="Blackwell", tensor_flops_per_cycle=8192),
}


@dataclass(frozen=True)
class Target:
    device: Device
    name: str  # measurements are comparable only between equal names
    arch: str  # sm_90, gfx942, x86_64, aarch64
    cores: int  # multiprocessors, or CPU threads
    shared_bytes: int = 0  # the most shared memory that one GPU program may take

    @property
    def gpu(self) -> Gpu:
        """An architecture that the table lacks gets its maker's defaults."""
        assert self.device == "cuda"
        return GPUS.get(self.arch, NVIDIA if self.arch.startswith("sm_") else AMD)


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
