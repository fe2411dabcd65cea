"""Which ways of resuming are open to a stream, best first."""

from collections.abc import Awaitable, Callable
from enum import Enum
from functools import partial
from typing import Any

from prefixgate.gateway.relay.editors.blocks import BlockEditor, BlockKind, MessagesEditor
from prefixgate.gateway.relay.editors.completion import CompletionEditor
from prefixgate.gateway.relay.editors.responses import ResponsesEditor
from prefixgate.gateway.relay.editors.sent import CONTENT, Checkpoint
from prefixgate.gateway.relay.resume.blocks import MessagesSplice, ResponsesSplice, tokenise
from prefixgate.gateway.relay.resume.completion import Again, continue_choice
from prefixgate.gateway.relay.resume.stream import (
    BrokenRequest,
    Splice,
    Stream,
    offers_tools,
    stateful_field,
    stop_strings,
)
from prefixgate.gateway.relay.upstream.endpoint import Endpoint
from prefixgate.gateway.relay.upstream.errors import Declined, Unsupported
from prefixgate.gateway.routes import CHAT

Leg = Callable[[Stream], Awaitable[Splice | None]]  # Prepares one request, if it is needed.

DERENDER = f"{CHAT.path}/derender"
_DETOKENIZE = "/detokenize"
_ASKING_S = 5


class Strategy(Enum):
    FROM_IDS = "from its ids"
    FROM_TEXT = "from its text"
    AGAIN = "from the start"


class NotResumable(Exception):
    """No way is open. The message completes "since ..."."""


def strategies(call: BrokenRequest) -> list[Strategy]:
    """Raises Obstacle."""
    editor, fields = call.editor, call.body.fields
    try:
        if isinstance(editor, CompletionEditor):
            going = [point for point in editor.checkpoint() if not point.finished]
            exact = call.route.returns_ids and all(_has_ids(call, point) for point in going)
            return [Strategy.FROM_IDS, Strategy.AGAIN] if exact else [Strategy.AGAIN]
        if not isinstance(editor, BlockEditor) or (blocks := editor.checkpoint()) is None:
            raise NotResumable("its events are of a kind that the gateway does not know")
        only_text = len(blocks) == 1 and blocks[0].kind is BlockKind.TEXT
        texts = [block.text for block in blocks]
    except ValueError:
        raise NotResumable(
            "it had ids that are not whole numbers, or text that is not JSON"
        ) from None
    if fields.get("previous_response_id") or fields.get("background"):
        raise NotResumable("it depends on what that replica had stored")
    hidden = fields.get("include_reasoning") is False or call.prompts[0].media
    if only_text and texts[0] and not (hidden or stateful_field(call.route, fields, called=False)):
        return [Strategy.FROM_TEXT, Strategy.AGAIN]
    return [Strategy.AGAIN]


def legs(strategy: Strategy, editor: Any) -> list[Leg]:
    if strategy is Strategy.FROM_IDS:
        going = [point for point in editor.checkpoint() if not point.finished]
        return [partial(_from_ids, editor, point) for point in going]
    return [partial(_whole_reply, strategy, editor)]


def _has_ids(call: BrokenRequest, point: Checkpoint) -> bool:
    fields = call.body.fields
    if point.chunks is None or stateful_field(call.route, fields, called=bool(point.calls)):
        return False
    if stop_strings(fields) and point.texts.keys() - {CONTENT}:
        return False
    return point.prompt is not None or not (point.begun or call.route.chat)


async def _from_ids(editor: CompletionEditor, point: Checkpoint, stream: Stream) -> Splice | None:
    return await continue_choice(stream, editor, point)


async def _whole_reply(
    strategy: Strategy, editor: CompletionEditor | MessagesEditor | ResponsesEditor, stream: Stream
) -> Splice:
    if isinstance(editor, CompletionEditor):
        return Again(stream, editor)
    start, blocks = None, editor.checkpoint() or []
    if strategy is Strategy.FROM_TEXT:
        limit = (MessagesSplice if isinstance(editor, MessagesEditor) else ResponsesSplice).LIMIT
        start = await tokenise(stream, blocks[0], limit)
    if isinstance(editor, MessagesEditor):
        return MessagesSplice(stream, editor, start)
    return ResponsesSplice(stream, editor, start)


# Whether a healthy stream may be taken from its replica: only if it is sure to go on.


def needs_to_move(call: BrokenRequest, *, tokens_only: bool) -> set[str] | None:
    """The routes that the next replica must have. None if it had better stay."""
    editor, fields = call.editor, call.body.fields
    try:
        strategy = strategies(call)[0]
    except NotResumable:
        return None
    if strategy is Strategy.AGAIN or call.prompts[0].media or stop_strings(fields):
        return None
    if not isinstance(editor, CompletionEditor):
        return {f"{call.route.path}/render", "/tokenize"}
    if tokens_only:
        return set()
    points = editor.checkpoint()
    if any(point.silent for point in points if not point.finished):
        return None  # It is inside a character or a marker, and will soon be out.
    parsed = offers_tools(fields) or any(point.texts.keys() - {CONTENT} for point in points)
    return {_DETOKENIZE, DERENDER} if parsed else {_DETOKENIZE}


async def has_route(endpoint: Endpoint, path: str) -> bool:
    """Raises UpstreamError. An engine that has the route refuses this body as incomplete."""
    try:
        await endpoint.post(path, b"{}", object, _ASKING_S)
    except Declined as refusal:
        return not isinstance(refusal, Unsupported)
    return True
