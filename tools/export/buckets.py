"""Joins the kernels of several buckets of sizes into one module, whose `run` chooses among them."""

import ast
import io
import tokenize
from collections.abc import Mapping, Sequence
from dataclasses import replace

from hotloop.tasks.dims import Dims
from hotloop.tasks.formats.syntax import Script, is_import
from hotloop.tools.codegen.host import ENTRIES
from hotloop.tools.compiler import Argument, Built


def combine(kernels: Mapping[Dims, Built]) -> Built:
    """The buckets come smallest first. The result's recipe and IR are those of the last."""
    dims, last = list(kernels.items())[-1]
    measured = [Argument("input", dim.axes[0][0]) for dim in dims]
    arguments = tuple(dict.fromkeys([*measured, *(each for built in kernels.values() for each in built.arguments)]))
    parameters = {argument: f"_t{place}" for place, argument in enumerate(arguments)}  # no size starts so
    sizes = [f"{dim.name} = {parameters[own]}.shape[{dim.axes[0][1]}]" for dim, own in zip(dims, measured, strict=True)]

    imports: dict[str, None] = {}
    definitions: dict[str, str] = {}
    calls: dict[str, list[tuple[Dims, str]]] = {entry: [] for entry in ENTRIES}
    for bucket, built in kernels.items():
        imports |= dict.fromkeys(ast.unparse(node) for node in ast.parse(built.source).body if is_import(node))
        names = _add(definitions, built.source, "_".join(str(dim.high) for dim in bucket))
        for entry in ENTRIES:
            calls[entry].append((bucket, f"{names[entry]}({', '.join(map(parameters.__getitem__, built.arguments))})"))

    choosers = [
        "\n    ".join([f"def {entry}({', '.join(parameters.values())}):", *sizes, *_choice(calls[entry])])
        for entry in ENTRIES
    ]
    return replace(
        last,
        source="\n\n\n".join(["\n".join(imports), *definitions.values(), *choosers]) + "\n",
        arguments=arguments,
        written=tuple(dict.fromkeys(each for built in kernels.values() for each in built.written)),
        fallback_ops=tuple(dict.fromkeys(each for built in kernels.values() for each in built.fallback_ops)),
        library_ops=tuple(dict.fromkeys(each for built in kernels.values() for each in built.library_ops)),
        algebraic=any(built.algebraic for built in kernels.values()),
    )


def _add(definitions: dict[str, str], source: str, suffix: str) -> dict[str, str]:
    """Adds what a module defines, unless the same is there already. Returns the name that each ends up with."""
    lines, names = source.split("\n"), dict[str, str]()
    for node in (node for node in ast.parse(source).body if not is_import(node)):  # each uses only those above it
        first = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
        text = _renamed("\n".join(lines[first - 1 : node.end_lineno]), names)
        (name,) = Script(text).defined()
        twins = (other for other, known in definitions.items() if known == _renamed(text, {name: other}))
        fresh = f"{name}_to_{suffix}" if name in definitions or name in ENTRIES else name
        names[name] = next((other for other in twins if other.startswith(name)), fresh)
        definitions.setdefault(names[name], _renamed(text, {name: names[name]}))
    return names


def _renamed(text: str, names: Mapping[str, str]) -> str:
    """By tokens, which keeps comments and the layout of strings."""
    lines, tokens = text.split("\n"), list(tokenize.generate_tokens(io.StringIO(text).readline))
    for before, token in reversed(list(zip([None, *tokens], tokens, strict=False))):
        if token.type == tokenize.NAME and token.string in names and not (before and before.string == "."):
            (row, start), (_, end) = token.start, token.end
            lines[row - 1] = lines[row - 1][:start] + names[token.string] + lines[row - 1][end:]
    return "\n".join(lines)


def _choice(calls: Sequence[tuple[Dims, str]]) -> list[str]:
    """Sizes outside all buckets never come here, so only upper ends are compared."""
    lines = []
    for place, (bucket, call) in enumerate(calls):
        if all(later == call for _, later in calls[place:]):
            break
        lines += [f"if {' and '.join(f'{dim.name} <= {dim.high}' for dim in bucket)}:", f"    return {call}"]
    return [*lines, f"return {calls[-1][1]}"]
