"""Reads the chat templates and the settings that lie beside a model's tokenizer.

They are read with the precedence that transformers gives them.
"""

import json
from pathlib import Path
from typing import Any

from prefixgate.routing.prompt.options import TokenizerUnavailable


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8")
    except (OSError, UnicodeError) as error:
        raise TokenizerUnavailable(f"cannot read {path}: {error}") from error


def read_object(path: Path) -> dict[str, Any]:
    """The JSON object in a file; empty if there is no such file."""
    if not path.exists():
        return {}
    try:
        found = json.loads(read_text(path))
    except ValueError as error:
        raise TokenizerUnavailable(f"{path} is not valid JSON: {error}") from error
    if not isinstance(found, dict):
        raise TokenizerUnavailable(f"{path} must hold a JSON object")
    return found


def read_config(folder: Path) -> dict[str, Any]:
    """`tokenizer_config.json`, completed by the older file that it replaced."""
    config = read_object(folder / "tokenizer_config.json")
    if "added_tokens_decoder" in config:
        return config
    return config | read_object(folder / "special_tokens_map.json")


def read_templates(folder: Path) -> dict[str, str]:
    """The tokenizer's chat templates by name. A sole template is named `default`."""
    extra = sorted(folder.glob("additional_chat_templates/*.jinja"))
    templates = {path.stem: read_text(path) for path in extra}
    if (folder / "chat_template.jinja").exists():
        templates["default"] = read_text(folder / "chat_template.jinja")
    return templates or _named(read_config(folder).get("chat_template"))


def read_processor_template(folder: Path) -> str | None:
    """The template of a multimodal model's processor, which may differ from its tokenizer's."""
    return _named(read_object(folder / "chat_template.json").get("chat_template")).get("default")


def _named(entry: object) -> dict[str, str]:
    match entry:
        case str():
            return {"default": entry}
        case list():
            entry = {
                str(item.get("name")): item.get("template")
                for item in entry
                if isinstance(item, dict)
            }
    if not isinstance(entry, dict):
        return {}
    return {name: text for name, text in entry.items() if isinstance(text, str)}
