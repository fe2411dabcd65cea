"""Reads, from a model's `args`, the vLLM flags that change how a request becomes ids."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, cast, get_args

from prefixgate.routing.tokens.errors import TokenizerUnavailable
from prefixgate.routing.tokens.options import ContentFormat, EngineOptions

_EXCLUDE_TOOLS = "exclude-tools-when-tool-choice-none"
_SIZE = re.compile(r"(\d+(?:\.\d+)?)([kKmM]?)")
_MULTIPLIER = {"": 1, "k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}


def flag_value(args: Sequence[str], flag: str) -> str | None:
    """The last value given to `flag`, in any spelling that vLLM takes."""
    return dict(_flags(args)).get(flag)


def engine_options(args: Sequence[str]) -> EngineOptions:
    """Raises TokenizerUnavailable for a value that cannot be used."""
    form = flag_value(args, "--chat-template-content-format") or "auto"
    if form not in get_args(ContentFormat):
        raise TokenizerUnavailable(
            f"--chat-template-content-format must be auto, string or openai, not {form!r}"
        )
    switches = [name for name, _ in _flags(args) if name.endswith(_EXCLUDE_TOOLS)]
    return EngineOptions(
        chat_template=_template(flag_value(args, "--chat-template")),
        template_kwargs=_json_object(args, "--default-chat-template-kwargs"),
        reasoning_effort_map=_json_object(args, "--reasoning-effort-map"),
        content_format=cast(ContentFormat, form),
        exclude_tools_when_tool_choice_none=switches[-1:] == [f"--{_EXCLUDE_TOOLS}"],
        max_model_len=_length(flag_value(args, "--max-model-len")),
    )


def _flags(args: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Each long flag, with dashes for underscores up to any dot, and what follows it."""
    for arg, following in zip(args, [*args[1:], ""], strict=False):
        if arg.startswith("--"):
            name, equals, value = arg.partition("=")
            flag, dot, key = name.partition(".")
            yield flag.replace("_", "-") + dot + key, value if equals else following


def _template(value: str | None) -> str | None:
    """The flag holds a file's path or the template itself."""
    if not value:
        return None
    try:
        return Path(value).read_text(encoding="utf-8")
    except (OSError, ValueError) as error:
        if any(char in value for char in "{}\n"):
            return value
        raise TokenizerUnavailable(
            f"cannot read the --chat-template file: {error}. The gateway needs it at that path too."
        ) from error


def _json_object(args: Sequence[str], flag: str) -> dict[str, Any]:
    """From one JSON object, or from flags of the form `--flag.key value`."""
    dotted = {
        name.partition(".")[2]: _json_or_text(value)
        for name, value in _flags(args)
        if name.startswith(f"{flag}.")
    }
    whole = _json_or_text(flag_value(args, flag) or "{}")
    if not isinstance(whole, dict):
        raise TokenizerUnavailable(f'{flag} must be a JSON object, such as {{"name": "value"}}')
    return dotted or whole


def _json_or_text(value: str) -> Any:
    try:
        return json.loads(value)
    except ValueError:
        return value


def _length(value: str | None) -> int | None:
    """None also for `auto` and -1, where the engine decides."""
    size = _SIZE.fullmatch(value or "")
    return int(float(size[1]) * _MULTIPLIER[size[2]]) if size else None
