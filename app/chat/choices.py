"""The settings of a chat, and the model that it suggests."""

import os
from typing import Any

from hotloop.agents.search.options import Options
from hotloop.settings import load_settings
from hotloop.tasks import TaskError

SUGGESTED_CAP_USD = 2.0
SUGGESTIONS = {
    "ANTHROPIC_API_KEY": "anthropic/claude-sonnet-4-5",
    "OPENAI_API_KEY": "openai/gpt-5",
    "GEMINI_API_KEY": "gemini/gemini-2.5-pro",
    "DEEPSEEK_API_KEY": "deepseek/deepseek-chat",
}


class Choices:
    """What the user set in the chat, over HOTLOOP_* and hotloop.toml."""

    def __init__(self) -> None:
        self._given: dict[str, Any] = {}
        self.options = load_settings()
        self._variable = next((name for name in SUGGESTIONS if name in os.environ), None)  # the value is never read

    def set(self, **values: Any) -> None:
        """None restores a setting's built-in default. A bad value changes nothing."""
        if unknown := values.keys() - Options.model_fields.keys():
            raise TaskError(f"{min(unknown)} is not a setting. There are: {', '.join(Options.model_fields)}")
        given = self._given | values
        defaults = {name: Options.model_fields[name].default for name, value in given.items() if value is None}
        self.options, self._given = load_settings(lambda name: name, **given).model_copy(update=defaults), given

    def choose_model(self, words: list[str]) -> None:
        match words:
            case ["off"]:
                self.set(model=None)
            case ["yes"] if self._variable:
                self.set(model=SUGGESTIONS[self._variable], max_usd=self._cap_usd)
            case [name] if name != "yes":
                self.set(model=name)
            case [name, url] if url.startswith(("http://", "https://")):
                self.set(model=name, api_base=url)
            case _:
                raise TaskError("write /model NAME, /model NAME URL or /model off")

    def about_model(self) -> str:
        options = self.options
        if options.model:
            cap = "/set max_usd 2 caps a run" if options.max_usd is None else f"at most ${options.max_usd:g} a run"
            return f"Model: {options.model}{f' at {options.api_base}' if options.api_base else ''}; {cap}."
        if self._variable:
            return (
                f"No model, so nothing is spent. {self._variable} is set: /model yes uses "
                f"{SUGGESTIONS[self._variable]}, for at most ${self._cap_usd:g} a run."
            )
        return "No model, so nothing is spent. /model NAME [URL] adds one, to steer and ask."

    @property
    def _cap_usd(self) -> float:
        return SUGGESTED_CAP_USD if self.options.max_usd is None else self.options.max_usd
