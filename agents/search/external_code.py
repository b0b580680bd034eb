"""Candidates from the text of a model or a user. Their code is parsed and wrapped here, and run only in the sandbox.

A text's knobs are the integers that a `# tune: 32, 64, 128` comment marks or, with no such comment, those of its
Triton launches.
"""

import ast
import hashlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from hotloop.agents.llm.answers import check_syntax
from hotloop.agents.search.run import TaskRun
from hotloop.memory.records import Candidate, Origin
from hotloop.tasks.formats.syntax import SourceFile
from hotloop.tools import compiler
from hotloop.tools.codegen.c import launcher, prelude
from hotloop.tools.codegen.host import results_like
from hotloop.tools.compiler import Argument, Built, Illegal, Knobs, Recipe, Strategy
from hotloop.tools.export import kernel_source

_LAUNCH = re.compile(r"\w\[[^\n]*\]\(|(?<!def )\b_launch\(|<<<")
_LIBRARY_CALL = re.compile(r"\b(?:torch|F|aten)\.[\w.]*(?:mm|matmul|linear|conv\w*|einsum|attention)\b| @ ")

MOST_KNOBS = 12
LAUNCH_OPTIONS = {"num_warps": (4, (1, 2, 4, 8, 16)), "num_stages": (3, (1, 2, 3, 4, 5))}  # default, choices

_MARK = re.compile(r"(?:#|//) *tune: *[\[(]?(\d{1,9}(?: *, *\d{1,9})*)")
_LAST_INTEGER = re.compile(r"(?<![\w.])(\d{1,9})(?![\w.])\D*$")
_NAME = re.compile(r"(?<![#\w])[A-Za-z_]\w*")


def identify(text: str, origin: Origin) -> dict[str, Any]:
    """A text is a strategy of its own, which its variants with other knobs share."""
    name = f"{origin}-{hashlib.sha256(text.encode()).hexdigest()[:6]}"
    return {"origin": origin, "strategy": name, "knobs": dict(knobs_of(name, text).seeds[0]), "text": text}


def from_code(run: TaskRun, text: str, **fields: Any) -> Candidate:
    """Code that defines `run` gets the guards of the compiler's kernels. A file with a ModelNew stays as it is."""
    code = with_knobs(text, fields["knobs"])
    check_syntax(code)
    script = SourceFile(code)
    if "ModelNew" in script.defined():
        kernel = code
    elif "run" in script.defined():
        arguments, returns = signature(run)
        source = _c_support(script, code) + code
        built = Built(Recipe(()), "", source, tuple(arguments), returns, (), (), False, {})
        # With `results_like`, the kernel registers as an op.
        if run.trace and not run.trace.lowered.program.assumes and "results_like" not in script.mentioned():
            blanks = results_like(run.trace.lowered.program, run.task.device).text()
            built = replace(built, source=f"{source}\n\nimport torch\n\n\n{blanks}", written=run.trace.lowered.written)
        try:
            kernel = kernel_source(run.task, built)
        except (SyntaxError, RecursionError) as error:
            raise Illegal(f"the code cannot be made part of a kernel file: {error}") from None
    else:
        raise Illegal("the code defines no `run` at its top level")
    features: dict[str, float] = {"kernels": len(_LAUNCH.findall(code)), "calls": len(_LIBRARY_CALL.findall(code))}
    return Candidate(id=run.keep(kernel), text=text, features=features, **fields)


def code_of(candidate: Candidate, run: TaskRun) -> str:
    """What a model reads and edits: the kernel without the original, the guards and the C support."""
    if candidate.moves is not None:
        module = rebuilt(candidate, run).module
        assert module
        return module.for_editing()
    return with_knobs(candidate.text, candidate.knobs) if candidate.text else run.kernel(candidate.id)


def rebuilt(candidate: Candidate, run: TaskRun) -> Built:
    assert run.trace is not None and candidate.moves is not None
    return compiler.rebuild(run.trace, run.bench.target, Recipe(tuple(candidate.moves), candidate.library))


def signature(run: TaskRun) -> tuple[dict[Argument, torch.Tensor], str]:
    """The arguments of `run`, and what forward makes of `out`, the tuple that it returns."""
    module, inputs = run.sketch
    values = {Argument("input", place): leaf for place, leaf in enumerate(tree_leaves(inputs))}
    for prefix, part in module.named_modules():
        held = {**dict(part.named_parameters(recurse=False)), **dict(part.named_buffers(recurse=False)), **vars(part)}
        values |= {Argument("state", f"{prefix}.{name}".lstrip(".")): value for name, value in held.items()}
    if run.trace is None:
        return {argument: value for argument, value in values.items() if isinstance(value, torch.Tensor)}, "out[0]"
    values[compiler.SEED] = torch.empty((), dtype=torch.int64, device="meta")
    return {argument: values[argument] for argument in run.trace.lowered.arguments}, run.trace.exported.returns


def _c_support(script: SourceFile, code: str) -> str:
    """The C back end's launcher and math, for code that uses them and does not define them."""
    missing = script.mentioned() - script.defined().keys()
    support = launcher() if missing & {"_launch", "_load"} else ""
    if "C_HELPERS" in missing:
        support += f"\n\nC_HELPERS = r'''{prelude.helpers(prelude.NAME.findall(code))}'''\n\n"
    return support


@dataclass(frozen=True)
class _Site:
    name: str
    line: int  # from 0
    start: int  # in characters
    end: int
    value: int
    choices: tuple[int, ...]
    form: str = "{}"  # an option that the text leaves at its default has to be inserted


def knobs_of(name: str, text: str) -> Strategy:
    """All the settings of one text, with its own as the seed."""
    sites = _sites(text)
    space = {site.name: tuple(sorted({site.value, *site.choices})) for site in sites}
    return Strategy(name, "", space, ({site.name: site.value for site in sites},))


def with_knobs(text: str, knobs: Knobs) -> str:
    lines = text.split("\n")
    for site in sorted(_sites(text), key=lambda site: site.start, reverse=True):
        if (value := knobs.get(site.name, site.value)) != site.value:
            line = lines[site.line]
            lines[site.line] = line[: site.start] + site.form.format(value) + line[site.end :]
    return "\n".join(lines)


def _sites(text: str) -> list[_Site]:
    found = list(_marked(text)) or list(_launch_settings(text))
    return list({site.name: site for site in found}.values())[:MOST_KNOBS]


def _marked(text: str) -> Iterator[_Site]:
    for number, line in enumerate(text.split("\n")):
        if (mark := _MARK.search(line)) and (integer := _LAST_INTEGER.search(line[: mark.start()])):
            word = _NAME.search(line[: mark.start()])
            name = f"{word[0] if word else 'value'}@{number + 1}"
            yield _Site(name, number, *integer.span(1), int(integer[1]), tuple(map(int, mark[1].split(","))))


def _launch_settings(text: str) -> Iterator[_Site]:
    """Warps, stages and block sizes. A size that the grid does not follow gives a wrong kernel, which is rejected."""
    try:
        nodes, lines = list(ast.walk(ast.parse(text))), text.split("\n")
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return  # moves, which the compiler will refuse with a better reason
    kernels = {
        node.name: [argument.arg for argument in node.args.args]
        for node in nodes
        if isinstance(node, ast.FunctionDef)
        and [ast.unparse(each).endswith("jit") for each in node.decorator_list] == [True]
    }

    def column(line: int, offset: int | None) -> int:
        return len(lines[line].encode()[:offset].decode())  # the parser counts bytes

    for call in nodes:
        if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Subscript) and (call.args or call.keywords)):
            continue
        if (parameters := kernels.get(ast.unparse(call.func.value))) is None:
            continue
        given = dict(zip(parameters, call.args, strict=False))
        given |= {each.arg or "**": each.value for each in call.keywords}
        for name, argument in given.items():
            literal = _literal(argument, nodes)
            if literal and isinstance(value := literal.value, int) and (choices := _choices(name, value)):
                line = literal.lineno - 1
                start, end = column(line, literal.col_offset), column(line, literal.end_col_offset)
                label = argument.id if isinstance(argument, ast.Name) else name
                yield _Site(f"{label}@{line + 1}", line, start, end, value, choices)
        last = call.keywords[-1] if call.keywords else call.args[-1]
        line = (last.end_lineno or 1) - 1
        end = column(line, last.end_col_offset)
        for name, (default, choices) in LAUNCH_OPTIONS.items():
            if name not in given and "**" not in given:
                yield _Site(f"{name}@{line + 1}", line, end, end, default, choices, f", {name}={{}}")


def _literal(argument: ast.expr, nodes: list[ast.AST]) -> ast.Constant | None:
    """The argument's value, where it is written out, or is a name that is assigned once."""
    if isinstance(argument, ast.Name):
        values = [
            node.value for node in nodes if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == argument.id
        ]
        argument = values[0] if len(values) == 1 else argument
    return argument if isinstance(argument, ast.Constant) else None


def _choices(name: str, value: int) -> tuple[int, ...]:
    if name in LAUNCH_OPTIONS:
        return LAUNCH_OPTIONS[name][1]
    if re.search("block|tile", name, re.IGNORECASE) and value >= 16 and value.bit_count() == 1:
        return tuple(size for size in (value // 4, value // 2, value * 2, value * 4) if size >= 16)
    return ()
