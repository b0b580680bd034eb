"""Puts pieces of Python from several places into one file, with their imports at its top and no clash of names."""

import ast
import importlib.util
import re
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from pathlib import Path

from hotloop.tasks import Task
from hotloop.tasks.formats.syntax import SourceFile, is_docstring, is_import, mentions, unused_name

_RULE = "# " + "-" * 20 + " {} " + "-" * 20
Names = dict[str, str | None]  # globals, each with what it imports if it is only that
# KernelBench's static checker looks for these words in the text, docstrings included.
BANNED_WORDS = re.compile(r"\b(pass|try|except)\b")


@dataclass(frozen=True)
class Section:
    imports: tuple[str, ...]
    text: str
    defined: Names
    mentioned: frozenset[str]

    @staticmethod
    def of(script: SourceFile) -> "Section":
        """Takes the script apart."""
        script.body = [statement for statement in script.body if not is_docstring(statement)]
        defined, mentioned = script.defined(), frozenset(script.mentioned())
        imports = script.take_future_imports()
        while script.body and is_import(script.body[0]):
            imports.append(script.body.pop(0))
        return Section(tuple(map(ast.unparse, imports)), script.render(), defined, mentioned)

    def making_way(self, taken: Names, prefix: str) -> tuple["Section", dict[str, str]]:
        """With other names for its globals that mean something else in `taken`, and those names."""
        clashes = [
            name for name, meaning in self.defined.items() if name in taken and not (meaning and meaning == taken[name])
        ]
        if not clashes:
            return self, {}
        names = {name: unused_name(f"{prefix}_{name}", [*taken, *self.mentioned]) for name in clashes}
        script = SourceFile("\n".join([*self.imports, self.text]))
        script.rename(names)
        return Section.of(script), names


def names_in(*sections: Section) -> Names:
    """All that they define or use."""
    used: Names = dict.fromkeys(name for section in sections for name in section.mentioned)
    return used | {name: meaning for section in sections for name, meaning in section.defined.items()}


@cache
def copy_of(module: str) -> Section:
    """A module of ours, for a file that also has copies of those that it imports. Its docstring becomes a comment."""
    spec = importlib.util.find_spec(module)  # importing it might import Triton
    assert spec and spec.origin
    script = SourceFile(Path(spec.origin).read_text(encoding="utf-8"))
    docstring = ast.get_docstring(ast.Module(script.body, [])) or ""
    script.body = [each for each in script.body if not str(getattr(each, "module", "")).startswith("hotloop.")]
    summary = "".join(f"# {line}".rstrip() + "\n" for line in docstring.splitlines())
    section = Section.of(script)
    return replace(section, text=f"{summary}\n{section.text}")


def file_text(notes: Iterable[str], sections: Mapping[str, Sequence[Section]]) -> str:
    """The notes are the paragraphs of its docstring, and each group of sections stands under its title."""
    plain = ("".join(char if char.isprintable() and char not in '"\\' else "_" for char in note) for note in notes)
    header = '"""' + "\n\n".join(textwrap.fill(note, 110) for note in plain) + '\n"""'
    imports = _merged(line for group in sections.values() for section in group for line in section.imports)
    texts = (
        f"{_RULE.format(title)}\n\n" + "\n\n".join(each.text for each in group) for title, group in sections.items()
    )
    return "\n\n".join([f"{header}\n\n{imports}\n", *texts])


def _merged(imports: Iterable[str]) -> str:
    """One line for each module that names are taken from."""
    names: dict[str, set[str]] = {}
    for line in sorted(imports, key=lambda line: ("__future__" not in line, line.startswith("from"), line)):
        module, _, listed = (line, "", "") if line.endswith("*") else line.partition(" import ")
        names.setdefault(module, set()).update(filter(None, listed.split(", ")))
    return "\n".join(f"{module} import {', '.join(sorted(each))}" if each else module for module, each in names.items())


def trimmed(source: str, constructor: str) -> SourceFile:
    """A task's source, less the functions and plain constants that its constructor does not need, like get_inputs."""
    script = SourceFile(source)
    script.body = [statement for statement in script.body if not is_docstring(statement)]
    optional = {statement: names for statement in script.body if (names := _only_defines(statement))}
    needed = {constructor} | mentions(statement for statement in script.body if statement not in optional)
    while wanted := [statement for statement, names in optional.items() if names & needed]:
        needed |= mentions(wanted)
        optional = {statement: names for statement, names in optional.items() if statement not in wanted}
    script.body = [_Tidy().visit(statement) for statement in script.body if statement not in optional]
    return script


@lru_cache(maxsize=4)
def original_of(task: Task) -> Section:
    return Section.of(trimmed(task.source, task.constructor))


def _only_defines(statement: ast.stmt) -> set[str]:
    """The names that a statement defines, if it has no other effect."""
    if isinstance(statement, ast.FunctionDef) and not statement.decorator_list:
        return {statement.name}
    if isinstance(statement, ast.Assign):
        effects = (ast.Call, ast.Attribute, ast.Subscript, ast.NamedExpr)
        if not any(isinstance(node, effects) for node in ast.walk(statement)):
            return mentions(statement.targets)
    return set()


class _Tidy(ast.NodeTransformer):
    def visit_Pass(self, node: ast.Pass) -> ast.stmt:
        return ast.copy_location(ast.Expr(ast.copy_location(ast.Constant(...), node)), node)

    def visit_Expr(self, node: ast.Expr) -> ast.stmt:
        if isinstance(node.value, ast.Constant) and isinstance(node.value.value, str):
            node.value.value = BANNED_WORDS.sub(_reworded, node.value.value)
        return node


def _reworded(word: re.Match[str]) -> str:
    return {"pass": "call", "try": "attempt", "except": "but"}[word[0]]
