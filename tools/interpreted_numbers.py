"""Makes Triton's interpreter convert and round numbers as a GPU does."""

from typing import Any

import numpy as np
import torch


def mend() -> None:
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    plain_cast, plain_rounding = InterpreterBuilder.cast_impl, InterpreterBuilder.create_fp_to_fp
    plain_splat = InterpreterBuilder.create_splat
    float8s = {tl.float8e4nv: torch.float8_e4m3fn, tl.float8e5: torch.float8_e5m2}

    def cast(self: Any, tile: Any, kind: Any) -> Any:
        """It would truncate to bfloat16, take an integer for its bits, and get 8-bit floats wrong at their ends."""
        if narrow := {**float8s, tl.bfloat16: torch.bfloat16}.get(tile.dtype.scalar):
            tile = TensorHandle(torch.from_numpy(np.array(tile.data)).view(narrow).float().numpy(), tl.float32)
        if kind.scalar not in (*float8s, tl.bfloat16):
            return plain_cast(self, tile, kind)
        wide = torch.from_numpy(np.array(plain_cast(self, tile, tl.float32).data))
        if narrow := float8s.get(kind.scalar):
            most = torch.finfo(narrow).max
            bits = wide.clamp(-most, most).to(narrow).view(torch.uint8).masked_fill(wide.isnan(), 0x7F)
            return TensorHandle(bits.numpy(), kind.scalar)
        return TensorHandle(wide.bfloat16().view(torch.uint16).numpy(), tl.bfloat16)

    def rounded(self: Any, tile: Any, kind: Any, mode: Any) -> Any:
        known = all(each in float8s or not each.is_fp8() for each in (tile.dtype.scalar, kind.scalar))
        return cast(self, tile, kind) if known and "RTZ" not in str(mode) else plain_rounding(self, tile, kind, mode)

    def splat(self: Any, kind: Any, scalar: Any) -> Any:
        """It would give a scalar comparison the type of what was compared."""
        return plain_splat(self, kind, TensorHandle(scalar.data, tl.int1) if scalar.data.dtype == bool else scalar)

    def fma(_self: Any, x: Any, y: Any, z: Any) -> Any:
        """Triton 3.6 would round the product."""
        return TensorHandle((x.data.astype(np.float64) * y.data + z.data).astype(z.data.dtype), z.dtype.scalar)

    def in_float32(plain: Any) -> Any:
        """It would add and multiply the raw bits of bfloat16."""

        def arithmetic(self: Any, *arguments: Any) -> Any:
            if arguments[0].dtype.scalar not in (*float8s, tl.bfloat16):
                return plain(self, *arguments)
            tiles = [each for each in arguments if isinstance(each, TensorHandle)]
            wide = plain(self, *(cast(self, tile, tl.float32) for tile in tiles), *arguments[len(tiles) :])
            return wide if wide.data.dtype == bool else cast(self, wide, tiles[-1].dtype)

        return arithmetic

    InterpreterBuilder.cast_impl, InterpreterBuilder.create_fp_to_fp = cast, rounded
    InterpreterBuilder.create_splat = splat
    InterpreterBuilder.create_fma = in_float32(fma)
    InterpreterBuilder.binary_op = in_float32(InterpreterBuilder.binary_op)
    InterpreterBuilder.create_dot = in_float32(InterpreterBuilder.create_dot)
    InterpreterBuilder.get_bf16 = lambda self, number: cast(self, self.get_fp32(number), tl.bfloat16)
    tl.target_info.cuda_capability_geq = lambda *_: False  # so that kernels take the way that needs no assembly
