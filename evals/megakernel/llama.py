"""One batch-1 decode step of a Llama-style model. The default sizes give 1.24 billion parameters."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    low, high = x.chunk(2, dim=-1)
    return x * cos + torch.cat([-high, low], dim=-1) * sin


class Layer(nn.Module):
    keys: Tensor
    values: Tensor

    def __init__(self, width: int, hidden: int, head: int, kv_heads: int, context: int) -> None:
        super().__init__()
        self.head = head
        self.attention_norm = nn.RMSNorm(width, eps=1e-5)
        self.q = nn.Linear(width, width, bias=False)
        self.k = nn.Linear(width, kv_heads * head, bias=False)
        self.v = nn.Linear(width, kv_heads * head, bias=False)
        self.o = nn.Linear(width, width, bias=False)
        self.mlp_norm = nn.RMSNorm(width, eps=1e-5)
        self.gate = nn.Linear(width, hidden, bias=False)
        self.up = nn.Linear(width, hidden, bias=False)
        self.down = nn.Linear(hidden, width, bias=False)
        self.register_buffer("keys", torch.randn(1, kv_heads, context, head))
        self.register_buffer("values", torch.randn(1, kv_heads, context, head))

    def forward(self, x: Tensor, position: Tensor, cos: Tensor, sin: Tensor, mask: Tensor) -> Tensor:
        normed = self.attention_norm(x)
        q, k, v = (part(normed).view(1, 1, -1, self.head).transpose(1, 2) for part in (self.q, self.k, self.v))
        self.keys[:, :, position] = rotate(k, cos, sin)
        self.values[:, :, position] = v
        heard = F.scaled_dot_product_attention(rotate(q, cos, sin), self.keys, self.values, mask, enable_gqa=True)
        x = x + self.o(heard.transpose(1, 2).reshape(x.shape))
        normed = self.mlp_norm(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


class Model(nn.Module):
    cos: Tensor
    sin: Tensor

    def __init__(
        self,
        layers: int = 16,
        width: int = 2048,
        hidden: int = 8192,
        head: int = 64,
        kv_heads: int = 8,
        context: int = 1024,
        vocabulary: int = 128256,
    ) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        self.layers = nn.ModuleList(Layer(width, hidden, head, kv_heads, context) for _ in range(layers))
        self.norm = nn.RMSNorm(width, eps=1e-5)
        angles = torch.outer(torch.arange(context), 500000.0 ** (-torch.arange(0, head, 2) / head)).repeat(1, 2)
        self.register_buffer("cos", angles.cos())
        self.register_buffer("sin", angles.sin())
        nn.init.normal_(self.embedding.weight, std=0.02)
        self.bfloat16()

    def forward(self, token: Tensor, position: Tensor) -> Tensor:
        """Writes the token's keys and values into the caches at `position`, and gives the next token's logits."""
        x, cos, sin = self.embedding(token), self.cos[position], self.sin[position]
        mask = torch.arange(len(self.cos), device=x.device) <= position[:, None]
        for layer in self.layers:
            x = layer(x, position, cos, sin, mask)
        return F.linear(self.norm(x), self.embedding.weight)


def get_inputs(context: int = 1024, vocabulary: int = 128256) -> list[Tensor]:
    return [torch.randint(vocabulary, (1, 1)), torch.randint(context // 2, context, (1,))]
