"""The routes that reach an engine. Each says only where its prompts live and how it is framed."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property

from prefixgate.routing import prompt
from prefixgate.routing.prompt import Fields, Prompt


class Kind(Enum):
    CHAT = auto()
    COMPLETION = auto()
    MESSAGES = auto()
    RESPONSES = auto()
    EMBEDDING = auto()
    SCORE = auto()
    UTILITY = auto()  # The model does not run, so there is no queue, cache or token log.


@dataclass(frozen=True)
class Route:
    path: str
    kind: Kind
    read: Callable[[Fields], list[Prompt]] = lambda fields: [prompt.UNREADABLE]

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
    def returns_ids(self) -> bool:
        """Its replies can carry ids. These are also the routes that the gateway can render."""
        return self.kind in (Kind.CHAT, Kind.COMPLETION)


CHAT = Route("/v1/chat/completions", Kind.CHAT, prompt.read_chat)
COMPLETIONS = Route("/v1/completions", Kind.COMPLETION, prompt.read_completion)
MESSAGES = Route("/v1/messages", Kind.MESSAGES, prompt.read_messages)
RESPONSES = Route("/v1/responses", Kind.RESPONSES, prompt.read_responses)

_EMBEDDING = ("/v1/embeddings", "/pooling", "/classify")
_SCORE = ("/v1/score", "/score", "/v1/rerank", "/v2/rerank", "/rerank")
_UTILITY = ("/v1/messages/count_tokens", "/tokenize", "/detokenize")

ROUTES = {
    route.path: route
    for route in (
        *(CHAT, COMPLETIONS, MESSAGES, RESPONSES),
        *(Route(path, Kind.EMBEDDING, prompt.read_embedding) for path in _EMBEDDING),
        *(Route(path, Kind.SCORE, prompt.read_pairs) for path in _SCORE),
        *(Route(path, Kind.UTILITY) for path in _UTILITY),
    )
}


def speaks_anthropic(path: str) -> bool:
    return path.startswith(MESSAGES.path)
