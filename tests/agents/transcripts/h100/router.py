import torch


class Model(torch.nn.Module):
    """A mixture-of-experts router: the softmax of each token's four largest logits."""

    def forward(self, logits):
        return torch.topk(logits, 4, dim=-1).values.softmax(-1)


def get_inputs():
    return [torch.randn(1048576, 64)]
