"""What `--model` can name: a model of litellm's, `files` for replies that arrive as files, or `replay:LOG`."""

from pathlib import Path
from typing import Protocol

from pydantic import ValidationError

from hotloop.agents.llm.client import Client, Messages, NoReply, check_model, logged_reply, redact
from hotloop.agents.search.budget import Budget
from hotloop.memory.events import EventLog, ModelAsked, ModelReplied, read_events
from hotloop.memory.files import write_whole
from hotloop.tasks import TaskError

FILES = "files"
REPLAY = "replay:"
LOCAL = "local:"  # only for --critic-model: a folder that `hotloop train critic` wrote
AWAITING = "awaiting_replies"
MOST_REPLY_BYTES = 1 << 20


class LanguageModel(Protocol):
    stop_reason: str | None  # once set, the run stops before its next plan

    def ask(self, question: str, messages: Messages) -> str:
        """`question` is a name that is the same in every run, such as plan-1. Raises NoReply."""


def check(name: str, api_base: str | None) -> None:
    """Finds out, before the baselines are timed, whether `name` is a model."""
    if name.startswith(REPLAY):
        _recorded(Path(name.removeprefix(REPLAY)))
    elif name != FILES:
        check_model(name, api_base)


def check_critic(name: str, api_base: str | None) -> None:
    if name.startswith(LOCAL):
        from hotloop.agents.critic.local import loaded

        loaded(Path(name.removeprefix(LOCAL)))
    else:
        check(name, api_base)


def connect(name: str, api_base: str | None, budget: Budget, log: EventLog, folder: Path) -> LanguageModel:
    if name == FILES:
        return FileExchange(folder, log)
    if name.startswith(REPLAY):
        return LogReplay(Path(name.removeprefix(REPLAY)), log)
    return Client(name, api_base, budget, log)


def reply_path(prompt: Path) -> Path:
    return prompt.with_name(prompt.name.replace(".prompt.", ".reply."))


class FileExchange:
    """Writes NAME.prompt.md, and reads NAME.reply.md once someone has put it there."""

    def __init__(self, folder: Path, log: EventLog) -> None:
        self.stop_reason: str | None = None
        self.waiting: list[Path] = []
        self._folder = folder / "exchange"
        self._log = log

    def prompt_path(self, question: str) -> Path:
        """The run's name keeps a later run in this folder from taking these replies for its own."""
        return self._folder / f"{self._log.run}-{question}.prompt.md"

    def ask(self, question: str, messages: Messages) -> str:
        if (reply := logged_reply(self._log, question)) is not None:
            return reply
        prompt = self.prompt_path(question)
        if not prompt.exists():
            self._folder.mkdir(exist_ok=True)
            write_whole(prompt, redact("\n\n".join(message["content"] for message in messages)) + "\n")
        reply = _read(reply_path(prompt))
        if not reply.strip():
            self.stop_reason = AWAITING
            self.waiting.append(prompt)
            raise NoReply(AWAITING)
        return _record(self._log, FILES, question, [{"role": "user", "content": _read(prompt)}], reply)


class LogReplay:
    """Answers each question as an earlier run's model did, whatever the prompt now says."""

    def __init__(self, path: Path, log: EventLog) -> None:
        self.stop_reason: str | None = None
        self._replies = _recorded(path)
        self._log = log

    def ask(self, question: str, messages: Messages) -> str:
        if question not in self._replies:
            raise NoReply(f"the log has no reply to {question}")
        return logged_reply(self._log, question) or _record(
            self._log, "replay", question, messages, self._replies[question]
        )


def _recorded(path: Path) -> dict[str, str]:
    """The replies of the last run in the log that has any."""
    try:
        replies = [
            event for event in read_events(path.expanduser()) if isinstance(event, ModelReplied) and not event.problem
        ]
    except (OSError, ValidationError):
        replies = []
    if not replies:
        raise TaskError(f"{path} holds no reply to replay. Name the events.jsonl of a run that had a model")
    return {reply.question: reply.text for reply in replies if reply.run == replies[-1].run}


def _read(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MOST_REPLY_BYTES + 1)
    except FileNotFoundError:
        return ""
    except OSError as error:
        raise TaskError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > MOST_REPLY_BYTES:
        raise TaskError(f"{path} is larger than {MOST_REPLY_BYTES >> 20} MiB. Shorten it, and run the command again")
    return data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig", errors="replace")


def _record(log: EventLog, model: str, question: str, messages: Messages, reply: str) -> str:
    messages, reply = [{**message, "content": redact(message["content"])} for message in messages], redact(reply)
    log.append(ModelAsked(call=question, model=model, messages=messages, tokens=0, usd=0.0))
    log.append(ModelReplied(call=question, question=question, text=reply, problem=None, tokens=0, usd=0.0, priced=True))
    return reply
