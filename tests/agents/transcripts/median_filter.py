import torch
import torch.nn.functional as F


class Model(torch.nn.Module):
    """A 3 x 3 median filter."""

    def forward(self, images):
        windows = F.pad(images, (1, 1, 1, 1), mode="replicate").unfold(2, 3, 1).unfold(3, 3, 1)
        return windows.flatten(-2).median(-1).values


def get_inputs():
    return [torch.randn(4, 3, 128, 128)]
