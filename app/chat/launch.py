"""Gives the chat the terminal, and hands it back in order."""

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from hotloop.chat.choices import Choices
from hotloop.chat.screen import Chat
from hotloop.display import terminal
from hotloop.display.run import show_result


def chat() -> int:
    """Returns the exit status."""
    with terminal.working():
        app = Chat(Choices())
    with _screen_to_itself():
        app.run()
    conversation = app.conversation
    if job := conversation.job:
        job.control.stop()
        print("Stopping, and keeping what was found. Ctrl-C leaves at once.", file=sys.stderr)
        try:
            job.thread.join()
        except KeyboardInterrupt:
            os._exit(130)  # the run resumes from its last step, and its workers end with this process
    if conversation.attempt and conversation.attempt.result:
        show_result(conversation.attempt.result)
    return app.return_code or 0


@contextmanager
def _screen_to_itself() -> Iterator[None]:
    """Textual diverts only Python's own streams. What C code and children write is held back here until the end."""
    streams, saved = {name: getattr(sys, name) for name in ("__stdout__", "__stderr__")}, (os.dup(1), os.dup(2))
    with tempfile.TemporaryFile() as held, open(os.dup(1), "w", encoding="utf-8", errors="replace") as screen:
        vars(sys).update(dict.fromkeys(streams, screen))  # where Textual draws, and reads the size
        for descriptor in (1, 2):
            os.dup2(held.fileno(), descriptor)
        try:
            yield
        finally:
            vars(sys).update(streams)
            for descriptor, original in enumerate(saved, start=1):
                os.dup2(original, descriptor)
                os.close(original)
            held.seek(0)
            sys.stderr.write(terminal.plain(held.read().decode(errors="replace")))
