"""The slash commands. None needs a key."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from rich.console import Group
from rich.table import Column, Table
from rich.text import Text

from hotloop.agents.search.folders import candidate_path
from hotloop.chat import kernels, reading
from hotloop.chat.conversation import Conversation, SearchCall
from hotloop.display.terminal import plain
from hotloop.tasks import TaskError, suite_names

KEYS = "PgUp, PgDn scroll. Up recalls. Tab completes. Ctrl-J adds a line. Ctrl-C stops."


def respond(chat: Conversation, text: str) -> None:
    typed = reading.command_in(text)
    if typed is None:
        chat.hear(text)
        return
    name, rest = typed
    name = {"": "help", "?": "help", "exit": "quit"}.get(name, name)
    if name not in COMMANDS:
        raise TaskError(f"there is no /{name}. There are: {' '.join(f'/{known}' for known in COMMANDS)}")
    COMMANDS[name].act(chat, rest)


def _help(chat: Conversation, rest: str) -> None:
    table = Table.grid(Column(style="cyan", no_wrap=True), Column(), padding=(0, 2))
    table.add_row("model.py", "a file with Model and get_inputs(); or paste its code")
    table.add_row(Text("f.py:fn x=f32[8,64]"), "any function or module, with its inputs")
    table.add_row("plain words", "with a model: describe an op, steer a run, or ask")
    for name, command in COMMANDS.items():
        table.add_row(Text(f"/{name} {command.arguments}"), command.does)
    chat.screen.show(Group(table, Text(KEYS, "dim")))


def _set(chat: Conversation, rest: str) -> None:
    if not rest:
        settings = chat.choices.options.model_dump()
        chat.say("  ".join(f"{name}={'default' if value is None else value}" for name, value in settings.items()))
        return
    name, _, value = rest.replace("=", " ", "=" in rest.split()[0]).partition(" ")
    name, value = name.removeprefix("--").replace("-", "_"), value.strip()
    if not value:
        raise TaskError("write /set NAME VALUE, like /set effort quick, or /set NAME default")
    chat.choices.set(**{name: None if value == "default" else value})
    chat.say(f"{name} is {value}, from the next run on.")


def _model(chat: Conversation, rest: str) -> None:
    if rest:
        chat.choices.choose_model(rest.split())
    chat.say(chat.choices.about_model())
    if rest and chat.job:
        chat.say("That holds from the next run on. This one keeps its settings until you /stop it.", "yellow")


def _resume(chat: Conversation, rest: str) -> None:
    if chat.attempt is None:
        raise TaskError("this chat has no run yet. Name the task again, and its stopped run resumes")
    chat.start(chat.attempt.request)


def _kernels(chat: Conversation, rest: str) -> None:
    progress = _with_kernels(chat)[0].progress
    chat.screen.show(Group(progress.table(), progress.plot()))


def _code(chat: Conversation, rest: str) -> None:
    attempt, folder = _with_kernels(chat)
    row = attempt.progress.find(rest) if rest else attempt.progress.ranked()[0]
    heading = Text(plain(f"{row.candidate[:6]} {row.strategy}: {row.objection or row.stage}"), "bold")
    path = candidate_path(folder, row.candidate)
    chat.screen.show(Group(heading, kernels.listing(path), Text(plain(f"From {os.path.relpath(path)}"), "dim")))


def _diff(chat: Conversation, rest: str) -> None:
    attempt, folder = _with_kernels(chat)
    best, *others = attempt.progress.ranked()
    named = [attempt.progress.find(start) for start in rest.split()] or others[:1]
    if not 1 <= len(named) <= 2:
        raise TaskError("a diff takes two kernels: see /kernels")
    old, new, *_ = [*named, best]
    chat.screen.show(kernels.difference(folder, old.candidate, new.candidate))


def _export(chat: Conversation, rest: str) -> None:
    kernel, certificate = kernels.export(chat.result(), Path(rest.strip("'\"")).expanduser())
    chat.say(f"Wrote {kernel}. To check it again: hotloop verify {certificate}")


def _with_kernels(chat: Conversation) -> tuple[SearchCall, Path]:
    if not (chat.attempt and chat.attempt.folder and chat.attempt.progress.ranked()):
        raise TaskError("there are no kernels yet")
    return chat.attempt, chat.attempt.folder


@dataclass(frozen=True)
class SlashCommand:
    arguments: str
    does: str
    act: Callable[[Conversation, str], None]


COMMANDS = {
    "ops": SlashCommand("", "list the built-in ops", lambda chat, rest: chat.say("  ".join(suite_names()))),
    "set": SlashCommand("[NAME VALUE]", "show or change settings: /set effort quick", _set),
    "model": SlashCommand("[NAME [URL]]", "use a litellm model; /model off uses none", _model),
    "stop": SlashCommand("", "end the run, and keep its best kernel", lambda chat, rest: chat.stop()),
    "resume": SlashCommand("", "go on with a stopped run", _resume),
    "kernels": SlashCommand("", "every candidate, with its verdict", _kernels),
    "code": SlashCommand("[KERNEL]", "show a kernel; by default the best", _code),
    "diff": SlashCommand("[OLD [NEW]]", "compare two; by default the runner-up and the best", _diff),
    "why": SlashCommand("", "why the kernel is faster, or is not", lambda chat, rest: chat.ask(_why(rest))),
    "export": SlashCommand("[FOLDER]", "copy kernel.py and its certificate there", _export),
    "help": SlashCommand("", "show this", _help),
    "quit": SlashCommand("", "leave; a run is stopped first", lambda chat, rest: chat.screen.exit()),
}


def _why(rest: str) -> str:
    return f"Why {rest or 'is the best kernel faster than the baseline, or why is it not?'}"
