"""Cuts an eager call, or a graph of torch.compile's, into regions. Importing this does not import torch."""

import hashlib
from collections.abc import Callable
from typing import Any

Function = Callable[..., Any]


class Unfit(Exception):
    """A call that cannot be cut out of its program and run alone. The message says why."""


def digest_of(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")
