"""How a call's arguments are nested, as text for another process. Unlike torch's own, it takes any named tuple."""

import json
from typing import Any

from torch.utils import _pytree as pytree

from hotloop.tasks.capture.rebuild import result_class
from hotloop.tasks.results import class_key

_MARK = "named tuple "  # such a tuple crosses as a dict with one key, which says its class


def dumps(tree: pytree.TreeSpec) -> str:
    def marked(value: Any) -> Any:
        if not is_named_tuple(value):
            return value
        key = _MARK + json.dumps(class_key(type(value)))
        return {key: pytree.tree_map(marked, list(value), is_leaf=is_named_tuple)}

    return pytree.treespec_dumps(pytree.tree_structure(pytree.tree_map(marked, _blank(tree), is_leaf=is_named_tuple)))


def loads(text: str) -> pytree.TreeSpec:
    def is_marked(value: Any) -> bool:
        return type(value) is dict and len(value) == 1 and str(*value).startswith(_MARK)

    def named(value: Any) -> Any:
        if not is_marked(value):
            return value
        ((key, items),) = value.items()
        return named_tuple(json.loads(key.removeprefix(_MARK)), pytree.tree_map(named, items, is_leaf=is_marked))

    return pytree.tree_structure(pytree.tree_map(named, _blank(pytree.treespec_loads(text)), is_leaf=is_marked))


def is_named_tuple(value: Any) -> bool:
    return isinstance(value, tuple) and hasattr(value, "_fields")


def named_tuple(key: list[Any], items: list[Any]) -> tuple[Any, ...]:
    """`key` is a class's, from JSON. Such text never causes an import."""
    module, name, _, fields, _ = key
    return tuple.__new__(result_class((module, name, "tuple", tuple(fields), False)), items)


def _blank(tree: pytree.TreeSpec) -> Any:
    return pytree.tree_unflatten([0] * tree.num_leaves, tree)
