"""Writes an exported graph as the source of a module that has the original's state under the same names."""

import keyword
import math
import operator
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import fx, nn
from torch._ops import OpOverload
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec, OutputKind
from torch.utils import _pytree as pytree

from hotloop.tasks import results
from hotloop.tasks.capture.tracing import OTHER_PATH
from hotloop.tasks.errors import TaskError

MAX_CONSTANT_ELEMENTS = 4096
RESERVED = {"self", "torch", "float", "complex", "getattr"}  # what forward's body may name
_INFIX: dict[Any, str] = {
    **{operator.add: "+", operator.sub: "-", operator.mul: "*", operator.pow: "**", operator.mod: "%"},
    **{operator.floordiv: "//", operator.truediv: "/", operator.lshift: "<<", operator.rshift: ">>"},
    **{operator.eq: "==", operator.ne: "!=", operator.lt: "<", operator.le: "<=", operator.gt: ">", operator.ge: ">="},
    **{operator.and_: "&", operator.or_: "|", operator.xor: "^"},
}
_METHODS = (operator.neg, operator.pos, operator.abs, round, math.floor, math.ceil, math.trunc)
_SYMBOLIC = {each: name for name, each in vars(torch).items() if name.startswith(("sym_", "_sym_"))}

_PROGRAM = '''"""The operations that {name} runs on inputs like its examples."""

{head}


class Model(torch.nn.Module):
    def __init__(self):
{state}

    def forward(self, {parameters}):
{body}
'''


class _Code(str):
    def __repr__(self) -> str:
        return self


class ProgramPrinter:
    def __init__(
        self,
        exported: ExportedProgram,
        state: dict[str, torch.Tensor],
        parameters: list[str],
        backward: bool = False,
        autocast: bool = False,
    ) -> None:
        self._exported, self._state, self._parameters = exported, state, parameters
        self._lines: list[str] = []
        self._margin = ""
        self._backward = backward
        self._autocasts = autocast
        self._devices: dict[torch.device, _Code] = {}  # a task moves with its tensors; any other device stays

    def program(self, name: str, result: Any, definitions: str = "") -> str:
        """`result` is what forward returned while it was traced. The graph gives its `traced_leaves`."""
        signature = self._exported.graph_signature
        nesting = self._exported.call_spec.in_spec
        nests, _ = pytree.tree_unflatten(range(nesting.num_leaves), nesting)
        leaves = [
            parameter + pytree.keystr(path)
            for parameter, nest in zip(self._parameters, nests, strict=True)
            for path, _ in pytree.tree_leaves_with_path(nest)
        ]
        given = [spec for spec in signature.input_specs if spec.kind == InputKind.USER_INPUT]
        inputs = {spec.arg.name: leaf for spec, leaf in zip(given, leaves, strict=True)}
        examples = {node.name: node.meta.get("val") for node in self._exported.graph.find_nodes(op="placeholder")}
        for key, leaf in inputs.items():
            if isinstance(example := examples[key], torch.Tensor):
                self._devices.setdefault(example.device, _Code(f"{leaf}.device"))
        for key, tensor in self._state.items():
            self._devices.setdefault(tensor.device, _Code(f"{attribute(key.split('.'))}.device"))

        values = [inputs.get(spec.arg.name) or self._read_state(spec) for spec in signature.input_specs]
        written = self._write_graph(self._exported.graph_module, [_Code(value) for value in values])
        kinds = [spec.kind for spec in signature.output_specs]
        outputs = [output for output, kind in zip(written, kinds, strict=True) if kind == OutputKind.USER_OUTPUT]
        traced = results.traced_leaves(result)
        texts = {id(leaf): self._spell(output) for leaf, output in zip(traced, outputs, strict=True)}
        returned = results.spell(result, lambda tensor: texts[id(tensor)], lambda symbol: texts[id(symbol)])
        self._write(f"return {returned}")

        head = ["import torch", results.helpers(returned), definitions]
        return _PROGRAM.format(
            name=name if name.isidentifier() else "a module",
            head="\n\n".join(filter(None, head)).strip(),
            state=_indent(["super().__init__()", *self._declare_state()]),
            parameters=", ".join(self._parameters),
            body=_indent(self._lines),
        )

    def _declare_state(self) -> list[str]:
        lines, made, seen = [], {""}, dict[int, str]()
        persistent = self._exported.state_dict.keys()
        for name, tensor in self._state.items():
            parts = name.split(".")
            for depth in range(1, len(parts)):
                if (path := ".".join(parts[:depth])) not in made:
                    made.add(path)
                    lines.append(f"{attribute(parts[: depth - 1])}.add_module({parts[depth - 1]!r}, torch.nn.Module())")
            blank = f"torch.empty_strided({tuple(tensor.shape)}, {tensor.stride()}, dtype={tensor.dtype}).zero_()"
            owner, tied = attribute(parts[:-1]), seen.get(id(tensor))
            seen.setdefault(id(tensor), attribute(parts))
            if isinstance(tensor, nn.Parameter):
                value = tied or f"torch.nn.Parameter({blank}, {tensor.requires_grad})"
                lines.append(f"{owner}.register_parameter({parts[-1]!r}, {value})")
            else:
                lines.append(f"{owner}.register_buffer({parts[-1]!r}, {tied or blank}, {name in persistent})")
        return lines

    def _read_state(self, spec: InputSpec) -> str:
        if spec.target in self._state:
            return attribute(spec.target.split("."))
        constant = self._exported.constants.get(spec.target or "")
        if not isinstance(constant, torch.Tensor) or constant.numel() > MAX_CONSTANT_ELEMENTS or constant.requires_grad:
            which = f"that needs a gradient or has over {MAX_CONSTANT_ELEMENTS} elements"
            advice = "pass it as an input, or make it part of the module"
            raise TaskError(f"forward uses a tensor from outside, or from a list, {which}; {advice}")
        return self._assign("constant", tensor_literal(constant, self._spell(constant.device)))

    def _write_graph(self, module: fx.GraphModule, arguments: list[Any]) -> Any:
        values: dict[fx.Node, Any] = dict(zip(module.graph.find_nodes(op="placeholder"), arguments, strict=True))
        for node in module.graph.nodes:
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
            if node.op == "output":
                return args[0]
            if node.op == "get_attr":
                values[node] = module.get_submodule(node.target)
            elif node.op == "call_function":
                values[node] = self._write_call(node, args, kwargs)

    def _write_call(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        name = str(node.target)
        if node.target is operator.getitem:
            return _Code(f"{args[0]}[{args[1]}]") if isinstance(args[0], _Code) else args[0][args[1]]
        if name == "wrap_with_set_grad_enabled":
            with self._block(f"with torch.set_grad_enabled({args[0]}):") if self._backward else nullcontext():
                return self._write_graph(args[1], list(args[2:]))
        if name == "wrap_with_autocast":
            return self._write_autocast(*args)
        if name == "cond":
            return self._write_cond(*args)
        if name.startswith("aten._assert_tensor_metadata"):  # it would refuse the float64 run
            return None
        if args[-1:] == (OTHER_PATH,):  # on a GPU, a failed assertion would end the process's use of it
            return self._write(f"if not {args[0]}: raise RuntimeError({OTHER_PATH!r})")
        if not isinstance(node.target, OpOverload):
            if code := arithmetic(node.target, [*map(self._spell, args)]):
                return _Code(code)
            what = getattr(node.target, "__name__", name)
            raise TaskError(f"a live module cannot use {what}; put it in a file and name it as file.py:name")
        if _takes_another_default_dtype(node):
            name, args, kwargs = self._with_default_dtype(node, node.target, args, kwargs)
        arguments = [*map(self._spell, args), *(f"{key}={self._spell(value)}" for key, value in kwargs.items())]
        call = f"torch.ops.{name.removesuffix('.default')}({', '.join(arguments)})"
        return self._assign(name.split(".")[1].strip("_"), call)

    def _with_default_dtype(self, node: fx.Node, op: OpOverload, args: Any, kwargs: Any) -> tuple[str, Any, Any]:
        """The same call with the dtype spelled out, for processes that have the usual default."""
        dtype = torch.get_default_dtype()
        if any(each.name == "dtype" for each in op._schema.arguments[len(args) :]):
            return str(op), args, {**kwargs, "dtype": dtype}
        are_tensors = [isinstance(each, fx.Node) and torch.is_tensor(each.meta.get("val")) for each in node.args]
        operands = list(zip(args, are_tensors, strict=True))
        if op.overloadpacket is not torch.ops.aten.where:
            cast = [_Code(f"{x}.to({dtype})") if tensor else x for x, tensor in operands]
            return str(op), cast, kwargs
        full = f"{args[0]}.new_full"
        filled = [x if tensor else _Code(f"{full}((), {self._spell(x)}, dtype={dtype})") for x, tensor in operands]
        return "aten.where.self", filled, kwargs

    def _write_autocast(self, device: str, dtype: Any, enabled: bool, _: Any, body: fx.GraphModule, *args: Any) -> Any:
        if not enabled and not self._autocasts:  # there is none to switch off
            return self._write_graph(body, list(args))
        outer, self._autocasts = self._autocasts, True
        with self._block(f"with torch.autocast({device!r}, {dtype}, {enabled}):"):
            outputs = self._write_graph(body, list(args))
        self._autocasts = outer
        return outputs

    def _write_cond(self, condition: Any, first: fx.GraphModule, second: fx.GraphModule, operands: Any) -> _Code:
        """Outside a trace it is a plain choice, since torch.cond would compile its branches."""
        names = []
        for branch in (first, second):
            names.append(self._fresh("branch"))
            parameters = [_Code(self._fresh(f"operand{place}")) for place in range(len(operands))]
            with self._block(f"def {names[-1]}({', '.join(parameters)}):"):
                self._write(f"return {self._spell(tuple(self._write_graph(branch, parameters)))}")
        given = self._spell(tuple(operands))
        traced = f"torch.cond({condition}, {names[0]}, {names[1]}, {given})"
        plain = f"({names[0]} if {condition} else {names[1]})(*{given})"
        return self._assign("cond", f"{traced} if torch.compiler.is_compiling() else {plain}")

    @contextmanager
    def _block(self, heading: str) -> Iterator[None]:
        self._write(heading)
        outer, self._margin, length = self._margin, f"{self._margin}    ", len(self._lines)
        yield
        if len(self._lines) == length:
            self._write("...")
        self._margin = outer

    def _write(self, line: str) -> None:
        self._lines.append(self._margin + line)

    def _fresh(self, hint: str) -> str:
        name = f"{hint}_{len(self._lines)}"
        return name + "_" * (name in self._parameters)

    def _assign(self, hint: str, expression: str) -> _Code:
        name = self._fresh(hint)
        self._write(f"{name} = {expression}")
        return _Code(name)

    def _spell(self, value: Any) -> str:
        if isinstance(value, list | tuple):
            items = [_Code(self._spell(item)) for item in value]
            return repr(items if isinstance(value, list) else tuple(items))
        if isinstance(value, torch.device):
            same = (text for device, text in self._devices.items() if value in (device, torch.device(device.type)))
            return next(same, f"torch.device({str(value)!r})")
        return results.constant(value)


def _takes_another_default_dtype(node: fx.Node) -> bool:
    """Whether an op makes floats out of none, as `ones` and a division of integers do, and they are not float32."""
    dtype = torch.get_default_dtype()
    given = fx.node.map_arg((node.args, node.kwargs), lambda each: getattr(each.meta.get("val"), "dtype", None))
    is_given = any(each is dtype for each in pytree.tree_leaves(given))
    return dtype != torch.float32 and getattr(node.meta.get("val"), "dtype", None) == dtype and not is_given


def arithmetic(function: Any, arguments: list[str]) -> str | None:
    """Python for a graph's call on plain numbers, if it is one. It names nothing but torch."""
    if function in _SYMBOLIC:
        return f"torch.{_SYMBOLIC[function]}({', '.join(arguments)})"
    if function in _METHODS:
        return f"({arguments[0]}).__{function.__name__}__({', '.join(arguments[1:])})"
    if function not in _INFIX:
        return None
    left, right = arguments
    return f"({f'({left})' if left.startswith('-') else left} {_INFIX[function]} {right})"


def tensor_literal(tensor: torch.Tensor, device: str) -> str:
    values = results.spell(tensor.tolist(), str)
    made = f"torch.tensor({values}, dtype={tensor.dtype}, device={device})"
    if 0 in tensor.shape[:-1]:
        return f"{made}.reshape({tuple(tensor.shape)})"
    if tensor.is_contiguous():
        return made
    order = tensor.dim_order()
    return f"{made}.permute({order}).contiguous().permute({tuple(map(order.index, range(len(order))))})"


def attribute(path: list[str]) -> str:
    expression = "self"
    for name in path:
        is_plain = name.isidentifier() and not keyword.iskeyword(name)
        expression = f"{expression}.{name}" if is_plain else f"getattr({expression}, {name!r})"
    return expression


def _indent(lines: list[str]) -> str:
    return "\n".join(f"        {line}" for line in lines)
