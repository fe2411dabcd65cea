"""Reads a request's prompts in a form that does not depend on how its JSON was spelled."""

from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import Struct

from prefixgate.routing.canonical import Transcript, options_of

Fields = Mapping[str, Any]

PAIR_FIELDS = (("query", "queries", "text_1", "data_1"), ("documents", "items", "text_2", "data_2"))

_TRUNCATION = ("truncate_prompt_tokens", "truncation_side")
# Options that only change the end, such as `add_generation_prompt`, leave the prefix alone.
_CHAT_OPTIONS = ("chat_template", "chat_template_kwargs", "reasoning_effort", *_TRUNCATION)
_CHAT_EXTRAS = frozenset({"tools", "documents", "add_special_tokens", *_CHAT_OPTIONS})


class Prompt(Struct, frozen=True):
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
    if _CHAT_EXTRAS.isdisjoint(fields):
        transcript.add_messages(messages)
        return [Prompt(transcript.encode(), None, b"chat", transcript.media)]
    transcript.add_tools(fields.get("tools"))
    transcript.add_value("documents", fields.get("documents"))
    transcript.add_messages(messages)
    options = options_of(fields, _CHAT_OPTIONS)
    if fields.get("add_special_tokens"):
        options += b"+special"
    return [Prompt(transcript.encode(), None, b"chat" + options, transcript.media)]


def read_messages(fields: Fields) -> list[Prompt]:
    """Anthropic's API, where the system prompt is a field of its own."""
    return _read_turns(fields, fields.get("system"), fields.get("messages"), "thinking")


def read_responses(fields: Fields) -> list[Prompt]:
    if fields.get("previous_response_id"):  # Only the replica that holds it knows the start.
        return [Prompt()]
    given = fields.get("input")
    turns = [{"role": "user", "content": given}] if isinstance(given, str) else given
    return _read_turns(fields, fields.get("instructions"), turns, "reasoning")


def read_embedding(fields: Fields) -> list[Prompt]:
    if "messages" in fields:
        return read_chat(fields)
    return read_completion({**fields, "prompt": fields.get("input")})


def read_pairs(fields: Fields) -> list[Prompt]:
    """Score and rerank: one query with each document, or each query with its own."""
    queries, documents = (_first_given(fields, names) for names in PAIR_FIELDS)
    if len(queries) not in (1, len(documents)) or not documents:
        return [UNREADABLE]
    prompts = []
    for position, document in enumerate(documents):
        transcript = Transcript()
        # Only the first prompt is hashed, so a long query is not copied for all the others.
        transcript.add_value("query", None if position else queries[0])
        transcript.add_value("document", document)
        prompts.append(Prompt(transcript.encode()))
    return prompts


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


def _read_turns(fields: Fields, system: Any, turns: Any, thinking: str) -> list[Prompt]:
    if not isinstance(turns, list):
        return [UNREADABLE]
    opening = [{"role": "system", "content": system}] if system else []
    chat = {**fields, "messages": opening + turns, "reasoning_effort": fields.get(thinking)}
    return read_chat(chat)


def _first_given(fields: Fields, names: Sequence[str]) -> list[Any]:
    given: Any = next((fields[name] for name in names if name in fields), [])
    return given if isinstance(given, list) else [given]
