"""The engine's flags that change how a request becomes ids, and the errors of rendering."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

ContentFormat = Literal["auto", "string", "openai"]


@dataclass(slots=True, frozen=True, kw_only=True)
class EngineOptions:
    """The engine's flags that change how a request becomes ids."""

    chat_template: str | None = None  # Jinja text, or the name of one of the model's templates.
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    content_format: ContentFormat = "auto"
    exclude_tools_when_tool_choice_none: bool = False
    reasoning_effort_map: Mapping[str, str] = field(default_factory=dict)
    max_model_len: int | None = None


class TokenizerUnavailable(Exception):
    """The tokenizer cannot be found or loaded. The message says what to do."""


class RenderError(Exception):
    """The request cannot be turned into token ids here. The engine may still accept it."""
