"""Writes the H100 contest: twelve layers built on a matmul or a convolution, each at two shapes, and its file.

python -m hotloop.evals.leaderboard.layers DIR

Such layers have hundreds of tilings, where an op that is bound by memory has about a dozen and nothing to learn.
"""

import argparse
import shutil
from pathlib import Path
from typing import NamedTuple

_TASK = """import torch
import torch.nn.functional as F
from torch import nn

batch, inputs, outputs, size = {sizes}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = {layer}

    def forward(self, x):
        return {result}


def get_inputs():
    return [torch.randn({shape})]


def get_init_inputs():
    return []
"""


class _Layer(NamedTuple):
    layer: str
    result: str
    shape: str
    known: tuple[int, int, int, int]  # the sizes that warm the memory
    new: tuple[int, int, int, int]  # those of the contest


_IMAGES, _TOKENS = "batch, inputs, size, size", "batch, size, inputs"
LAYERS = {
    "conv1d_gelu": _Layer(
        "nn.Conv1d(inputs, outputs, 5, padding=2)",
        "F.gelu(self.layer(x))",
        "batch, inputs, size",
        (96, 192, 320, 2048),
        (64, 256, 256, 4096),
    ),
    "conv3d_relu": _Layer(
        "nn.Conv3d(inputs, outputs, 3, padding=1)",
        "F.relu(self.layer(x))",
        "batch, inputs, size, size, size",
        (24, 48, 96, 32),
        (32, 32, 64, 40),
    ),
    "conv_groupnorm": _Layer(
        "nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.GroupNorm(8, outputs))",
        "F.silu(self.layer(x))",
        _IMAGES,
        (96, 96, 96, 80),
        (128, 64, 128, 64),
    ),
    "dilated_conv_mean": _Layer(
        "nn.Conv2d(inputs, outputs, 3, padding=2, dilation=2)",
        "F.relu(self.layer(x)).mean((2, 3))",
        _IMAGES,
        (192, 96, 96, 56),
        (256, 64, 128, 64),
    ),
    "pointwise_conv": _Layer(
        "nn.Conv2d(inputs, outputs, 1)",
        "F.hardswish(self.layer(x))",
        _IMAGES,
        (96, 128, 256, 48),
        (128, 96, 192, 56),
    ),
    "stem_conv": _Layer(
        "nn.Conv2d(inputs, outputs, 7, stride=2, padding=3)",
        "F.relu(self.layer(x))",
        _IMAGES,
        (320, 3, 96, 160),
        (256, 3, 64, 224),
    ),
    "strided_conv": _Layer(
        "nn.Conv2d(inputs, outputs, 3, stride=2, padding=1)",
        "F.silu(self.layer(x))",
        _IMAGES,
        (192, 96, 192, 80),
        (256, 128, 256, 56),
    ),
    "upsampling_conv": _Layer(
        "nn.ConvTranspose2d(inputs, outputs, 4, stride=2, padding=1)",
        "F.leaky_relu(self.layer(x), 0.2)",
        _IMAGES,
        (128, 96, 96, 48),
        (96, 128, 64, 64),
    ),
    "linear_layernorm": _Layer(
        "nn.Sequential(nn.Linear(inputs, outputs), nn.LayerNorm(outputs))",
        "self.layer(x)",
        _TOKENS,
        (96, 768, 384, 1024),
        (128, 1024, 512, 512),
    ),
    "linear_logsumexp": _Layer(
        "nn.Linear(inputs, outputs)",
        "torch.logsumexp(self.layer(x), -1)",
        _TOKENS,
        (12, 768, 3072, 1024),
        (16, 512, 8192, 512),
    ),
    "short_linear": _Layer(
        "nn.Linear(inputs, outputs)",
        "torch.sigmoid(self.layer(x))",
        _TOKENS,
        (192, 96, 768, 512),
        (128, 128, 512, 1024),
    ),
    "thin_linear": _Layer(
        "nn.Linear(inputs, outputs)",
        "torch.tanh(self.layer(x))",
        _TOKENS,
        (48, 3072, 96, 1024),
        (32, 4096, 64, 1024),
    ),
}


def write(folder: Path) -> Path:
    """Returns the contest's file."""
    for kind in ("known", "new"):
        (folder / kind).mkdir(parents=True, exist_ok=True)
        for name, layer in LAYERS.items():
            sizes = ", ".join(map(str, getattr(layer, kind)))
            text = _TASK.format(sizes=sizes, **layer._asdict())
            (folder / kind / f"{name}.py").write_text(text, encoding="utf-8")
    return Path(shutil.copy(Path(__file__).with_name("h100.toml"), folder))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    print(write(parser.parse_args().folder))
