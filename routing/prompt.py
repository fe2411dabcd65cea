"""Reads a request's prompts in a form that does not depend on how its JSON was spelled."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from prefixgate.routing.canonical import Transcript, options_of

Fields = Mapping[str, Any]

_TRUNCATION = ("truncate_prompt_tokens", "truncation_side")
# Options that only change the end, such as `add_generation_prompt`, leave the prefix alone.
_CHAT_OPTIONS = ("chat_template", "chat_template_kwargs", "reasoning_effort", *_TRUNCATION)


@dataclass(slots=True, frozen=True)
class Prompt:
    """Canonical text, or the ids that the client sent. With neither, it could not be read."""

    text: bytes = b""
    ids: list[int] | None = None
    options: bytes = b""  # Whatever changes the rendering without being part of the text.
    media: Sequence[str] = ()  # Digests, in order.


UNREADABLE = Prompt()


def read_chat(fields: Fields) -> list[Prompt]:
    messages = fields.get("messages")
    if not isinstance(messages, list) or not messages:
        return [UNREADABLE]
    transcript = Transcript()
    transcript.add_tools(fields.get("tools"))
    transcript.add_value("documents", fields.get("documents"))
    for message in messages:
        transcript.add_message(message)
    options = options_of(fields, _CHAT_OPTIONS)
    if fields.get("add_special_tokens"):
        options += b"+special"
    return [Prompt(transcript.encode(), None, b"chat" + options, transcript.media)]


def read_completion(fields: Fields) -> list[Prompt]:
    options = options_of(fields, _TRUNCATION)
    if fields.get("add_special_tokens") is False:
        options += b"-special"
    return [_plain(prompt, options) for prompt in split_prompts(fields.get("prompt"))]


def split_prompts(prompt: Any) -> list[Any]:
    """A completion's `prompt` is one prompt or a list of them, and a list of ids is one."""
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
        return prompt
    return [prompt]


def is_ids(value: Any) -> bool:
    return isinstance(value, list) and set(map(type, value)) == {int}


def _plain(prompt: Any, options: bytes) -> Prompt:
    if isinstance(prompt, str):
        return Prompt(prompt.encode(errors="surrogatepass"), None, options)
    return Prompt(ids=prompt) if is_ids(prompt) else UNREADABLE
