"""Puts a fixed step under transformers' own `generate`, which still reads the prompt, samples, streams and stops.

The prompt fills a growing cache as it always does. The first step copies that into the fixed one. A call that does not
fit, as when the fixed cache is full, copies it back and runs as before.

`generate` waits for the device at each token, and the device would then idle while the host prepares the next. So the
next step is launched from a stopping criterion, as soon as its token is queued, on a stream that nobody waits for.
"""

import logging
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

from hotloop.tools.models.applied import Forward, install, own_forward
from hotloop.tools.models.decoding.step import MASK, Step, cache_in, cache_terms, objection, terms_of
from hotloop.tools.models.graphed import Graph, may_replay
from hotloop.tools.models.matcher import Matcher
from hotloop.tools.partition import Function
from hotloop.tools.replay.recording import Decode

_OTHER_LOOPS = ("assistant_model", "custom_generate")
_MAKE_INPUTS = ("prepare_inputs_for_generation", "_update_model_kwargs_for_generation", "_sample")
_LAUNCHED = "hotloop_launched"

log = logging.getLogger("hotloop")
_current: ContextVar["_Generation | None"] = ContextVar("generation", default=None)


def generator_in(model: nn.Module) -> Any:
    """The model itself, or the one inside a wrapper such as PEFT's."""
    return next((each for each in model.modules() if isinstance(each, GenerationMixin)), None)


def install_step(model: nn.Module, matcher: Matcher, decode: Decode) -> None:
    install(model, Generate(matcher, decode), "generate")
    install(model, _stopping_criteria, "_get_stopping_criteria")
    install(model, _inputs, "prepare_inputs_for_generation")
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


def _inputs(own: Function, /, *args: Any, **kwargs: Any) -> Any:
    """A step that is running needs none. The host has about as much to do for a token as the device."""
    generation = _of(own)
    return {_LAUNCHED: True} if generation and generation.is_ahead else own(*args, **kwargs)


def _forward(own: Function, /, *args: Any, **kwargs: Any) -> Any:
    generation = _of(own)
    return generation.forward(own, kwargs) if generation and generation.is_wanted and not args else own(*args, **kwargs)


def _is_foreseeable(model: Any) -> bool:
    """Whether nothing but transformers' usual code lies between a token and the next step."""
    own = {name: getattr(own_forward(model, name), "__func__", None) for name in _MAKE_INPUTS}
    return (
        all(method is getattr(GenerationMixin, name) for name, method in own.items())
        and all(isinstance(method, Forward) for method in (model.forward, model.prepare_inputs_for_generation))
        and not (model._forward_pre_hooks or model._forward_hooks)
    )


class _Generation:
    """One call of `generate`."""

    def __init__(self, owner: Generate, model: Any) -> None:
        self.model, self.is_wanted = model, False
        self.most_tokens: int | None = None
        self._owner, self._device = owner, owner.matcher.device
        self._cache: Any = None  # generate's own
        self._lent: tuple[Step, Graph] | None = None
        self._used = 0  # tokens in the fixed cache
        self.is_ahead = False  # whether a step is running that has not been asked for yet
        self._replayed: Any = None  # what each such step gives. The loop copies its logits before the next one starts
        self._is_foreseeable = _is_foreseeable(model)

    def forward(self, own: Function, kwargs: Mapping[str, Any]) -> Any:
        if _LAUNCHED in kwargs:
            self._wait()
            return self._counted(self._replayed)
        cache, tokens = cache_in(kwargs), kwargs.get("input_ids")
        is_step = self._lent or (tokens is not None and tokens.shape[-1] == 1)
        if self._cache is None:  # the prompt
            self._cache, self.is_wanted = cache, cache is not None
        elif cache is self._cache and is_step:  # a logits processor may call the model with a cache of its own
            return self._step(own, kwargs)
        return own(**kwargs)

    def _step(self, own: Function, kwargs: Mapping[str, Any]) -> Any:
        self._lent = self._lent or self._borrowed(kwargs)
        if not (self._lent and self._fits(self._lent[0], kwargs)):
            self._give_back()
            return own(**kwargs)
        step, graph = self._lent
        step.load(kwargs, self._used)
        result = graph.run(partial(self._owner.matcher.call, own, **step.arguments()))
        return self._counted(self._with_own_cache(result, step, partial(tree_map_only, Tensor, Tensor.clone)))

    def _counted(self, result: Any) -> Any:
        self._used += 1
        self._owner.steps += 1
        return result

    def _with_own_cache(self, result: Any, step: Step, given: Function) -> Any:
        return type(result)(**{name: self._cache if x is step.cache else given(x) for name, x in result.items()})

    def _borrowed(self, kwargs: Mapping[str, Any]) -> tuple[Step, Graph] | None:
        owner, decode, cache = self._owner, self._owner.decode, self._cache
        if why := objection(kwargs, decode.length) or self._mismatch(kwargs["input_ids"]):
            log.info("%s generates without its fixed cache: %s", type(self.model).__name__, why)
            return None
        if owner.stream:
            torch.cuda.current_stream().wait_stream(owner.stream)
        terms = terms_of(kwargs), cache_terms(cache)
        if not owner.kept or (owner.kept[0].terms, owner.kept[0].cache_terms) != terms:
            owner.kept = Step(kwargs, decode.length), Graph(self.model, self._device)
            owner.stream = torch.cuda.Stream() if self._device == "cuda" else None
        step, graph = owner.kept
        graph.check()
        step.take(cache)
        self._used = cache.get_seq_length()
        cache.get_seq_length = lambda *args, **kwargs: self._used
        return step, graph

    def _mismatch(self, tokens: Tensor) -> str:
        if (len(tokens), tokens.device.type) != (batch := self._owner.decode.batch, self._device):
            return f"the run was for a batch of {batch} on the {self._device}"
        return "it is training, or is being traced" * (self.model.training or not may_replay(self._device))

    def _fits(self, step: Step, kwargs: Mapping[str, Any]) -> bool:
        mask = kwargs.get(MASK)
        masks = mask is None or mask.shape == (len(step.mask), self._used + 1)
        return self._used < self._owner.decode.length and masks and terms_of(kwargs) == step.terms

    def _give_back(self) -> None:
        if self._lent:
            del self._cache.get_seq_length
            self._lent[0].give(self._cache, self._used)
        self._lent, self.is_wanted = None, False

    def launch_next(self, tokens: Tensor, scores: Any, **kwargs: Any) -> bool:
        """A stopping criterion that never stops. If another one does, the step was for nothing."""
        if not (self._lent and self._is_foreseeable) or self.is_ahead:
            return False
        (step, graph), stream = self._lent, self._owner.stream
        goes_on = self._used < self._owner.decode.length and tokens.shape[1] != self.most_tokens
        if graph.replay and goes_on and step.follows_from_tokens:
            step.advance(tokens[:, -1:])
            if stream:
                stream.wait_stream(torch.cuda.current_stream())
            with stream or nullcontext():
                result, self.is_ahead = graph.replay(), True
            self._replayed = self._replayed or self._with_own_cache(result, step, lambda each: each)
        return False

    def end(self) -> None:
        """The next call may come from another stream, and waits only for ours."""
        if self._lent:
            del self._cache.get_seq_length
        self._wait()
        if self._owner.stream:
            self._owner.stream.wait_stream(torch.cuda.current_stream())

    def _wait(self) -> None:
        if self.is_ahead and self._owner.stream:
            torch.cuda.current_stream().wait_stream(self._owner.stream)
        self.is_ahead = False
