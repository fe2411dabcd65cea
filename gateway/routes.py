"""The routes that reach an engine. Each says only where its prompts live and how it is framed."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property

from aiohttp import web

from prefixgate.routing.prompt import reading
from prefixgate.routing.prompt.reading import Fields, Prompt


class Kind(Enum):
    CHAT = auto()
    COMPLETION = auto()
    MESSAGES = auto()
    RESPONSES = auto()
    BATCH = auto()  # Several chats.
    TOKENS = auto()  # vLLM's own, with ids in and out.
    AUDIO = auto()
    EMBEDDING = auto()
    SCORE = auto()
    UTILITY = auto()  # The model does not run, so there is no queue, cache or token log.


@dataclass(frozen=True)
class Route:
    path: str
    kind: Kind
    read: Callable[[Fields], list[Prompt]] = lambda fields: [reading.UNREADABLE]

    @cached_property
    def chat(self) -> bool:
        return self.kind is Kind.CHAT

    @cached_property
    def pooling(self) -> bool:
        return self.kind in (Kind.EMBEDDING, Kind.SCORE)

    @cached_property
    def utility(self) -> bool:
        return self.kind is Kind.UTILITY

    @cached_property
    def generates(self) -> bool:
        return not (self.pooling or self.utility)

    @cached_property
    def renders(self) -> bool:
        """An engine has a /render for it."""
        return self.kind in (Kind.CHAT, Kind.COMPLETION, Kind.MESSAGES, Kind.RESPONSES)

    @cached_property
    def returns_ids(self) -> bool:
        """Its replies can carry ids. These are also the routes that the gateway can render."""
        return self.kind in (Kind.CHAT, Kind.COMPLETION)


def _read_chats(fields: Fields) -> list[Prompt]:
    chats = fields.get("messages")
    if not (isinstance(chats, list) and chats):
        return [reading.UNREADABLE]
    # Only the first is hashed, so what they share is not copied for all the others.
    each = [{**fields, "messages": chats[0]}, *({"messages": chat} for chat in chats[1:])]
    return [read for chat in each for read in reading.read_chat(chat)]


def _read_ids(fields: Fields) -> list[Prompt]:
    ids = fields.get("token_ids")
    # Media are expanded in the engine, and two images of one size have the same ids.
    plain = reading.is_ids(ids) and not (fields.get("features") or fields.get("content_parts"))
    return [Prompt(ids=ids) if plain else Prompt()]


def _read_texts(fields: Fields) -> list[Prompt]:
    texts = fields.get("texts")
    return reading.read_embedding({"input": texts}) if texts else [Prompt()]


CHAT = Route("/v1/chat/completions", Kind.CHAT, reading.read_chat)
COMPLETIONS = Route("/v1/completions", Kind.COMPLETION, reading.read_completion)
MESSAGES = Route("/v1/messages", Kind.MESSAGES, reading.read_messages)
RESPONSES = Route("/v1/responses", Kind.RESPONSES, reading.read_responses)

_EMBEDDING = ("/v1/embeddings", "/pooling", "/classify")
_SCORE = ("/v1/score", "/score", "/v1/rerank", "/v2/rerank", "/rerank")
_UTILITY = ("/v1/messages/count_tokens", "/v1/responses/input_tokens", "/tokenize", "/detokenize")
_RENDERING = (
    *(f"{route.path}/render" for route in (CHAT, COMPLETIONS, MESSAGES, RESPONSES)),
    *(f"{route.path}/derender" for route in (CHAT, COMPLETIONS)),
)

ABORT_REQUESTS = "/inference/v1/abort_requests"
# /invocations takes the body of any route. Those that generate are sent to their own route.
INVOCATIONS = "/invocations"
POOLED_INVOCATION = Route(INVOCATIONS, Kind.EMBEDDING, reading.read_embedding)
SCORED_INVOCATION = Route(INVOCATIONS, Kind.SCORE, reading.read_pairs)

ROUTES = {
    route.path: route
    for route in (
        *(CHAT, COMPLETIONS, MESSAGES, RESPONSES),
        *(Route(path, Kind.EMBEDDING, reading.read_embedding) for path in _EMBEDDING),
        *(Route(path, Kind.SCORE, reading.read_pairs) for path in _SCORE),
        *(Route(path, Kind.UTILITY) for path in (*_UTILITY, *_RENDERING)),
        Route("/v1/responses/compact", Kind.RESPONSES, reading.read_responses),
        Route("/v1/chat/completions/batch", Kind.BATCH, _read_chats),
        Route("/inference/v1/generate", Kind.TOKENS, _read_ids),
        Route("/v2/embed", Kind.EMBEDDING, _read_texts),
    )
}
AUDIO_ROUTES = {
    path: Route(path, Kind.AUDIO, lambda fields: [Prompt()])
    for path in ("/v1/audio/transcriptions", "/v1/audio/translations")
}


def speaks_anthropic(path: str) -> bool:
    return path.startswith(MESSAGES.path)


def is_set(request: web.BaseRequest, name: str) -> bool:
    """Whether a switch in the URL's query is on."""
    return request.query.get(name, "false").lower() in ("", "1", "true", "yes")
