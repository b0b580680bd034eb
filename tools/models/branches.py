"""Lets a CUDA graph hold a call that branches on its arguments' values, as on whether a mask has any padding.

The watched call notes each such question with the ops that lead to it. The capture is given the same answers, and a
replay first asks the questions of its own arguments.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from hotloop.tasks.arguments import tensors_in
from hotloop.tools.partition.effects import Watch

MOST_OPS = 64  # that lead to one question


class Term(NamedTuple):
    """A tensor that follows from the call's tensors alone."""

    value: Callable[[Sequence[Tensor]], Tensor]
    ops: int
    varies: bool


class Branch(NamedTuple):
    question: Term
    answer: bool


class _Leaf:
    def __init__(self, term: Term) -> None:
        self.term = term


class BranchWatch(Watch):
    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.branches: list[Branch] = []
        self._terms, self._is_asking = WeakIdKeyDictionary(), False
        for place, tensor in enumerate(inputs):
            self._terms[tensor] = Term(lambda given, place=place: given[place], 0, True)  # type: ignore[misc]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._is_asking:
            return func(*args, **kwargs)
        result = super().__torch_dispatch__(func, types, args, kwargs)
        terms = [self._terms.get(each) for each in tensors_in((args, kwargs))]
        if func._schema.is_mutable:
            for stale in [each for each in self._terms if id(each.untyped_storage()) in self.written]:
                del self._terms[stale]
        elif all(terms) and torch.Tag.nondeterministic_seeded not in func.tags:
            ops, varies = 1 + sum(each.ops for each in terms), any(each.varies for each in terms)
            spelt = tree_map_only(Tensor, lambda each: _Leaf(self._terms[each]), (args, kwargs))
            for place, each in enumerate(tree_leaves(result)):
                if isinstance(each, Tensor) and ops <= MOST_OPS and each not in self._terms:
                    self._terms[each] = Term(_evaluator(func, spelt, place), ops, varies)
        return result

    @contextmanager
    def asking(self) -> Iterator[None]:
        def ask(tensor: Tensor) -> bool:
            self._is_asking = tensor in self._terms
            try:
                answer = _truth(tensor)
            finally:
                self._is_asking = False
            if tensor in self._terms:
                self.branches.append(Branch(self._terms[tensor], answer))
            return answer

        with _patched(Tensor, "__bool__", ask):
            yield


_truth = Tensor.__bool__


def _evaluator(func: Any, spelt: Any, place: int) -> Callable[[Sequence[Tensor]], Tensor]:
    def value(given: Sequence[Tensor]) -> Tensor:
        args, kwargs = tree_map_only(_Leaf, lambda leaf: leaf.term.value(given), spelt)
        return tree_leaves(func(*args, **kwargs))[place]

    return value


def still_taken(branches: Sequence[Branch], inputs: Sequence[Tensor]) -> bool:
    return all(bool(question.value(inputs)) == answer for question, answer in branches if question.varies)


@contextmanager
def as_watched(branches: Sequence[Branch]) -> Iterator[None]:
    """Nor is the model told of the capture: transformers would build a dense mask, to spare itself a question."""
    answers = iter(branches)

    def answer(tensor: Tensor) -> bool:
        if (branch := next(answers, None)) is None:
            raise RuntimeError("it asked more of a tensor's values than when it was watched")
        return branch.answer

    with _patched(Tensor, "__bool__", answer), _patched(torch.cuda, "is_current_stream_capturing", lambda: False):
        yield


def _patched(owner: object, name: str, function: Callable[..., Any]) -> Any:
    """For this thread alone."""
    own, thread = getattr(owner, name), threading.get_ident()
    return mock.patch.object(owner, name, lambda *args: (function if threading.get_ident() == thread else own)(*args))
