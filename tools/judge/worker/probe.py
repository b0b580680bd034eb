"""Runs the reference once inside a worker, and notes what it does."""

import sys
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from hotloop.tasks.arguments import named_arguments
from hotloop.tasks.execute import named_state
from hotloop.tasks.flex import unfused
from hotloop.tasks.masks import with_masks
from hotloop.tools.judge.accuracy.bounds import CHECKED
from hotloop.tools.judge.accuracy.decisions import COMPARISONS, KINKS, Selection, is_float, op_name, rounds, stepped
from hotloop.tools.judge.buffers.shared import Slot
from hotloop.tools.judge.worker.calling import Signature, flat_outputs, generator_states
from hotloop.tools.judge.worker.messages import Probe, Traits
from hotloop.tools.judge.worker.step import Step, Stepped, in_backward, output_names

_DTYPE_READS = {"dtype", "itemsize", "nbytes", "element_size", "type", "result_type"}
# After an op with one of these in its name, a right kernel may leave most of an input unread.
_SELECTIVE = (
    *("slice", "select", "index", "gather", "take", "embedding", "diag", "tri", "split", "unbind", "strided", "unfold"),
    *("where", "masked", "conv", "pool", "sample", "pad", "loss", "_like", "new_", "search", "any", "all"),
)
_MASKED = -1e30
_SUMMING = ("index_add", "index_reduce", "scatter_add", "scatter_reduce", "index_put", "_index_put_impl")


class _DtypeReads(TorchFunctionMode):
    """Sees what never reaches an op: Python that looks at a float's dtype, and the eps that rms_norm takes from it."""

    found = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "").partition(".")[0]
        name = getattr(func.__self__, "__name__", "") if name == "__get__" else name
        if name == "rms_norm":
            self.found |= not any(isinstance(value, float) for value in [*args, *kwargs.values()])
        elif name in _DTYPE_READS and any(map(is_float, args)):  # torch's own layers only check it
            self.found |= not sys._getframe(1).f_globals.get("__name__", "").startswith("torch.")
        return func(*args, **kwargs)


class _Observer(TorchDispatchMode):
    def __init__(self, signature: Signature) -> None:
        super().__init__()
        self._signature = signature
        self.names: set[str] = set()
        self.read: set[int] = set()
        self.targets: set[int] = set()  # addresses, like those
        self.flops = 0
        self.masks = False  # whether a softmax gives some of its inputs no weight
        self.traits: set[str] = set()
        self.selections: set[str] = set()
        self._indices: WeakKeyDictionary[UntypedStorage, str] = WeakKeyDictionary()  # by the op that chose them

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        self.names.add(func.overloadpacket.__name__)
        if not func.is_view:
            dense = [x for x in tree_leaves(args) if isinstance(x, Tensor) and x.layout == torch.strided]
            self.read.update(x.data_ptr() for x in dense)
            self.use(dense)
            if op_name(func) in _SUMMING and (given := named_arguments(func, args, kwargs)).get("accumulate", True):
                places = given.get("indices", [given.get("index")])
                self.targets.update(x.data_ptr() for x in places if x is not None)
            if "softmax" in func.__name__ or func.__name__.startswith("_scaled_dot_product"):
                self.masks |= any(is_float(x) and x.numel() > 0 and x.min().item() <= _MASKED for x in dense)
        self.flops += flops_of(func, args, kwargs, result)
        incidental = self._signature.autocast or (self._signature.gradients and in_backward())
        found = _traits(func, args, kwargs, result)
        self.traits.update(set(found) - {"typed", "casts"} if incidental and "casts" in found else found)
        if selection := Selection.of(func, args, kwargs):
            self._indices[tree_leaves(result)[-1].untyped_storage()] = selection.name
        return result

    def use(self, tensors: Sequence[Tensor]) -> None:
        """The indices that come with a maximum are often dropped, and then its ties do not matter."""
        self.selections.update(filter(None, (self._indices.get(x.untyped_storage()) for x in tensors)))


def _traits(func: Any, args: Any, kwargs: Any, result: Any) -> list[str]:
    name, floats = op_name(func), [x for x in tree_leaves((args, result)) if is_float(x)]
    narrow = any(x.element_size() <= 2 for x in floats)
    found = (
        ["narrow"] * narrow
        + ["indexes"] * (name in CHECKED)
        + ["autograd"] * any(x.requires_grad and x.grad_fn is not None for x in floats)
    )
    if not floats:
        return found
    if not name:  # the user's own op may refuse float64, and then only the second truth can run it
        return [*found, "typed"]
    source = args[1] if name == "copy" else args[0] if name == "_to_copy" else None
    if isinstance(source, Tensor) and rounds(source.dtype, result.dtype):
        return [*found, "typed", "casts" if is_float(result) and result.element_size() > 1 else "rounds"]
    if name == "frexp" or (name == "view" and result.dtype != args[0].dtype):
        return [*found, "typed", "rounds", "exponents"]
    if stepped(func, args, kwargs) is not None:
        return [*found, "typed", "rounds"]
    if name in ("log", "log2"):
        return [*found, "exponents"]
    if name in KINKS:
        return [*found, "compares"]
    if name in COMPARISONS:
        numbers = (x for x in args if isinstance(x, int | float))
        inexact = any(torch.tensor(x, dtype=torch.float64).float().item() != x for x in numbers)
        return [*found, "compares", *["typed"] * (narrow or inexact or len({x.dtype for x in floats}) > 1)]
    return found + ["typed"] * (name == "nan_to_num" or (narrow and name in ("arange", "linspace")))


def flops_of(func: Any, args: Any, kwargs: Any, result: Any) -> int:
    """Only the roofline needs the count, so an op whose formula fails counts for nothing."""
    name = func.overloadpacket.__name__
    try:
        # torch has no formula for attention on the CPU, and before 2.13 its formula refuses grouped heads.
        if name.startswith("_scaled_dot_product"):
            query, key, value = args[1:4] if "backward" in name else args[:3]
            return (
                (4 if "backward" in name else 2)
                * query.shape[:-1].numel()
                * key.shape[-2]
                * (query.shape[-1] + value.shape[-1])
            )
        formula = flop_registry.get(func.overloadpacket)
        return int(formula(*args, **kwargs, out_val=result)) if formula else 0
    except Exception:  # anyone may register a formula
        return 0


def probe(
    module: nn.Module, signature: Signature, inputs: Sequence[Tensor], device: str, seeded: bool = False
) -> Probe:
    versions, before = [x._version for x in inputs], generator_states(device)
    step = Step(with_masks(module, 0 if seeded else None), signature, inputs, named_state(module), device)
    with torch.no_grad(), unfused(), _DtypeReads() as reads, _Observer(signature) as seen:
        result = step()
    outputs = flat_outputs(result, device)
    result, gradients = result if isinstance(result, Stepped) else (result, {})
    if signature.gradients and not gradients:
        raise TypeError("no output depends on a tensor that needs a gradient; leave out --backward")
    if sparse := [name for name, gradient in gradients.items() if gradient.layout != torch.strided]:
        raise TypeError(f"{sparse[0]} is sparse; only dense tensors are judged")
    if isinstance(result, str):
        raise TypeError("forward returns a str; only tensors and numbers are judged")
    if elsewhere := {output.device.type for output in outputs} - {device}:
        raise TypeError(f"forward returns a tensor on the {min(elsewhere)}, and the task is for the {device}")
    seen.use(outputs)
    traits = dict.fromkeys([*seen.traits, *["typed"] * reads.found], True)
    names = [*output_names(len(outputs) - len(gradients)), *gradients]
    dense = [torch.empty(output.shape, dtype=output.dtype, device="meta") for output in outputs]
    selective = seen.masks or any(word in name for name in seen.names for word in _SELECTIVE)
    targets = tuple(i for i, x in enumerate(inputs) if x.data_ptr() in seen.targets)
    read = (min(x.nbytes, x.untyped_storage().nbytes()) for x in inputs if x.data_ptr() in seen.read)
    return Probe(
        outputs=tuple(Slot.like(name, output) for name, output in zip(names, dense, strict=True)),
        written=tuple(i for i, x in enumerate(inputs) if x._version != versions[i]),
        read_bytes=0 if selective else sum(read),
        flops=seen.flops,
        convolves=any("convolution" in name for name in seen.names),
        random=not torch.equal(before, generator_states(device)),
        traits=Traits(selections=tuple(sorted(seen.selections)), targets=targets, **traits),
    )
