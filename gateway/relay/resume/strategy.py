"""Which ways of resuming are open to a stream, best first."""

from collections.abc import Awaitable, Callable
from enum import Enum
from functools import partial
from typing import Any

from prefixgate.gateway.relay.editors.blocks import BlockEditor, BlockKind, MessagesEditor
from prefixgate.gateway.relay.editors.completion import CompletionEditor
from prefixgate.gateway.relay.editors.responses import ResponsesEditor
from prefixgate.gateway.relay.editors.sent import CONTENT, Checkpoint, stop_strings
from prefixgate.gateway.relay.progress import Progress
from prefixgate.gateway.relay.resume.blocks import MessagesSplice, ResponsesSplice, tokenise
from prefixgate.gateway.relay.resume.completion import Again, continue_choice, ids_are_seen
from prefixgate.gateway.relay.resume.stream import (
    Splice,
    Stream,
    offers_tools,
    stateful_field,
)
from prefixgate.gateway.relay.resume.tokens import can_continue, continue_tokens
from prefixgate.gateway.relay.upstream import traits
from prefixgate.gateway.relay.upstream.endpoint import Endpoint
from prefixgate.gateway.routes import CHAT, COMPLETIONS, RESPONSES, Kind

Leg = Callable[[Stream], Awaitable[Splice | None]]  # Prepares one request, if it is needed.

DERENDER = f"{CHAT.path}/derender"
_DETOKENIZE = "/detokenize"


class Strategy(Enum):
    FROM_IDS = "from its ids"
    FROM_TEXT = "from its text"
    AGAIN = "from the start"


class NotResumable(Exception):
    """No strategy is open to the stream. The message says why."""


def strategies(progress: Progress) -> list[Strategy]:
    """Return the strategies that could finish this stream, best first. Raises NotResumable."""
    editor, fields = progress.editor, progress.request.body.fields
    try:
        if isinstance(editor, CompletionEditor):
            going = [point for point in editor.checkpoint() if not point.finished]
            if progress.request.route.kind is Kind.TOKENS:
                exact = can_continue(fields)
            else:
                exact = all(_has_ids(progress, point) for point in going)
            return [Strategy.FROM_IDS, Strategy.AGAIN] if exact else [Strategy.AGAIN]
        if not isinstance(editor, BlockEditor) or (blocks := editor.checkpoint()) is None:
            raise NotResumable("Its events are of a kind that the gateway does not know.")
        only_text = len(blocks) == 1 and blocks[0].kind is BlockKind.TEXT
        texts = [block.text for block in blocks]
    except ValueError:
        raise NotResumable(
            "It had ids that are not whole numbers, or text that is not JSON."
        ) from None
    if fields.get("previous_response_id") or fields.get("background"):
        raise NotResumable("It depends on what the failed replica had stored.")
    hidden = fields.get("include_reasoning") is False or progress.prompts[0].media
    if only_text and texts[0] and not (hidden or stateful_field(fields, called=False)):
        return [Strategy.FROM_TEXT, Strategy.AGAIN]
    return [Strategy.AGAIN]


def legs(strategy: Strategy, editor: Any) -> list[Leg]:
    if strategy is Strategy.FROM_IDS:
        going = [point for point in editor.checkpoint() if not point.finished]
        return [partial(_from_ids, editor, point) for point in going]
    return [partial(_whole_reply, strategy, editor)]


def _has_ids(progress: Progress, point: Checkpoint) -> bool:
    fields = progress.request.body.fields
    if point.chunks is None or stateful_field(fields, called=_may_have_called(progress, point)):
        return False
    if stop_strings(fields) and point.texts.keys() - {CONTENT}:
        return False
    return point.prompt is not None or not (point.begun or progress.request.route.chat)


def _may_have_called(progress: Progress, point: Checkpoint) -> bool:
    """Ids that have had no text may open a call, and they are kept if the client has seen them."""
    editor, fields = progress.editor, progress.request.body.fields
    assert isinstance(editor, CompletionEditor)
    kept_silent = point.silent and offers_tools(fields) and ids_are_seen(fields, editor)
    return bool(point.calls or kept_silent)


async def _from_ids(editor: CompletionEditor, point: Checkpoint, stream: Stream) -> Splice | None:
    if stream.route.kind is Kind.TOKENS:
        return await continue_tokens(editor, point, stream)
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


class Trait(Enum):
    """Something that an engine must do, or not do, for a stream to go on from where it broke."""

    TAKES_IDS = "prompt_token_ids"
    NO_PRESENCE_PENALTY = "presence_penalty"
    NO_FREQUENCY_PENALTY = "frequency_penalty"
    NO_STORE = "store"
    NO_CALL_GRAMMAR = "structured_outputs"


Need = Trait | str  # A string is the path of a route that the engine must have.


async def meets(endpoint: Endpoint, need: Need) -> bool:
    """Raises UpstreamError."""
    if isinstance(need, str):
        return await traits.has_route(endpoint, need)
    if need is Trait.TAKES_IDS:
        return await traits.takes_prompt_ids(endpoint)
    if need is Trait.NO_STORE:
        return not await traits.stores_responses(endpoint)
    if need is Trait.NO_CALL_GRAMMAR:
        return not await traits.constrains_calls(endpoint)
    return need.value not in await traits.default_penalties(endpoint)


def needs_to_continue(progress: Progress) -> dict[Trait, str]:
    """Return what a new request needs if the output so far is to be a part of its prompt.

    With each trait comes the sentence that says why an engine without it will not do.
    """
    request, editor = progress.request, progress.editor
    fields = request.body.fields
    if request.route.kind is Kind.TOKENS:  # Its sampling takes no defaults from the model.
        return {}
    needs = {
        trait: f"The model's generation config may set `{trait.value}`, which would start afresh."
        for trait in (Trait.NO_PRESENCE_PENALTY, Trait.NO_FREQUENCY_PENALTY)
        if fields.get(trait.value) is None
    }
    if request.route is RESPONSES and fields.get("store") is not False:
        needs[Trait.NO_STORE] = "The engine would store the response without its start."
    points = editor.checkpoint() if isinstance(editor, CompletionEditor) else ()
    if any(_may_have_called(progress, point) for point in points if not point.finished):
        needs[Trait.NO_CALL_GRAMMAR] = "The engine's grammar for tool calls would start afresh."
    return needs


def needs_to_move(progress: Progress, *, tokens_only: bool) -> set[Need] | None:
    """Return what the next replica needs to take over a healthy stream, or None if it must stay."""
    editor, route, fields = progress.editor, progress.request.route, progress.request.body.fields
    try:
        strategy = strategies(progress)[0]
    except NotResumable:
        return None
    stops = stop_strings(progress.request.sampling)
    if strategy is Strategy.AGAIN or progress.prompts[0].media or stops:
        return None
    if route.kind is Kind.TOKENS:
        return set()
    needs: set[Need] = {*needs_to_continue(progress)}
    if route is not COMPLETIONS:
        needs.add(Trait.TAKES_IDS)
    if not isinstance(editor, CompletionEditor):
        return needs | {f"{route.path}/render", "/tokenize"}
    if tokens_only:
        return needs
    points = editor.checkpoint()
    if any(point.silent for point in points if not point.finished):
        return None  # It is inside a character or a marker, and will soon be out.
    parsed = offers_tools(fields) or any(point.texts.keys() - {CONTENT} for point in points)
    return needs | ({_DETOKENIZE, DERENDER} if parsed else {_DETOKENIZE})
