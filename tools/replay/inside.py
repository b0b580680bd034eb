"""The two jobs that run inside a program's process. Both wait for the program to import torch and Triton."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hotloop.tools.replay import hooks
from hotloop.tools.replay.recording import Recording, Remix, Spot, Winner, read, save


def record(folder: str, command: list[str], instances: int, max_bytes: int) -> None:
    recording = Recording(command=command)
    save(Path(folder), recording)

    def watch() -> None:
        from hotloop.tools.replay.recorder import Recorder

        Recorder(Path(folder), recording, instances, max_bytes).start()

    hooks.after_import("torch", watch)


def replay(folder: str, keys: list[str], scratch: str) -> None:
    recording, remix = read(Path(folder), Recording), read(Path(folder), Remix)
    assert recording and remix
    winners: dict[str, Winner] = {each.key: each.winner for each in remix.outcomes if each.winner and each.key in keys}
    spots: list[Spot] = [spot for spot in recording.spots if spot.key in winners]

    @functools.cache
    def player() -> Any:
        from hotloop.tools.replay.player import Player

        return Player(spots, winners, Path(scratch))

    def decorator(device: str, function: Callable[..., Any]) -> Callable[..., Any]:
        shortcut = functools.cache(lambda: player().shortcut(function, device))

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            import torch  # no earlier: a function may be defined before torch is imported, or inside torch

            if torch.compiler.is_compiling():
                return function(*args, **kwargs)
            return shortcut()(*args, **kwargs)

        hooks.originals[call] = function
        return call

    regions = (spot for spot in spots if not spot.launch)
    hooks.decorate_at_import(
        {site: functools.partial(decorator, spot.device) for spot in regions for site in spot.sites}
    )
    if any(spot.launch for spot in spots):
        hooks.after_import("torch", lambda: hooks.after_import("triton", lambda: player().watch_launches()))
