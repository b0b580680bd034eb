"""Walks an exported graph and lowers each op by its rule. An op without one stays a call to PyTorch."""

import operator
import re
from collections.abc import Container
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import make_channels_last_strides_for
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves

from hotloop.tasks.capture.program import MAX_CONSTANT_ELEMENTS, tensor_literal
from hotloop.tasks.capture.tracing import OTHER_PATH
from hotloop.tools.ir.call import CONVOLUTION, CONVOLUTION_BACKWARD, COTANGENTS, Call, Code
from hotloop.tools.ir.expr import Expr, Index, Op, Size, lift, op, where
from hotloop.tools.ir.index import flatten, magnitude, value_at
from hotloop.tools.ir.nest import ANY, Buffer, Nest
from hotloop.tools.ir.passes import saved
from hotloop.tools.ir.program import Program, Step
from hotloop.tools.lower import bags, bits, complex_numbers, gradients, ordering, quantised, window_gradients  # noqa: F401 (their rules register themselves)
from hotloop.tools.lower.builder import (
    COMPUTED,
    DTYPES,
    RULES,
    SMALL_INTEGERS,
    Builder,
    ForLibrary,
    Unsupported,
    Value,
    constant,
    stem_of,
)
from hotloop.tools.lower.calls import Calls, Opaque, op_name
from hotloop.tools.lower.carried import CARRIERS, Carried, each_value, opened, stored
from hotloop.tools.lower.contractions import LIBRARY, RECURRENT, is_selected
from hotloop.tools.lower.dropout import DROPOUT, SEEDED_OPS
from hotloop.tools.lower.exact import exact_nodes
from hotloop.tools.lower.export import SEED, Argument, Exported, NeedsTensors, Untraceable
from hotloop.tools.lower.in_place import InPlaceWrites, Overwritten
from hotloop.tools.lower.layouts import hint, is_dense, overlaps
from hotloop.tools.lower.recurrences import sums_states
from hotloop.tools.lower.scatters import SCATTERING
from hotloop.tools.lower.sizes import float_of, size_of

_BADLY_DECOMPOSED = ("linspace", "logspace", "polar", "complex")  # torch's forms round otherwise, or write in parts
_RAISING = ("inverse", "linalg_inv", "linalg_cholesky", "linalg_solve", "linalg_lu_factor")  # 2.11 drops their checks
LOWERED_OPS = frozenset({*RULES, *RECURRENT, *_BADLY_DECOMPOSED, *_RAISING})  # tracing keeps these whole
MAX_INLINE_ELEMENTS = 32  # of a constant that becomes an expression; a call makes a larger one
MAX_CHOICES = 8  # writes to parts of a tensor that are one expression; later ones are done in place
_PART_WRITES = (torch.ops.aten.slice_scatter.default, torch.ops.aten.select_scatter.default)
MAX_EXPRESSION = 48  # operations; a longer elementwise chain gets a statement of its own, and is fused again later


@dataclass(frozen=True)
class Lowered:
    program: Program
    arguments: tuple[Argument, ...]
    fallback_ops: tuple[str, ...]
    library_ops: tuple[str, ...]
    in_place: bool = False  # whether it writes a part of an argument where that lies
    revised: bool = False  # whether `older` would give another program

    @property
    def written(self) -> tuple[Argument, ...]:
        """The arguments that the program changes in place."""
        names = frozenset().union(*(step.writes for step in self.program.steps))
        return tuple(each for each, name in zip(self.arguments, self.program.inputs, strict=True) if name in names)


def lower(exported: Exported, library: bool = False, in_place: bool = True, older: bool = False) -> Lowered:
    """With `library`, contractions stay PyTorch calls by choice. `in_place` is for writes to parts of arguments.
    `older` makes the tensors that earlier versions made."""
    try:
        return _Lowering(exported, library, older).run(in_place and not exported.backward)
    except Overwritten:
        return _Lowering(exported, library, older).run(in_place=False)


def _strided(buffer: Buffer, strides: tuple[Any, ...]) -> Buffer:
    if None in strides or torch.empty_strided(buffer.shape, strides, device="meta").is_contiguous():
        return Buffer.dense(buffer.dtype, buffer.actual_shape)
    return replace(buffer, strides=strides)


def _is_channels_last(example: Tensor) -> bool:
    channels, *pixels = (hint(stride) or 0 for stride in example.stride()[1:])
    return example.ndim in (4, 5) and channels == 1 < pixels[-1]


def _stem(argument: Argument) -> str:
    if argument == SEED:
        return "seed"
    stem = f"x{argument.key or ''}" if argument.kind == "input" else re.sub(r"\W", "_", str(argument.key), flags=re.A)
    return stem if stem[0].isalpha() else f"p{stem}"


class _Lowering:
    def __init__(self, exported: Exported, library: bool, older: bool) -> None:
        self.exported = exported
        self.b = Builder([dim.name for dim in exported.dims], library, older)
        self.symbols: dict[Any, Size] = {}
        self.values: dict[Node, Any] = {}
        self.calls = Calls(self.b, self.values, self._buffer)
        self.calls.below_autograd = bool(exported.backward)
        self.writes = InPlaceWrites(self.b, exported.program.graph, self.values)
        self.exact = exact_nodes(exported.program.graph)
        self.mutated = set(exported.program.graph_signature.user_inputs_to_mutate.values())
        self.runs: dict[Node, int] = {}  # for a write to a part, how many others come just before it
        self.inputs: dict[str, Argument] = {}
        self.fallback_ops: list[tuple[str, Step]] = []  # each with its call, which no result may turn out to need
        names = set(exported.program.graph_signature.user_inputs)
        examples = [node.meta["val"] for node in exported.program.graph.nodes if node.name in names]
        self.examples = dict(zip(exported.arguments, examples, strict=True))

    def run(self, in_place: bool) -> Lowered:
        graph, signature = self.exported.program.graph, self.exported.program.graph_signature
        self._name_sizes()
        arguments = iter(self.exported.arguments)
        for node, spec in zip(graph.find_nodes(op="placeholder"), signature.input_specs, strict=True):
            if spec.kind == InputKind.USER_INPUT:
                self.values[node] = self._argument(node, next(arguments))
            else:
                self.values[node] = self._constant(self.exported.program.constants.get(spec.target or ""))
        results = list(zip(graph.output_node().args[0], signature.output_specs, strict=True))
        given = {node.name: value.buffer for node, value in self.values.items() if value}
        changed = [(given.get(spec.target, ""), node) for node, spec in results if spec.kind != OutputKind.USER_OUTPUT]
        if not self.inputs.keys() >= {name for name, _ in changed}:
            raise Untraceable("forward changes a tensor that is neither an argument nor part of the module")
        self.calls.overwritten = {name for name, _ in changed}
        finals = dict(changed) if in_place else {}
        for node, value in self.values.items():
            if value and value.buffer in finals and not overlaps(node.meta["val"]):
                self.writes.follow(node, finals[value.buffer])
        as_bits = graph.find_nodes(op="call_function", target=torch.ops.aten.view.dtype)
        flags = any(self.b.buffers[name].dtype == "bool" for name, _ in changed)
        if flags and any(node.args[1] == torch.bool for node in as_bits):  # no copy keeps a bool that holds 2
            raise Untraceable("forward writes to a bool tensor through a view of another dtype")
        returned = [node for node, spec in results if spec.kind == OutputKind.USER_OUTPUT]
        outputs = self._passes(
            returned, [(name, node) for name, node in changed if 0 not in self.b.buffers[name].shape]
        )

        program = Program(self.b.buffers, tuple(self.inputs), tuple(outputs), tuple(self.b.steps)).pruned()
        if any(program.buffers[name].dtype == ANY for name in saved(program)):
            raise Untraceable("the backward pass needs a number or a size that the forward takes from data")
        touched = frozenset().union(*(step.reads | step.writes for step in program.steps))
        touched |= {name for name, _ in program.sizes.values()}
        program = replace(program, inputs=tuple(name for name in self.inputs if name in touched)).pruned()
        used = tuple(self.inputs[name] for name in program.inputs)
        kept = set(map(id, program.steps))
        fallback_ops = (name for name, call in self.fallback_ops if id(call) in kept)
        calls = tuple(dict.fromkeys(fallback_ops)), tuple(dict.fromkeys(self.b.library_ops))
        return Lowered(program, used, *calls, in_place=any(self.writes.versions.values()), revised=self.b.revised)

    def _passes(self, returned: list[Node], changed: list[tuple[str, Node]]) -> list[str]:
        """Lowers every op, and gives the program's outputs."""
        backward = self.exported.backward
        nodes = [node for node in self.exported.program.graph.nodes if node.op == "call_function"]
        middle = next((place for place, node in enumerate(nodes) if str(node.target) == COTANGENTS), len(nodes))
        for node, value in self.values.items() if backward else ():
            if value and value.buffer in self.calls.overwritten:  # the backward may need it as it was
                self.values[node] = self._apart(value, f"old_{value.buffer}")
        for node in nodes[:middle]:
            self.writes.before(node)
            self.values[node] = self._node(node)
            if backward and getattr(self.values[node], "buffer", None) in self.calls.views:
                self.values[node] = self._apart(self.values[node], stem_of(node))  # saved tensors share no memory
        self.writes.require_current([*returned, *(node for _, node in changed)])
        outputs: list[str] = []
        for node in returned[: len(nodes[middle].args[0])] if backward else returned:
            outputs.append(self._output(node, outputs))
        self._overwrite([(name, self.values[node]) for name, node in changed if not self.writes.holds(name, node)])
        if not backward:
            return outputs

        cotangents = {at: self.b.declare("cotangent", self.b.buffers[outputs[at]]) for at in backward.outputs}
        targets = tuple(cotangents.get(at, "_") for at in range(len(outputs)))
        self.b.steps.append(Call(targets, COTANGENTS, (tuple(outputs),)))
        self.values[nodes[middle]] = [*map(self.b.read, cotangents.values())]
        taken, self.b.backward = set(self.b.buffers), True
        for node in nodes[middle + 1 :]:
            self.values[node] = self._node(node)
        owners = {len(outputs) + at: argument for argument, at in reversed([*backward.gradients.items()])}
        outputs += cotangents.values()
        for node in returned[len(outputs) :]:
            outputs.append(self._gradient(node, owners[len(outputs)], taken))
            taken.add(outputs[-1])
        return outputs

    def _apart(self, value: Value, stem: str) -> Value:
        return self.b.read(self.calls.copy(value, stem, Buffer.dense(value.dtype, value.shape)))

    def _gradient(self, node: Node, argument: Argument, taken: Container[str]) -> str:
        """With its argument's strides, or autograd would copy it into `.grad`."""
        value, example = self.values[node], self.examples[argument]
        if isinstance(value, Opaque):
            raise Untraceable(f"the gradient of {argument.kind} {argument.key} is no dense tensor")
        buffer = self._buffer(example) if is_dense(example) else Buffer.dense(value.dtype, value.shape)
        return self._in_new_memory(value, f"grad_{_stem(argument)}", buffer, taken)

    def _name_sizes(self) -> None:
        for dim in self.exported.dims:
            for place, axis in dim.axes:
                self.symbols[self.examples[Argument("input", place)].shape[axis].node.expr] = Size(dim.name, dim.high)

    def _buffer(self, example: Any) -> Buffer:
        if not isinstance(example, Tensor) or example.layout != torch.strided:
            raise Untraceable(f"an op gives a {type(example).__name__} where a dense tensor is needed")
        shape = [size_of(size, self.symbols) for size in example.shape]
        smallest = {f"size({dim.name})": dim.low for dim in self.exported.dims}
        if any(isinstance(size, Expr) and value_at(lift(size), smallest) <= 0 for size in shape):
            raise Untraceable("a tensor is empty at the low end of a range of sizes")
        if example.dtype not in DTYPES:
            raise Untraceable(f"{example.dtype} is not supported")
        return _strided(Buffer.dense(DTYPES[example.dtype], shape), tuple(map(hint, example.stride())))

    def _argument(self, node: Node, argument: Argument) -> Value | None:
        sized = argument.kind == "input" and any(argument.key == at for dim in self.exported.dims for at, _ in dim.axes)
        if not node.users and node.name not in self.mutated and not sized:
            return None
        buffer = self._buffer(node.meta["val"])
        if buffer.varying and not is_dense(node.meta["val"]):
            raise Untraceable("an input with a varying size must be dense: no gaps, and no element seen twice")
        name = self.b.declare(_stem(argument), buffer)
        self.inputs[name] = argument
        return self.b.read(name)

    def _constant(self, tensor: Any) -> Value:
        if isinstance(tensor, Tensor) and tensor.is_meta:
            raise NeedsTensors("forward uses a tensor that is neither an argument nor part of the module")
        if not isinstance(tensor, Tensor) or tensor.numel() > MAX_CONSTANT_ELEMENTS:
            raise Untraceable(
                f"forward uses a tensor of over {MAX_CONSTANT_ELEMENTS} elements that is neither an argument nor part "
                "of the module; register it as a buffer"
            )
        buffer = Buffer.dense(self._buffer(tensor).dtype, tensor.shape)
        if not 0 < buffer.numel <= MAX_INLINE_ELEMENTS or buffer.dtype not in COMPUTED:
            return self.calls.emit("constant", buffer, "aten.alias.default", Code(tensor_literal(tensor, "device")))
        numbers = [constant(number, buffer.dtype) for number in tensor.flatten().tolist()]

        def element(index: Index) -> Expr:
            chosen = numbers[0]
            for place, number in enumerate(numbers[1:], 1):
                chosen = where(op("eq", flatten(index, buffer.shape), place), number, chosen)
            return chosen

        return Value(buffer.dtype, buffer.shape, element)

    def _node(self, node: Node) -> Any:
        example = node.meta.get("val")
        if isinstance(example, torch.SymInt | torch.SymFloat | torch.SymBool | int | float):
            return self._number(node, example)
        if node.target is operator.getitem:
            value = self.values[node.all_input_nodes[0]][node.args[1]]
        elif example is None:
            return self._assertion(node)
        else:
            value = self._op(node)
        if self.writes.after(node, value):
            return value
        if isinstance(value, Carried):
            long = self.b.element(value).size > (4 if len(node.users) > 1 else MAX_EXPRESSION)
            return stored(self.b, value, stem_of(node)) if long else value
        if isinstance(value, Value) and 0 not in value.shape:
            wraps = value.dtype == "i32" or (value.dtype in SMALL_INTEGERS and not self.b.fits(value))
            if wraps or node in self.exact:
                value = self._as_in_eager(node, value)
            size = self.b.element(value).size
            shared = len(node.users) > 1 and (size > 2 or self._joins(value))
            cast = self._casts_operand(node) and not is_selected(self.b, value)
            cast |= not size and self._is_wider_than_its_image(node, value) and self.b.revises()
            if size > MAX_EXPRESSION or shared or cast or quantised.makes_levels(node):
                return self.b.store(value, stem_of(node))
            if size and any(str(user.target) == CONVOLUTION_BACKWARD for user in node.users):  # once for both passes
                return self.b.store(value, stem_of(node))
        return value

    def _number(self, node: Node, example: Any) -> Any:
        """An int or an expression, if it follows from the sizes. Otherwise the host computes it."""
        sources = [self.values.get(source) for source in node.all_input_nodes]
        from_data = "scalar_dense" in str(node.target) or any(getattr(each, "from_data", False) for each in sources)
        with suppress(Untraceable):
            # A number from data may look constant, once an assertion has fixed it.
            if isinstance(example, torch.SymInt | int) and not from_data:
                return size_of(example, self.symbols)
            if isinstance(example, torch.SymFloat) and not from_data:
                return float_of(example, self.symbols)
        if node.target is operator.getitem:
            return self.values[node.all_input_nodes[0]][node.args[1]]
        if isinstance(node.target, torch._ops.OpOverload):
            return self.calls.call(node)
        return replace(self.calls.number(node), from_data=from_data)

    def _assertion(self, node: Node) -> None:
        """Those on shapes and dtypes hold for every call that the kernel takes. Those on data stay."""
        name = op_name(node.target)
        from_data = any(getattr(self.values[source], "from_data", False) for source in node.all_input_nodes)
        on_sizes = "_scalar" in name and not from_data
        if node.args[-1:] == (OTHER_PATH,):
            self.calls.assume(node.all_input_nodes[0])
        elif not (on_sizes or name.startswith(("aten._assert_tensor_metadata", "aten.sym_"))):
            self.calls.call(node)

    def _as_in_eager(self, node: Node, value: Value) -> Value:
        """Rounded correctly, and to its dtype. A view has nothing new to round, and a call has done it."""
        source = node.all_input_nodes[0] if node.target is operator.getitem else node
        copied = getattr(source.target, "is_view", False) or source.target is torch.ops.aten.clone.default
        if copied or value.buffer in self.calls.results:
            return value

        def element(index: Index) -> Expr:
            match found := value.at(index):
                case Op("div" | "sqrt" as name, args):
                    return op(f"{name}_rn", *args)
                case Op("rsqrt", args):
                    return op("div_rn", 1.0, op("sqrt_rn", *args))
            return found

        return (value if value.buffer else Value(value.dtype, value.shape, element)).narrowed()

    def _casts_operand(self, node: Node) -> bool:
        """Whether autocast narrows an operand here. Its products then read half the bytes, and a backward shares it."""
        if not (self.exported.autocast and node.target is torch.ops.aten._to_copy.default):
            return False
        users = list(node.users)
        for user in users:
            users += user.users if getattr(user.target, "is_view", False) else ()
        multiplied = any(getattr(user.target, "__name__", "").partition(".")[0] in LIBRARY for user in users)
        return multiplied and node.meta["val"].itemsize < node.all_input_nodes[0].meta["val"].itemsize

    def _is_wider_than_its_image(self, node: Node, value: Value) -> bool:
        """Whether a 16-bit convolution would read a float32 tensor, such as a pool's, and so compute in float32."""
        wide = value.dtype != "f32" and any(self.b.buffers[x.name].dtype == "f32" for x in self.b.element(value).loads)
        return wide and not self.b.library and any(str(user.target) == CONVOLUTION for user in node.users)

    def _joins(self, value: Value) -> bool:
        """Whether it combines whole tensors, as a residual sum does, so that each user would read them all again."""
        elements = Buffer.dense(value.dtype, value.shape).numel
        whole = {load.name for load in self.b.element(value).loads if self.b.buffers[load.name].numel >= elements}
        return len(whole) > 1 and not whole <= self.inputs.keys()

    def _op(self, node: Node) -> Any:
        b, full = self.b, op_name(node.target)
        name = full.split(".")[1]
        if full.startswith("aten.") and (name in RECURRENT or self._is_for_library(node, name)):
            return self._by_library(node, full)
        if quantised.is_filled_by_slices(node) and (blank := self._buffer(node.meta["val"])).dtype in COMPUTED:
            return Value(blank.dtype, blank.actual_shape, lambda _: constant(0, blank.dtype))
        steps = len(b.steps)
        try:
            return self._by_rule(node, full)
        except (Unsupported, TypeError) as refusal:
            if isinstance(refusal, TypeError) and not self.symbols:
                raise
            if full in SEEDED_OPS:
                kind, dtype = "dropout" if full == DROPOUT else "sampling", node.all_input_nodes[0].meta["val"].dtype
                raise Untraceable(f"kernels have no {kind} for {dtype}") from None
            del b.steps[steps:]
            if isinstance(refusal, ForLibrary):
                return self._by_library(node, full)
            result = (b.in_argument and name in SCATTERING and self.calls.in_place(node)) or self.calls.call(node)
            self.fallback_ops += [(full, step) for step in b.steps[steps:] if isinstance(step, Call)][-1:]
            return result

    def _is_for_library(self, node: Node, name: str) -> bool:
        """No library takes a matrix for each row but as a copy, and only the library has a grouped backward."""
        wanted = self.b.library and name in LIBRARY and not sums_states(node)
        if self.exported.backward:
            return name == "_grouped_mm" or wanted
        operands = (self.values[source] for source in node.all_input_nodes)
        by_row = name == "bmm" and any(isinstance(size, int) and size == 1 for size in node.meta["val"].shape[1:])
        return wanted and not (by_row and any(isinstance(x, Value) and is_selected(self.b, x) for x in operands))

    def _by_library(self, node: Node, full: str) -> Any:
        self.b.library_ops.append(full)
        results = self.calls.call(node)
        if full == CONVOLUTION_BACKWARD and any(_is_channels_last(each.meta["val"]) for each in node.args[1:3]):  # type: ignore[union-attr]
            for name in (each.buffer for each in results[:2] if each):  # cuDNN and oneDNN then give both so
                buffer = self.b.buffers[name]
                self.b.buffers[name] = _strided(buffer, make_channels_last_strides_for(buffer.shape))
        return results

    def _by_rule(self, node: Node, full: str) -> Any:
        b, example = self.b, node.meta["val"]
        namespace, _, overload = full.partition(".")
        try:
            listed = example if isinstance(example, tuple | list) else [example]
            first = self._buffer(next((each for each in listed if each is not None), None))
        except Untraceable:
            raise Unsupported from None
        b.name, b.dtype, b.shape = stem_of(node), first.dtype, first.actual_shape
        b.exact, b.spare = node in self.exact, self._fills_further(node)
        operands = [self.values.get(source) for source in node.all_input_nodes]
        tensors = [value for value in operands if isinstance(value, Value)]
        if (namespace != "aten" and full not in RULES) or any(isinstance(value, Opaque) for value in operands):
            raise Unsupported
        if 0 in b.shape and isinstance(example, Tensor):
            return b.result(lambda _: constant(0, "bool"))
        rule = RULES.get(full) or RULES.get(overload) or RULES.get(overload.partition(".")[0])
        empty = 0 in b.shape or (full != "aten.cat.default" and any(0 in value.shape for value in tensors))
        dtypes = {b.dtype, *(value.dtype for value in tensors)}
        if carries := not dtypes.isdisjoint(CARRIERS):
            rule = complex_numbers.rule_for(overload) if namespace == "aten" else None
        if empty or not (rule and dtypes <= {*COMPUTED, *CARRIERS}):
            raise Unsupported
        declared = node.target._schema.arguments[len(node.args) :]  # type: ignore[union-attr]
        args = (*node.args, *(node.kwargs.get(each.name, each.default_value) for each in declared))
        given: Any = map_arg(args, self.values.__getitem__)
        if carries:
            given = each_value(self._opened, given)
        if narrow := _widened_operands(node):
            given = tuple(replace(value, dtype=narrow) for value in given)
        result = rule(b, *given)
        parts = result if isinstance(result, tuple | list) else [result]
        wanted = [user.args[1] for user in node.users if user.target is operator.getitem] or [0]
        for place in wanted:
            assert isinstance(place, int)
            if place >= len(parts) or parts[place] is None:
                raise Unsupported
            # A rule may refuse only once it is asked for an element. And indices are taken never to wrap around.
            if magnitude(b.element(parts[place]), Nest(b.axes(parts[place].shape)[1], ()).extents) >= 2**63:
                raise Unsupported
        return result

    def _opened(self, value: Value) -> Value:
        """No view may be saved for a backward pass, or see its tensor change."""
        return opened(self.b, value, bool(self.exported.backward) or value.buffer in self.calls.overwritten)

    def _fills_further(self, node: Node) -> bool:
        """Whether it goes on with a long run of writes to parts of one tensor, as `out[:, t] = h` in a loop does."""
        if node.target not in _PART_WRITES:
            return self._scatters_further(node)
        whole: Any = node.args[0]
        # A write in place is traced as a view, a copy that only takes that view's shape, and this op.
        views = [user for user in whole.users if user is not node]
        unread = all(
            each.target is torch.ops.aten.copy.default and each.args[1] is not view
            for view in views
            for each in view.users
        )
        alone = unread and node.args[1] is not whole and all(getattr(view.target, "is_view", False) for view in views)
        stored = whole in self.runs and self.values[whole].buffer not in self.calls.results
        self.runs[node] = self.runs[whole] + 1 if alone and stored else 0
        return self.runs[node] >= MAX_CHOICES

    def _scatters_further(self, node: Node) -> bool:
        """Whether it writes by index into what another such write has just made, which nothing else needs."""
        both = [each for each in (node, *node.args[:1]) if isinstance(each, Node)]
        names = [getattr(each.target, "__name__", "").partition(".")[0] for each in both]
        if len(both) < 2 or not {*names} <= {*SCATTERING} or self.b.backward or both[1] in self.writes.views:
            return False
        alone = len(both[1].users) == 1 and both[1] not in tree_leaves(node.args[1:])
        return alone and self.values[both[1]].buffer not in self.calls.results

    def _output(self, node: Node, earlier: list[str]) -> str:
        """New memory, with eager's strides."""
        value, buffer = self.values[node], self._buffer(node.meta["val"])
        if (strides := self.exported.strides.get(len(earlier))) and 0 not in buffer.shape:
            buffer = _strided(buffer, strides)
        if isinstance(value, Opaque):
            return str(self.calls.emit("y", buffer, "aten.clone.default", value.code).buffer)
        return self._in_new_memory(value, "y", buffer, earlier)

    def _in_new_memory(self, value: Value, stem: str, buffer: Buffer, taken: Container[str]) -> str:
        name = value.buffer
        if not name or name in self.inputs or name in self.calls.views or name in taken:
            return self.calls.copy(value, stem, buffer)
        return name if self.b.buffers[name] == buffer else self.calls.copy(value, stem, buffer)

    def _overwrite(self, changes: list[tuple[str, Value]]) -> None:
        """New contents are all computed before any argument is overwritten."""
        copy = self.calls.copy
        ready = [(name, copy(new, f"new_{name}", Buffer.dense(new.dtype, new.shape))) for name, new in changes]
        for name, new in ready:
            if (value := self.b.read(new)).readable:
                self.b.write(name, value)
            else:
                self.b.steps.append(Call((name,), "aten.copy_.default", (name, new)))


def _widened_operands(node: Node) -> str | None:
    """The 16-bit dtype that both operands of a product were just cast from, as baddbmm's are. It holds them whole."""

    def before(operand: Any) -> Any:
        while getattr(operand.target, "is_view", False) or operand.target is torch.ops.aten.clone.default:
            operand = operand.args[0]
        cast = operand.target is torch.ops.aten._to_copy.default and operand.meta["val"].dtype == example.dtype
        return operand.args[0].meta["val"].dtype if cast else None

    example = node.meta["val"]
    if node.target not in (torch.ops.aten.mm.default, torch.ops.aten.bmm.default) or example.dtype != torch.float32:
        return None
    left, right = map(before, node.args)
    return DTYPES[left] if left == right and left in (torch.float16, torch.bfloat16) else None
