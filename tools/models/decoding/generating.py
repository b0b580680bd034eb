"""Puts a fixed step under transformers' own `generate`, which still reads the prompt, samples, streams and stops.

The prompt fills a growing cache as it always does. The first step copies that into the fixed one. A call that does not
fit, as when the fixed cache is full, copies it back and runs as before.

`generate` waits for the device at each token, and the device would then idle while the host prepares the next. So the
next step is launched from a stopping criterion, as soon as its token is queued, on a stream that nobody waits for.
"""

import threading
from collections.abc import Mapping
from contextlib import nullcontext
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from transformers.generation import GenerationMixin, GenerationMode

from hotloop.tools.models.applied import install
from hotloop.tools.models.decoding.step import MASK, Step, cache_in, cache_terms, objection, terms_of
from hotloop.tools.models.graphed import Graph, may_replay
from hotloop.tools.models.matcher import Matcher
from hotloop.tools.partition import Function
from hotloop.tools.replay.recording import Decode

_OTHER_LOOPS = ("assistant_model", "custom_generate")
_MAKE_INPUTS = ("prepare_inputs_for_generation", "_update_model_kwargs_for_generation", "_sample")

_current: ContextVar["_Generation | None"] = ContextVar("generation", default=None)


def generator_in(model: nn.Module) -> Any:
    """The model itself, or the one inside a wrapper such as PEFT's."""
    return next((each for each in model.modules() if isinstance(each, GenerationMixin)), None)


def install_step(model: nn.Module, matcher: Matcher, decode: Decode) -> None:
    install(model, Generate(matcher, decode), "generate")
    install(model, _stopping_criteria, "_get_stopping_criteria")
    install(model, _forward)


class Generate:
    """For `Forward`. It keeps the step from call to call, and lends it to one at a time."""

    def __init__(self, matcher: Matcher, decode: Decode) -> None:
        self.matcher, self.decode, self._lock = matcher, decode, threading.Lock()
        self.steps = 0  # that the fixed step has served
        self.kept: tuple[Step, Graph] | None = None
        self.stream: Any = None

    def __copy__(self) -> "Generate":
        return Generate(self.matcher, self.decode)

    def __call__(self, own: Function, /, *args: Any, **kwargs: Any) -> Any:
        usual = len(args) <= 6 and cache_in(kwargs) is None and all(kwargs.get(name) is None for name in _OTHER_LOOPS)
        model = getattr(own, "__self__", None)
        generation = _Generation(self, model) if usual and model is not None else None
        generation = generation if generation and self._lock.acquire(blocking=False) else None
        token = _current.set(generation)
        try:
            return own(*args, **kwargs)
        finally:
            _current.reset(token)
            if generation:
                try:
                    generation.end()
                finally:
                    self._lock.release()


def _of(own: Function) -> "_Generation | None":
    generation = None if torch.compiler.is_compiling() else _current.get()
    return generation if generation and generation.model is getattr(own, "__self__", None) else None


def _stopping_criteria(own: Function, /, generation_config: Any, *args: Any, **kwargs: Any) -> Any:
    """The first that is asked once the settings are final."""
    criteria = own(generation_config, *args, **kwargs)
    samples = generation_config.get_generation_mode() in (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE)
    if (generation := _of(own)) and samples and not generation_config.return_dict_in_generate:
        generation.is_wanted, generation.most_tokens = True, criteria.max_length
        criteria.insert(0, generation.launch_next)
    return criteria


def _forward(own: Function, /, *args: Any, **kwargs: Any) -> Any:
    generation = _of(own)
    return generation.forward(own, kwargs) if generation and generation.is_wanted and not args else own(*args, **kwargs)


class _Generation:
    """One call of `generate`."""

    def __init__(self, owner: Generate, model: Any) -> None:
        self.model, self.is_wanted = model, False
        self.most_tokens: int | None = None
        self._owner, self._device = owner, owner.matcher.device
        self._cache: Any = None  # generate's own
        self._lent: tuple[Step, Graph] | None = None
        self._used = 0  # tokens in the fixed cache
        self._launched: Any = None  # the results of a step that has not been asked for yet
        own = (
            getattr(getattr(model, name), "__func__", None) is getattr(GenerationMixin, name) for name in _MAKE_INPUTS
        )
        self._is_foreseeable = all(own) and not model._forward_pre_hooks

    def forward(self, own: Function, kwargs: Mapping[str, Any]) -> Any:
        cache, tokens = cache_in(kwargs), kwargs.get("input_ids")
        is_step = self._lent or (tokens is not None and tokens.shape[-1] == 1)
        if self._cache is None:  # the prompt
            self._cache, self.is_wanted = cache, cache is not None
        elif cache is self._cache and is_step:  # a logits processor may call the model with a cache of its own
            return self._step(own, kwargs)
        return own(**kwargs)

    def _step(self, own: Function, kwargs: Mapping[str, Any]) -> Any:
        self._lent = self._lent or self._borrowed(kwargs)
        self._wait()
        if not (self._lent and self._fits(self._lent[0], kwargs)):
            self._give_back()
            return own(**kwargs)
        step, graph = self._lent
        result, self._launched = self._launched, None
        if result is None:
            step.load(kwargs, self._used)
            result = graph.run(partial(self._owner.matcher.call, own, **step.arguments()))
        self._used += 1
        self._owner.steps += 1
        copied = partial(tree_map_only, Tensor, Tensor.clone)
        return type(result)(**{name: self._cache if x is step.cache else copied(x) for name, x in result.items()})

    def _borrowed(self, kwargs: Mapping[str, Any]) -> tuple[Step, Graph] | None:
        owner, decode, cache = self._owner, self._owner.decode, self._cache
        if objection(kwargs, decode.length) or not may_replay(self._device) or self.model.training:
            return None
        if (len(kwargs["input_ids"]), kwargs["input_ids"].device.type) != (decode.batch, self._device):
            return None
        if owner.stream:
            torch.cuda.current_stream().wait_stream(owner.stream)
        if not (
            owner.kept and (owner.kept[0].terms, owner.kept[0].cache_terms) == (terms_of(kwargs), cache_terms(cache))
        ):
            owner.kept = Step(kwargs, decode.length), Graph(self.model, self._device)
            owner.stream = torch.cuda.Stream(kwargs["input_ids"].device) if self._device == "cuda" else None
        step, graph = owner.kept
        graph.check()
        step.take(cache)
        self._used = cache.get_seq_length()
        cache.get_seq_length = lambda *args, **kwargs: self._used
        return step, graph

    def _fits(self, step: Step, kwargs: Mapping[str, Any]) -> bool:
        mask = kwargs.get(MASK)
        masks = mask is None or mask.shape == (len(step.mask), self._used + 1)
        return self._used < self._owner.decode.length and masks and terms_of(kwargs) == step.terms

    def _give_back(self) -> None:
        if self._lent:
            del self._cache.get_seq_length
            self._lent[0].give(self._cache, self._used)
        self._lent, self._launched, self.is_wanted = None, None, False

    def launch_next(self, tokens: Tensor, scores: Any, **kwargs: Any) -> bool:
        """A stopping criterion that never stops. If another one does, the step was for nothing."""
        if not (self._lent and self._is_foreseeable) or self._launched is not None:
            return False
        (step, graph), stream = self._lent, self._owner.stream
        goes_on = self._used < self._owner.decode.length and tokens.shape[1] != self.most_tokens
        if graph.replay and goes_on and step.follows_from_tokens:
            step.advance(tokens[:, -1:])
            if stream:
                stream.wait_stream(torch.cuda.current_stream())
            with stream or nullcontext():
                self._launched = graph.replay()
        return False

    def end(self) -> None:
        """The next call may come from another stream, and waits only for ours."""
        if self._lent:
            del self._cache.get_seq_length
        self._wait()
        if self._owner.stream:
            self._owner.stream.wait_stream(torch.cuda.current_stream())

    def _wait(self) -> None:
        if self._launched is not None and self._owner.stream:
            torch.cuda.current_stream().wait_stream(self._owner.stream)
