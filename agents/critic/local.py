"""An open language model on this machine as forecaster.

It reads how a candidate's moves differ from the incumbent's. The prompt ends in a letter for each outcome, and the
digit that the model would write after a letter is that outcome's weight, so one forward pass gives a whole forecast.
"""

import functools
import json
import os
import re
import string
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor

from hotloop.agents.critic import bins
from hotloop.agents.critic.bins import Array
from hotloop.agents.critic.samples import Sample, op_kind
from hotloop.memory.files import write_whole
from hotloop.tasks import TaskError

MANIFEST = "forecaster.json"
VERSION = 1
MOST_CHANGES = 8  # lines of a prompt, unless the training asked for more
LEAST_WEIGHT = 0.05  # what the digit 0 stands for, so that no outcome is ruled out
LORA_RANK = 8

_LETTERS = string.ascii_uppercase[: bins.OUTCOMES]
_ADAPTER = ("adapter_config.json", "adapter_model.safetensors")  # without them, peft would ask the hub
_ARGUMENT = re.compile(r"[\w.]+")


def prompt(incumbent: Sample, candidate: Sample, most_changes: int) -> str:
    old, new = (Counter(map(_short, each.moves or ())) for each in (incumbent, candidate))
    removed, added = ([f"{sign} {move}" for move in moves] for sign, moves in (("-", old - new), ("+", new - old)))
    half = max(most_changes // 2, most_changes - min(len(removed), len(added)))
    facts = {"kernels": (incumbent.features, candidate.features), "spills": (incumbent.stats, candidate.stats)}
    changed = [f"{name} {a[name]:.0f} to {b[name]:.0f}" for name, (a, b) in facts.items() if a.get(name) != b.get(name)]
    return "\n".join(
        [f"{op_kind(incumbent)} kernel:", *changed, *(removed[:half] + added[:half])[:most_changes], "Speedup:"]
    )


def _short(move: str) -> str:
    """Without the tensor's name and the punctuation, which are most of a move's tokens."""
    kind, _, *arguments = _ARGUMENT.findall(move.removesuffix(", 0)"))
    return " ".join([kind, *arguments])


def forecasts_from(digits: Tensor) -> Array:
    weights = digits.double().cpu().numpy() + LEAST_WEIGHT
    return weights / weights.sum(-1, keepdims=True)


class LocalModel:
    def __init__(self, name: str, device: str = "cpu", most_changes: int = MOST_CHANGES) -> None:
        """`name` is a folder, or a model of the Hugging Face hub. Only safetensors are read, and no code of its own."""
        transformers, _ = _libraries()
        dtype = torch.bfloat16 if device == "cuda" else torch.float32
        try:
            self._tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            loaded = transformers.AutoModelForCausalLM.from_pretrained(
                name, use_safetensors=True, trust_remote_code=False
            )
        except (OSError, ValueError) as error:
            raise TaskError(f"cannot load the language model {name}: {str(error).splitlines()[0]}") from None
        self.network: Any = loaded.to(device, dtype).eval()
        self.name = str(Path(name).absolute()) if Path(name).is_dir() else name
        self.most_changes = most_changes
        self._device = device
        self._digits = [self._last_token(digit) for digit in string.digits]
        self._slots = [self._last_token(f" {letter}") for letter in _LETTERS]
        if len({*self._digits, *self._slots}) < len(self._digits) + len(self._slots):
            raise TaskError(f"the tokenizer of {name} lacks a token for each digit and capital letter")

    def adapt(self, share: float) -> None:
        """Adds LoRA to this share of the linear layers, from the last back. Backpropagation stops at the first."""
        transformers, peft = _libraries()
        kinds, head = (torch.nn.Linear, transformers.pytorch_utils.Conv1D), self.network.get_output_embeddings()
        names = [name for name, part in self.network.named_modules() if isinstance(part, kinds) and part is not head]
        targets = names[-max(1, round(share * len(names))) :]
        config = peft.LoraConfig(r=LORA_RANK, lora_alpha=2 * LORA_RANK, target_modules=targets)
        self.network = peft.get_peft_model(self.network, config).eval()

    def log_chances(self, incumbent: Sample, candidate: Sample) -> Tensor:
        """Of each digit, for each outcome."""
        tokens = self._tokenizer.encode(prompt(incumbent, candidate, self.most_changes)) + self._slots
        answer = self.network(input_ids=torch.tensor([tokens], device=self._device), use_cache=False)
        return answer.logits[0, -len(self._slots) :, self._digits].float().log_softmax(-1)

    @torch.no_grad()
    def forecast(self, incumbent: Sample, candidate: Sample) -> Array:
        chances = self.log_chances(incumbent, candidate).exp()
        return forecasts_from(chances @ torch.arange(10.0, device=self._device))

    def save(self, folder: Path) -> None:
        self.network.save_pretrained(folder, save_embedding_layers=False)
        write_whole(
            folder / MANIFEST, json.dumps({"version": VERSION, "base": self.name, "changes": self.most_changes})
        )

    def _last_token(self, text: str) -> int:
        tokens: Sequence[int] = self._tokenizer.encode(text, add_special_tokens=False)
        return tokens[-1] if tokens else -1


@functools.cache
def loaded(folder: Path) -> LocalModel:
    """On the CPU: the GPU is for timing."""
    folder = folder.expanduser()
    base, most_changes = _read_manifest(folder)
    model = LocalModel(base, most_changes=most_changes)
    try:
        model.network = _libraries()[1].PeftModel.from_pretrained(model.network, folder, torch_device="cpu").eval()
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        raise TaskError(f"cannot load the adapter in {folder}: {str(error).splitlines()[0]}") from None
    return model


def _read_manifest(folder: Path) -> tuple[str, int]:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if manifest["version"] == VERSION and all((folder / name).is_file() for name in _ADAPTER):
            return str(manifest["base"]), int(manifest["changes"])
    except (OSError, ValueError, KeyError, TypeError):
        pass
    raise TaskError(f"{folder} is not a folder that this version of `hotloop train critic --language-model` wrote")


def _libraries() -> tuple[ModuleType, ModuleType]:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    try:
        import peft
        import transformers
    except ImportError:
        raise TaskError("a local language model needs transformers and peft: pip install 'hotloop[train]'") from None
    return transformers, peft
