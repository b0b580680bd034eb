"""The models and the sizes of their batches."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn


@dataclass(frozen=True)
class Entry:
    architecture: str  # a class of transformers
    batch: tuple[int, ...]  # of tokens, or of images
    config: dict[str, Any] = field(default_factory=dict)

    def build(self, device: str, trains: bool) -> tuple[nn.Module, dict[str, Any]]:
        import transformers

        torch.manual_seed(0)
        kind = getattr(transformers, self.architecture)
        with torch.device(device):
            model = kind._from_config(kind.config_class(**self.config), dtype=torch.bfloat16).train(trains)
            if len(self.batch) == 4:
                kwargs = {"pixel_values": torch.randn(self.batch, dtype=torch.bfloat16)}
            else:
                kwargs = {"input_ids": torch.randint(model.config.vocab_size, self.batch)}
            classes = "Classification" in self.architecture
            labels = torch.randint(model.config.num_labels, self.batch[:1]) if classes else kwargs["input_ids"]
        return model, kwargs | ({"labels": labels} if trains else {})


def _decoder(width: int, hidden: int, layers: int, heads: int, groups: int, size: int, words: int) -> dict[str, Any]:
    return {
        "hidden_size": width,
        "intermediate_size": hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": groups,
        "head_dim": size,
        "vocab_size": words,
        "max_position_embeddings": 8192,
        "tie_word_embeddings": True,
    }


_TOKENS, _IMAGES = (4, 2048), (128, 3, 224, 224)

MODELS = {
    "llama-1b": Entry("LlamaForCausalLM", _TOKENS, _decoder(2048, 8192, 16, 32, 8, 64, 128256)),
    "qwen3-0.6b": Entry("Qwen3ForCausalLM", _TOKENS, _decoder(1024, 3072, 28, 16, 8, 128, 151936)),
    "bert": Entry("BertForSequenceClassification", (64, 512)),
    "swin-t": Entry("SwinForImageClassification", _IMAGES, {"num_labels": 1000}),
    "resnet-50": Entry("ResNetForImageClassification", _IMAGES, {"num_labels": 1000}),
    # Nothing was tuned on these two.
    "vit-b": Entry("ViTForImageClassification", _IMAGES, {"num_labels": 1000}),
    "convnext-t": Entry("ConvNextForImageClassification", _IMAGES, {"num_labels": 1000}),
}
