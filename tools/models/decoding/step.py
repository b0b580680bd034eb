"""A model's one-token step on tensors that never move or change shape: its arguments, and a cache of a fixed length."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils
from transformers.cache_utils import Cache, StaticLayer

from hotloop.tasks.reads.check import is_plain
from hotloop.tools.models.graphed import blank_like

MASK = "attention_mask"
_GROWING = (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer)


class _Layer(StaticLayer):
    """All layers share one position, which the step only reads. So a step can be made twice, and no layer counts."""

    def __init__(self, like: Any, length: int, position: Tensor) -> None:
        super().__init__(max_cache_len=length)
        self.keys, self.values = (x.new_zeros(*x.shape[:2], length, x.shape[3]) for x in (like.keys, like.values))
        self.dtype, self.device, self.is_initialized = like.keys.dtype, like.keys.device, True
        self.position, self.is_written = position, False

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self.is_written = True
        return self.keys.index_copy_(2, self.position, keys), self.values.index_copy_(2, self.position, values)

    def get_seq_length(self) -> Tensor:
        return self.position[0] + 1 if self.is_written else self.position[0]


def cache_in(kwargs: Mapping[str, Any]) -> Any:
    return next((each for each in kwargs.values() if isinstance(each, Cache)), None)


def objection(kwargs: Mapping[str, Any], length: int) -> str:
    """Why this call of a forward cannot be the first step in a cache of that length."""
    cache, tokens, mask = cache_in(kwargs), kwargs.get("input_ids"), kwargs.get(MASK)
    if type(cache) is not cache_utils.DynamicCache or cache.offloading:
        return f"its cache is a {type(cache).__name__}" if cache is not None else "it has no cache"
    if other := {type(each).__name__ for each in cache.layers if type(each) not in _GROWING}:
        return f"its cache has a {other.pop()}"
    if not isinstance(tokens, Tensor) or tokens.shape[1:] != (1,):
        return "its step does not take one token"
    used = cache.get_seq_length()
    if not 0 < used < length:
        return f"the prompt has {used} tokens, and the cache holds {length}"
    stored = [x for each in cache.layers for x in (each.keys, each.values)]
    if not all(type(x) is Tensor and x.dim() == 4 and (x.shape[2], x.device) == (used, tokens.device) for x in stored):
        return "not every layer keeps every token, on one device"
    if mask is not None and not (isinstance(mask, Tensor) and mask.shape == (len(tokens), used + 1)):
        return "its mask is not one of padding"
    unknown = (name for name, each in kwargs.items() if not (each is cache or type(each) is Tensor or is_plain(each)))
    return next((f"its step takes a {type(kwargs[name]).__name__} as {name}" for name in unknown), "")


def terms_of(kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """What all the calls of one step have in common, besides the cache."""
    given = {name: each for name, each in kwargs.items() if name != MASK and not isinstance(each, Cache)}
    return {name: (x.shape, x.dtype, x.device) if isinstance(x, Tensor) else x for name, x in given.items()}


def cache_terms(cache: Any) -> list[Any]:
    return [(*x.shape[:2], x.shape[3], x.dtype) for each in cache.layers for x in (each.keys, each.values)]


class Step:
    """Made from a call with a growing cache. It always has a mask, so that one step serves with and without padding."""

    def __init__(self, kwargs: Mapping[str, Any], length: int) -> None:
        cache, tokens = cache_in(kwargs), kwargs["input_ids"]
        self.terms, self.cache_terms = terms_of(kwargs), cache_terms(cache)
        self.tensors = {name: blank_like(x) for name, x in kwargs.items() if name != MASK and isinstance(x, Tensor)}
        with torch.inference_mode(False):
            self.position = torch.zeros(1, dtype=torch.long, device=tokens.device)
            self.mask = torch.ones(len(tokens), length, dtype=torch.bool, device=tokens.device)
            self.cache = Cache(layers=[_Layer(each, length, self.position) for each in cache.layers])
        shared = {name: self.cache if each is cache else each for name, each in kwargs.items()}
        self._kwargs = shared | self.tensors | {MASK: self.mask}

    def arguments(self) -> dict[str, Any]:
        for layer in self.cache.layers:
            layer.is_written = False
        return self._kwargs

    def take(self, cache: Any) -> None:
        """Starts from what a growing cache holds. The rest is zeroed, since a weight of 0 does not hide a NaN."""
        ours, theirs = ([x for each in one.layers for x in (each.keys, each.values)] for one in (self.cache, cache))
        torch._foreach_zero_(ours)
        torch._foreach_copy_([each[:, :, : cache.get_seq_length()] for each in ours], theirs)
        self.mask.fill_(True)

    def give(self, cache: Any, used: int) -> None:
        """Brings the growing cache up to date."""
        start = cache.get_seq_length()
        for place, layer in enumerate(self.cache.layers):
            cache.update(layer.keys[:, :, start:used], layer.values[:, :, start:used], place)

    def load(self, kwargs: Mapping[str, Any], used: int) -> None:
        for name, tensor in self.tensors.items():
            tensor.copy_(kwargs[name])
        self.position.fill_(used)
        if (mask := kwargs.get(MASK)) is not None:
            self.mask[:, : used + 1] = mask

    @property
    def follows_from_tokens(self) -> bool:
        return self.tensors.keys() <= {"input_ids", "position_ids"}

    def advance(self, tokens: Tensor) -> None:
        """Loads the call that `generate` will make next."""
        self.tensors["input_ids"].copy_(tokens)
        torch._foreach_add_([self.position, *(x for name, x in self.tensors.items() if name == "position_ids")], 1)
