"""The one error that bad input raises."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from pydantic import ValidationError


class TaskError(Exception):
    """A task cannot be read or run. The message names the cause, and is fit to show as it is."""


def first_problem(error: ValidationError) -> str:
    """What is wrong with stored data, after the field's name if it is in one."""
    first = error.errors()[0]
    return ": ".join(filter(None, [".".join(map(str, first["loc"]))[:200], first["msg"]]))


@contextmanager
def blame(what: str) -> Iterator[None]:
    """Turn whatever the user's code raises into a TaskError that says which part raised, and where."""
    try:
        yield
    except TaskError:
        raise
    except (Exception, SystemExit) as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename.startswith("<task ")]
        statement = f" (at `{frames[-1].line}`)" if frames and frames[-1].line else ""
        raise TaskError(f"{what} raised {type(error).__name__}: {error}{statement}") from error
