"""With `decode`, the example is a call of `generate`. Its one-token step is searched, and the whole is raced."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from transformers import CompileConfig

from hotloop.tasks import TaskError
from hotloop.tasks.errors import blame
from hotloop.tools.judge.accuracy.rule import errors
from hotloop.tools.models.applied import install_plan, twin_of
from hotloop.tools.models.decoding.generating import generator_in
from hotloop.tools.models.decoding.step import Step, cache_in, objection
from hotloop.tools.models.example import Example
from hotloop.tools.partition import Function
from hotloop.tools.replay.recording import Decode, Plan

LEAST_LENGTH = {"cuda": 2048, "cpu": 512}  # of the fixed cache
MOST_LENGTH = 1 << 24
RACED_TOKENS = {"cuda": 128, "cpu": 24}
SAME_WITHIN = {2: 0.1, 4: 1e-3, 8: 1e-3}  # relative RMS of the logits under the two caches, by the bytes of a weight
_NO_TOKEN = 1 << 30
_NOT_RACED = ("max_length", "min_length", "min_new_tokens", "stopping_criteria", "return_dict_in_generate", "streamer")


class Generation:
    """Of an example whose arguments are those of `generate`."""

    def __init__(self, call: Example) -> None:
        if (model := generator_in(call.model)) is None or model.config.is_encoder_decoder:
            raise TaskError(f"{call.name} is not a decoder with transformers' `generate`, so leave out `decode`")
        if model.training:
            raise TaskError(f"{call.name} is in training mode; call its eval() before decoding")
        self._model: Any = model
        wanted = call.kwargs.get("max_new_tokens") or RACED_TOKENS[call.device]
        self.tokens = max(min(wanted, RACED_TOKENS[call.device]), 8)
        # Each entrant would end elsewhere. `min_new_tokens` would add work at each token that a usual call has not.
        lengths = {"max_new_tokens": self.tokens, "eos_token_id": _NO_TOKEN}
        kwargs = {name: each for name, each in call.kwargs.items() if name not in _NOT_RACED}
        self.raced = replace(call, model=model, kwargs=kwargs | lengths)
        first = self._first_step()
        most = getattr(model.config, "max_position_embeddings", None) or MOST_LENGTH
        if why := objection(first, most):
            raise TaskError(f"{call.name} cannot decode from a fixed cache: {why}")
        used = (cache := cache_in(first)).get_seq_length()
        least = max(used + max(wanted, self.tokens), call.kwargs.get("max_length") or 0, LEAST_LENGTH[call.device])
        length = min(1 << (least - 1).bit_length(), most, MOST_LENGTH)
        step = Step(first, length)
        step.take(cache)
        step.load(first, used)
        self.step = replace(self.raced, args=(), kwargs=step.arguments())
        self.decode = Decode(architecture=type(model).__name__, batch=len(step.mask), length=length)
        self._compare(replace(self.step, kwargs=first))

    def _first_step(self) -> Mapping[str, Any]:
        call, calls = self.raced, list[Mapping[str, Any]]()

        class Found(BaseException):
            pass

        def note(model: Any, args: Any, kwargs: Mapping[str, Any]) -> None:
            calls.append(kwargs)
            if len(calls) == 2:
                raise Found

        with call.model.register_forward_pre_hook(note, with_kwargs=True), call.fresh() as (args, kwargs):
            try:
                with blame(f"{call.name}: the example call of generate"):
                    call.forward(self.eager(), args, kwargs)
            except Found:
                return calls[-1]
        raise TaskError(f"{call.name}: the example call of generate ends before its second token")

    def _compare(self, growing: Example) -> None:
        with blame(f"{growing.name}: its step with a fixed cache"):
            ours, own = (next(iter(each.results().values())) for each in (self.step, growing))
        allowed = SAME_WITHIN.get(2 if growing.autocast else self._model.dtype.itemsize, SAME_WITHIN[2])
        if not errors(ours, own).total_rms <= allowed * errors(own, None).total_rms:
            raise TaskError(f"{growing.name} cannot decode from a fixed cache: it gives other logits with one")

    def changes_text(self, plan: Plan) -> bool:
        """Only asked on a CPU, which has too little to gain to be worth a near tie that goes the other way."""
        texts = []
        for generate in (self.eager(), install_plan(twin_of(self._model), plan).generate):
            with self.raced.fresh() as (args, kwargs):
                texts.append(self.raced.forward(generate, args, kwargs))
        return not texts[0].equal(texts[1])

    def eager(self) -> Function:
        return twin_of(self._model).generate

    def compiled(self) -> Function:
        """A static cache under mode="reduce-overhead", which transformers sets up itself. It would make a new cache
        for each call, and so record its graph again."""
        twin, settings, caches = twin_of(self._model), CompileConfig(), list[Any]()
        settings._compile_all_devices = True

        def one_cache(*args: Any, **kwargs: Any) -> Any:
            caches.append(caches.pop() if caches else type(twin)._prepare_static_cache(twin, *args, **kwargs))
            caches[0].reset()
            return caches[0]

        twin._prepare_static_cache = one_cache
        return partial(twin.generate, cache_implementation="static", compile_config=settings)
