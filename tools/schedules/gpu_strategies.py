"""Which GPU schedules are worth trying for a program, and the settings to start from."""

from hotloop.tools.ir.contraction import Contraction
from hotloop.tools.ir.program import Program
from hotloop.tools.schedules.script import Knobs, Strategy
from hotloop.tools.schedules.tensor_core import product_of

# Baselines that err by more than this round their operands to TF32 or shorter, which one float16 product matches.
ROUNDED_BASELINE = 2e-5

_STREAMING = {"tile": (512, 1024, 2048, 4096, 8192), "per_thread": (4, 8, 16, 32), "reread": (0, 1 << 17)}
_STREAMING_SEEDS: tuple[Knobs, ...] = (
    {"tile": 2048, "per_thread": 16, "reread": 0},
    {"tile": 1024, "per_thread": 8, "reread": 1 << 17},
    {"tile": 4096, "per_thread": 32, "reread": 0},
)
_GEMM = {
    "block_m": (64, 128, 256),
    "block_n": (32, 64, 128, 256),
    "block_k": (32, 64, 128),
    "stages": (2, 3, 4, 5),
    "warps": (4, 8),
    "transposed": (0, 1),
    "align": (4, 8),
    "fuse_reductions": (0, 1),
}


def strategies(program: Program, tolerance: float) -> list[Strategy]:
    products = [parts for nest in program.nests if (parts := product_of(nest))]
    if not products:
        why = "bound by memory: fuse the passes, and keep rows on chip"
        return [Strategy("streaming", why, _STREAMING, _STREAMING_SEEDS)]

    largest = max(products, key=lambda parts: parts.nest.volume(parts.stmt.loops))
    arithmetic = "f16" if tolerance > ROUNDED_BASELINE else "f16x3"
    why = {
        "f16": "contractions on tensor cores with 16-bit operands, as accurate as the baseline's",
        "f16x3": "contractions on tensor cores as three float16 products, at float32 accuracy",
    }[arithmetic]
    found = [_tensor_cores(largest, arithmetic, why)]
    if arithmetic == "f16" and any(not parts.taps for parts in products) and any(parts.taps for parts in products):
        found.append(_tensor_cores(largest, "f16x3", "split precision, in case rounding the matmuls too is too coarse"))
    why = "leave contractions to cuBLAS and cuDNN, and fuse what lies between them"
    return [*found, Strategy("library", why, {**_STREAMING, "library": (1,)}, ({**_STREAMING_SEEDS[0], "library": 1},))]


def _tensor_cores(parts: Contraction, arithmetic: str, why: str) -> Strategy:
    shallow = parts.nest.volume(parts.depth) <= 256
    if shallow:  # the epilogue dominates, and small programs overlap each other's
        shapes = [(128, 64, 32, 3, 4, 0), (128, 128, 32, 3, 8, 0), (64, 128, 32, 3, 4, 0), (128, 64, 32, 3, 4, 1)]
    elif arithmetic == "f16x3":
        shapes = [(128, 128, 64, 3, 8, 0), (128, 128, 32, 4, 8, 0), (128, 64, 32, 4, 4, 0)]
    else:
        shapes = [(128, 128, 64, 3, 4, 0), (256, 128, 64, 4, 8, 0), (128, 256, 64, 3, 8, 0), (256, 64, 64, 2, 4, 1)]
    fixed: Knobs = {"arithmetic": arithmetic, "align": 4, "fuse_reductions": 1, **_STREAMING_SEEDS[0]}
    seeds = tuple({**dict(zip(_GEMM, shape, strict=False)), **fixed} for shape in shapes)
    return Strategy(f"tensor-{arithmetic}", why, {**_GEMM, **_STREAMING, "arithmetic": (arithmetic,)}, seeds)
