"""Turns a request into the ids that the engine will see: here if we can, else by asking it."""

import asyncio
import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import msgspec

from prefixgate.gateway.body import Body, dumps
from prefixgate.gateway.relay.upstream.endpoint import Endpoint
from prefixgate.gateway.relay.upstream.errors import Declined, Unsupported, UpstreamError
from prefixgate.gateway.routes import CHAT, COMPLETIONS, Route
from prefixgate.routing.prompt.options import RenderError
from prefixgate.routing.prompt.reading import split_prompts

if TYPE_CHECKING:
    from prefixgate.routing.prompt.renderer import Rendered, Renderer

_log = logging.getLogger(__name__)

_TOKENIZE_S = 30
_TURNS = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": [{"type": "text", "text": " né 雪 🦊\n"}]},
    {"role": "assistant", "content": "A fox."},
    {"role": "user", "content": "Count to 1234."},
]
_TOOL = {"name": "look", "description": "Looks.", "parameters": {"type": "object"}}
_PROBES: list[tuple[Route, dict[str, Any]]] = [
    (COMPLETIONS, {"prompt": "Two  spaces, né 雪 🦊\n"}),
    (CHAT, {"messages": _TURNS[-1:]}),
    (CHAT, {"messages": _TURNS}),
    (
        CHAT,
        {
            "messages": _TURNS[-1:],
            "tools": [{"type": "function", "function": _TOOL}],
            "tool_choice": "none",
        },
    ),
]


def render_here(renderer: "Renderer", route: Route, body: Body) -> list["Rendered"]:
    """Render with the gateway's own tokenizer. This blocks. Raises RenderError."""
    return [renderer.chat(body.fields)] if route.chat else renderer.completion(body.fields)


async def ask_engine(endpoint: Endpoint, route: Route, body: Body) -> tuple[list[list[int]], bool]:
    """Return each prompt's ids, and whether they are exact: /tokenize ignores some chat fields."""
    try:
        arrays = await endpoint.render(route, body)
        return [msgspec.json.decode(array, type=list[int]) for array in arrays], True
    except ValueError as error:
        raise Declined(f"The engine rendered ids in an unknown form ({error}).") from None
    except Unsupported:
        if not route.returns_ids:
            raise
        fields = {**body.fields, **endpoint.naming(body)}
    prompts = split_prompts(fields.get("prompt"))
    requests = [fields] if route.chat else [{**fields, "prompt": prompt} for prompt in prompts]
    return [(await endpoint.tokenize(request, _TOKENIZE_S)).tokens for request in requests], False


async def agrees(renderer: "Renderer", endpoint: Endpoint) -> bool:
    """Whether we tokenise a few probes as the replica does. One that it refuses proves nothing."""
    for route, fields in _PROBES:
        body = Body(dumps({"model": endpoint.replica.model, **fields}))
        try:
            theirs = (await ask_engine(endpoint, route, body))[0]
        except UpstreamError:
            continue
        try:
            ours = (await asyncio.to_thread(render_here, renderer, route, body))[0].ids
        except RenderError as error:
            difference = str(error)
        else:
            if not theirs or (position := first_difference(ours, theirs[0])) is None:
                continue
            difference = f"a probe of {route.path} differs at token {position}"
        _log.warning(
            "The gateway does not tokenise as replica %s does (%s), so it will ask the engine for "
            "each prompt's ids. To spare that call, give the model the replica's `tokenizer`.",
            endpoint.replica.id,
            difference,
        )
        return False
    return True


def first_difference(ours: Sequence[int], theirs: Sequence[int]) -> int | None:
    if ours == theirs:
        return None
    differing = (i for i, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b)
    return next(differing, min(len(ours), len(theirs)))
