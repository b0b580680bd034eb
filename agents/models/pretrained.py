"""Makes the example call of `hf:NAME_OR_FOLDER`: the model as the options ask for it, on inputs that fit the device."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from hotloop.agents.search.machine import choose_device, free_bytes
from hotloop.agents.search.options import Options
from hotloop.agents.search.result import in_gib
from hotloop.tasks import TaskError
from hotloop.tasks.dims import Dims
from hotloop.tasks.formats.inputs import float_dtype
from hotloop.tools.models.applied import release_memory
from hotloop.tools.models.example import Example
from hotloop.tools.models.pretrained import inputs as examples
from hotloop.tools.models.pretrained.checkpoint import Checkpoint
from hotloop.tools.models.pretrained.inputs import Inputs
from hotloop.tools.models.wall_time import peak_bytes
from hotloop.tools.target import Device

HEADROOM = 3  # times a call's own memory, since the check holds results in float64 and the searches have their copies
SHORTEST = 64  # a default length is halved to fit, down to this


def example_of(
    checkpoint: Checkpoint,
    options: Options,
    specs: Sequence[str] = (),
    dims: Dims = (),
    say: Callable[[str], None] = lambda doing: None,
) -> Example:
    """`checkpoint.find` gives the first. `specs` are those of `--input`. A size in `dims` is drawn at its upper end.

    Whatever the config alone can refuse is refused before the weights are fetched.
    """
    name, device = str(checkpoint), choose_device(options.device)
    kind, config = checkpoint.architecture()
    dtype = _dtype(checkpoint, options, device)
    with torch.random.fork_rng([torch.cuda.current_device()] if device == "cuda" else []):
        torch.manual_seed(options.seed)
        skeleton = checkpoint.build(kind, config, dtype, "meta")
        decodes = skeleton.can_generate() and skeleton.main_input_name == "input_ids"
        if options.decode and (config.is_encoder_decoder or not decodes):
            raise TaskError(f"--decode is for a language model that is only a decoder, and {name} is a {kind.__name__}")
        inputs = examples.asked(name, skeleton, device, specs, {dim.name: dim.size for dim in dims}, options.decode)
        _require_room(name, skeleton, options, device)
        say(f"loading {kind.__name__}")
        if trained := bool(checkpoint.weights):
            model, lacking = checkpoint.load(kind, config, dtype, device)
            notes = [f"The checkpoint lacks {lacking} of the model's tensors, so those are random."] * bool(lacking)
        else:
            model = checkpoint.build(kind, config, dtype, device)
            notes = ["The folder has no weights, so they are random. The kernels serve any weights of these shapes."]
        if options.backward and "use_cache" in examples.parameters_of(model):  # as the Trainer runs it
            inputs = replace(inputs, given={"use_cache": False, **inputs.given})
        lengths = {key: inputs.given[key] for key in examples.GENERATE if key in inputs.given}
        inputs = replace(inputs, given={key: value for key, value in inputs.given.items() if key not in lengths})
        say("making example inputs")
        inputs = _fitted(name, replace(inputs, model=model.eval()), options, device)
    training = options.mode == "train" if options.mode else options.backward
    sizes = inputs.named_sizes
    if unused := sorted(inputs.pinned - {*sizes, "batch"}):
        raise TaskError(f"the inputs of {name} have no size {unused[0]}; they have {', '.join(sizes) or 'none'}")
    served = ["seq"] * options.decode  # a step is the same after any prompt
    if chosen := [f"--input {key}={size}" for key, size in sizes.items() if key not in (*inputs.pinned, *served)]:
        notes.append(
            f"hotloop chose {' '.join(chosen)}. Pass the sizes that you will run, as kernels serve only those."
        )
    kwargs = inputs.kwargs(options.seed)
    if options.decode:
        kwargs |= {"do_sample": False, **lengths}
        kwargs.setdefault("attention_mask", torch.ones_like(kwargs["input_ids"]))
    if options.backward and not {"labels", "start_positions"} & {*kwargs}:
        notes.append("The model gave no loss for any labels, so the backward pass starts from all its outputs.")
    source = _source(checkpoint, model, trained, dtype) + ".cuda()" * (device == "cuda")
    source += ".train()" if training else "" if trained else ".eval()"
    axes = inputs.axes([dim.name for dim in dims])
    return Example(
        name,
        model.train(training),
        (),
        kwargs,
        options.backward,
        options.autocast,
        source=source,
        notes=notes,
        axes=axes,
    )


def _dtype(checkpoint: Checkpoint, options: Options, device: str) -> torch.dtype:
    stated = checkpoint.fields.get("dtype") or checkpoint.fields.get("torch_dtype")
    if options.dtype or options.autocast or not isinstance(stated, str):
        usual = "bfloat16" if device == "cuda" and not options.autocast else "float32"
        return getattr(torch, float_dtype(options.dtype or usual))
    try:
        return getattr(torch, float_dtype(stated))
    except TaskError:
        raise TaskError(f"{checkpoint}: its config has the dtype {stated!r}. Choose one with --dtype") from None


def _weight_bytes(model: torch.nn.Module) -> int:
    return sum(each.nbytes for each in model.parameters())


def _require_room(name: str, skeleton: torch.nn.Module, options: Options, device: Device) -> None:
    weights, free = _weight_bytes(skeleton), free_bytes(device)
    if (needed := weights * (3 if options.backward else 1)) > free:
        gradients = f", or {in_gib(needed)} with the two sets of gradients that the check compares" * options.backward
        advice = ". Try --dtype bf16" * (next(skeleton.parameters()).itemsize > 2 and needed / 2 < free)
        cause = f"its weights take {in_gib(weights)}{gradients}, and {in_gib(free)} are free"
        raise TaskError(f"{name} is too large for the {'GPU' if device == 'cuda' else 'CPU'}: {cause}{advice}")


def _fitted(name: str, inputs: Inputs, options: Options, device: Device) -> Inputs:
    """Halves the sizes that the user did not choose until they fit, by the memory that one row takes."""
    gradients = _weight_bytes(inputs.model) * options.backward
    while True:
        release_memory(device)
        room = free_bytes(device) - 2 * gradients
        try:
            inputs = examples.completed(name, inputs, labels=options.backward)
            row = _row_bytes(Example(name, inputs.model, (), inputs.kwargs(rows=1), options.backward, options.autocast))
        except torch.OutOfMemoryError:
            row = None
        if (row is not None and row * HEADROOM <= room) or "seq" in inputs.pinned or inputs.sizes["seq"] <= SHORTEST:
            break
        inputs = inputs.at(seq=inputs.sizes["seq"] // 2)
    if "batch" not in inputs.pinned and not options.decode:
        fitting = max(1, room // (HEADROOM * (row or room or 1)))
        inputs = inputs.at(
            batch=min(examples.usual_batch(inputs, device, options.backward), 1 << fitting.bit_length() - 1)
        )
    if row is None or row * inputs.sizes["batch"] > room:
        takes = f"about {in_gib(row * inputs.sizes['batch'])}" if row else "more"
        cause = f"{in_gib(max(room, 0))} are free, and a call takes {takes}. Pass a smaller --input batch=N or seq=N"
        raise TaskError(f"{name} is too large for the device at this size of input: {cause}")
    return inputs


def _row_bytes(call: Example) -> int:
    """Of the forward pass, with what it saves. The backward adds the weights' gradients, which do not grow with it."""
    return peak_bytes(lambda: call.forward(call.model, (), dict(call.kwargs)), call.device)


def _source(checkpoint: Checkpoint, model: Any, trained: bool, dtype: torch.dtype) -> str:
    kind, place = f"transformers.{type(model).__name__}", checkpoint.name
    place = place if checkpoint.on_hub else str(Path(os.path.expanduser(place)))
    if trained:
        return f"{kind}.from_pretrained({place!r}, dtype={dtype})"
    return f"{kind}._from_config(transformers.AutoConfig.from_pretrained({place!r}), dtype={dtype})"
