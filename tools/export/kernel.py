"""Writes kernel.py: the generated code, the original, and the ModelNew that chooses between them."""

import ast
import hashlib
import inspect
import re
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from operator import attrgetter
from pathlib import Path

import jinja2
import torch

from hotloop.tasks import Task, results
from hotloop.tasks.capture.program import attribute
from hotloop.tasks.dims import Dims, ranges_of
from hotloop.tasks.formats.syntax import Script, is_docstring, is_import, unused_name
from hotloop.tasks.reads import check
from hotloop.tools.codegen.host import ENTRIES
from hotloop.tools.compiler import Built
from hotloop.tools.export.call import layout, literal, verified_call
from hotloop.tools.export.original import BANNED_WORDS, merge_imports, trimmed
from hotloop.tools.export.runtime import drop_in, guard, saving

_RULE = "# " + "-" * 20 + " {} " + "-" * 20
_LAUNCH = re.compile(r"^ +(\w+)\[\(.*,\)\]\(", re.MULTILINE)


@dataclass(frozen=True)
class _Runtime:
    """The code that is the same in every file."""

    imports: str
    body: str
    names: dict[str, str | None]


@dataclass(frozen=True)
class _Op:
    """How the kernel is registered with torch.library."""

    name: str
    schema: str
    written: list[int]
    results: int
    packed: str  # turns the Python for a sequence of results into what the schema returns

    def lists(self, arguments: Sequence[str]) -> str:
        """Python for the op's arguments, from that for the tensors of `run`."""
        read = [each for place, each in enumerate(arguments) if place not in self.written]
        written = [arguments[place] for place in self.written]
        return ", ".join(f"[{', '.join(part)}]" for part in (read, written)[: 1 + bool(written)])


def kernel_source(task: Task, built: Built, gaps: Sequence[Dims] = ()) -> str:
    """The full text of a file that defines ModelNew, and needs nothing of hotloop. The original serves the `gaps`.

    Raises TaskError if no kernel can stand in for the task.
    """
    call, runtime = verified_call(task), _runtime()
    generated, original = Script(built.source), trimmed(task.source, task.constructor)
    generated.body = [statement for statement in generated.body if not is_docstring(statement)]
    launched = _LAUNCH.findall(built.source) if built.ir and task.device == "cuda" else []
    entries: dict[str, str] = {name: name for name in (*ENTRIES, *launched) if name in generated.defined()}
    draft = Script(_wrapper(task, built, gaps, entries, task.constructor, facts=()))
    ours = runtime.names | draft.defined()
    ours |= dict.fromkeys(draft.mentioned() - {task.constructor, *entries, *ours})
    builtins = dict.fromkeys(original.mentioned() - original.defined().keys())

    renamed = make_way(generated, builtins | ours, "kernel")
    ours = dict.fromkeys(generated.mentioned()) | ours | generated.defined()
    entries = {name: renamed.get(name, name) for name in entries}
    constructor = make_way(original, ours, "original").get(task.constructor, task.constructor)
    wrapper = Script(_wrapper(task, built, gaps, entries, constructor, call.assumes.facts))

    imports = merge_imports([generated, original, Script(runtime.imports), wrapper])
    sections = {
        "The original": original.render(),  # first, which the wrapper's COPIES counts on
        "The kernel": generated.render(),
        "What every drop-in needs": runtime.body,
        "The drop-in module": wrapper.render(),
    }
    texts = [f"{_RULE.format(title)}\n\n{text}" for title, text in sections.items()]
    return "\n\n".join([f"{_header(task, built)}\n\n{imports}\n", *texts])


@cache
def _runtime() -> _Runtime:
    imports, bodies = [], []
    for script in (Script(inspect.getsource(module)) for module in (check, guard, saving, drop_in)):
        lines = (ast.unparse(statement) for statement in script.body if is_import(statement))
        imports += [line for line in lines if not line.startswith("from hotloop")]
        script.body = [each for each in script.body if not is_import(each) and not is_docstring(each)]
        bodies.append(script.render())
    whole = Script("\n".join([*imports, *bodies]))
    return _Runtime("\n".join(imports), "\n\n".join(bodies), dict.fromkeys(whole.mentioned()) | whole.defined())


def make_way(script: Script, taken: dict[str, str | None], prefix: str) -> dict[str, str]:
    """Rename the globals of `script` that mean something else in `taken`."""
    clashes = [
        name for name, meaning in script.defined().items() if name in taken and (not meaning or meaning != taken[name])
    ]
    names = {name: unused_name(f"{prefix}_{name}", [*taken, *script.mentioned()]) for name in clashes}
    script.rename(names)
    return names


def _header(task: Task, built: Built) -> str:
    name = "".join(char if char.isalnum() or char in "_.-" else "_" for char in task.name)
    notes = [
        "ModelNew takes the original's constructor arguments and loads its state_dict. ModelNew.from_module(module) "
        "shares a live module's parameters.",
        "The kernel runs for the call that is described at the end of this file, under torch.no_grad(), also inside "
        "torch.compile. Any other call runs the original code and warns once, or raises if ModelNew.strict is set.",
    ]
    if task.dropout:
        notes.append("The kernel has no dropout, so a call that applies dropout runs the original code.")
    if built.fallback_ops:
        notes.append(f"Left to PyTorch: {', '.join(built.fallback_ops)}.")
    paragraphs = "\n\n".join(textwrap.fill(note, 110) for note in notes)
    return f'"""A kernel for {name}, generated by hotloop.\n\n{paragraphs}\n"""'


def _wrapper(
    task: Task,
    built: Built,
    gaps: Sequence[Dims],
    entries: Mapping[str, str],
    constructor: str,
    facts: Sequence[str],
) -> str:
    call, reference = verified_call(task), getattr(task.namespace(), task.constructor)
    state = list(dict.fromkeys(str(argument.key) for argument in built.arguments if argument.kind == "state"))
    arguments = [
        f"values[{argument.key}]" if argument.kind == "input" else f"state[{state.index(str(argument.key))}]"
        for argument in built.arguments
    ]
    tensors = {place: leaf for place, leaf in enumerate(call.leaves) if isinstance(leaf.value, torch.Tensor)}
    first = {id(leaf.value): place for place, leaf in reversed(tensors.items())}
    distinct = sorted(first.values())
    announced = set(task.mutates) - set(task.statistics)  # a norm's statistics may change before its backward
    return _template().render(
        task=task,
        assumes=call.assumes,
        constructor=constructor,
        inherits=isinstance(reference, type),
        overrides_call=isinstance(reference, type) and reference.__call__ is not torch.nn.Module.__call__,
        run=entries["run"],
        results_like=entries.get("results_like"),
        launched=[entries[name] for name in entries if name not in ENTRIES],
        ours=bool(built.ir),
        op=_op(task, built) if "results_like" in entries else None,
        ranges=ranges_of(task.dims),
        gaps=tuple(tuple((dim.low, dim.high) for dim in gap) for gap in gaps),
        measured=[dim.axes[0] for dim in task.dims],
        arguments=arguments,
        returns=built.returns,
        helpers=results.helpers(built.returns),
        names=tuple(call.names),
        defaults=call.defaults,
        nesting=call.nesting,
        leaves=_tuple(leaf.expression for leaf in call.leaves),
        tensors=_tuple(f"values[{place}]" for place in tensors),
        scalars=[(at, leaf.name, literal(leaf.value)) for at, leaf in enumerate(call.leaves) if at not in tensors],
        expected=[
            *((leaf.name, layout(leaf.value, _varying(task, place))) for place, leaf in tensors.items()),
            *((name, layout(attrgetter(name)(call.module), {})) for name in state),
        ],
        state=state,
        same=[
            (first[id(leaf.value)], place, f"{tensors[first[id(leaf.value)]].name} and {leaf.name} are not one tensor")
            for place, leaf in tensors.items()
            if place not in distinct
        ],
        written=_tuple(f"values[{place}]" for place in distinct if place in task.mutates).removeprefix("()"),
        unwritten=_tuple(f"values[{place}]" for place in distinct if place not in task.mutates),
        written_state=_tuple(f"state[{at}]" for at, name in enumerate(state) if name in task.mutates).removeprefix(
            "()"
        ),
        versioned=[place for place, argument in enumerate(built.arguments) if argument.key in announced],
        facts=[BANNED_WORDS.sub(lambda word: f"\\x{ord(word[0][0]):x}{word[0][1:]}", fact) for fact in facts],
        digests=call.digests,
        trace_digest=call.trace_digest,
        function_node=call.function_node,
    )


def _varying(task: Task, place: int) -> dict[int, str]:
    return {axis: dim.name for dim in task.dims for at, axis in dim.axes if at == place}


def _tuple(items: Iterable[str]) -> str:
    items = list(items)
    return f"({', '.join(items)}{',' * (len(items) == 1)})"


def _op(task: Task, built: Built) -> _Op:
    """Its name follows from its code, so two files that register one name register one kernel. Tensors go in lists,
    since an op can have only 64 arguments."""
    written = [place for place, argument in enumerate(built.arguments) if argument in built.written]
    items = (ast.unparse(node) for node in ast.walk(ast.parse(built.returns)) if isinstance(node, ast.Subscript))
    count = max((int(found[1]) + 1 for item in items if (found := re.fullmatch(r"out\[(\d+)\]", item))), default=0)
    returned = "Tensor" if count == 1 else f"({', '.join(['Tensor'] * count)})"
    schema = f"(Tensor[] read{', Tensor(a!)[] written' * bool(written)}) -> {returned}"
    digest = hashlib.sha256(f"{task.hash}{built.source}{schema}".encode()).hexdigest()[:10]
    packed = {0: "None", 1: "{}[0]"}.get(count, f"tuple({{}}[:{count}])")
    return _Op(f"kernel_{digest}", schema, written, count, packed)


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["repr"] = repr
    environment.globals["attribute"] = attribute
    return environment.get_template("wrapper.py.jinja")
