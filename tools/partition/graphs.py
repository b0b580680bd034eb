"""A run of a graph's nodes as a function of tensors, whose text is the same wherever and whenever it was traced."""

import operator
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, fx
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._pytree import tree_leaves

from hotloop.tools.partition import Function, Unfit, digest_of, dtype_name

_FX_GLOBALS = {"inf": "from math import inf", "nan": "from math import nan", "device": "from torch import device"}


@dataclass(frozen=True)
class Piece:
    nodes: tuple[fx.Node, ...]
    inputs: tuple[fx.Node, ...]  # in order of first use
    outputs: tuple[fx.Node, ...]
    source: str  # defines forward(*inputs), which returns the tuple of outputs
    key: str  # of the source and the inputs' layouts, and of the next two
    gradients: tuple[int, ...] = ()  # the inputs that need one
    autocast: str | None = None

    @property
    def examples(self) -> list[Tensor]:
        return [example(node) for node in self.inputs]

    @property
    def device(self) -> Any:
        return self.examples[0].device.type


def example(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def outside(*tensors: Tensor) -> None:
    """The target of a node that stands for a call which no region can hold."""


def region_of(work: Sequence[fx.Node], outputs: Sequence[fx.Node], context: Any = None) -> Piece:
    inside = set(work)
    inputs = list(dict.fromkeys(source for node in work for source in node.all_input_nodes if source not in inside))
    if not inputs:
        raise Unfit("it reads no tensor")
    for node in [*inputs, *outputs]:
        if not is_plain(example(node)):
            raise Unfit("it takes or gives something other than dense tensors of fixed shapes")
    for node in work:
        check_node(node)
    tensors = [leaf for node in [*inputs, *work] for leaf in tree_leaves(example(node)) if isinstance(leaf, Tensor)]
    devices = {tensor.device for tensor in tensors}
    if len(devices) > 1 or devices.pop().type not in ("cpu", "cuda"):
        raise Unfit("its tensors are not all on the CPU, or all on one GPU")
    source = _source(inputs, work, outputs)
    layouts = [(dtype_name(x.dtype), tuple(x.shape), x.stride(), x.device.type) for x in map(example, inputs)]
    context = context or work[0].meta.get("context")
    needing = (place for place, node in enumerate(inputs) if example(node).requires_grad or "gradient" in node.meta)
    gradients = tuple(needing) if context and context.gradients else ()
    autocast = dtype_name(context.autocast) if context and context.autocast else None
    key = digest_of(source, layouts, *((gradients, autocast) if gradients or autocast else ()))
    return Piece(tuple(work), tuple(inputs), tuple(outputs), source, key, gradients, autocast)


def forward_of(source: str) -> Function:
    namespace: dict[str, Any] = {}
    exec(compile(source, "<region>", "exec"), namespace)
    return namespace["forward"]


def is_plain(value: Any) -> bool:
    if type(value) is not FakeTensor or value.layout != torch.strided or value.is_conj() or value.is_neg():
        return False
    return all(isinstance(number, int) for number in (*value.shape, *value.stride()))


def check_node(node: fx.Node) -> None:
    name = getattr(node.target, "__name__", node.target)
    operators = (torch._ops.OperatorBase, torch._ops.OpOverloadPacket)
    foreign = isinstance(node.target, operators) and not str(node.target).startswith("aten.")
    if node.op not in ("call_function", "call_method") or foreign:
        raise Unfit(f"it calls {name}, which is not one of torch's own ops")
    if example(node) is None and node.target is not operator.setitem and not str(name).endswith("_"):
        raise Unfit(f"it calls {name}")
    results = tree_leaves(example(node))
    if not all(is_plain(result) for result in results if result is not None):
        raise Unfit(f"{name} gives something other than dense tensors of fixed shapes")
    default = torch.get_default_dtype()
    if default != torch.float32 and not _names_a_dtype(node):
        sources = tree_leaves([example(source) for source in node.all_input_nodes])
        if default in {x.dtype for x in results if x is not None} - {x.dtype for x in sources if x is not None}:
            raise Unfit(f"{name} takes its dtype from torch.set_default_dtype")


def _names_a_dtype(node: fx.Node) -> bool:
    return node.target == "double" or any(
        isinstance(leaf, torch.dtype) for leaf in tree_leaves((node.args, node.kwargs))
    )


def _source(inputs: Sequence[fx.Node], work: Sequence[fx.Node], outputs: Sequence[fx.Node]) -> str:
    graph = fx.Graph()
    copies = {node: graph.placeholder(f"x{place}") for place, node in enumerate(inputs)}
    for place, node in enumerate(work):
        args, kwargs = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
        copies[node] = graph.create_node(node.op, node.target, args, kwargs, name=f"t{place}")
    graph.output(tuple(copies[node] for node in outputs))
    code = graph.python_code("self")
    text = re.sub(r"def forward\(self, ", "def forward(", code.src.strip(), count=1)
    used = {name: value for name, value in code.globals.items() if re.search(rf"(?<![\w.]){name}\b(?! = )", text)}
    return "\n".join([*sorted(_import_of(name, value) for name, value in used.items()), "", "", text, ""])


def _import_of(name: str, value: Any) -> str:
    if name in _FX_GLOBALS:
        return _FX_GLOBALS[name]
    if isinstance(value, ModuleType):
        return f"import {value.__name__}" + f" as {name}" * (name != value.__name__)
    module, attribute = getattr(value, "__module__", None) or "", getattr(value, "__name__", "")
    known = module.partition(".")[0] in ("torch", "math", "_operator", "builtins")
    if not known or getattr(sys.modules.get(module), attribute, None) is not value:
        raise Unfit(f"it calls {attribute or name}, which is not one of torch's own ops")
    return f"from {module} import {attribute} as {name}"
