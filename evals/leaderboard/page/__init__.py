"""One HTML file that needs no network. Templates escape all text, and the script only ever sets `textContent`."""

import base64
import hashlib
import math
from collections.abc import Sequence
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from hotloop.evals.leaderboard.columns import COLUMNS, interval_of
from hotloop.evals.leaderboard.divisions import Division
from hotloop.evals.leaderboard.page import charts, details
from hotloop.evals.leaderboard.standings import Leaderboard

_FOLDER = Path(__file__).parent
SHADES = 5


def render(board: Leaderboard, divisions: Sequence[Division]) -> str:
    environment = Environment(
        loader=FileSystemLoader(_FOLDER),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    style, script = ((_FOLDER / name).read_text(encoding="utf-8") for name in ("page.css", "page.js"))
    return environment.get_template("page.html.jinja").render(
        board=board,
        sections=list(zip(board.tables, divisions, strict=True)),
        columns=COLUMNS,
        interval_of=interval_of,
        shade=_shade,
        charts=charts,
        details=details.packed,
        style=Markup(style),
        script=Markup(script),
        policy=f"default-src 'none'; style-src '{_digest(style)}'; script-src '{_digest(script)}'; img-src data:",
    )


def _shade(speedup: float) -> int:
    """A darker cell for each factor of 1.5."""
    return min(SHADES, math.ceil(math.log(speedup, 1.5) - 1e-9)) if speedup > 1 else 0


def _digest(text: str) -> str:
    return f"sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}"
