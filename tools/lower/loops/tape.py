"""Notes each call that a forward makes to torch, and can answer one without making it.

A traced call costs milliseconds, and a noted one microseconds. Its result is then a stand-in, which has the shape that
an equal call has given before.
"""

import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

FEWEST_STEPS = 16  # a shorter loop is unrolled

Picks = tuple[int | range | None, ...]  # a basic index, with an item for each axis and None for a new one

_FACTS = {"shape", "dtype", "device", "ndim", "layout", "is_cuda", "is_cpu", "size", "dim", "numel", "stride"}
_FACTS |= {"__len__", "is_contiguous", "is_floating_point", "is_complex", "element_size"}
_CUTS = ("unbind", "split", "chunk")
READ, WRITE = Tensor.__getitem__, Tensor.__setitem__


class NotRolled(Exception):
    """The loops cannot be shown equal to scans, so they are traced step by step."""


class Form(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    strides: tuple[int, ...]
    device: torch.device


def form_of(tensor: Tensor) -> Form:
    if isinstance(tensor, StandIn):
        return tensor.form
    with torch._C.DisableTorchFunction():
        return Form(tuple(tensor.shape), tensor.dtype, tensor.stride(), tensor.device)


def memory_of(tensor: Tensor) -> int:
    """Equal for tensors that are views of one another."""
    if isinstance(tensor, StandIn):
        return tensor.memory
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage()._cdata if tensor.layout == torch.strided else id(tensor)


class StandIn(Tensor):
    form: Form
    memory: int
    part_of: tuple[Tensor, Picks] | None = None  # for a part that nobody has asked for yet

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, form: Form, view_of: Tensor | None) -> "StandIn":
        with torch._C.DisableTorchFunction():
            made = Tensor._make_wrapper_subclass(cls, form.shape, form.strides, dtype=form.dtype, device=form.device)
        made.form, made.memory = form, id(made) if view_of is None else memory_of(view_of)
        return made

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise NotRolled(f"{func} got a value of the loop behind the tape's back")


class Answer(NamedTuple):
    """What is known of a call's results before it is made."""

    forms: tuple[Form, ...]
    views: tuple[int | None, ...]  # for each, the operand whose memory it shares
    same: int | None  # the operand that is itself the result
    writes: bool  # to its first operand
    sequence: Any  # the type that holds several results


@dataclass(eq=False)
class Entry:
    func: Callable[..., Any]
    arguments: Any  # the positional ones and the named ones
    kind: Hashable  # the function, and the arguments but for the tensors and the positions of an index
    context: Hashable
    operands: list[Tensor]
    picks: Picks | None
    sources: Sequence[tuple[int, int] | None] = ()  # for each operand, the entry that last made it, and which result
    results: Sequence[Tensor] = ()
    answer: Answer | None = None  # none, if nothing can stand for the call

    def call(self, operands: Sequence[Tensor]) -> Any:
        given = iter(operands)
        args, kwargs = _mapped(self.arguments, lambda _: next(given))
        return self.func(*args, **kwargs)


def name_of(func: Any) -> str:
    name = getattr(func, "__name__", "").partition(".")[0]
    return getattr(func.__self__, "__name__", "") if name == "__get__" else name


def indexing(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Picks | None:
    """The basic index, if the call reads or writes through one."""
    name = name_of(func)
    if name not in ("select", "narrow", "__getitem__", "__setitem__") or not _is_fixed(args):
        return None
    if name in ("select", "narrow") and not kwargs and all(isinstance(each, int) for each in args[1:]):
        shape = form_of(args[0]).shape
        dim = args[1] % len(shape)
        start = args[2] % (shape[dim] or 1)
        return _picks(shape, (*[slice(None)] * dim, args[2] if name == "select" else slice(start, start + args[3])))
    return _picks(form_of(args[0]).shape, args[1]) if name in ("__getitem__", "__setitem__") else None


def _is_fixed(args: Sequence[Any]) -> bool:
    """Whether the first is a dense tensor with axes, none of a size that depends on data."""
    with torch._C.DisableTorchFunction():
        dense = args and isinstance(args[0], Tensor) and args[0].layout == torch.strided
        return bool(dense and args[0].ndim and all(type(size) is int for size in args[0].shape))


def _picks(shape: Sequence[int], index: Any) -> Picks | None:
    items = list(index) if isinstance(index, tuple) else [index]
    for item in items:
        ends = (item.start, item.stop, item.step) if isinstance(item, slice) else [None if item is ... else item]
        if not all(end is None or (isinstance(end, Integral) and not isinstance(end, bool)) for end in ends):
            return None
    items += [...] * (... not in items)
    place, left = items.index(...), len(shape) - sum(item is not None for item in items) + 1
    if left < 0 or items.count(...) > 1:
        return None
    items[place : place + 1], sizes = [slice(None)] * left, iter(shape)
    try:
        return tuple(None if item is None else range(next(sizes))[item] for item in items)
    except IndexError:
        return None


def as_index(picks: Picks) -> tuple[int | slice | None, ...]:
    return tuple(slice(each.start, each.stop, each.step) if isinstance(each, range) else each for each in picks)


def parts(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[StandIn]:
    """What a call gives that cuts a long axis into single steps, and nothing for any other call."""
    name = name_of(func)
    if name not in _CUTS or not _is_fixed(args) or not kwargs.keys() <= {"dim"}:
        return []
    whole, *rest = (*args, *kwargs.values())
    size, dim = [*([1] if name == "unbind" else []), *rest, 0][:2]
    form = form_of(whole)
    if not (isinstance(size, int) and isinstance(dim, int) and -len(form.shape) <= dim < len(form.shape)):
        return []
    dim, count = dim % len(form.shape), form.shape[dim]
    if count < FEWEST_STEPS or size != (count if name == "chunk" else 1):
        return []
    kept, every = int(name != "unbind"), tuple(map(range, form.shape))
    shape, strides = ((*x[:dim], *[y] * kept, *x[dim + 1 :]) for x, y in ((form.shape, 1), (form.strides, 1)))
    found = [StandIn(form._replace(shape=shape, strides=strides), whole) for _ in range(count)]
    for place, part in enumerate(found):
        part.part_of = whole, (*every[:dim], range(place, place + 1) if kept else place, *every[dim + 1 :])
    return found


def _mapped(value: Any, change: Callable[[Tensor], Any]) -> Any:
    if isinstance(value, Tensor):
        return change(value)
    if type(value) in (tuple, list):
        return type(value)(_mapped(item, change) for item in value)
    return {key: _mapped(item, change) for key, item in value.items()} if type(value) is dict else value


def _kind(value: Any) -> Hashable:
    """Equal only for values that mean the same to every op, as 1 and 1.0, or 0.0 and -0.0, do not."""
    if isinstance(value, Tensor):
        return Tensor
    if type(value) in (tuple, list, torch.Size):
        return type(value), *map(_kind, value)
    if type(value) is dict:
        return dict, *((key, _kind(item)) for key, item in value.items())
    if isinstance(value, slice):
        return slice, *map(_kind, (value.start, value.stop, value.step))
    plain = int | float | complex | str | torch.dtype | torch.device | torch.layout | torch.memory_format
    return (type(value), repr(value)) if isinstance(value, plain) or value is None or value is ... else object()


class Tape(TorchFunctionMode):
    """A subclass says which calls are put off, and what a stand-in is worth when a call is made on it."""

    def __init__(self, answers: dict[Hashable, Answer]) -> None:
        super().__init__()
        self.answers = answers
        self.entries: list[Entry] = []
        self.made: dict[int, tuple[int, int]] = {}  # by the id of a tensor, its latest source

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():  # as torch.cond does to its branches
            return func(*args, **kwargs)
        if name_of(func) in _FACTS:
            with torch._C.DisableTorchFunction():
                return func(*args, **kwargs)
        if found := parts(func, args, kwargs):
            return tuple(found)
        return self._note(func, *_mapped((tuple(args), kwargs), self.taken))

    def puts_off(self, known: bool) -> bool:
        raise NotImplementedError

    def run(self, entry: Entry) -> Any:
        raise NotImplementedError

    def noted(self) -> None:
        """Called after each new entry."""

    def taken(self, tensor: Tensor) -> Tensor:
        """A part is read where it is first used, as `x[t]` would be."""
        if not (isinstance(tensor, StandIn) and tensor.part_of):
            return tensor
        whole, picks = tensor.part_of
        return self._note(READ, (self.taken(whole), as_index(picks)), {})

    def _note(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        picks, operands = indexing(func, args, kwargs), list[Tensor]()
        kind: Hashable = func, _kind((args, kwargs))
        if picks is not None:
            func, values = (WRITE, args[2:]) if name_of(func) == "__setitem__" else (READ, ())
            args = (args[0], as_index(picks), *values)
            kind = func, *((len(x), x.step) if isinstance(x, range) else x is None for x in picks), _kind(values)
        _mapped((args, kwargs), operands.append)
        context = torch.is_grad_enabled(), *(torch.is_autocast_enabled(device) for device in ("cpu", "cuda"))
        entry = Entry(func, (args, kwargs), kind, context, operands, picks)
        entry.sources = [self.made.get(id(each)) for each in operands]
        key = kind, context, *map(form_of, operands)
        if self.puts_off(key in self.answers):
            entry.answer = answer = self.answers[key]
            pairs = zip(answer.forms, answer.views, strict=True)
            made = [StandIn(form, None if at is None else operands[at]) for form, at in pairs if answer.same is None]
            result = answer.sequence(made) if answer.sequence else made[0] if made else None
            result = result if answer.same is None else operands[answer.same]
        else:
            result = self.run(entry)
            if entry.answer:
                self.answers.setdefault(key, entry.answer)
        if entry.answer and entry.answer.same is not None and not entry.answer.writes:  # as `.float()` of a float
            return result
        entry.results = [each for each in listed(result) if isinstance(each, Tensor)]
        self.made |= {id(each): (len(self.entries), place) for place, each in enumerate(entry.results)}
        self.entries.append(entry)
        self.noted()
        return result

    def make(self, entry: Entry, operands: Sequence[Tensor]) -> Any:
        """Makes the call on tensors in place of its stand-ins, and learns what it does."""
        before = _versions(operands)
        result = entry.call(operands)
        written = [*map(operator.ne, before, _versions(operands))]
        same = next((at for at, each in enumerate(operands) if each is result), None)
        results = listed(result)
        memories = [*map(memory_of, operands)]
        if all(isinstance(each, Tensor) and each.layout == torch.strided for each in results):
            forms = tuple(map(form_of, results))
            views = tuple(memories.index(at) if (at := memory_of(each)) in memories else None for each in results)
            plain = all(at == memories[0] for at, changed in zip(memories, written, strict=True) if changed)
            stores = entry.func is WRITE and entry.picks is not None
            returns = same == 0 if any(written) else bool(results)
            if plain and (stores or returns) and all(type(size) is int for form in forms for size in form.shape):
                sequence = type(result) if isinstance(result, tuple | list) else None
                entry.answer = Answer(forms, views, same, stores or any(written), sequence)
        return result if same is None else entry.operands[same]


def listed(result: Any) -> Sequence[Any]:
    return result if isinstance(result, tuple | list) else [] if result is None else [result]


def _versions(tensors: Sequence[Tensor]) -> list[int]:
    with torch._C.DisableTorchFunction():
        return [each._version for each in tensors]
