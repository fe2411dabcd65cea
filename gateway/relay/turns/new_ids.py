"""Finds the ids that follow a reply in a conversation, as the engine's own template writes them.

The engine renders the conversation twice, with a different placeholder for the reply each time.
What the two have in common at their end is then exactly what follows the reply: the close of its
turn, the new messages, and the opening of the next reply. No knowledge of the template is needed.
"""

import asyncio
import json
from array import array
from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec

from prefixgate.gateway.body import REMOVE, Body, dumps
from prefixgate.gateway.records.record import Ids, common_length
from prefixgate.gateway.relay.request import Request
from prefixgate.gateway.relay.turns.history import Json, LastReply, Said, is_call_item, turns_of
from prefixgate.gateway.relay.upstream.endpoint import Endpoint
from prefixgate.gateway.relay.upstream.errors import Declined
from prefixgate.gateway.routes import CHAT, Route

_PLACEHOLDERS = ("1", "2")  # Tokenizers do not join a digit with the marks that follow it.
_TEMPLATE_FIELDS = ("model", "chat_template", "chat_template_kwargs")


async def ids_after_reply(
    endpoint: Endpoint, request: Request, reply: LastReply, last_id: int, *, ends_turn: bool
) -> list[int]:
    """Return what must follow the sampled ids, of which `last_id` is the last.

    With `ends_turn`, the model ended its turn with that id. Otherwise the template's own end of a
    turn comes first. Raises UpstreamError.
    """
    after = await _after_reply(endpoint, request, reply)
    calls = reply.said.calls
    if calls or after[:1] != array("I", [last_id]):
        closing = await _closing(endpoint, request, reply.said)
        closed_at = common_length(after, closing)
        # Some models end their turn with the id that opens the next message.
        if ends_turn and last_id in after[: closed_at + 1]:
            after = after[after.index(last_id) :]
        elif calls:  # The close of the last call is among the sampled ids, or was never written.
            end = (await _closing(endpoint, request, Said()))[:1]
            if end and end[0] in after[:closed_at]:
                after = after[after.index(end[0]) :]
            elif closing and closing[closed_at : closed_at + 1] == end:
                after = after[closed_at:]  # The last turn has another end, or turns have none.
            else:
                raise Declined("The chat template does not show where a tool call's turn ends.")
    repeats_last = after[:1] == array("I", [last_id])
    return (after[1:] if repeats_last else after).tolist()


async def _after_reply(endpoint: Endpoint, request: Request, reply: LastReply) -> Ids:
    route, place = request.route, reply.place
    said, turns = reply.said, turns_of(route, request.body.fields)
    new = turns[place.stop :]

    def body_with(following: list[Any], text: str, value: str) -> Body:
        items = [_message(said, text, value)] if route.chat else _items(turns[place], text, value)
        changed = [*turns[: place.start], *items, *following]
        name = "messages" if route.chat else "input"
        return request.body.edited({name: changed, "kv_transfer_params": REMOVE})

    after = await _common_end(endpoint, route, said, partial(body_with, new))
    # Some templates move instructions to the top, where the model would never get to see them.
    for role in ("system", "developer"):
        other = [_reworded(turn, role) for turn in new]
        if other != new and after == await _common_end(
            endpoint, route, said, partial(body_with, other)
        ):
            raise Declined(f"The chat template does not keep a new {role} message in its place.")
    return after


def _reworded(turn: Any, role: str) -> Any:
    has_role = isinstance(turn, dict) and turn.get("role") == role
    return turn | {"content": _PLACEHOLDERS[0]} if has_role else turn


async def _closing(endpoint: Endpoint, request: Request, said: Said) -> Ids:
    """Return what the template writes after such a reply when nothing follows it."""
    fields = request.body.fields
    shared = {name: fields[name] for name in _TEMPLATE_FIELDS if name in fields}

    def body_with(text: str, value: str) -> Body:
        messages = [{"role": "user", "content": "a"}, _message(said, text, value)]
        chat = {"messages": messages, "add_generation_prompt": False, "max_tokens": 1}
        return Body(dumps(shared | chat))

    try:
        return await _common_end(endpoint, CHAT, said, body_with)
    except Declined:  # Some templates refuse a conversation that ends with a reply.
        return array("I")


async def _common_end(
    endpoint: Endpoint, route: Route, said: Said, body_with: Callable[[str, str], Body]
) -> Ids:
    """`body_with` takes the reply's text, and the value that its calls have as their argument.

    A reply with calls gets no text unless the template leaves calls out, since some templates write
    that text after the calls' results.
    """
    for with_text in (False, True) if said.calls else (True,):
        bodies = [
            body_with(placeholder if with_text else "", placeholder)
            for placeholder in _PLACEHOLDERS
        ]
        one, other = await _rendered(endpoint, route, bodies)
        if one != other:
            return one[len(one) - common_length(one[::-1], other[::-1]) :]
    raise Declined("The chat template leaves the last reply out.")


async def _rendered(endpoint: Endpoint, route: Route, bodies: list[Body]) -> list[Ids]:
    renderings = (endpoint.render(route, body) for body in bodies)
    ids = []
    for rendered in await asyncio.gather(*renderings, return_exceptions=True):
        if isinstance(rendered, BaseException):
            raise rendered
        try:
            ids.append(array("I", msgspec.json.decode(rendered[0], type=list[int])))
        except (ValueError, LookupError, OverflowError):
            raise Declined("The engine rendered ids in an unknown form.") from None
    return ids


def _message(said: Said, text: str, value: str) -> Json:
    """The calls stay, since a template may need their names to write their results."""
    message: Json = {"role": "assistant", "content": text}
    if said.calls:
        arguments = _arguments(value)
        message["tool_calls"] = [
            {"id": id_, "type": "function", "function": {"name": name, "arguments": arguments}}
            for id_, name, _ in said.calls
        ]
    return message


def _items(reply: list[Json], text: str, value: str) -> list[Any]:
    calls = [
        item | ({"input": value} if "input" in item else {"arguments": _arguments(value)})
        for item in reply
        if is_call_item(item)
    ]
    return [{"role": "assistant", "content": text}, *calls] if text else calls


def _arguments(value: str) -> str:
    return json.dumps({"a": value})
