"""Candidates from the text of a model or a user. Their code is parsed and wrapped here, and run only in the sandbox."""

import ast
import hashlib
import inspect
import re
from dataclasses import replace
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from hotloop.agents.search.knobs import family, with_knobs
from hotloop.agents.search.run import Run
from hotloop.memory.records import Candidate, Origin
from hotloop.tasks.formats.syntax import Script
from hotloop.tools import compiler
from hotloop.tools.codegen.c import runtime
from hotloop.tools.codegen.c.prelude import helpers_for
from hotloop.tools.codegen.host import results_like
from hotloop.tools.compiler import Argument, Built, Illegal, Recipe
from hotloop.tools.export import kernel_source

MOST_CHARACTERS = 200_000

_INCLUDES = "#include <omp.h>\n#include <stdint.h>"
_LAUNCH = re.compile(r"\w\[[^\n]*\]\(|(?<!def )\b_launch\(|<<<")
_LIBRARY_CALL = re.compile(r"\b(?:torch|F|aten)\.[\w.]*(?:mm|matmul|linear|conv\w*|einsum|attention)\b| @ ")


def identify(text: str, origin: Origin) -> dict[str, Any]:
    """The fields that make a text the first of a family, whose other members differ only in their knobs."""
    name = f"{origin}-{hashlib.sha256(text.encode()).hexdigest()[:6]}"
    return {"origin": origin, "strategy": name, "knobs": dict(family(name, text).seeds[0]), "text": text}


def check_syntax(code: str) -> None:
    if len(code) > MOST_CHARACTERS:
        raise Illegal(f"the code is over {MOST_CHARACTERS} characters long")
    try:
        ast.dump(ast.parse(code))
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise Illegal(f"the code does not parse: {error}") from None


def from_code(run: Run, text: str, **fields: Any) -> Candidate:
    """Code that defines `run` gets the guards of the compiler's kernels. A file with a ModelNew stays as it is."""
    code = with_knobs(text, fields["knobs"])
    check_syntax(code)
    script = Script(code)
    if "ModelNew" in script.defined():
        kernel = code
    elif "run" in script.defined():
        arguments, returns = signature(run)
        source = _c_support(script, code) + code
        built = Built(Recipe(()), "", source, tuple(arguments), returns, (), (), False, {})
        if (
            run.trace and not run.trace.lowered.program.assumes and "results_like" not in script.mentioned()
        ):  # with it, the kernel registers as an op
            blanks = results_like(run.trace.lowered.program, run.task.device)
            built = replace(built, source=f"{source}\n\nimport torch\n\n\n{blanks}", written=run.trace.lowered.written)
        try:
            kernel = kernel_source(run.task, built)
        except (SyntaxError, RecursionError) as error:
            raise Illegal(f"the code cannot be made part of a kernel file: {error}") from None
    else:
        raise Illegal("the code defines no `run` at its top level")
    features: dict[str, float] = {"kernels": len(_LAUNCH.findall(code)), "calls": len(_LIBRARY_CALL.findall(code))}
    return Candidate(id=run.keep(kernel), text=text, features=features, **fields)


def code_of(candidate: Candidate, run: Run) -> str:
    """What a model reads and edits: the kernel without the original, the guards and the C support."""
    if candidate.moves is not None:
        source = re.sub(r"^def results_like\(.*?\n\n\n", "", _rebuilt(candidate, run).source, flags=re.M | re.S)
        return _without_c_support(source)
    return with_knobs(candidate.text, candidate.knobs) if candidate.text else run.kernel(candidate.id)


def _rebuilt(candidate: Candidate, run: Run) -> Built:
    assert run.trace is not None and candidate.moves is not None
    return compiler.rebuild(run.trace, run.bench.target, Recipe(tuple(candidate.moves), candidate.library))


def signature(run: Run) -> tuple[dict[Argument, torch.Tensor], str]:
    """The arguments of `run`, and what forward makes of `out`, the tuple that it returns."""
    module, inputs = run.sketch
    values = {Argument("input", place): leaf for place, leaf in enumerate(tree_leaves(inputs))}
    for prefix, part in module.named_modules():
        held = {**dict(part.named_parameters(recurse=False)), **dict(part.named_buffers(recurse=False)), **vars(part)}
        values |= {Argument("state", f"{prefix}.{name}".lstrip(".")): value for name, value in held.items()}
    if run.trace is None:
        return {argument: value for argument, value in values.items() if isinstance(value, torch.Tensor)}, "out[0]"
    return {argument: values[argument] for argument in run.trace.lowered.arguments}, run.trace.exported.returns


def _c_support(script: Script, code: str) -> str:
    """The C back end's launcher and math, for code that uses them and does not define them."""
    missing = script.mentioned() - script.defined().keys()
    support = inspect.getsource(runtime) if missing & {"_launch", "_load"} else ""
    if "C_HELPERS" in missing:
        helpers = "\n\n".join([_INCLUDES, *helpers_for(code)])
        support += f"\n\nC_HELPERS = r'''\n{helpers}\n'''\n\n"
    return support


def _without_c_support(source: str) -> str:
    """The inverse, for the compiler's own modules: it is most of their text, and a model pays to read it."""
    if _INCLUDES not in source:
        return source
    for helper in helpers_for(source):
        source = source.replace(f"{helper}\n\n", "")
    script = Script(source.replace(f"r'''\n{_INCLUDES}\n", "C_HELPERS + r'''"))
    support = {ast.dump(statement) for statement in ast.parse(inspect.getsource(runtime)).body}
    script.body = [statement for statement in script.body if ast.dump(statement) not in support]
    return f"import torch\n\n{script.render()}"
