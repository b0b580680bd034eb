"""Small models, and plans in which each region's own ops stand in for a kernel."""

import torch
from torch import nn

from hotloop.tools.models.check import reference
from hotloop.tools.models.example import Example
from hotloop.tools.models.matcher import Matcher
from hotloop.tools.models.survey import survey
from hotloop.tools.replay.recording import Plan, Winner

OWN_OPS = "class ModelNew:\n    from_module = staticmethod(lambda function: function)\n"


class Block(nn.Module):
    def __init__(self, width, rate):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.act, self.drop = nn.GELU(), nn.Dropout(rate)

    def forward(self, x):
        return x + self.drop(self.down(self.act(self.up(self.norm(x)))))


class Stack(nn.Module):
    def __init__(self, depth=3, width=8, rate=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(Block(width, rate) for _ in range(depth))
        self.around = lambda block, x: block(x)

    def forward(self, x):
        for block in self.blocks:
            x = self.around(block, x)
        return x


def llama(layers=2, hidden=48):
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": hidden, "num_attention_heads": 2, "num_key_value_heads": 1}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=64, num_hidden_layers=layers, **sizes))


def regions_of(model, folder, *args, backward=False, autocast=None, **kwargs):
    call = Example("model", model, args, kwargs, backward, autocast)
    return call, [*survey(call, folder).regions.values()]


def matched(model, folder, *args, **terms):
    call, regions = regions_of(model, folder, *args, **terms)
    return call, Matcher(regions, "cpu", reference)


def plan_of(regions):
    winner = Winner(origin="inductor", kernel=OWN_OPS)
    return Plan(device="cpu", regions=[each.model_copy(update={"winner": winner}) for each in regions])
