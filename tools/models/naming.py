"""Names a region for its user: where in the model it is, and its main ops, as in `layers.*.mlp: 3 linear, silu`."""

from collections import Counter
from collections.abc import Mapping, Sequence

from torch import Tensor, fx

from hotloop.tools.partition.cuts import Nodes, is_heavy, name_of
from hotloop.tools.partition.graphs import example

MOST_OPS = 4
_SHORTER = {"scaled_dot_product_attention": "attention", "multi_head_attention_forward": "attention"}
_MOVES = ("to", "float", "type", "type_as", "contiguous", "clone", "reshape", "getitem", "tensor", "detach")
_ARITHMETIC = ("add", "sub", "rsub", "mul", "div", "truediv", "neg", "pow", "mean", "sum", "cat")


def region_name(copies: Sequence[Nodes], paths: Mapping[int, str]) -> str:
    """`copies` are the places that run it, and `paths` has each module's path, by its id."""
    return ": ".join(filter(None, [_place([_module(nodes, paths) for nodes in copies]), _ops(copies[0])]))


def call_name(node: fx.Node, paths: Mapping[int, str]) -> str:
    """For a call that no region holds. All layers share it."""
    path = ".".join("*" if part.isdecimal() else part for part in _module([node], paths))
    return path or node.meta["site"][0]


def _module(nodes: Nodes, paths: Mapping[int, str]) -> list[str]:
    """The innermost one that holds half of the heavy ops, and more than one of several. Without any, the last op's."""
    called = [node for node in nodes if "modules" in node.meta]
    chosen = [*filter(is_heavy, called)] or [node for node in called if not _is_view(node)][-1:] or called[-1:]
    held = Counter(paths[each] for node in chosen for each in dict.fromkeys(node.meta["modules"]) if each in paths)
    enough = [path.split(".") for path, count in held.items() if count >= max(min(2, len(chosen)), len(chosen) / 2)]
    return max(enough, key=len, default=[""])


def _place(paths: Sequence[list[str]]) -> str:
    alike = [path for path in paths if len(path) == len(paths[0])]
    parts = []
    for column in zip(*alike, strict=True):
        names = [*dict.fromkeys(column)]
        numbered = all(map(str.isdecimal, names))
        parts.append(names[0] if len(names) == 1 else "*" if numbered or len(names) > 3 else f"{{{','.join(names)}}}")
    return ".".join(parts) + " and elsewhere" * (len(alike) < len(paths))


def _ops(nodes: Nodes) -> str:
    """In their order. Views are left out, and copies and plain arithmetic only fill what room is left."""
    working = [node for node in nodes if not _is_view(node)] or nodes
    counts, heavy = Counter(map(_op, working)), {_op(node) for node in working if is_heavy(node)}
    ranked = sorted(counts, key=lambda op: (op not in heavy, op in _MOVES, op in _ARITHMETIC))
    shown = [op for op in ranked[:MOST_OPS] if op not in _MOVES] or ranked[:1]
    return ", ".join(f"{counts[op]} {op}" if op in heavy and counts[op] > 1 else op for op in counts if op in shown)


def _op(node: fx.Node) -> str:
    name = name_of(node)
    name = name[3:] if name.startswith("__i") and name[3:-2] in _ARITHMETIC else name
    return _SHORTER.get(name, name.strip("_"))


def _is_view(node: fx.Node) -> bool:
    def storages(each: fx.Node) -> set[int]:
        values = example(each) if isinstance(example(each), tuple) else [example(each)]
        return {value.untyped_storage()._cdata for value in values if isinstance(value, Tensor)}

    return not node.meta.get("writes") and any(storages(node) <= storages(each) for each in node.all_input_nodes)
