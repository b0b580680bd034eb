import collections
import dataclasses
import enum
import subprocess
import sys
import types
import typing

import pytest
import torch
from torch.utils import _pytree as pytree

from hotloop.tasks import TaskError, results
from hotloop.tasks.capture import nesting


class Pair(typing.NamedTuple):
    low: torch.Tensor
    high: torch.Tensor


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    value: torch.Tensor
    note: str = "it's\n"


class Side(enum.Enum):
    LEFT = 1


class Holder:
    def __init__(self, x):
        self.doubled, self.device, self.kind, self.side, self.count = x * 2, x.device, Pair, Side.LEFT, 3


class Both(collections.OrderedDict):
    def __setitem__(self, key, value):
        super().__setitem__(key, value)
        setattr(self, key, value)


def everything(x):
    holder = Holder(x)
    plain = [None, 1.5, float("-inf"), True, x.dtype, x.shape, {1: (x,), (2, "a"): []}]
    return Pair(x, x + 1), x.max(0), Frozen(x + 2), Both(first=x + 3, held=holder), holder, plain


def rebuilder(result):
    out = []
    expression = results.spell(result, lambda tensor: out.append(tensor) or f"out[{len(out) - 1}]")
    source = f"import torch\n{results.helpers(expression)}\ndef forward(self, out):\n    return {expression}\n"
    return source, out


def loaded(source):
    namespace = {}
    exec(source, namespace)
    return namespace["forward"]


@pytest.mark.parametrize("compiled", [False, True])
def test_a_result_is_made_again_with_the_very_same_classes(compiled):
    want = everything(torch.arange(3.0))
    source, out = rebuilder(want)
    forward = torch.compile(loaded(source), fullgraph=True, backend="eager") if compiled else loaded(source)
    got = forward(torch.nn.Identity(), [tensor + 10 for tensor in out])
    assert list(map(type, got)) == list(map(type, want))
    assert results.outline(got) == results.outline(want)
    moved = [leaf + 10 if torch.is_tensor(leaf) else leaf for leaf in results.leaves(want)]
    torch.testing.assert_close(results.leaves(got), moved)
    assert got[3].held is got[3]["held"] is got[4]
    assert (got[2].note, got[4].kind, got[4].side, got[5][5]) == ("it's\n", Pair, Side.LEFT, (3,))


def test_a_process_without_the_classes_gets_the_same_outline():
    want = types.SimpleNamespace(all=everything(torch.arange(3.0)))
    source, out = rebuilder(want)
    check = f"from hotloop.tasks import results\nprint(results.outline(forward(None, [torch.ones(1)] * {len(out)})))"
    printed = subprocess.run([sys.executable, "-c", source + check], capture_output=True, text=True)
    assert printed.stdout.strip() == results.outline(want), printed.stderr


def test_of_two_classes_with_one_name_the_callers_own_is_taken():
    def make():
        @dataclasses.dataclass
        class Local:
            value: torch.Tensor

        return lambda x: Local(x)

    x, functions = torch.ones(1), [make(), make()]
    forward = loaded(rebuilder(functions[0](x))[0])
    for function in functions:
        assert type(forward(types.SimpleNamespace(_live_module=function), [x])) is type(function(x))


def test_outlines_tell_types_and_nesting_apart():
    x = torch.ones(1)
    forms = [x, (x,), [x], (x, x), Pair(x, x), {"a": x}, {"b": x}, (x, None), (x, 1), (x, 1.0), (x, "a"), x.max(0)]
    assert len(set(map(results.outline, forms))) == len(forms)


def test_what_cannot_be_made_again_is_refused():
    cycle, deep, wide = [], [], [1]
    cycle.append(cycle)
    for _ in range(40):
        deep = [deep]
    for _ in range(20):
        wide = [wide, wide]
    odd = [(cycle, "holds itself"), (deep, "32 deep"), (wide, "100000 values"), ({torch.ones(1): 1}, "as a key")]
    hidden = [lambda: 1, torch.ones(1).numpy(), collections.deque(), torch.nn.ReLU(), torch.Generator()]
    for result, words in [*odd, *((each, f"a {type(each).__name__}, which") for each in hidden)]:
        with pytest.raises(TaskError, match=words):
            results.leaves(result)


def test_the_nesting_of_arguments_crosses_as_text_with_its_named_tuples():
    named, plain = (pytree.tree_structure([kind(1, {"a": kind([2], 3)}), 4]) for kind in (Pair, lambda *items: items))
    assert nesting.loads(nesting.dumps(named)) == named != plain
    assert nesting.dumps(plain) == pytree.treespec_dumps(plain)
