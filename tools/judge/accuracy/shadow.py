"""The second truth. The reference runs in its own dtypes, and each float tensor has a shadow in float64.

The reference sees real tensors, so `finfo` and branches on a dtype mean what they mean in eager. Shadows are rounded
at explicit casts, comparisons and views of bits, and nowhere else. Every jump is decided by the shadow, and eager is
made to follow, so integers need no shadow and the gap between the two stays a measure of noise.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, UntypedStorage
from torch._decomp import decomposition_table
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from hotloop.tasks.arguments import named_arguments, tensors_in, written_arguments
from hotloop.tools.judge.accuracy.decisions import (
    COMPARISONS,
    KINKS,
    ROUNDINGS,
    Selection,
    is_float,
    margin,
    op_name,
    rounds,
    stepped,
)
from hotloop.tools.judge.accuracy.float64 import WIDER, call_in_float64, widen
from hotloop.tools.judge.accuracy.rule import FLOORS, share_unlike
from hotloop.tools.judge.buffers.shared import write
from hotloop.tools.judge.worker.calling import flat_outputs
from hotloop.tools.judge.worker.step import in_backward

aten = torch.ops.aten

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
# These choose a kernel by the dtype, and the one for a narrow dtype may have no float64.
_KEPT_WHOLE = {
    *("scaled_dot_product_attention", "lstm", "gru", "rnn_tanh", "rnn_relu", "softmax", "log_softmax"),
    *("batch_norm", "instance_norm", "rms_norm"),
}
_FLOAT64_ERROR = 2.0**-48  # relative. Float64 functions such as log2 need not be exact either
_NOISY_CAST = 0.25  # a cast between wide floats at which this share of the values could flip is noise like any other

Given = dict[int, list[tuple[Tensor, Tensor]]]  # by selection, in order of running: flat positions, and indices there


@dataclass
class Leaning:
    """How one run settles near ties, and what it met."""

    side: int = 0  # 0: as float64 has it. Otherwise up if positive and down if negative, by all that noise allows
    floor: float = FLOORS["match"]
    selections: Collection[str] = ()  # the ops whose indices matter
    theirs: Sequence[Tensor] = ()  # a kernel's outputs: the indices among them are followed where they are right
    autograd: bool = False  # the reference takes gradients inside
    backward: bool = False  # the task has a backward pass, whose casts only undo forward's
    autocast: bool = False  # it runs under autocast, so a cast between wide floats is noise
    followed: bool = False
    unsettled: bool = False  # there was a jump in a computed value, which following did not settle
    free: bool = False  # among them, a selection that leaves ties open
    flipped: float = 0.0  # the largest share of one op's results that the leaning changed


def run(
    forward: Callable[[], Any], device: str, written: Sequence[Tensor], leaning: Leaning, theirs: Sequence[Tensor]
) -> list[Tensor]:
    """The shadows of the outputs, then those of the arguments that `forward` writes to."""
    before = [tensor.clone() for tensor in written] if theirs else []
    mode = _Shadowed(written, leaning, {})
    outputs = flat_outputs(mode.run(forward), device)
    if given := mode.returned_indices(outputs, theirs):
        for tensor, old in zip(written, before, strict=True):
            write(tensor, old)
        leaning.followed, leaning.unsettled, leaning.free, leaning.flipped = True, False, False, 0.0
        mode = _Shadowed(written, leaning, given)
        outputs = flat_outputs(mode.run(forward), device)
    return [mode.true(tensor) for tensor in [*outputs, *written]]


def _is_composite(func: Any) -> bool:
    """In C++. The op's own method also counts decompositions in Python, for which `_op_dk` would crash."""
    return torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), _COMPOSITE)


def _narrow(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype in WIDER


def _over(storage: UntypedStorage, like: Tensor, dtype: torch.dtype) -> Tensor:
    blank = torch.empty(0, dtype=dtype, device=like.device)
    view = blank.set_(storage, like.storage_offset(), like.shape, like.stride())
    view = view.conj() if like.is_conj() else view
    return torch._neg_view(view) if like.is_neg() else view


def _all_of(tensor: Tensor) -> Tensor:
    return torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(tensor.untyped_storage())


class _Shadowed(TorchDispatchMode):
    """A shadow belongs to a storage, element for element, so views need no work. A tensor with none is exact."""

    def __init__(self, written: Sequence[Tensor], leaning: Leaning, given: Given) -> None:
        super().__init__()
        self._leaning = leaning
        self._given = given
        self._shadows: WeakKeyDictionary[UntypedStorage, UntypedStorage] = WeakKeyDictionary()
        self._inexact: WeakSet[UntypedStorage] = WeakSet()  # eager has rounded something on the way to it
        self._as_bits: WeakSet[UntypedStorage] = WeakSet()  # seen in two dtypes, so never shadowed
        self._positions: WeakKeyDictionary[UntypedStorage, tuple[int, UntypedStorage]] = WeakKeyDictionary()
        self._dead: WeakKeyDictionary[UntypedStorage, Tensor] = WeakKeyDictionary()  # by a ReLU's result
        self._selected = 0
        for tensor in written:
            self._attach(tensor)

    def run(self, forward: Callable[[], Any]) -> Any:
        """Without autograd, composite ops arrive whole."""
        with torch.inference_mode(not (self._leaning.autograd or self._leaning.backward)), torch.no_grad(), self:
            return forward()

    def true(self, value: Any) -> Any:
        if _narrow(value) and (shadow := self._shadows.get(value.untyped_storage())) is not None:
            return _over(shadow, value, WIDER[value.dtype])
        return widen(value)

    def returned_indices(self, outputs: Sequence[Tensor], theirs: Sequence[Tensor]) -> Given:
        given: Given = {}
        for output, indices in zip(outputs, theirs, strict=False):
            if (known := self._positions.get(output.untyped_storage())) and output.shape == indices.shape:
                given.setdefault(known[0], []).append((_over(known[1], output, torch.int64), indices.to(output.device)))
        return given

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, op_name(func)
        if name and name not in _KEPT_WHOLE and _is_composite(func):
            with self:
                return func._op_dk(_COMPOSITE, *args, **kwargs)
        if func is aten.view.dtype and args[1] != args[0].dtype:
            self._expose_bits(args[0])
        if func.is_view or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        in_place = func._schema.is_mutable and "out" not in kwargs and args and isinstance(args[0], Tensor)
        if in_place:
            self._positions.pop(args[0].untyped_storage(), None)
        if name == "copy" and in_place and torch.is_tensor(args[1]) and self._rounds(args[1].dtype, args[0].dtype):
            return self._mirror(func, (args[0], self._cast(args[1], args[0].dtype)), {})
        if name in ("_to_copy", "clone"):
            return self._copy(func, args[0], kwargs)
        if name in KINKS and func in decomposition_table:
            return self._kink(func, args, kwargs)
        if name == "relu" and self._leaning.backward and _narrow(args[0]):
            dead = self._compare(aten.le.Scalar, args[0], 0)
            result = self._mirror(func, args, kwargs)
            self._dead[result.untyped_storage()] = dead
            return result
        compares = name in COMPARISONS and "out" not in kwargs and any(map(_narrow, args))
        position = stepped(func, args, kwargs)
        if compares or (position is not None and _narrow(args[position])):
            pure = getattr(aten, name) if in_place else func
            result = self._compare(pure, *args) if position is None else self._step(pure, args, kwargs, position)
            return self._mirror(aten.copy_.default, (args[0], result), {}) if in_place else result
        if name in self._leaning.selections and (selection := Selection.of(func, args, kwargs)):
            return self._select(selection, func, args, kwargs)
        return self._mirror(func, *_with_defaults(func, args, kwargs))

    def _rounds(self, source: torch.dtype, target: torch.dtype) -> bool:
        incidental = self._leaning.autocast or (self._leaning.backward and in_backward())
        return rounds(source, target) and not (incidental and target in WIDER and source.is_floating_point)

    def _kink(self, func: Any, args: Any, kwargs: Any) -> Any:
        """A ReLU's backward is given its result, whose zeros no longer show how near the input was."""
        dead = self._dead.get(args[1].untyped_storage()) if func is aten.threshold_backward.default else None
        with self:
            if dead is not None and dead.shape == args[0].shape and not args[2]:
                return args[0].masked_fill(dead, 0)
            return decomposition_table[func](*args, **kwargs)

    def _mirror(self, func: Any, args: Any, kwargs: Any) -> Any:
        tensors, written = tensors_in((args, kwargs)), tensors_in(written_arguments(func, args, kwargs))
        if written and not any(map(_narrow, tensors)):
            return func(*args, **kwargs)
        for tensor in written:
            self._attach(tensor)
        copies = {id(tensor): widen(tensor.clone()) for tensor in written if not self._is_shadowed(tensor)}
        true_args, true_kwargs = tree_map(lambda x: copies[id(x)] if id(x) in copies else self.true(x), (args, kwargs))
        result = func(*args, **kwargs)
        if not any(map(_narrow, [*tensors, *tensors_in(result)])) or (not tensors and result.element_size() == 2):
            return result  # integers wrap as they are, and a 16-bit constant is the value that it was rounded to
        try:
            true = _as_wide_as_it_goes(func, true_args, true_kwargs)
        except torch.OutOfMemoryError:
            raise
        except Exception:  # a registered op may refuse in any way, and eager's result is then all there is
            for tensor in filter(self._is_shadowed, written):
                write(self.true(tensor), tensor)
            return result
        for tensor in written:
            if id(tensor) in copies:
                write(tensor, copies[id(tensor)])
        old = {id(tensor.untyped_storage()) for tensor in tensors}
        for own, wide in zip(tensors_in(result), tensors_in(true), strict=True):
            if own.shape == wide.shape and id(own.untyped_storage()) not in old:
                self._keep(own, wide)
        self._note_rounding([*tensors_in(result), *written], tensors)
        return result if tensors_in(result) else true

    def _note_rounding(self, results: Sequence[Any], sources: Sequence[Tensor]) -> None:
        """By descent, since two roundings can cancel in eager and not in a kernel."""
        if not self._leaning.side and not self._given:
            return
        inherited = any(source.untyped_storage() in self._inexact for source in sources)
        for own in filter(self._is_shadowed, results):
            if inherited or bool(((own - self.true(own)).abs() > _FLOAT64_ERROR * self.true(own).abs()).any()):
                self._inexact.add(own.untyped_storage())

    def _is_shadowed(self, value: Any) -> bool:
        return _narrow(value) and value.untyped_storage() in self._shadows

    def _attach(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        if _narrow(tensor) and storage not in self._shadows and storage not in self._as_bits:
            self._shadows[storage] = widen(_all_of(tensor)).untyped_storage()

    def _keep(self, own: Tensor, true: Tensor) -> None:
        """Makes `true` the shadow of a result, or its very values if it can have no shadow."""
        storage, wide = own.untyped_storage(), true.untyped_storage()
        layouts = [(x.storage_offset(), x.stride(), x.untyped_storage().nbytes() // x.itemsize) for x in (own, true)]
        if true.dtype == WIDER.get(own.dtype) and storage not in self._shadows and layouts[0] == layouts[1]:
            self._shadows[storage] = wide
            return
        self._attach(own)
        write(self.true(own), true)

    def _slack(self, value: Any, unit_steps: bool = False) -> Tensor | None:
        if not _narrow(value) or value.is_complex() or value.untyped_storage() not in self._inexact:
            return None
        return margin(value, self.true(value), self._leaning.floor, unit_steps)

    def _jump(self, x: Tensor, decide: Callable[[Tensor], Any], unit_steps: bool, at_most: float = 1.0) -> Any:
        """`decide` gets the shadow in float32, which is all that a kernel need hold of it."""
        true, leaning = self.true(x), self._leaning
        plain = decide(true.float())
        leaning.unsettled |= self._is_shadowed(x)
        if not leaning.side or (slack := self._slack(x, unit_steps)) is None:
            return plain
        leaned = decide(true.add(slack, alpha=1 if leaning.side > 0 else -1).float())
        flipped = share_unlike(tensors_in(leaned)[0], tensors_in(plain)[0])
        if flipped > at_most:
            return plain
        leaning.flipped = max(leaning.flipped, flipped)
        return leaned

    def _cast(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        if not _narrow(x):
            return x.to(dtype)
        at_most = _NOISY_CAST if dtype in WIDER else 1.0
        return self._jump(x, lambda value: value.to(dtype), not dtype.is_floating_point, at_most)

    def _copy(self, func: Any, x: Tensor, kwargs: Any) -> Tensor:
        if self._rounds(x.dtype, dtype := kwargs.get("dtype") or x.dtype):
            return func(x, **kwargs).copy_(self._cast(x, dtype))
        result = self._mirror(func, (x,), kwargs)
        if (known := self._positions.get(x.untyped_storage())) and not is_float(result) and dtype != torch.bool:
            self._place(result, known[0], _over(known[1], x, torch.int64))
        return result

    def _expose_bits(self, x: Tensor) -> None:
        storage = x.untyped_storage()
        if storage in self._shadows:
            whole = _all_of(x)
            whole.copy_(self.true(whole) if x.is_complex() else self._jump(whole, lambda value: value, False))
            del self._shadows[storage]
            self._inexact.discard(storage)
        self._as_bits.add(storage)

    def _step(self, func: Any, args: Any, kwargs: Any, position: int) -> Any:
        def decide(value: Tensor) -> Any:
            others = [self.true(each).float() if _narrow(each) else each for each in args]
            return func(*others[:position], value, *others[position + 1 :], **kwargs)

        result, name = func(*args, **kwargs), func.__name__.partition(".")[0]
        decided = self._jump(args[position], decide, unit_steps=name in ROUNDINGS and not kwargs)
        for own, true in zip(tree_leaves(result), tree_leaves(decided), strict=True):
            self._keep(own.copy_(true), true)
        if name in ("frac", "remainder", "fmod"):  # which keep their argument's error
            self._note_rounding([result], [args[position]])
        return result

    def _compare(self, func: Any, *sides: Any) -> Tensor:
        """Eager rounds both sides to their common dtype, a scalar too."""
        common, leaning = torch.result_type(*sides), self._leaning
        result = func(*(self.true(side).to(common) if _narrow(side) else side for side in sides))
        leaning.unsettled |= any(map(self._is_shadowed, sides))
        slacks = [slack for side in sides if leaning.side and (slack := self._slack(side)) is not None]
        if not slacks:
            return result
        left, right = map(self.true, sides)
        rounded = right if torch.is_tensor(right) else torch.tensor(right, dtype=torch.float64).to(common).item()
        # Values that are equal in both precisions, like a row's maximum and itself, are equal in any kernel.
        equal = (sides[0] == sides[1]) & ((left == right) | (left == rounded))
        near = ((left - rounded).abs() <= sum(slacks)) & ~equal
        leaned = result | near if leaning.side > 0 else result & ~near
        leaning.flipped = max(leaning.flipped, share_unlike(leaned, result))
        return result.copy_(leaned)

    def _select(self, selection: Selection, func: Any, args: Any, kwargs: Any) -> Any:
        result, leaning, number = self._mirror(func, args, kwargs), self._leaning, self._selected
        self._selected += 1
        *values, indices = tree_leaves(result)
        if leaning.theirs:
            self._place(indices, number, torch.arange(indices.numel(), device=indices.device).view(indices.shape))
        if number not in self._given:
            leaning.unsettled, leaning.free = True, leaning.free or not selection.fixed
            if not leaning.side:
                return result
        slack, chosen = self._slack(args[0]), indices.clone(memory_format=torch.contiguous_format)
        eager, true, rows = selection.rows(args[0]), selection.rows(self.true(args[0])), selection.rows(chosen)
        slack = None if slack is None else selection.rows(slack)
        if number in self._given:
            theirs, given = chosen.clone(), torch.zeros_like(chosen, dtype=torch.bool)
            for positions, picked in self._given[number]:
                theirs.view(-1)[positions], given.view(-1)[positions] = picked.long(), True
            rows.copy_(selection.follow(eager, true, slack, rows, selection.rows(theirs), selection.rows(given)))
        else:
            rows.copy_(selection.lean(eager, true, slack, rows, leaning.side))
            leaning.flipped = max(leaning.flipped, share_unlike(chosen, indices))
        indices.copy_(chosen)
        for own in values:
            for target, source in ((own, eager), (self.true(own), true)):
                gathered = torch.empty(own.shape, dtype=source.dtype, device=own.device)
                selection.rows(gathered).copy_(source.gather(-1, rows))
                target.copy_(gathered)
        return result

    def _place(self, indices: Tensor, number: int, positions: Tensor) -> None:
        """Notes where in a selection's result each of these indices comes from."""
        storage = torch.empty(len(_all_of(indices)), dtype=torch.int64, device=indices.device).untyped_storage()
        _over(storage, indices, torch.int64).copy_(positions)
        self._positions[indices.untyped_storage()] = (number, storage)


def _as_wide_as_it_goes(func: Any, args: Any, kwargs: Any) -> Any:
    """Some ops have no float64, such as grouped products and those of 8-bit floats."""

    def single(value: Any) -> Any:
        if isinstance(value, torch.dtype):
            return torch.float32 if value in (torch.float16, torch.bfloat16) else value
        return value.float() if is_float(value) and value.dtype == torch.float64 else value

    try:
        return call_in_float64(func, args, kwargs)
    except Exception as error:
        if func._schema.is_mutable or isinstance(error, torch.OutOfMemoryError):
            raise
    return tree_map(widen, func(*tree_map(single, args), **tree_map(single, kwargs)))


def _with_defaults(func: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """Spells out the defaults that depend on the dtype."""
    name = op_name(func)
    if name not in ("rms_norm", "_fused_rms_norm", "nan_to_num") or not _narrow(args[0]):
        return args, kwargs
    limits = torch.finfo(args[0].dtype)
    # rms_norm computes in float32, and takes that eps for 16-bit inputs too.
    defaults = {"eps": torch.finfo(torch.float32).eps, "posinf": limits.max, "neginf": limits.min}
    given = named_arguments(func, args, kwargs)
    filled = [defaults.get(key) if value is None else value for key, value in given.items() if key != "out"]
    return filled, {"out": given["out"]} if "out" in given else {}
