"""Captures a module as a functional graph of ATen ops."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal, cast

import sympy
import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode, is_fake
from torch.export._remove_effect_tokens_pass import _remove_effect_tokens
from torch.export.graph_signature import OutputKind
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._sympy.printers import PythonPrinter

from hotloop.tasks import TaskError, results
from hotloop.tasks.capture import tracing
from hotloop.tasks.capture.program import attribute
from hotloop.tasks.dims import Dim, dynamic_shapes
from hotloop.tasks.execute import loose_tensors, named_state
from hotloop.tasks.flex import unfused
from hotloop.tools.lower import dropout, flex, joint, loops, recurrent_layers
from hotloop.tools.lower.decompose import decomposed
from hotloop.tools.lower.experts import ExpertLoops, LongLoop
from hotloop.tools.lower.layouts import Aliases, in_same_order, is_other_layout, layout_of
from hotloop.tools.lower.lists import OneByOne


class Untraceable(Exception):
    """The compiler cannot take this module. The message says why."""


class NeedsTensors(Untraceable):
    """It was given meta tensors, and with real ones it may be traced."""


class _NoGpuAutocast(TorchFunctionMode):
    """Meta tensors are traced as the CPU's, on which a GPU's autocast would do nothing."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.is_autocast_enabled("cuda"):
            raise NeedsTensors("forward switches autocast on")
        return func(*args, **(kwargs or {}))


@dataclass(frozen=True)
class Argument:
    """Where one argument of the generated `run` comes from."""

    kind: Literal["input", "state", "seed"]
    key: int | str  # position among forward's flattened arguments, or the dotted name of a tensor of the module


SEED = Argument("seed", "")  # of dropout and sampling: an int64 scalar, which is drawn for each call


@dataclass(frozen=True)
class Backward:
    """What the generated `run_backward` takes and gives."""

    outputs: tuple[int, ...]  # those that take a cotangent, in the order of the cotangents
    # Each is a place among the cotangents and then the results. An argument that no output depends on has none.
    gradients: Mapping[Argument, int]
    unrelated: frozenset[tuple[int, Argument]] = frozenset()  # an output, and one of those that it does not depend on


@dataclass(frozen=True)
class Exported:
    program: torch.export.ExportedProgram
    arguments: tuple[Argument, ...]  # one for each input of the graph that is not a constant
    returns: str
    dims: tuple[Dim, ...] = ()  # those that vary
    leaves: tuple[int | None, ...] = ()  # for each leaf of the result, the output that it is, if it is one
    strides: Mapping[int, tuple[int, ...]] = field(default_factory=dict)  # by output, where the trace is not eager's
    backward: Backward | None = None  # with one, the cotangents and gradients follow the graph's outputs
    autocast: bool = False

    def with_strides(self, eager: Sequence[tuple[int, ...]]) -> "Exported":
        """Given those of each leaf. A fake tensor's strides are torch's guess, and a library may choose others."""
        specs = zip(self.program.graph.output_node().args[0], self.program.graph_signature.output_specs, strict=True)
        examples = [node.meta["val"] for node, spec in specs if spec.kind == OutputKind.USER_OUTPUT]
        found = {at: real for at, real in zip(self.leaves, eager, strict=False) if at is not None}
        if any(dim.size < dim.high for dim in self.dims):
            found = {at: in_same_order(examples[at], real) for at, real in found.items()}
        other = {at: real for at, real in found.items() if is_other_layout(examples[at], real)}
        return replace(self, strides=other) if other else self


def export(
    module: nn.Module,
    inputs: Sequence[Any],
    keep: frozenset[str],
    dims: Sequence[Dim] = (),
    gradients: Sequence[int | str] = (),
    autocast: tuple[str, torch.dtype] | None = None,
    wide_scores: bool = False,
    samples: bool = False,
    roll: bool = True,
) -> Exported:
    """Decomposes all ops but those named in `keep`. `gradients` are keys of arguments, and `autocast` has a device.
    With `roll`, long loops become scans where they can."""
    leaves, structure = pytree.tree_flatten(tuple(inputs))
    state = named_state(module) | loose_tensors(module)
    tensors = {Argument("input", place): leaf for place, leaf in enumerate(leaves) if isinstance(leaf, Tensor)}
    tensors |= {Argument("state", name): tensor for name, tensor in state.items()}
    if has_seed := bool(gradients or (samples and tensors)):
        tensors[SEED] = torch.empty((), dtype=torch.int64, device=next(iter(tensors.values())).device)
    described: list[Any] = []
    experts = ExpertLoops(training=bool(gradients))

    def run(runner: loops.Runner, *flat: Tensor) -> tuple[Any, dict[Argument, Tensor], Any]:
        given = dict(zip(tensors, flat, strict=True))
        args = [given.get(Argument("input", place), leaf) for place, leaf in enumerate(leaves)]
        named = {name: given[Argument("state", name)] for name in state}
        layouts = {argument: layout_of(tensor) for argument, tensor in given.items()}
        with (
            OneByOne(),
            nullcontext() if gradients else recurrent_layers.AsOneStep(),
            _NoGpuAutocast() if real is None else nullcontext(),
            torch.autocast(*autocast) if autocast else nullcontext(),
            dropout.Traced(given.pop(SEED), wide_scores) if has_seed else nullcontext(),
        ):
            call = partial(torch.func.functional_call, module, named, pytree.tree_unflatten(args, structure))
            result, traced = experts.run(runner if any(map(is_fake, flat)) else loops.as_it_is, call)
        for argument, tensor in given.items():
            if layout_of(tensor) != layouts[argument]:
                raise Untraceable(f"forward changes the shape or strides of {argument.kind} {argument.key}")
            if named.get(str(argument.key), tensor) is not tensor:
                raise Untraceable(f"forward assigns to {argument.key}; update it in place, as copy_ does")
        return result, given, traced

    def forward(runner: loops.Runner, *flat: Tensor) -> tuple[Tensor, ...]:
        code, outputs, places = _describe(*run(runner, *flat))
        described.append((code, places))
        return tuple(outputs)

    def record(runner: loops.Runner, values: Any = None) -> tuple[joint.Joint | None, torch.export.ExportedProgram]:
        class Functional(nn.Module):
            def forward(self, *flat: Tensor) -> tuple[Tensor, ...]:
                return forward(runner, *flat)

        with _attributes_kept(module):
            both = joint.record(partial(forward, runner), fakes, wanted, sized) if gradients else None
            program = both.exported(fakes, shapes) if both else tracing.export(Functional(), fakes, shapes, values)
        program.example_inputs = None  # or torch writes guards, in time that grows as the square of their number
        with unfused(flex.attention):
            program = _remove_effect_tokens(decomposed(program, keep))
        recurrent_layers.put_back(program.graph)
        return both, program

    def as_written() -> tuple[joint.Joint | None, torch.export.ExportedProgram]:
        final, following = (tracing.NeedsValues, Untraceable, LongLoop), partial(record, values=real)
        return loops.rolled(following, final) if roll and not varying else following(loops.as_it_is)

    with FakeTensorMode(allow_non_fake_inputs=True):
        fakes = tuple(_stand_in(tensor) for tensor in tensors.values())
    varying = {Argument("input", place): symbols for place, symbols in dynamic_shapes(dims).items()}
    shapes = (tuple(map(varying.get, tensors)),) if varying else None
    real = None if any(x.is_meta for x in tensors.values()) else tuple(tensors.values())
    dims = tuple(dim for dim in dims if dim.low < dim.high)
    wanted = [place for place, argument in enumerate(tensors) if argument.key in gradients]
    sized = [{axis: dim for dim in dims for at, axis in dim.axes if at == argument.key} for argument in tensors]
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            both, program = experts.trace(as_written, record, run, fakes)
    except tracing.NeedsValues as error:
        raise (Untraceable if real or varying else NeedsTensors)(str(error)) from error
    except Untraceable:
        raise
    except (TaskError, LongLoop) as error:
        raise Untraceable(str(error)) from error
    except Exception as error:  # tracing runs the user's code, which may raise anything
        if varying and "Constraints violated" in str(error):
            names = " or ".join(dim.name for dim in dims)
            advice = "do not branch on it, and write x.shape[0] for len(x) and n ** 0.5 for math.sqrt(n)"
            raise Untraceable(f"the code does not take the same path for every {names}: {advice}") from error
        has_meta_table = real is None and "device" in str(error)  # a constant that was built on the meta device
        kind = NeedsTensors if has_meta_table else Untraceable
        raise kind(f"torch.export failed: {(str(error).strip() or repr(error)).splitlines()[0]}") from error
    returns, places = described[-1]
    arguments = tuple(tensors)
    backward = None
    if both:
        unrelated = frozenset((output, arguments[key]) for output, key in both.unrelated)
        backward = Backward(both.outputs, {arguments[key]: at for key, at in both.gradients.items()}, unrelated)
    return Exported(program, arguments, returns, dims, places, backward=backward, autocast=bool(autocast))


@contextmanager
def _attributes_kept(module: nn.Module) -> Iterator[None]:
    """A forward may be traced several times, and none must find what another has left on the module."""
    owners = [vars(part) for part in module.modules()]
    holders: list[Any] = [*owners, *(x for each in owners for x in each.values() if type(x) in (list, dict))]
    before = [each.copy() for each in holders]
    try:
        yield
    finally:
        for holder, content in zip(holders, before, strict=True):
            if isinstance(holder, list):
                holder[:] = content
                continue
            holder.update(content)
            for key in holder.keys() - content.keys():
                del holder[key]


def _stand_in(tensor: Tensor) -> Tensor:
    device = "cpu" if tensor.is_meta else tensor.device
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)


def _describe(
    result: Any, given: Mapping[Argument, Tensor], traced: Callable[[Tensor], Tensor]
) -> tuple[str, list[Tensor], tuple[int | None, ...]]:
    """Python that makes the result again, the tensors that it needs as `out`, and which of them each leaf is."""
    named = {
        f"values[{argument.key}]" if argument.kind == "input" else attribute(str(argument.key).split(".")): tensor
        for argument, tensor in given.items()
    }
    sizes = {
        size.node.expr: sympy.Symbol(f"{code}.shape[{axis}]", integer=True, positive=True)
        for code, tensor in named.items()
        for axis, size in enumerate(cast(Any, tensor.shape))
        if isinstance(size, torch.SymInt)
    }

    def number(value: Any) -> str:
        if not hasattr(value, "node"):
            return repr(value)
        if isinstance(value, torch.SymInt) and value.node.expr.free_symbols <= sizes.keys():
            return PythonPrinter().doprint(value.node.expr.xreplace(sizes))
        dtype = {torch.SymInt: torch.int64, torch.SymFloat: torch.float64}.get(type(value), torch.bool)
        return f"{aliases.output(torch.scalar_tensor(value, dtype=dtype))}.item()"

    leaves = [traced(leaf) if isinstance(leaf, Tensor) else leaf for leaf in results.leaves(result)]
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    if given and {x.device.type for x in tensors} - {x.device.type for x in given.values()}:
        raise Untraceable("forward returns a tensor on another device than its arguments")
    aliases = Aliases(named, tensors, number)
    code = results.spell(result, lambda tensor: aliases.spell(traced(tensor)), number)
    return code, aliases.outputs, tuple(map(aliases.place, leaves))
