"""Which ways of resuming are open to a stream, best first."""

from collections.abc import Awaitable, Callable
from enum import Enum
from functools import partial
from typing import Any

from prefixgate.gateway.relay.editors.blocks import BlockEditor, Kind
from prefixgate.gateway.relay.editors.completion import CompletionEditor
from prefixgate.gateway.relay.editors.messages import MessagesEditor
from prefixgate.gateway.relay.editors.responses import ResponsesEditor
from prefixgate.gateway.relay.editors.said import CONTENT, Checkpoint
from prefixgate.gateway.relay.resuming.blocks import tokenise
from prefixgate.gateway.relay.resuming.chunks import Again
from prefixgate.gateway.relay.resuming.from_ids import continue_choice
from prefixgate.gateway.relay.resuming.messages import MessagesSplice
from prefixgate.gateway.relay.resuming.responses import ResponsesSplice
from prefixgate.gateway.relay.resuming.state import stateful_field
from prefixgate.gateway.relay.resuming.stream import Asked, Splice, Stream, stop_strings

Leg = Callable[[Stream], Awaitable[Splice | None]]  # Prepares one request, if it is needed.


class Way(Enum):
    FROM_IDS = "from its ids"
    FROM_TEXT = "from its text"
    AGAIN = "from the start"


class Obstacle(Exception):
    """No way is open. The message completes "since ..."."""


def ways(call: Asked) -> list[Way]:
    """Raises Obstacle."""
    editor, fields = call.editor, call.body.fields
    try:
        if isinstance(editor, CompletionEditor):
            going = [point for point in editor.checkpoint() if not point.finished]
            exact = call.route.returns_ids and all(_has_ids(call, point) for point in going)
            return [Way.FROM_IDS, Way.AGAIN] if exact else [Way.AGAIN]
        if not isinstance(editor, BlockEditor) or (blocks := editor.checkpoint()) is None:
            raise Obstacle("its events are of a kind that the gateway does not know")
        only_text = len(blocks) == 1 and blocks[0].kind is Kind.TEXT
        texts = [block.text for block in blocks]
    except ValueError:
        raise Obstacle("it had ids that are not whole numbers, or text that is not JSON") from None
    if fields.get("previous_response_id") or fields.get("background"):
        raise Obstacle("it depends on what that replica had stored")
    hidden = fields.get("include_reasoning") is False or call.prompts[0].media
    if only_text and texts[0] and not (hidden or stateful_field(call.route, fields, called=False)):
        return [Way.FROM_TEXT, Way.AGAIN]
    return [Way.AGAIN]


def legs(way: Way, editor: Any) -> list[Leg]:
    if way is Way.FROM_IDS:
        going = [point for point in editor.checkpoint() if not point.finished]
        return [partial(_from_ids, editor, point) for point in going]
    return [partial(_whole_reply, way, editor)]


def _has_ids(call: Asked, point: Checkpoint) -> bool:
    fields = call.body.fields
    if point.chunks is None or stateful_field(call.route, fields, called=bool(point.calls)):
        return False
    if stop_strings(fields) and point.texts.keys() - {CONTENT}:
        return False
    return point.prompt is not None or not (point.begun or call.route.chat)


async def _from_ids(editor: CompletionEditor, point: Checkpoint, stream: Stream) -> Splice | None:
    return await continue_choice(stream, editor, point)


async def _whole_reply(
    way: Way, editor: CompletionEditor | MessagesEditor | ResponsesEditor, stream: Stream
) -> Splice:
    if isinstance(editor, CompletionEditor):
        return Again(stream, editor)
    start, blocks = None, editor.checkpoint() or []
    if way is Way.FROM_TEXT:
        limit = (MessagesSplice if isinstance(editor, MessagesEditor) else ResponsesSplice).LIMIT
        start = await tokenise(stream, blocks[0], limit)
    if isinstance(editor, MessagesEditor):
        return MessagesSplice(stream, editor, start)
    return ResponsesSplice(stream, editor, start)
