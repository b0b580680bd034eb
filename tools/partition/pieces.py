"""Finds the parts of a model's graph that a kernel may replace, makes each a task, and puts kernels in as ops."""

import itertools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor, fx

from hotloop.tasks import Task, from_live
from hotloop.tasks.dims import Dims
from hotloop.tools.partition import Function, Unfit
from hotloop.tools.partition.effects import Effects
from hotloop.tools.partition.graphs import Piece, example, forward_of, is_whole, operations, piece_of

_kernels: dict[str, tuple[Function, Effects]] = {}


def outermost(graph: fx.GraphModule, wanted: Callable[[Piece], bool]) -> Iterator[tuple[Piece, Effects]]:
    """The whole graph if it is wanted, or else the calls of its submodules, and so on down."""

    def within(nodes: Sequence[fx.Node], depth: int) -> Iterator[tuple[Piece, Effects]]:
        with suppress(Unfit):
            piece = piece_of(graph, nodes)
            if wanted(piece):
                effects = Effects.of(forward_of(piece.source), piece.examples)
                if effects.pure or is_whole(graph, piece):  # Inductor would have to be told of writes and views
                    yield piece, effects
                    return
        for module, group in itertools.groupby(nodes, lambda node: _modules(node)[depth : depth + 1]):
            if module:
                yield from within(list(group), depth + 1)

    return within(operations(graph), 0)


def values_of(graph: fx.GraphModule, inputs: Sequence[object], pieces: Sequence[Piece]) -> dict[str, list[Tensor]]:
    """Each piece's inputs, from a run of the graph that leaves no trace: on copies, with the generators put back."""
    starts = {piece.nodes[0]: piece for piece in pieces}
    found: dict[str, list[Tensor]] = {}

    class Watching(fx.Interpreter):
        def run_node(self, node: fx.Node) -> object:
            if piece := starts.get(node):
                found[piece.key] = [_copy(self.env[source]) for source in piece.inputs]
            return super().run_node(node)

    with torch.random.fork_rng(range(torch.cuda.device_count() * torch.cuda.is_initialized())), torch.no_grad():
        numbers = (each.node.hint if isinstance(each, torch.SymInt) else each for each in inputs)
        Watching(graph).run(*[_copy(each) if isinstance(each, Tensor) else each for each in numbers])
    return found


def splice(graph: fx.GraphModule, found: Sequence[tuple[Piece, Effects]], kernels: Mapping[str, Function]) -> None:
    """Later pieces go first, since their inputs may be an earlier one's outputs."""
    for piece, effects in reversed(found):
        _kernels[piece.key] = (effects.around(kernels[piece.key]), effects)
        with graph.graph.inserting_before(piece.nodes[0]):
            inputs = [graph.graph.call_method("detach", (node,)) for node in piece.inputs]
            call = graph.graph.call_function(torch.ops.hotloop.region.default, (inputs, piece.key))
            for place, old in enumerate(piece.outputs):
                new = graph.graph.call_function(operator.getitem, (call, place))
                new.meta["example_value"] = example(old)
                old.replace_all_uses_with(new)
        for node in reversed(piece.nodes):
            graph.graph.erase_node(node)
    graph.recompile()


@torch.library.custom_op("hotloop::region", mutates_args=(), tags=(torch.Tag.needs_exact_strides,))
def _region(inputs: list[Tensor], key: str) -> list[Tensor]:
    return _kernels[key][0](*inputs)


@_region.register_fake
def _(inputs: list[Tensor], key: str) -> list[Tensor]:
    return [inputs[0].new_empty_strided(each.shape, each.stride, dtype=each.dtype) for each in _kernels[key][1].results]


def _modules(node: fx.Node) -> list[str]:
    return list(node.meta.get("nn_module_stack", ()))


def _copy(tensor: Tensor) -> Tensor:
    """With the same strides, which `clone` keeps only for dense tensors."""
    if tensor.layout != torch.strided:
        return tensor.detach().clone()
    blank = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    return blank.set_(tensor.untyped_storage().clone(), tensor.storage_offset(), tensor.shape, tensor.stride())


def task_name(key: str) -> str:
    return f"region_{key}"


def region_task(
    key: str,
    source: str,
    inputs: Sequence[Tensor],
    folder: Path,
    gradients: Sequence[int] = (),
    autocast: str | None = None,
    homes: Sequence[Path] = (),
    dims: Dims = (),
) -> Task:
    """Its hash leaves the values out, so that memory knows the region in any program, with any weights."""
    forward = forward_of(source)
    computing = Effects.of(forward, inputs, bool(gradients), autocast).computing(forward)
    examples = [x.detach().requires_grad_(place in gradients) for place, x in enumerate(inputs)]
    task = from_live(computing, examples, folder, dims=dims, backward=bool(gradients), autocast=autocast, homes=homes)
    return task.model_copy(update={"name": task_name(key), "data_hash": key})
