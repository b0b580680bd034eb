"""Example inputs for any transformers model. Its signature says which it takes, and its config their shapes. Where
that leaves a choice, the model is asked: the first inputs that it runs on are taken, and the first labels with a loss.
"""

import inspect
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hotloop.tasks import TaskError
from hotloop.tasks.errors import blame
from hotloop.tasks.formats.inputs import parse_inputs

SIZES = ("batch", "seq", "samples", "frames")
TOKENS, IMAGES, CLIPS = 8192, 64, 8  # in a batch on a GPU
LENGTHS = {
    "cuda": {"seq": 2048, "samples": 160_000, "frames": 1000},
    "cpu": {"seq": 128, "samples": 16_000, "frames": 100},
}
POSITIONS = ("max_position_embeddings", "max_target_positions", "n_positions")
PROMPT = 32  # tokens, for decoding
GENERATE = ("max_new_tokens", "max_length")  # the arguments of `generate` that size its cache
IMAGE_SIDE = 224  # for a config without one


class Drawn(NamedTuple):
    """A tensor of random values."""

    shape: tuple[int | str, ...]  # a size may be one of SIZES
    below: int | None = None  # for integers
    shares: bool = False  # floats from 0 to 1


@dataclass(frozen=True)
class Inputs:
    model: Any
    sizes: Mapping[str, int]
    pinned: frozenset[str]  # the sizes that the user chose
    given: Mapping[str, Any]  # the user's own arguments
    drawn: Mapping[str, Drawn] = field(default_factory=dict)

    def at(self, **sizes: int) -> "Inputs":
        return replace(self, sizes={**self.sizes, **sizes})

    @property
    def named_sizes(self) -> dict[str, int]:
        used = {size for each in self.drawn.values() for size in each.shape}
        return {name: size for name, size in self.sizes.items() if name in used}

    def axes(self, sizes: Collection[str]) -> dict[str, dict[int, str]]:
        """Where each argument has one of those sizes. Nothing if the user gave a tensor, whose axes have no names."""
        if any(isinstance(each, Tensor) for each in self.given.values()):
            return {}
        places = {name: enumerate(each.shape) for name, each in self.drawn.items()}
        return {name: {at: str(size) for at, size in shape if size in sizes} for name, shape in places.items()}

    def kwargs(self, seed: int = 0, rows: int | None = None) -> dict[str, Any]:
        """With `rows`, only that many of the batch."""
        generator, batch = torch.Generator().manual_seed(seed), self.sizes["batch"]
        found = {name: self._draw(name, rows or batch, generator) for name in self.drawn if name not in self.given}
        for name, value in self.given.items():
            found[name] = value[:rows] if isinstance(value, Tensor) and value.shape[:1] == (batch,) else value
        order = [*parameters_of(self.model), *found]
        return {name: self._placed(found[name]) for name in sorted(found, key=order.index)}

    def _draw(self, name: str, rows: int, generator: torch.Generator) -> Tensor:
        drawn, sizes = self.drawn[name], {**self.sizes, "batch": rows}
        shape = [sizes[size] if isinstance(size, str) else size for size in drawn.shape]
        if drawn.below is None:
            return (torch.rand if drawn.shares else torch.randn)(shape, generator=generator)
        values = torch.randint(drawn.below, shape, generator=generator)
        if len(shape) > 1:  # as a tokenizer's rows, which some heads rely on: no padding, and one end mark
            marks = [_setting(self.model.config, f"{kind}_token_id") for kind in ("eos", "pad")]
            plain = min({0, 1, 2} - set(marks))
            for mark in (each for each in marks if each is not None and plain < drawn.below):
                values[values == mark] = plain
            if name == "input_ids" and marks[0] in range(drawn.below) and not self.model.can_generate():
                values[..., -1] = marks[0]
        return values

    def _placed(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        return value.to(self.model.device, self.model.dtype if value.is_floating_point() else None)


def parameters_of(model: Any) -> dict[str, inspect.Parameter]:
    found = inspect.signature(model.forward).parameters
    return {name: each for name, each in found.items() if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)}


def asked(name: str, model: Any, device: str, specs: Sequence[str], dims: Mapping[str, int], decode: bool) -> Inputs:
    """What `--input` and `--dim` ask for, and default lengths. The model may be on the meta device."""
    if unknown := [each for each in dims if each not in SIZES]:
        raise TaskError(f"--dim {unknown[0]}: the sizes of a model's example are {', '.join(SIZES)}")
    expressions, sizes, given = parse_inputs(specs, dims), dict(dims), {}
    for key, expression in expressions.items():
        if key not in (*SIZES, *parameters_of(model), *GENERATE * decode):
            raise TaskError(f"--input {key}: {name} takes {', '.join(parameters_of(model))}; or set batch or seq")
        with blame(f"--input {key}"):
            value = eval(expression, {"torch": torch, **dims})  # parse_inputs wrote it
        if key not in SIZES:
            given[key] = value
        elif type(value) is not int or value < 1 or key in dims:
            raise TaskError(f"--input {key}: " + ("--dim sets it" if key in dims else "give a positive whole number"))
        else:
            sizes[key] = value
    for key, value in ((key, value) for key, value in given.items() if isinstance(value, Tensor)):
        _follow(key, value, _shapes(model).get(key, []), sizes)
    limit = _setting(model.config, *POSITIONS)
    lengths = LENGTHS[device] | ({"seq": PROMPT} if decode else {})
    if limit and limit > 0:  # some models keep a few positions for themselves
        lengths["seq"] = min(lengths["seq"], 1 << limit.bit_length() - 1)
    return Inputs(model, {"batch": 1, **lengths, **sizes}, frozenset(sizes), given)


def _follow(key: str, value: Tensor, shapes: Sequence[Drawn], sizes: dict[str, int]) -> None:
    """The other inputs take their sizes from one that the user gave."""
    for drawn in [each for each in shapes if len(each.shape) == value.ndim][:1]:
        if drawn.below and (value.is_floating_point() or value.min() < 0 or value.max() >= drawn.below):
            raise TaskError(f"--input {key}: this model takes integers in 0..{drawn.below}")
        for size, extent in zip(drawn.shape, value.shape, strict=True):
            if isinstance(size, str) and sizes.setdefault(size, extent) != extent and size == "batch":
                raise TaskError(f"--input {key} has a batch of {extent}, and another flag says {sizes[size]}")


def completed(name: str, inputs: Inputs, labels: bool) -> Inputs:
    """With all that the model needs, and with labels if it has a loss for any that can be drawn."""
    failures: list[Exception] = []
    for drawn in _choices(name, inputs):
        try:
            output = _tried(trial := replace(inputs, drawn=drawn))
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            failures.append(error.with_traceback(None))
            continue
        for targets in _labels(trial, output) if labels else ():
            with suppress(RuntimeError, ValueError, TypeError, IndexError, NotImplementedError):
                loss = getattr(_tried(labelled := replace(trial, drawn=drawn | targets)), "loss", None)
                if loss is not None and loss.numel() == 1 and loss.isfinite():
                    return labelled
        return trial
    limit, first = _setting(inputs.model.config, *POSITIONS) or 0, next(_choices(name, inputs))
    too_long = 0 < limit <= inputs.sizes["seq"] and "seq" in inputs.pinned
    advice = f"Its config has {limit} positions" if too_long else "Describe its inputs with --input"
    cause = f"{type(failures[0]).__name__}: {str(failures[0]).strip().partition(chr(10))[0]}"
    raise TaskError(f"{name} does not run on {', '.join({**first, **inputs.given})}: {cause.rstrip('.')}. {advice}")


def usual_batch(inputs: Inputs, device: str, backward: bool) -> int:
    """One that keeps a GPU busy. A batch norm cannot train on a single row."""
    if device == "cpu" and not backward:
        return 1
    try:
        _tried(inputs, rows=2)
    except (ValueError, torch.OutOfMemoryError):  # as from a classifier whose config has no padding token
        return 1
    if device == "cpu":
        return 2
    shapes = [each.shape for each in inputs.drawn.values()]
    if all(shape[-1] in ("seq", "batch") for shape in shapes):
        return max(1, TOKENS // inputs.sizes["seq"])
    return IMAGES if len(shapes[0]) == 4 and "seq" not in inputs.named_sizes else CLIPS


def _tried(inputs: Inputs, rows: int = 1) -> Any:
    with torch.no_grad():
        output = inputs.model(**inputs.kwargs(rows=rows))
    if inputs.model.device.type == "cuda":
        torch.cuda.synchronize()
    return output


def _choices(name: str, inputs: Inputs) -> Iterator[dict[str, Drawn]]:
    """First with only what the model says that it needs, then with its other kinds of input too."""
    model, shapes = inputs.model, _shapes(inputs.model)
    parameters, main = parameters_of(model), model.main_input_name
    known = [each for each in parameters if each in shapes and each != "inputs_embeds"]
    needed = (
        [each for each in ([main] if isinstance(main, str) else main) if each in parameters]
        or known[:1]
        or [*parameters][:1]
    )
    needed = [] if "inputs_embeds" in inputs.given else needed
    needed += [key for key, each in parameters.items() if each.default is each.empty]
    needed += ["decoder_input_ids"] * ("decoder_input_ids" in parameters)
    needed += [*inputs.given]
    if missing := [each for each in needed if each not in shapes and each not in inputs.given]:
        advice = f"Describe them, as in --input '{missing[0]}=f32[8,64]'"
        raise TaskError(f"hotloop cannot guess the inputs of {name}. {advice}")
    least = tuple(each for each in dict.fromkeys(needed) if each in shapes)
    for names in dict.fromkeys([least, tuple(dict.fromkeys([*least, *known]))]):
        for choice in itertools.product(*(shapes[each][: 1 if each in inputs.given else None] for each in names)):
            yield dict(zip(names, choice, strict=True))


def _shapes(model: Any) -> dict[str, list[Drawn]]:
    """By the names that all of transformers uses, the likeliest first."""
    config = model.config
    vocabulary = _setting(config, "vocab_size") or 256
    target = _setting(getattr(config, "decoder", config), "decoder_vocab_size", "vocab_size") or vocabulary
    side = _setting(config, "image_size", kinds=(int, list, tuple)) or IMAGE_SIDE
    image = (_setting(config, "num_channels") or 3, *((side, side) if isinstance(side, int) else side))
    clip = Drawn(("batch", _setting(config, "num_frames", "frames_per_clip") or 8, *image))
    bins = _setting(config, "num_mel_bins", "input_feat_per_channel", "feature_projection_input_dim") or 80
    positions, frames = _setting(config, "max_source_positions"), _setting(config, "max_length") or "frames"
    return {
        "input_ids": [Drawn(("batch", "seq"), vocabulary), Drawn(("batch", 2, "seq"), vocabulary)],
        "decoder_input_ids": [Drawn(("batch", "seq"), target)],
        "inputs_embeds": [Drawn(("batch", "seq", _setting(config, "hidden_size") or 1))],
        "pixel_values": [Drawn(("batch", *image)), clip],
        "pixel_values_videos": [clip],
        "input_values": [Drawn(("batch", *rest)) for rest in (["samples"], [frames, bins], [1, "samples"])],
        "input_features": [
            Drawn(("batch", bins, 2 * positions if positions else "frames")),
            Drawn(("batch", "frames", bins)),
        ],
    }


def _labels(inputs: Inputs, output: Any) -> Iterator[dict[str, Drawn]]:
    parameters, logits = parameters_of(inputs.model), getattr(output, "logits", None)
    if getattr(output, "loss", None) is not None:
        return
    if "start_positions" in parameters:
        yield dict.fromkeys(("start_positions", "end_positions"), Drawn(("batch",), inputs.sizes["seq"]))
    if "labels" not in parameters or not isinstance(logits, Tensor) or logits.ndim < 2:
        return
    *middle, classes = logits.shape[1:]
    of_text = "seq" in inputs.named_sizes
    problem = getattr(inputs.model.config, "problem_type", None)
    if not middle and (classes == 1 or problem in ("regression", "multi_label_classification")):
        yield {"labels": Drawn(("batch", classes), shares=True)}
    if len(middle) == 2 and not of_text:  # a class for each pixel
        yield {"labels": Drawn(("batch", *logits.shape[2:]), middle[0])}
    if len(middle) == 1 and not of_text:  # a transcript, which must be shorter than its sound
        yield {"labels": Drawn(("batch", max(1, middle[0] // 4)), classes)}
    yield {"labels": Drawn(("batch", *("seq" if of_text and x == inputs.sizes["seq"] else x for x in middle)), classes)}


def _setting(config: Any, *names: str, kinds: tuple[type, ...] = (int,)) -> Any:
    """The first that the config has, or one of its parts: text first, since it has the vocabulary."""
    parts = sorted(getattr(config, "sub_configs", ()), key=lambda part: part not in ("text_config", "decoder"))
    configs = [config, *(getattr(config, part, None) for part in parts)]
    for each, name in itertools.product(configs, names):
        with suppress(AttributeError, NotImplementedError):
            if isinstance(value := getattr(each, name), kinds):
                return value
    return None
