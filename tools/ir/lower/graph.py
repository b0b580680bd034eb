"""Walks an exported graph and lowers each op by its rule. An op without one stays a call to PyTorch."""

import math
import operator
import re
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import is_non_overlapping_and_dense_or_false
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node
from torch.fx.node import map_arg

from hotloop.tools.ir.expr import Expr, Index, Load, Size, Var, lift, op, where
from hotloop.tools.ir.index import flatten, is_index, linear, offset, value_at
from hotloop.tools.ir.lower import scatters  # noqa: F401 (registers its rules)
from hotloop.tools.ir.lower.builder import RULES, Builder, Unsupported, Value, constant, varies
from hotloop.tools.ir.lower.contractions import LIBRARY
from hotloop.tools.ir.lower.export import Argument, Exported, Untraceable
from hotloop.tools.ir.lower.sizes import float_of, size_of
from hotloop.tools.ir.program import FLOATS, TORCH_DTYPES, Buffer, Call, Nest, Program
from hotloop.tools.ir.text import show_argument

LOWERED_OPS = frozenset(RULES)
MAX_CONSTANT_ELEMENTS = 32  # of a tensor that forward builds from literals
MAX_EXPRESSION = 48  # operations; a longer elementwise chain gets a statement of its own, and is fused again later
_DTYPES = {getattr(torch, name): short for short, name in TORCH_DTYPES.items()}
_COMPUTED = (*FLOATS, "i64", "i32", "bool")
_READ = (*_COMPUTED, "i16", "i8", "u8")


@dataclass(frozen=True)
class Lowered:
    program: Program
    arguments: tuple[Argument, ...]
    fallback_ops: tuple[str, ...]
    library_ops: tuple[str, ...]

    @property
    def written(self) -> tuple[Argument, ...]:
        """The arguments that the program changes in place."""
        names = frozenset().union(*(step.writes for step in self.program.steps))
        return tuple(each for each, name in zip(self.arguments, self.program.inputs, strict=True) if name in names)


def lower(exported: Exported, library: bool = False) -> Lowered:
    """With `library`, contractions stay PyTorch calls by choice."""
    return _Lowering(exported, library).run()


def _stem(node: Node) -> str:
    """A short name for what a node computes."""
    if node.target is operator.getitem:
        return _stem(node.all_input_nodes[0])
    return re.sub(r"native_|_legit\w*|olution|scaled_dot_product_|linalg_|_\d+$", "", node.name).strip("_")


def _is_dense(buffer: Buffer) -> bool:
    return is_non_overlapping_and_dense_or_false(torch.empty_strided(buffer.shape, buffer.strides, device="meta"))


class _Lowering:
    def __init__(self, exported: Exported, library: bool) -> None:
        self.exported, self.library = exported, library
        self.b = Builder([dim.name for dim in exported.dims])
        self.symbols: dict[Any, Size] = {}
        self.values: dict[Node, Any] = {}
        self.inputs: dict[str, Argument] = {}
        self.fallback_ops: list[str] = []
        self.library_ops: list[str] = []

    def run(self) -> Lowered:
        graph, signature = self.exported.program.graph, self.exported.program.graph_signature
        self._name_sizes()
        arguments = iter(self.exported.arguments)
        for node, spec in zip(graph.find_nodes(op="placeholder"), signature.input_specs, strict=True):
            if spec.kind == InputKind.USER_INPUT:
                self.values[node] = self._argument(node, next(arguments))
            else:
                self.values[node] = self._constant(self.exported.program.constants.get(spec.target or ""))
        for node in graph.nodes:
            if node.op not in ("placeholder", "output"):
                self.values[node] = self._node(node)

        results = list(zip(graph.output_node().args[0], signature.output_specs, strict=True))
        outputs = [self._output(node) for node, spec in results if spec.kind == OutputKind.USER_OUTPUT]
        # New contents are all computed before any argument is overwritten.
        by_name = {node.name: value for node, value in self.values.items()}
        changed = [(by_name[spec.target], node) for node, spec in results if spec.kind != OutputKind.USER_OUTPUT]
        for old, new in [(old, self.b.store(self.values[node], f"new_{old.buffer}")) for old, node in changed]:
            self.b.write(old.buffer, new)

        program = Program(self.b.buffers, tuple(self.inputs), tuple(outputs), tuple(self.b.steps)).pruned()
        touched = frozenset().union(*(step.reads | step.writes for step in program.steps))
        touched |= {name for name, _ in program.sizes.values()}
        program = replace(program, inputs=tuple(name for name in self.inputs if name in touched)).pruned()
        used = tuple(self.inputs[name] for name in program.inputs)
        return Lowered(program, used, tuple(dict.fromkeys(self.fallback_ops)), tuple(dict.fromkeys(self.library_ops)))

    def _name_sizes(self) -> None:
        program = self.exported.program
        nodes = [node for node in program.graph.nodes if node.name in program.graph_signature.user_inputs]
        examples = {argument: node.meta["val"] for argument, node in zip(self.exported.arguments, nodes, strict=True)}
        for dim in self.exported.dims:
            for place, axis in dim.axes:
                self.symbols[examples[Argument("input", place)].shape[axis].node.expr] = Size(dim.name, dim.high)

    def _buffer(self, example: Any) -> Buffer:
        if not isinstance(example, Tensor) or example.layout != torch.strided:
            raise Untraceable(f"an op gives a {type(example).__name__} where a dense tensor is needed")
        shape = [size_of(size, self.symbols) for size in example.shape]
        smallest = {f"size({dim.name})": dim.low for dim in self.exported.dims}
        if not all(value_at(lift(size), smallest) > 0 for size in shape):
            raise Untraceable("a tensor is empty")
        if example.dtype not in _DTYPES:
            raise Untraceable(f"{example.dtype} is not supported")
        dense = Buffer.dense(_DTYPES[example.dtype], shape)
        strides = tuple(getattr(getattr(step, "node", None), "hint", step) for step in example.stride())
        like = torch.empty_strided(dense.shape, strides, device="meta")
        return dense if like.is_contiguous() else replace(dense, strides=strides)

    def _argument(self, node: Node, argument: Argument) -> Value | None:
        mutated = self.exported.program.graph_signature.user_inputs_to_mutate.values()
        sized = argument.kind == "input" and any(argument.key == at for dim in self.exported.dims for at, _ in dim.axes)
        if not node.users and node.name not in mutated and not sized:
            return None
        buffer = self._buffer(node.meta["val"])
        if buffer.varying and not _is_dense(buffer):
            raise Untraceable("an input with a varying size must be dense: no gaps, and no element seen twice")
        stem = (
            f"x{argument.key or ''}" if argument.kind == "input" else re.sub(r"\W", "_", str(argument.key), flags=re.A)
        )
        name = self.b.declare(stem if stem[0].isalpha() else f"p{stem}", buffer)
        self.inputs[name] = argument
        return self.b.read(name)

    def _constant(self, tensor: Any) -> Value:
        if not isinstance(tensor, Tensor) or tensor.numel() > MAX_CONSTANT_ELEMENTS:
            raise Untraceable(
                f"forward uses a tensor of over {MAX_CONSTANT_ELEMENTS} elements that is neither an argument nor part "
                "of the module; register it as a buffer"
            )
        buffer = self._buffer(tensor)
        numbers = [constant(number, buffer.dtype) for number in tensor.flatten().tolist()]

        def element(index: Index) -> Expr:
            chosen = numbers[0]
            for place, number in enumerate(numbers[1:], 1):
                chosen = where(op("eq", flatten(index, buffer.shape), place), number, chosen)
            return chosen

        return Value(buffer.dtype, buffer.shape, element)

    def _node(self, node: Node) -> Any:
        example = node.meta.get("val")
        if isinstance(example, torch.SymInt | torch.SymBool) or type(example) in (int, bool):
            return None if isinstance(example, torch.SymBool) else size_of(example, self.symbols)
        if isinstance(example, torch.SymFloat):
            return float_of(example, self.symbols)
        if node.target is operator.getitem:
            value = self.values[node.all_input_nodes[0]][node.args[1]]
        elif not isinstance(node.target, torch._ops.OpOverload):
            raise Untraceable(f"{getattr(node.target, '__name__', node.target)} is not an ATen op")
        elif node.target.__name__.startswith("_assert") or example is None:
            return None
        else:
            value = self._op(node, node.target)
        if isinstance(value, Value):
            size = self.b.element(value).size
            if size > MAX_EXPRESSION or (len(node.users) > 1 and (size > 2 or self._joins(value))):
                return self.b.store(value, _stem(node))
        return value

    def _joins(self, value: Value) -> bool:
        """Whether it combines whole tensors, as a residual sum does, so that each user would read them all again."""
        elements = Buffer.dense(value.dtype, value.shape).numel
        whole = {load.name for load in self.b.element(value).loads if self.b.buffers[load.name].numel >= elements}
        return len(whole) > 1 and not whole <= self.inputs.keys()

    def _op(self, node: Node, target: torch._ops.OpOverload) -> Any:
        b, example = self.b, node.meta["val"]
        first = self._buffer(
            example if isinstance(example, Tensor) or not isinstance(example, tuple | list) else example[0]
        )
        b.name, b.dtype, b.shape = _stem(node), first.dtype, first.actual_shape
        name = target.__name__.partition(".")[0]
        if self.library and name in LIBRARY:
            self.library_ops.append(str(target))
            return self._call(node, target)
        steps = len(b.steps)
        try:
            return self._by_rule(node, target, RULES.get(target.__name__) or RULES.get(name))
        except (Unsupported, TypeError) as refusal:
            if isinstance(refusal, TypeError) and not self.symbols:
                raise
            del b.steps[steps:]
            self.fallback_ops.append(str(target))
            return self._call(node, target)

    def _by_rule(self, node: Node, target: torch._ops.OpOverload, rule: Any) -> Any:
        operands = [self.values[source] for source in node.all_input_nodes]
        operands = [value for value in operands if isinstance(value, Value)]
        known = self.b.dtype in _COMPUTED and all(value.dtype in _READ for value in operands)
        if not (rule and known and target.namespace == "aten"):
            raise Unsupported
        declared = target._schema.arguments[len(node.args) :]
        args = (*node.args, *(node.kwargs.get(each.name, each.default_value) for each in declared))
        result = rule(self.b, *map_arg(args, self.values.__getitem__))
        parts = result if isinstance(result, tuple | list) else [result]
        wanted = [user.args[1] for user in node.users if user.target is operator.getitem] or [0]
        for place in wanted:
            assert isinstance(place, int)
            if place >= len(parts) or parts[place] is None:
                raise Unsupported
            self.b.element(parts[place])  # a rule may refuse only once it is asked for an element
        return result

    def _call(self, node: Node, target: torch._ops.OpOverload) -> Any:
        example = node.meta["val"]
        single = isinstance(example, Tensor)
        wanted = {0} if single else {user.args[1] for user in node.users}
        arguments = [*map(self._python, node.args), *(f"{key}={self._python(arg)}" for key, arg in node.kwargs.items())]
        names = []
        for place, part in enumerate([example] if single else example):
            buffer = self._buffer(part) if place in wanted else None
            names.append(
                self.b.declare(self.b.name, Buffer.dense(buffer.dtype, buffer.actual_shape)) if buffer else "_"
            )
        # The trailing comma of a one-item unpacking has no place in the printed form, so a list of one is not taken.
        if len(names) == 1 and not single:
            raise Untraceable(f"{target} gives a list of one tensor")
        self.b.steps.append(Call(tuple(names), str(target), ", ".join(arguments)))
        values = [None if name == "_" else self.b.read(name) for name in names]
        return values[0] if single else values

    def _python(self, arg: Any) -> str:
        if isinstance(arg, Node):
            value = self.values[arg]
            if not isinstance(value, Value):
                if isinstance(arg.meta["val"], torch.SymFloat):
                    raise Untraceable(
                        "a float that is computed from a varying size goes to an op that stays in PyTorch"
                    )
                return show_argument(value)
            if not (text := value.buffer or self._strided_view(value)):
                self.values[arg] = self.b.store(value, _stem(arg))
            return text or self.values[arg].buffer
        if isinstance(arg, list | tuple):
            return f"[{', '.join(map(self._python, arg))}]"
        if isinstance(arg, torch.device):
            return "device"
        return f"float('{arg}')" if isinstance(arg, float) and not math.isfinite(arg) else repr(arg)

    def _strided_view(self, value: Value) -> str | None:
        """Python for a value that is a view of a stored tensor, so that a call can take it without a copy."""
        index, loops = self.b.axes(value.shape)
        load, extents = value.at(index), Nest(loops, ()).extents
        if not isinstance(load, Load) or self.b.buffers[load.name].dtype != value.dtype:
            return None
        if varies(value.shape) or self.b.buffers[load.name].varying:
            return None
        position = offset(load, self.b.buffers[load.name].strides, extents)
        form = linear(position, extents) if is_index(position) else None
        if form is None or not all(isinstance(atom, Var) and stride > 0 for atom, stride in form.terms.items()):
            return None
        strides = [form.terms.get(axis, 0) if isinstance(axis, Var) else 1 for axis in index]
        start = f", {load.name}.storage_offset() + {form.constant}" if form.constant else ""
        return f"{load.name}.as_strided({list(value.shape)}, {strides}{start})"

    def _output(self, node: Node) -> str:
        value, example = self.values[node], node.meta["val"]
        buffer = self._buffer(example)
        if not _is_dense(buffer):
            buffer = Buffer.dense(buffer.dtype, buffer.actual_shape)
        if value.buffer and value.buffer not in self.inputs and self.b.buffers[value.buffer] == buffer:
            return str(value.buffer)
        if buffer.dtype not in _READ:
            raise Untraceable(f"kernels do not compute in {example.dtype}")
        name = self.b.declare("y", buffer)
        self.b.write(name, value)
        return name
