"""The routes that reach an engine. Each says only where its prompts live and how it is framed."""

from collections.abc import Callable
from dataclasses import dataclass

from prefixgate.routing.prompt import Fields, Prompt, read_chat, read_completion


@dataclass(slots=True, frozen=True)
class Route:
    path: str
    read: Callable[[Fields], list[Prompt]]
    chat: bool


CHAT = Route("/v1/chat/completions", read_chat, chat=True)
COMPLETIONS = Route("/v1/completions", read_completion, chat=False)

ROUTES = {route.path: route for route in (CHAT, COMPLETIONS)}
