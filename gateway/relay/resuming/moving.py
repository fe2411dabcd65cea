"""Whether a healthy stream may be taken from its replica: only if it is sure to go on."""

from prefixgate.gateway.relay.editors.completion import CompletionEditor
from prefixgate.gateway.relay.editors.said import CONTENT
from prefixgate.gateway.relay.endpoint import Endpoint
from prefixgate.gateway.relay.failures import Declined, Unsupported
from prefixgate.gateway.relay.resuming.state import offers_tools
from prefixgate.gateway.relay.resuming.stream import Asked, stop_strings
from prefixgate.gateway.relay.resuming.ways import Obstacle, Way, ways
from prefixgate.gateway.routes import CHAT

DERENDER = f"{CHAT.path}/derender"
_DETOKENIZE = "/detokenize"
_ASKING_S = 5


def needs_to_move(call: Asked, *, tokens_only: bool) -> set[str] | None:
    """The routes that the next replica must have. None if it had better stay."""
    editor, fields = call.editor, call.body.fields
    try:
        way = ways(call)[0]
    except Obstacle:
        return None
    if way is Way.AGAIN or call.prompts[0].media or stop_strings(fields):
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
