"""Writes an exported graph as the source of a module that has the original's state under the same names."""

import keyword
import math
import operator
from typing import Any

import torch
from torch import fx, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec, OutputKind, TensorArgument
from torch.utils import _pytree as pytree

from hotloop.tasks.errors import TaskError

MAX_CONSTANT_ELEMENTS = 4096
_ON_SIZES: dict[Any, str] = {
    **{operator.add: "+", operator.sub: "-", operator.mul: "*", operator.pow: "**"},
    **{operator.floordiv: "//", operator.truediv: "/", operator.mod: "%"},
}

_PROGRAM = '''"""The operations that {name} runs on inputs like its examples."""

import torch


class Model(torch.nn.Module):
    def __init__(self):
{state}

    def forward(self, {parameters}):
{body}
'''


class _Code(str):
    def __repr__(self) -> str:
        return self


class Writer:
    def __init__(self, exported: ExportedProgram, state: dict[str, torch.Tensor], parameters: list[str]) -> None:
        self._exported, self._state, self._parameters = exported, state, parameters
        self._lines: list[str] = []

    def program(self, name: str) -> str:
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
        first = next(spec for spec in given if isinstance(spec.arg, TensorArgument))
        self._device = _Code(f"{inputs[first.arg.name]}.device")
        values = [inputs.get(spec.arg.name) or self._read_state(spec) for spec in signature.input_specs]
        results = self._write_graph(self._exported.graph_module, [_Code(value) for value in values])
        kinds = [spec.kind for spec in signature.output_specs]
        outputs = [result for result, kind in zip(results, kinds, strict=True) if kind == OutputKind.USER_OUTPUT]
        self._lines.append(f"return {self._spell(pytree.tree_unflatten(outputs, self._exported.call_spec.out_spec))}")
        fields = {"state": _indent(["super().__init__()", *self._declare_state()]), "body": _indent(self._lines)}
        label = name if name.isidentifier() else "a module"
        return _PROGRAM.format(name=label, parameters=", ".join(self._parameters), **fields)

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
            raise TaskError("forward uses a tensor from outside; pass it as an input, or make it part of the module")
        value = f"torch.tensor({self._spell(constant.tolist())}, dtype={constant.dtype}, device={self._device})"
        return self._assign("constant", value)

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
            return self._write_graph(args[1], list(args[2:]))
        if name == "wrap_with_autocast" and not args[2]:  # a block that switches autocast off
            return self._write_graph(args[4], list(args[5:]))
        if name.startswith("aten._assert_tensor_metadata"):  # it would refuse the float64 run
            return None
        if node.target is torch.sym_float:
            return _Code(f"torch.sym_float({args[0]})")
        if node.target in _ON_SIZES:
            return _Code(f"({args[0]} {_ON_SIZES[node.target]} {args[1]})")
        if not isinstance(node.target, torch._ops.OpOverload):
            raise TaskError(f"a live module cannot use {name}; put it in a file and name it as file.py:name")
        arguments = [*map(self._spell, args), *(f"{key}={self._spell(value)}" for key, value in kwargs.items())]
        call = f"torch.ops.{name.removesuffix('.default')}({', '.join(arguments)})"
        return self._assign(name.split(".")[1].strip("_"), call)

    def _assign(self, hint: str, expression: str) -> _Code:
        name = f"{hint}_{len(self._lines)}"
        name += "_" * (name in self._parameters)
        self._lines.append(f"{name} = {expression}")
        return _Code(name)

    def _spell(self, value: Any) -> str:
        if isinstance(value, dict):
            return "{" + ", ".join(f"{key!r}: {self._spell(item)}" for key, item in value.items()) + "}"
        if isinstance(value, list | tuple):
            items = [_Code(self._spell(item)) for item in value]
            return repr(items if isinstance(value, list) else tuple(items))
        if isinstance(value, torch.device):
            return self._device
        if isinstance(value, float) and not math.isfinite(value):
            return f'float("{value}")'
        return repr(value)


def attribute(path: list[str]) -> str:
    expression = "self"
    for name in path:
        is_plain = name.isidentifier() and not keyword.iskeyword(name)
        expression = f"{expression}.{name}" if is_plain else f"getattr({expression}, {name!r})"
    return expression


def _indent(lines: list[str]) -> str:
    return "\n".join(f"        {line}" for line in lines)
