"""The Q function, its file, and the state that it sees: a vector made from the printed program."""

import functools
import re
import zlib
from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn

from hotloop.agents.policy.features import Words
from hotloop.memory.files import write_whole
from hotloop.sandbox import home
from hotloop.tasks import TaskError

FORMAT = "hotloop policy 1"  # changes with the words of features.py
BUCKETS, WIDTH, MOST_WORDS = 4096, 32, 32
WORD_DROPOUT = 0.2
MOST_FILE_BYTES = 16 << 20
SHIPPED = Path(__file__).with_name("policy.safetensors")

HASHED, LOCAL = "hashed", "local:"
HASHED_WIDTH = 256
MOST_TOKENS = 256

Embed = Callable[[str], torch.Tensor]

_TOKEN = re.compile(r"@\w+|\w+\(|\w*[+*]?=|\d+|[|\n\[]")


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


def bucket(word: str, buckets: int) -> int:
    """The same in every process, as Python's own hash is not."""
    return zlib.crc32(word.encode()) % buckets


def embedder(state: str, api_base: str | None = None) -> Embed:
    """`hashed`, `local:` and the name or folder of a Hugging Face encoder, or an embedding model of litellm's."""
    if state == HASHED:
        embed: Embed = _hashed
    elif state.startswith(LOCAL):
        embed = _local(state.removeprefix(LOCAL))
    else:
        embed = _served(state, api_base)
    return functools.cache(lambda text: embed(_steps(text)))


def _steps(text: str) -> str:
    """The loops and statements. Declarations would fill a small model's context, and moves hardly change them."""
    lines = text.partition("\n\n")[2].splitlines() or [text]
    return "\n".join(line for line in lines if line and not line.startswith(("nest ", "let ")))


def _hashed(text: str) -> torch.Tensor:
    """Counts of loop kinds, operations, nesting and the bit lengths of numbers, singly and in pairs."""
    tokens = [f"#{int(token).bit_length()}" if token.isdecimal() else token for token in _TOKEN.findall(text)]
    places = [bucket(word, HASHED_WIDTH) for word in (*tokens, *map(" ".join, pairwise(tokens)))]
    return torch.bincount(torch.tensor(places, dtype=torch.long), minlength=HASHED_WIDTH).float().log1p()


def _local(name: str) -> Embed:
    try:
        from transformers import AutoModel, AutoTokenizer
    except ImportError as error:
        raise TaskError("a local model needs transformers: pip install 'hotloop[train]'") from error
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        model = AutoModel.from_pretrained(name, use_safetensors=True, trust_remote_code=False).eval()
    except (OSError, ValueError) as error:
        raise TaskError(f"cannot load the model {name!r}: {str(error).splitlines()[0]}") from None

    @torch.no_grad()
    def embed(text: str) -> torch.Tensor:
        tokens = tokenizer(text, return_tensors="pt", truncation=True, max_length=MOST_TOKENS)
        return model(**tokens).last_hidden_state[0].mean(0).float()

    return embed


def _served(name: str, api_base: str | None) -> Embed:
    from hotloop.agents.llm import client

    client.check_model(name, api_base)
    litellm = client.load_litellm()

    def embed(text: str) -> torch.Tensor:
        try:
            reply = litellm.embedding(name, [text], api_base=api_base, timeout=60, max_retries=client.ATTEMPTS - 1)
            vector = torch.tensor(reply.data[0]["embedding"], dtype=torch.float32)
        except Exception as error:  # each provider's client has exceptions of its own
            raise TaskError(f"{name} gave no embedding: {client.redact(str(error))[:300]}") from None
        if vector.ndim != 1 or not len(vector) or not vector.isfinite().all():
            raise TaskError(f"{name} gave an embedding that is not a list of finite numbers")
        return vector

    return embed
