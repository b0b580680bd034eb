"""Switches dropout off, since two runs with different masks cannot be compared.

In a task with a backward (`trains`), the kinds that masks.py can make from a seed stay on.
"""

import ast
import re
from functools import lru_cache

from torch import nn

from hotloop.tasks.formats.syntax import imported_names

DROPOUT = re.compile(r"(feature_)?(alpha_)?dropout([123]d)?_?")
SEEDED = re.compile(r"(feature_|native_)?dropout([123]d)?_?|scaled_dot_product_attention")
SEEDED_LAYERS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.MultiheadAttention)


def rates(module: nn.Module, trains: bool) -> list[tuple[str, str]]:
    """The submodule and attribute of every dropout rate that is to be zero."""
    found = []
    for name, part in module.named_modules():
        if trains and isinstance(part, SEEDED_LAYERS):
            continue
        if isinstance(part, nn.modules.dropout._DropoutNd):
            found.append((name, "p"))
        elif isinstance(part, nn.MultiheadAttention | nn.RNNBase):
            found.append((name, "dropout"))
    return found


def switch_off(module: nn.Module, trains: bool = False) -> None:
    for name, attribute in rates(module, trains):
        setattr(module.get_submodule(name), attribute, 0.0)


def has_dropout(module: nn.Module, trains: bool = False) -> bool:
    return any(getattr(module.get_submodule(name), attribute) for name, attribute in rates(module, trains))


@lru_cache(maxsize=32)
def has_dropout_calls(source: str, trains: bool = False) -> bool:
    return ast.dump(without_dropout_calls(ast.parse(source), trains)) != ast.dump(ast.parse(source))


def without_dropout_calls(tree: ast.Module, trains: bool = False) -> ast.Module:
    """Set the rate of every call to torch's dropout and attention functions to zero, in place."""
    from_torch = {name: path for name, path in imported_names(ast.walk(tree)) if path.partition(".")[0] == "torch"}
    for call in ast.walk(tree):
        if not isinstance(call, ast.Call):
            continue
        root, *attributes = ast.unparse(call.func).removesuffix(".default").split(".")
        if root not in from_torch:
            continue
        function = attributes[-1] if attributes else from_torch[root].rpartition(".")[2]
        if trains and SEEDED.fullmatch(function):
            continue
        if DROPOUT.fullmatch(function):
            _set_zero(call, 1, "p", add=True)
        elif function == "scaled_dot_product_attention":
            _set_zero(call, 4, "dropout_p", add=False)
    return ast.fix_missing_locations(tree)


def _set_zero(call: ast.Call, position: int, name: str, add: bool) -> None:
    keyword = next((keyword for keyword in call.keywords if keyword.arg == name), None)
    if len(call.args) > position:
        call.args[position] = _zero(call.args[position])
    elif keyword:
        keyword.value = _zero(keyword.value)
    elif add:
        call.keywords.append(ast.keyword(name, ast.Constant(0.0)))


def _zero(rate: ast.expr) -> ast.expr:
    return rate if isinstance(rate, ast.Constant) and rate.value == 0 else ast.Constant(0.0)
