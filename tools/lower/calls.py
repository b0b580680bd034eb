"""Writes an op that stays with PyTorch as a call, and gives it its arguments in memory."""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves

from hotloop.tasks.arguments import tensors_in
from hotloop.tasks.capture.program import arithmetic
from hotloop.tools.ir.call import ASSUMPTION, DEVICE, Call, Code, Operand, as_strided
from hotloop.tools.ir.expr import Load, Op, Var
from hotloop.tools.ir.index import is_index, linear, offset
from hotloop.tools.ir.nest import ANY, TORCH_DTYPES, Buffer, Nest
from hotloop.tools.ir.text import size_operand
from hotloop.tools.lower.builder import Builder, Value, stem_of, varies
from hotloop.tools.lower.carried import Carried, for_torch
from hotloop.tools.lower.export import Untraceable
from hotloop.tools.lower.layouts import is_dense, is_fixed, overlaps, storage_of

# What these give depends on how their argument lies in memory. So may what an op from outside ATen gives.
_READ_LAYOUT = ("aten.as_strided", "aten.view.dtype", "aten.view_copy.dtype", "aten.view_as_complex")
_OFFSET_PLACE = {"as_strided": 3, "as_strided_copy": 3, "as_strided_scatter": 4}
# The same values from any layout, and in memory: a kernel would not see the flag that conjugates or negates a view.
_SAME_VALUES = {
    **dict.fromkeys(("aten.view.default", "aten._unsafe_view.default"), "aten.reshape.default"),
    **{"aten._conj.default": "aten.conj_physical.default", "aten._neg_view.default": "aten.neg.default"},
}


@dataclass(frozen=True)
class Opaque:
    """What no kernel can take: a number that is computed on the host, or a tensor of unknown size."""

    code: Operand
    from_data: bool = True  # or from sizes alone


class Calls:
    def __init__(self, b: Builder, values: dict[Node, Any], buffer_of: Callable[[Any], Buffer]) -> None:
        """`buffer_of` raises Untraceable for an example that no buffer describes."""
        self.b, self.values, self._buffer_of = b, values, buffer_of
        self.results: set[str] = set()
        self.views: set[str] = set()  # those that may share memory with an argument
        self.overwritten: set[str] = set()  # the inputs that the program changes at its end
        self.below_autograd = False  # a trace there has private ops, which trust their callers to lay arguments out
        self._locals = itertools.count()

    def call(self, node: Node) -> Any:
        """The result, or a list of them."""
        name, example = op_name(node.target), node.meta.get("val")
        shared = _may_alias(node)
        private = self.below_autograd and name.startswith("aten._") and name not in _SAME_VALUES
        in_layout = private or name.startswith(_READ_LAYOUT) or not name.startswith(("aten.", "prims."))

        def tensor(source: Node) -> Operand:
            return self._as_in_eager(source, shared) if in_layout else self._anyhow(source, shared)

        arguments, keywords = self._arguments(node, tensor)
        if (place := _OFFSET_PLACE.get(name.split(".")[1], len(node.args))) < len(node.args):
            first = node.all_input_nodes[0].meta["val"].storage_offset()
            if node.args[place] is not None and isinstance(first, int):
                moved = "{}.storage_offset() + {}" + f" - {first}" * bool(first)
                arguments[place] = Code(moved, (arguments[0], arguments[place]))
        call = Call(("_",), _SAME_VALUES.get(name, name), tuple(arguments), keywords)
        if not isinstance(example, tuple | list):
            target = "_" if example is None else self._declare(node, example, shared)
            self.b.steps.append(replace(call, targets=(target,)))
            return self._read(target)
        if len(example) == 1:  # the comma that unpacks a single item has no place in a call's printed form
            listed = self.b.declare(f"{stem_of(node)}_list", Buffer.dense(ANY, ()))
            self.b.steps.append(replace(call, targets=(listed,)))
            call = Call(("_",), "aten.alias.default", (Code("{}[0]", (listed,)),))
        wanted = {user.args[1] for user in node.users}
        targets = [self._declare(node, part, shared) if at in wanted else "_" for at, part in enumerate(example)]
        if wanted or not example:
            self.b.steps.append(replace(call, targets=tuple(targets) or ("_",)))
        return [*map(self._read, targets)]

    def in_place(self, node: Node) -> Value | None:
        """A write to a view of an argument, as the op that changes it. None if strides cannot describe the view."""
        x: Value = self.values[node.all_input_nodes[0]]
        view = x.buffer or self._strided_view(x)
        if not (view and x.readable) or node.all_input_nodes[0] in tree_leaves(node.args[1:]):
            return None

        def tensor(source: Node) -> Operand:
            return view if source is node.all_input_nodes[0] else self._anyhow(source, shared=True)

        arguments, keywords = self._arguments(node, tensor)
        changing = "{}.{}_.{}".format(*op_name(node.target).split("."))
        self.b.steps.append(Call((self.b.element(x).loads[-1].name,), changing, tuple(arguments), keywords))
        return x

    def number(self, node: Node) -> Opaque:
        """Arithmetic on the host."""

        def operand(arg: Any) -> Operand:
            found = self._operand(arg, self._anyhow)
            return Code("({})", (found,)) if isinstance(arg, Node) and isinstance(self.values[arg], Op) else found

        return Opaque(_arithmetic(node, [*map(operand, node.args)]))

    def assume(self, condition: Node) -> None:
        self.b.steps.append(Call(("_",), ASSUMPTION, (self._operand(condition, self._anyhow),)))

    def emit(self, stem: str, buffer: Buffer, op: str, *arguments: Operand, **keywords: Operand) -> Value:
        name = self.b.declare(stem, buffer)
        self.b.steps.append(Call((name,), op, arguments, keywords))
        return self.b.read(name)

    def copy(self, value: Value, stem: str, buffer: Buffer) -> str:
        """The name of a new tensor with this layout."""
        if 0 in buffer.shape:
            shape, dtype = _layout(value)
            return str(self.emit(stem, buffer, "aten.empty.memory_format", shape, dtype=dtype, device=DEVICE).buffer)
        if isinstance(value, Carried):
            name = for_torch(self.b, value, stem, dense := Buffer.dense(value.dtype, value.shape))
            return name if buffer == dense else self.copy(self.b.read(name), stem, buffer)
        if not value.readable:
            op = "aten.clone.default" if buffer.contiguous else "aten.alias.default"  # a change of strides copies
            return str(self.emit(stem, buffer, op, str(value.buffer)).buffer)
        name = self.b.declare(stem, buffer)
        self.b.write(name, value)
        return name

    def _declare(self, node: Node, example: Any, shared: bool) -> str:
        try:
            found = self._buffer_of(example)
            buffer = Buffer.dense(found.dtype, found.actual_shape)
        except Untraceable:
            buffer = Buffer.dense(ANY, ())
        name = self.b.declare(stem_of(node), buffer)
        self.results.add(name)
        if shared:
            self.views.add(name)
        return name

    def _read(self, name: str) -> Value | Opaque | None:
        return None if name == "_" else Opaque(name) if self.b.buffers[name].dtype == ANY else self.b.read(name)

    def _arguments(self, node: Node, tensor: Callable[[Node], Operand]) -> tuple[list[Operand], dict[str, Operand]]:
        keywords = {key: self._operand(arg, tensor) for key, arg in node.kwargs.items()}
        return [self._operand(arg, tensor) for arg in node.args], keywords

    def _operand(self, arg: Any, tensor: Callable[[Node], Operand]) -> Operand:
        if isinstance(arg, list | tuple):
            return tuple(self._operand(item, tensor) for item in arg)
        if isinstance(arg, dict):
            pairs = [Code("{}: {}", (_literal(key), self._operand(item, tensor))) for key, item in arg.items()]
            return Code("{{{}}}", (_commas(pairs),))
        if not isinstance(arg, Node):
            return _literal(arg)
        if arg.op == "get_attr":
            return self._lambda(operator.attrgetter(str(arg.target))(arg.graph.owning_module))
        if arg not in self.values or isinstance(self.values[arg], Value):
            return tensor(arg)
        if isinstance(value := self.values[arg], Opaque):
            return value.code
        return size_operand(value) if isinstance(arg.meta["val"], torch.SymInt | int) else self.number(arg).code

    def _lambda(self, module: GraphModule) -> Code:
        """A branch of `torch.cond`, the body of a loop, or a function of attention's scores."""
        names = {node: Code(f"_{next(self._locals)}") for node in module.graph.nodes}
        steps: list[Operand] = []
        for node in module.graph.nodes:
            if node.op == "call_function" and not getattr(node.target, "__name__", "").startswith("_assert_tensor"):
                arguments, keywords = self._arguments(node, names.__getitem__)
                arguments += [Code(f"{key}={{}}", (operand,)) for key, operand in keywords.items()]
                if isinstance(node.target, torch._ops.OperatorBase):
                    value = Code("{}({})", (_literal(node.target), _commas(arguments)))
                else:
                    value = _arithmetic(node, arguments)
                steps.append(Code("{} := {}", (names[node], value)))
        (results,) = module.graph.output_node().args
        returned = self._operand(results, names.__getitem__)
        returned = Code("(*{},)", (returned,)) if isinstance(results, tuple | list) else returned
        parameters = _commas([names[node] for node in module.graph.find_nodes(op="placeholder")])
        return Code("lambda {}: {}[-1]", (parameters, (*steps, returned)))

    def _anyhow(self, node: Node, shared: bool = False) -> Operand:
        """In whichever layout costs least. A result that may be a view must not see its argument change."""
        value: Value = self.values[node]
        if 0 in value.shape:
            return Code("torch.empty({}, dtype={}, device=device)", _layout(value))
        changes = shared and any(load.name in self.overwritten for load in self.b.element(value).loads)
        if not changes and (stored := value.buffer or self._strided_view(value)):
            return stored
        name = self.copy(value, stem_of(node), Buffer.dense(value.dtype, value.shape))
        self.values[node] = self.b.read(name)
        return name

    def _as_in_eager(self, node: Node, shared: bool) -> Operand:
        """With eager's strides, and with all of the tensor that it is a view of around it."""
        example, root = node.meta["val"], node
        while _is_plain_view(root):
            root = root.all_input_nodes[0]
        if not is_fixed(example) or not isinstance(self.values[root], Value):
            root = node
        value, whole = self.values[root], root.meta["val"]
        buffer = self._buffer_of(whole)
        name = value.buffer
        if 0 in value.shape:
            return self._anyhow(node)
        if not name or self.b.buffers[name] != buffer or (shared and name in self.overwritten):
            if overlaps(whole) or (buffer.varying and not is_dense(whole)):
                buffer, root, value = Buffer.dense(value.dtype, self.values[node].shape), node, self.values[node]
            name = self.copy(value, stem_of(root), buffer)
        if root is node:
            return name
        start = example.storage_offset() - whole.storage_offset()
        return as_strided(name, example.shape, example.stride(), start)

    def _strided_view(self, value: Value) -> Code | str | None:
        """A value that is a view of a stored tensor, so that a call can take it without a copy."""
        index, loops = self.b.axes(value.shape)
        load, extents = value.at(index), Nest(loops, ()).extents
        if not isinstance(load, Load) or self.b.buffers[load.name].dtype != value.dtype:
            return None
        if varies(value.shape) or self.b.buffers[load.name].varying:
            return None
        if (load.index, self.b.buffers[load.name].shape) == (index, value.shape):
            return load.name
        position = offset(load, self.b.buffers[load.name].strides, extents)
        form = linear(position, extents) if is_index(position) else None
        if form is None or not all(isinstance(atom, Var) and stride > 0 for atom, stride in form.terms.items()):
            return None
        strides = [form.terms.get(axis, 0) if isinstance(axis, Var) else 1 for axis in index]
        return as_strided(load.name, value.shape, strides, form.constant)


def op_name(target: Any) -> str:
    """Its path under torch.ops."""
    if isinstance(target, torch._ops.HigherOrderOperator):
        return f"higher_order.{target.name()}"
    if not isinstance(target, torch._ops.OpOverload):
        raise Untraceable(f"{getattr(target, '__name__', target)} is not an op of torch's")
    return str(target)


def _arithmetic(node: Node, operands: list[Operand]) -> Code:
    holes = [
        str(x) if isinstance(x, int | float) and x < 0 and math.isfinite(x) else f"{{{place}}}"
        for place, x in enumerate(operands)
    ]
    template = "{0}[{1}]" if node.target is operator.getitem else arithmetic(node.target, holes)
    if not template:
        raise Untraceable(f"a number is computed by {getattr(node.target, '__name__', node.target)}")
    return Code(template, tuple(operands))


def _literal(value: Any) -> Operand:
    if isinstance(value, torch.device):
        return DEVICE
    if isinstance(value, torch._ops.OperatorBase):
        return Code(f"torch.ops.{op_name(value)}")
    return value if value is None or isinstance(value, int | float) else Code.verbatim(repr(value))


def _commas(operands: Sequence[Operand]) -> Code:
    return Code(", ".join(["{}"] * len(operands)), tuple(operands))


def _layout(value: Value) -> tuple[Operand, Operand]:
    """Its shape and its dtype."""
    return tuple(map(size_operand, value.shape)), Code(f"torch.{TORCH_DTYPES[value.dtype]}")


def _examples(nodes: list[Node]) -> list[Tensor]:
    return tensors_in([node.meta.get("val") for node in nodes])


def _may_alias(node: Node) -> bool:
    schema = getattr(node.target, "_schema", None)
    if schema is None or any(result.alias_info for result in schema.returns) or "_unsafe_view" in schema.name:
        return True
    return not {*map(storage_of, _examples([node]))}.isdisjoint(map(storage_of, _examples(node.all_input_nodes)))


def _is_plain_view(node: Node) -> bool:
    """Whether it is a view of its first argument, or an item of a list of such, that differs only in its strides."""
    viewed = node.all_input_nodes[0] if node.target is operator.getitem else node
    if not getattr(viewed.target, "is_view", False):
        return False
    kinds = {(x.dtype, x.is_conj(), x.is_neg()) for x in _examples([node, viewed.all_input_nodes[0]])}
    return len(kinds) == 1
