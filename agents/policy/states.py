"""The state that the agent sees: a vector made from the printed program."""

import functools
import re
import zlib
from collections.abc import Callable
from itertools import pairwise

import torch

from hotloop.tasks import TaskError

HASHED, LOCAL = "hashed", "local:"
HASHED_WIDTH = 256
MOST_TOKENS = 256

Embed = Callable[[str], torch.Tensor]

_TOKEN = re.compile(r"@\w+|\w+\(|\w*[+*]?=|\d+|[|\n\[]")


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
