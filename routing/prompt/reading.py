"""Reads a request's prompts in a form that does not depend on how its JSON was spelled."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import repeat
from operator import itemgetter
from typing import Any

from msgspec import Struct
from msgspec.json import Encoder
from xxhash import xxh3_64_intdigest

from prefixgate.routing.messages import Lineage
from prefixgate.routing.prompt.media import media_digest, modality

# ASCII's record and unit separators, which ordinary text does not hold.
_RECORD, _UNIT = "\x1e", "\x1f"
_USER, _REPLY = (f"{_RECORD}{role}{_UNIT}".encode() for role in ("user", "assistant"))
# Some clients start the system prompt with a line that changes per request. vLLM drops it.
BILLING_HEADER = "x-anthropic-billing-header"

_AS_SENT, _SORTED = Encoder(), Encoder(order="sorted")
_role, _content = itemgetter("role"), itemgetter("content")

Fields = Mapping[str, Any]

PAIR_FIELDS = (("query", "queries", "text_1", "data_1"), ("documents", "items", "text_2", "data_2"))

_REPLY_ITEMS = ("reasoning", "function_call", "custom_tool_call")
_NESTING = ("content", "output", "source")
_TRUNCATION = ("truncate_prompt_tokens", "truncation_side")
# Options that only change the end, such as `add_generation_prompt`, leave the prefix alone.
_CHAT_OPTIONS = ("chat_template", "chat_template_kwargs", "reasoning_effort", *_TRUNCATION)
_CHAT_EXTRAS = frozenset({"tools", "documents", "add_special_tokens", *_CHAT_OPTIONS})


# A transcript is a conversation as bytes, in the order that templates render it: tools, then each
# message. Two conversations share a prefix of these bytes about as far as they share a prefix of
# tokens. The input is untrusted JSON of any shape, and what is not understood is written as compact
# JSON.


class Transcript:
    def __init__(self) -> None:
        self._pieces: list[str] = []
        self.media: list[str] = []

    def encode(self) -> bytes:
        return "".join(self._pieces).encode(errors="surrogatepass")

    def add_value(self, label: str, value: Any) -> None:
        if value:
            self._pieces += (_UNIT, label, _UNIT, _text(value))

    def add_tools(self, tools: Any) -> None:
        if isinstance(tools, list):
            self.add_value(
                "tools", [_function(tool, "description", "parameters") for tool in tools]
            )

    def add_messages(self, messages: list[Any]) -> None:
        if (pieces := _plain_pieces(messages)) is not None:
            self._pieces += pieces
            return
        for message in messages:
            self.add_message(message)

    def add_message(self, message: Any) -> None:
        if not isinstance(message, dict) or "role" not in message:
            self.add_value("message", self._without_media(message))
            return
        role, content = message["role"], message.get("content")
        plain = len(message) == 2 and type(role) is str
        if plain and type(content) is str and not content.startswith(BILLING_HEADER):
            self._pieces += (_RECORD, role, _UNIT, content)
            return
        self._pieces += (_RECORD, _text(role), _UNIT)
        self.add_value("name", message.get("name"))
        self.add_value("reasoning", message.get("reasoning") or message.get("reasoning_content"))
        self._add_content(content, system=role == "system")
        if isinstance(calls := message.get("tool_calls"), list):
            self.add_value("calls", [_function(call, "arguments") for call in calls])

    def _add_content(self, content: Any, *, system: bool) -> None:
        parts = content if isinstance(content, list) else [content or ""]
        self._pieces.append("\n".join(self._part(part, system) for part in parts))

    def _without_media(self, item: Any) -> Any:
        """Put digests in the place of the media that a tool's result holds, at any depth."""
        if isinstance(item, list):
            return list(map(self._without_media, item))
        if not isinstance(item, dict):
            return item
        if modality(item):
            self.media.append(media_digest(item))
            return self.media[-1]
        nested = (name for name in _NESTING if isinstance(item.get(name), list | dict))
        return item | {name: self._without_media(item[name]) for name in nested}

    def _part(self, part: Any, system: bool) -> str:
        if isinstance(part, dict):
            if modality(part):
                self.media.append(media_digest(part))
                return f"{_UNIT}{self.media[-1]}{_UNIT}"
            part = part["text"] if "text" in part else self._without_media(_without_hints(part))
        text = _text(part, _SORTED)
        return text.partition("\n")[2] if system and text.startswith(BILLING_HEADER) else text


def options_of(fields: Mapping[str, Any], names: Iterable[str]) -> bytes:
    options = {name: fields[name] for name in filter(fields.get, names)}
    return _text(options, _SORTED).encode() if options else b""


def _plain_pieces(messages: list[Any]) -> list[str] | None:
    """All at once, if each message is just a role and a text."""
    try:
        roles, texts = [*map(_role, messages)], [*map(_content, messages)]
        if sum(map(len, messages)) != 2 * len(messages) or {*map(type, roles)} != {str}:
            return None
        if any(map(str.startswith, texts, repeat(BILLING_HEADER))):
            return None
    except (KeyError, TypeError):
        return None
    pieces = [_RECORD, "", _UNIT, ""] * len(messages)
    pieces[1::4], pieces[3::4] = roles, texts
    return pieces


def _function(item: Any, *names: str) -> Any:
    """A tool or a call to one, in a fixed order. Key order inside a schema reaches the prompt."""
    function = item.get("function") if isinstance(item, dict) else None
    if not isinstance(function, dict):
        return _without_hints(item)
    return [function.get(name) for name in ("name", *names)]


def _without_hints(item: Any) -> Any:
    """Anthropic's clients move `cache_control` to the newest block on every turn."""
    if isinstance(item, dict) and "cache_control" in item:
        return {name: value for name, value in item.items() if name != "cache_control"}
    return item


def _text(value: Any, encoder: Encoder = _AS_SENT) -> str:
    if isinstance(value, str):
        return value
    try:
        return encoder.encode(value).decode()
    except UnicodeEncodeError:  # Half a surrogate pair, which only the standard library will write.
        return json.dumps(value, sort_keys=encoder is _SORTED)


class Prompt(Struct, frozen=True):
    """Canonical text, or the ids that the client sent. With neither, it could not be read."""

    text: bytes = b""
    ids: list[int] | None = None
    options: bytes = b""  # Whatever changes the rendering without being part of the text.
    media: Sequence[str] = ()  # Digests, in order.


UNREADABLE = Prompt()


def lineage_of(prompt: Prompt) -> Lineage | None:
    """Digest a chat's transcript, and the part of it that was the prompt of the turn before.

    Both leave out the tools and the system prompt, which may change within a session.
    """
    if not prompt.options.startswith(b"chat"):
        return None
    text, start = memoryview(prompt.text), max(0, prompt.text.find(_USER))
    before = text[start : start_of_last_reply(prompt)]
    return Lineage(xxh3_64_intdigest(text[start:]), xxh3_64_intdigest(before) if before else 0)


def start_of_last_reply(prompt: Prompt) -> int:
    """Return the length of a transcript before its last reply, or 0 if it has none."""
    return max(0, prompt.text.rfind(_REPLY))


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
    items = list(_by_reply(turns)) if isinstance(turns, list) else turns
    return _read_turns(fields, fields.get("instructions"), items, "reasoning")


def _by_reply(items: list[Any]) -> Iterator[Any]:
    """A reply is several items, such as reasoning and calls. Mark only where each reply begins."""
    replying = False
    for item in items:
        speaks = isinstance(item, dict) and item.get("role") == "assistant"
        acts = isinstance(item, dict) and item.get("type") in _REPLY_ITEMS
        if (speaks or acts) and not replying:
            yield {"role": "assistant", "content": ""}
        replying = speaks or acts
        yield item | {"role": ""} if speaks else item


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
