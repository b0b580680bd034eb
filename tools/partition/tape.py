"""One eager call of a model as a graph like Dynamo's, so that its masks, caches and branches are those of eager.

A call that no region can hold is a node of `outside`, with the reason in its meta. Each node's meta also has its
`context`, its `site`, its `modules`, and `freed`: how many nodes there were when Python let go of its tensor.
"""

import operator
import sys
import traceback
import weakref
from collections.abc import Callable
from pathlib import Path
from types import EllipsisType, FrameType, NoneType
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils.weak import WeakIdKeyDictionary

from hotloop.tasks import TaskError
from hotloop.tasks.arguments import tensors_in
from hotloop.tools.partition import Unfit
from hotloop.tools.partition.calls import NOTHING_SAVED, QUERIES, AutogradFunction, CallMode, context_of
from hotloop.tools.partition.effects import Watch
from hotloop.tools.partition.graphs import check_node, example, outside

MOST_CALLS = 200_000

_LITERALS = (NoneType, EllipsisType, bool, int, float, str, torch.dtype, torch.device, torch.memory_format)
_METHODS = {id(member): name for name in dir(Tensor) if callable(member := getattr(Tensor, name, None))}
_VIEWS = {getattr(Tensor, name).__get__: name for name in ("T", "mT")}
_NOT_THE_MODELS = (str(Path(torch.__file__).parent), str(Path(__file__).parents[1]))


def record(call: Callable[[], Any], device: str, saving: Any = NOTHING_SAVED) -> fx.Graph:
    """`saving` are hooks for saved tensors. Autograd itself would keep tensors alive that the model has let go of."""
    with torch.autograd.graph.saved_tensors_hooks(*saving), _Tape(device) as tape:
        result = call()
    if len(tape.graph.nodes) > MOST_CALLS:
        raise TaskError(f"the model makes more than {MOST_CALLS} calls of torch")
    tape.graph.output(tuple(tape.nodes.values()))  # what the result, a cache or the model still holds
    del result
    return tape.graph


class _Tape(CallMode):
    def __init__(self, device: str) -> None:
        super().__init__()
        self.graph, self.nodes = fx.Graph(), WeakIdKeyDictionary()
        self._device, self._fakes, self._storages = device, FakeTensorMode(), WeakIdKeyDictionary()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in QUERIES or len(self.graph.nodes) > MOST_CALLS:
            return func(*args, **kwargs)
        read, context = tensors_in((args, kwargs)), context_of(self._device)
        sources = tuple(map(self._node, read))
        with Watch() as watch:
            result = func(*args, **kwargs)
        try:
            node = self._add(func, args, kwargs, result, watch)
        except Unfit as unfit:
            node = self.graph.call_function(outside, sources)
            node.meta["why"] = str(unfit) if watch.ops else ""
            for tensor in read:  # it may have changed their shapes
                self.nodes.pop(tensor, None)
        node.meta |= {"context": context, "site": _site(), "modules": _modules(), "writes": self._written(watch)}
        return result

    def _add(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any, watch: Watch) -> fx.Node:
        name = getattr(func, "__name__", None) or getattr(func, "name", "a function")
        results = list(result) if isinstance(result, tuple | list) else [result]
        tensors = [each for each in results if each is not None]
        read = tensors_in((args, kwargs))
        if isinstance(func, AutogradFunction):
            raise Unfit(f"it calls {name}, an autograd.Function")
        if watch.needs_values or not all(isinstance(each, Tensor) for each in tensors):
            raise Unfit(f"{name} takes a tensor's values to Python, or gives a shape that depends on them")
        if not all(_is_dense(each) and each.device.type == self._device for each in (*read, *tensors)):
            raise Unfit(f"{name} works on something other than dense tensors on the {self._device}")
        if not (tensors or watch.written) or name in ("requires_grad_", "detach_", "set_"):
            raise Unfit(f"it calls {name}")
        if any(_layout(each) != _layout(example(self.nodes[each])) for each in read):
            raise Unfit(f"{name} changes a tensor's shape in place")
        arguments, named = self._spelt(args), {key: self._spelt(value) for key, value in kwargs.items()}
        if id(func) in _METHODS:
            node = self.graph.call_method(_METHODS[id(func)], arguments, named)
        elif func in _VIEWS:
            node = self.graph.call_function(getattr, (*arguments, _VIEWS[func]))
        elif _is_torchs(func):
            node = self.graph.call_function(func, arguments, named)
        else:
            raise Unfit(f"it calls {name}, which is not one of torch's own ops")
        fakes = [None if each is None else self._fake(each) for each in results]
        node.meta["example_value"] = tuple(fakes) if isinstance(result, tuple | list) else fakes[0]
        try:
            check_node(node)
        except Unfit:
            self.graph.erase_node(node)
            raise
        for each in read:
            if each.requires_grad and self.nodes[each].op != "placeholder":  # it may be so only since this call
                self.nodes[each].meta["gradient"] = True
        for place, each in enumerate(results):
            if each is not None and each not in self.nodes:  # an op in place leaves a tensor its first name
                self._name(each, node if each is result else self.graph.call_function(operator.getitem, (node, place)))
        return node

    def _spelt(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self.nodes[value]
        if type(value) in (tuple, list, torch.Size):
            return (list if type(value) is list else tuple)(map(self._spelt, value))
        if type(value) is slice:
            return slice(*self._spelt((value.start, value.stop, value.step)))
        if type(value) not in _LITERALS:
            raise Unfit(f"it passes torch a {type(value).__name__}")
        return value

    def _node(self, tensor: Tensor) -> fx.Node:
        if tensor not in self.nodes:
            self._name(tensor, self.graph.placeholder(f"given{len(self.graph.nodes)}"))
            self.nodes[tensor].meta["weight"] = isinstance(tensor, nn.Parameter)
        return self.nodes[tensor]

    def _name(self, tensor: Tensor, node: fx.Node) -> None:
        self.nodes[tensor], nodes = node, self.graph.nodes
        node.meta["example_value"] = self._fake(tensor) if _is_dense(tensor) else None
        node.meta["watcher"] = weakref.ref(tensor, lambda _: node.meta.update(freed=len(nodes)))

    def _fake(self, tensor: Tensor) -> Tensor:
        """Fakes share their memory where the tensors do."""
        if (storage := tensor.untyped_storage()) not in self._storages:
            self._storages[storage] = torch.UntypedStorage(storage.nbytes(), device="meta")
        blank = torch.empty(0, dtype=tensor.dtype, device="meta")
        blank.set_(self._storages[storage], tensor.storage_offset(), tensor.shape, tensor.stride())
        return FakeTensor(self._fakes, blank.requires_grad_(tensor.requires_grad), tensor.device)

    def _written(self, watch: Watch) -> list[torch.UntypedStorage]:
        return [self._storages[each] for each in watch.written.values() if each in self._storages]


def _is_dense(tensor: Tensor) -> bool:
    plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    plain = plain and torch._C._has_storage(tensor)  # inside a transform of torch.func, it has none
    return plain and not (tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg())


def _is_torchs(func: Any) -> bool:
    module = getattr(func, "__module__", None) or ""
    return module.partition(".")[0] == "torch" and "<" not in func.__name__


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride()


def _site() -> tuple[str, str, int]:
    frame: FrameType = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_NOT_THE_MODELS):
        frame = frame.f_back
    return frame.f_code.co_qualname, frame.f_code.co_filename, frame.f_lineno


def _modules() -> list[int]:
    """The ids of the running ones, innermost first. Reading a forward's own locals would keep its tensors alive."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return [id(frame.f_locals["self"]) for frame in frames if frame.f_code is nn.Module._call_impl.__code__]
