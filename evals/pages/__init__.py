"""What our HTML pages share. Each is one file that needs no network, and its template escapes all text."""

import base64
import hashlib
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

_SHARED = Path(__file__).parent


def render(folder: Path, /, **values: Any) -> str:
    """The folder has page.html.jinja, page.css, and perhaps page.js. No other style or script can run in the page."""
    environment = Environment(
        loader=FileSystemLoader([folder, _SHARED]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    style = "".join(path.read_text(encoding="utf-8") for path in (_SHARED / "base.css", folder / "page.css"))
    script = "".join(path.read_text(encoding="utf-8") for path in folder.glob("page.js"))
    policy = f"default-src 'none'; style-src '{_digest(style)}'; script-src '{_digest(script)}'; img-src data:"
    template = environment.get_template("page.html.jinja")
    return template.render(values, style=Markup(style), script=Markup(script), policy=policy)


def _digest(text: str) -> str:
    return f"sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}"
