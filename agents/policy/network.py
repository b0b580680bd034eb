"""The Q function, and its file."""

import functools
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn

from hotloop.agents.policy.features import Words
from hotloop.agents.policy.states import bucket
from hotloop.memory.files import write_whole
from hotloop.sandbox import home
from hotloop.tasks import TaskError

FORMAT = "hotloop policy 1"  # changes with the words of features.py
BUCKETS, WIDTH, MOST_WORDS = 4096, 32, 32
WORD_DROPOUT = 0.2
MOST_FILE_BYTES = 16 << 20
SHIPPED = Path(__file__).with_name("policy.safetensors")


class QNetwork(nn.Module):
    """Gives log(Q / the value of staying as we are) for a state and a move.

    That ratio is what carries over between programs: the best that one can reach may be 2 or 50 times its start.
    """

    centre: Tensor
    spread: Tensor

    def __init__(self, state_width: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(state_width))
        self.register_buffer("spread", torch.ones(()))
        self.state = nn.Sequential(nn.Dropout(0.5), nn.Linear(state_width, WIDTH))
        self.words = nn.EmbeddingBag(BUCKETS, WIDTH, mode="sum")
        self.head = nn.Sequential(nn.ReLU(), nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, 1))
        nn.init.normal_(self.words.weight, std=0.02)

    def forward(self, states: Tensor, moves: Tensor, owners: Tensor) -> Tensor:
        """`owners` says which row of `states` each row of `moves` is played in."""
        seen = self.state((states - self.centre) / self.spread)
        present = nn.functional.dropout((moves > 0).float(), WORD_DROPOUT, self.training)
        return self.head(seen[owners] + self.words(moves, per_sample_weights=present)).squeeze(1)

    @torch.no_grad()
    def values(self, state: Tensor, moves: Tensor) -> Tensor:
        return self.eval()(state[None], moves, torch.zeros(len(moves), dtype=torch.long))


def encode(moves: Sequence[Words]) -> Tensor:
    """One row of buckets for each move, padded with 0."""
    rows = [[*map(_bucket, words[:MOST_WORDS]), *[0] * (MOST_WORDS - len(words))] for words in moves]
    return torch.tensor(rows, dtype=torch.int32).reshape(len(moves), MOST_WORDS)


@functools.cache
def _bucket(word: str) -> int:
    return 1 + bucket(word, BUCKETS - 1)


def own_policy_path() -> Path:
    return home() / SHIPPED.name


def policy_path() -> Path:
    """The user's own, once they have trained one."""
    return own_policy_path() if own_policy_path().exists() else SHIPPED


def save_network(network: QNetwork, facts: dict[str, str], path: Path) -> None:
    """`facts` holds `state`, and whatever else says how it was trained."""
    tensors = {name: value.half() if name == "words.weight" else value for name, value in network.state_dict().items()}
    write_whole(path, save(tensors, facts | {"format": FORMAT}))


def load_network(path: Path) -> tuple[QNetwork, dict[str, str]]:
    try:
        if path.stat().st_size > MOST_FILE_BYTES:
            raise ValueError(f"it is over {MOST_FILE_BYTES >> 20} MiB")
        with safe_open(path, "pt") as file:
            facts, tensors = file.metadata() or {}, {name: file.get_tensor(name).float() for name in list(file.keys())}
        if facts.get("format") != FORMAT or "state" not in facts or "centre" not in tensors:
            raise ValueError(f"its format is {facts.get('format')!r}, and this hotloop reads {FORMAT!r}")
        if not (all(value.isfinite().all() for value in tensors.values()) and tensors.get("spread", 0) > 0):
            raise ValueError("it holds numbers that no training gives")
        with torch.random.fork_rng(devices=[]):
            network = QNetwork(tensors["centre"].numel())
        network.load_state_dict(tensors)
    except (OSError, SafetensorError, ValueError, RuntimeError) as error:
        raise TaskError(f"cannot use {path} as a policy: {error}. Delete it, or run `hotloop train policy`") from None
    return network, facts
