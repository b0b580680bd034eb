"""A graph of torch.compile's: gives it the meta of a tape, finds its pieces, and puts kernels in as ops."""

import itertools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.utils._pytree import tree_leaves

from hotloop.tasks.arguments import tensors_in
from hotloop.tasks.gradients import forward_mode
from hotloop.tools.partition import Function, Unfit, cuts
from hotloop.tools.partition.calls import Context, context_of
from hotloop.tools.partition.effects import Effects, effects_of, laid_out
from hotloop.tools.partition.graphs import Piece, check_node, example, is_plain, region_of

_SET_GRAD = torch._C._set_grad_enabled
_ENTER_AUTOCAST, _EXIT_AUTOCAST = torch.amp.autocast_mode._enter_autocast, torch.amp.autocast_mode._exit_autocast
_SWITCHES = (_SET_GRAD, _ENTER_AUTOCAST, _EXIT_AUTOCAST, torch._C._log_api_usage_once)
_ASSIGNMENTS = ("setitem", "iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow", "iand", "ior", "ixor")

Found = tuple[Piece, Effects]


def operations(graph: fx.GraphModule) -> list[fx.Node]:
    nodes = (node for node in graph.graph.nodes if node.op not in ("placeholder", "output"))
    return [node for node in nodes if node.target not in _SWITCHES]


def annotate(graph: fx.GraphModule, inputs: Sequence[Any], device: str) -> None:
    """Call it from a backend, where the modes are those of the graph's start."""
    for node, value in zip(graph.graph.find_nodes(op="placeholder"), inputs, strict=True):
        node.meta["weight"] = isinstance(value, nn.Parameter)
    start = context = context_of(device)
    outer: list[Any] = []  # the dtypes of the autocasts around this one
    obstacle = ""
    for node in (node for node in graph.graph.nodes if node.op not in ("placeholder", "output")):
        if node.target in _SWITCHES:
            node.meta["why"] = ""
            if node.target is _EXIT_AUTOCAST:
                context = context._replace(autocast=outer.pop() if outer else None)
            else:
                outer += [context.autocast] * (node.target is _ENTER_AUTOCAST)
                context = _switched(context, node, device)
            continue
        obstacle = obstacle or _obstacle(node)
        source = node.all_input_nodes[:1]
        if not (node.target is operator.getitem and source and isinstance(example(source[0]), tuple | list)):
            node.meta["context"] = context
        try:
            check_node(node)
            if not all(map(is_plain, _read_by(node))):
                raise Unfit("it takes something other than dense tensors of fixed shapes")
            node.meta["writes"] = [each.untyped_storage() for each in _written_by(node)]
        except Unfit as unfit:
            node.meta["why"] = str(unfit)
    if obstacle := obstacle or "it switches gradients or autocast for good" * (context != start):
        for node in operations(graph):
            node.meta["why"] = obstacle


def _switched(context: Context, node: fx.Node, device: str) -> Context:
    if node.target is _SET_GRAD:
        return context._replace(gradients=bool(node.args[0]))
    if node.target is not _ENTER_AUTOCAST or node.args[0] != device:
        return context
    given: list[Any] = [*node.args, *(None, None, True)[len(node.args) :]]
    dtype, enabled = given[1:3]
    return context._replace(autocast=(dtype or torch.get_autocast_dtype(device)) if enabled else None)


def _obstacle(node: fx.Node) -> str:
    """What makes the meta of other nodes untrue: a switch that is not followed here, or a change of shape in place."""
    name = cuts.name_of(node)
    if node.op == "call_function" and example(node) is None and not tensors_in(_read_by(node)):
        return f"it calls {name}"
    if name.endswith("_") and name != "requires_grad_" and (packet := getattr(torch.ops.aten, name, None)):
        overloads = (getattr(packet, each) for each in packet.overloads())
        return f"{name} changes a shape in place" * any(torch.Tag.inplace_view in each.tags for each in overloads)
    return ""


def _read_by(node: fx.Node) -> list[Any]:
    return [leaf for leaf in tree_leaves([*map(example, node.all_input_nodes)]) if leaf is not None]


def _written_by(node: fx.Node) -> list[Tensor]:
    """By its name. This only decides where a cut goes: Effects finds what a piece really writes."""
    name = cuts.name_of(node)
    in_place = name in _ASSIGNMENTS or node.kwargs.get("inplace") or (name.endswith("_") and not name.endswith("__"))
    return _read_by(node)[:1] if in_place else []


def piece_of(nodes: Sequence[fx.Node]) -> Piece:
    """Of consecutive operations, with all that later ones use as its outputs."""
    if why := next((node.meta["why"] for node in nodes if "why" in node.meta), "it is empty" * (not nodes)):
        raise Unfit(why)
    calls = [node for node in nodes if "context" in node.meta]
    trains = any(
        node.meta["context"].gradients and node.target != "detach" and any(x.requires_grad for x in _read_by(node))
        for node in calls
    )
    contexts = {node.meta["context"]._replace(gradients=trains and node.meta["context"].gradients) for node in calls}
    if len(contexts) != 1:
        raise Unfit("it switches gradients or autocast")
    inside = set(nodes)
    return region_of(nodes, [node for node in nodes if not inside.issuperset(node.users)], contexts.pop())


def is_whole(graph: fx.GraphModule, piece: Piece) -> bool:
    return len(piece.nodes) == len(operations(graph))


def module_calls(graph: fx.GraphModule, wanted: Callable[[Piece], bool]) -> Iterator[Found]:
    """The whole graph if it is wanted, or else the calls of its submodules, and so on down."""

    def within(nodes: Sequence[fx.Node], depth: int) -> Iterator[Found]:
        with suppress(Unfit):
            if wanted(piece := piece_of(nodes)):
                yield _checked(graph, piece)
                return
        for module, group in itertools.groupby(nodes, lambda node: _modules(node)[depth : depth + 1]):
            if module:
                yield from within(list(group), depth + 1)

    return within(operations(graph), 0)


def regions(graph: fx.GraphModule, taken: Sequence[Piece], wanted: Callable[[Piece], bool]) -> Iterator[Found]:
    """What is left of the graph, cut as a tape is."""
    for node in (node for piece in taken for node in piece.nodes):
        node.meta["why"] = ""
    for piece in cuts.partition(graph.graph).pieces:
        with suppress(Unfit):
            if wanted(piece := piece_of(piece.nodes) if is_whole(graph, piece) else piece):
                yield _checked(graph, piece)


def _checked(graph: fx.GraphModule, piece: Piece) -> Found:
    effects, storages = effects_of(piece), [*map(cuts.storage_of, piece.inputs)]
    if not is_whole(graph, piece):
        if any(storages.count(storages[place]) > 1 for place in effects.written):
            raise Unfit("an input that it writes shares memory with another")
        _views_to_keep(piece, effects)
    return piece, effects


def _views_to_keep(piece: Piece, effects: Effects) -> set[fx.Node]:
    """The piece's nodes that later ones need, beside its kernel's results."""
    inside, new = set(piece.nodes), _new_outputs(piece, effects)
    kept = {node for node in piece.nodes if not inside.issuperset(node.users)}.difference(new)
    given = {*map(cuts.storage_of, (*piece.inputs, *new))}
    for node in reversed(piece.nodes):
        if node in kept:
            if not given.issuperset(x.untyped_storage()._cdata for x in tensors_in(example(node))):
                raise Unfit("later code needs a tensor from inside it")
            sources = [source] if (source := _same_as(node)) else node.all_input_nodes
            kept.update(inside.intersection(sources).difference(new))
    return kept


def _new_outputs(piece: Piece, effects: Effects) -> list[fx.Node]:
    return [node for node, result in zip(piece.outputs, effects.results, strict=True) if result.view_of is None]


def _same_as(node: fx.Node) -> fx.Node | None:
    """The argument that a call gives back, as one that works in place does."""

    def facts(each: fx.Node) -> Any:
        x = example(each)
        return is_plain(x) and (cuts.storage_of(each), x.shape, x.stride(), x.storage_offset(), x.dtype)

    if node.target == "detach" or not facts(node):
        return None
    return next((source for source in node.all_input_nodes if facts(source) == facts(node)), None)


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


def in_place_of(graph: fx.GraphModule, piece: Piece, run: Function) -> Function:
    """What a backend returns for a graph that is one piece."""
    given = [*graph.graph.find_nodes(op="placeholder")]
    taken = [given.index(node) for node in piece.inputs]
    results: Any = graph.graph.output_node().args[0]
    returned = [[*given, *piece.outputs].index(node) for node in results]
    trains, device, dtype = bool(piece.gradients), piece.device, getattr(torch, piece.autocast or "", None)

    def call(*arguments: Any) -> tuple[Any, ...]:
        is_cast = torch.is_autocast_enabled(device) or dtype is not None
        with torch.set_grad_enabled(trains), torch.autocast(device, dtype, bool(dtype)) if is_cast else nullcontext():
            values = (*arguments, *run(*[arguments[place] for place in taken]))
        return tuple(values[place] for place in returned)

    return call


def as_ops(piece: Piece, drop_in: nn.Module) -> fx.Graph:
    """An exported kernel is one op under a tracer, with a backward if it needs one."""
    blanks = [torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device) for x in piece.examples]
    inputs = tuple(x.requires_grad_(place in piece.gradients) for place, x in enumerate(blanks))
    with forward_mode(bool(piece.gradients), piece.autocast, piece.device):
        return torch.export.export(drop_in, inputs, strict=False).graph


def splice(graph: fx.GraphModule, found: Sequence[Found], kernels: Mapping[str, fx.Graph]) -> None:
    """Later pieces go first, since their inputs may be an earlier one's outputs."""
    position = {node: place for place, node in enumerate(graph.graph.nodes)}
    for piece, effects in sorted(found, key=lambda each: -position[each[0].nodes[0]]):
        kept, kernel = _views_to_keep(piece, effects), kernels[piece.key]
        with graph.graph.inserting_before(piece.nodes[0]):
            tracked = (*piece.gradients, *effects.written)
            inputs = [
                x if at in tracked else graph.graph.call_method("detach", (x,)) for at, x in enumerate(piece.inputs)
            ]
            results: Any = graph.graph.graph_copy(
                kernel, dict(zip(kernel.find_nodes(op="placeholder"), inputs, strict=True))
            )
            for old, new in zip(_new_outputs(piece, effects), results, strict=False):
                if (like := example(old)).stride() != new.meta["val"].stride():
                    new = graph.graph.call_function(laid_out, (new, tuple(like.shape), like.stride()))
                new.meta["example_value"] = like
                old.replace_all_uses_with(new)
        for node in reversed(piece.nodes):
            if source := node in kept and _same_as(node):
                node.replace_all_uses_with(source)
            if source or node not in kept:
                graph.graph.erase_node(node)
    graph.recompile()


def _modules(node: fx.Node) -> list[str]:
    return list(node.meta.get("nn_module_stack", ()))


def _copy(tensor: Tensor) -> Tensor:
    """With the same strides, which `clone` keeps only for dense tensors."""
    if tensor.layout != torch.strided:
        return tensor.detach().clone()
    blank = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    return blank.set_(tensor.untyped_storage().clone(), tensor.storage_offset(), tensor.shape, tensor.stride())
