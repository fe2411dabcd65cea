"""Applies `tokens.late_system` to the messages that a replica would move to the top of a prompt."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from prefixgate.config.settings import TokenSettings
from prefixgate.gateway.records.record import Warn
from prefixgate.gateway.relay.models.repair import NO_REPAIR, Repair
from prefixgate.gateway.relay.request import Request
from prefixgate.gateway.relay.upstream.endpoint import Endpoint
from prefixgate.gateway.relay.upstream.errors import UpstreamError
from prefixgate.gateway.relay.upstream.traits import roles_moved_to_top
from prefixgate.gateway.routes import MESSAGES, RESPONSES, Route
from prefixgate.routing.prompt.late_system import kept_in_place, late_roles, moved_to_top
from prefixgate.routing.prompt.reading import Prompt


class _Api(NamedTuple):
    route: Route
    turns: str  # This field holds the conversation.
    text_type: str


_MESSAGES, _RESPONSES = _Api(MESSAGES, "messages", "text"), _Api(RESPONSES, "input", "input_text")
# A count or a rendering must show the prompt that the same request would have when it generates.
_APIS = {
    **{MESSAGES.path + end: _MESSAGES for end in ("", "/count_tokens", "/render")},
    **{RESPONSES.path + end: _RESPONSES for end in ("", "/input_tokens", "/render")},
}


async def check_late_system(
    request: Request, prompts: Sequence[Prompt], settings: TokenSettings, endpoint: Endpoint | None
) -> Repair | None:
    """Return None if that needs a replica, and none has answered yet."""
    if (api := _APIS.get(request.route.path)) is None:
        return NO_REPAIR
    fields = request.body.fields
    turns: Any = fields.get(api.turns)
    if not (late := late_roles(turns)):
        return NO_REPAIR
    if endpoint is None:
        return None
    try:
        moved = set((await roles_moved_to_top(endpoint))[api.route])
    except UpstreamError:
        return None
    if "developer" in moved and any(turn.get("role") == "developer" for turn in turns):
        moved.add("system")  # The engine then gathers both kinds.
    if not (roles := late & moved):
        return NO_REPAIR
    if settings.late_system == "fix":
        changes = {api.turns: kept_in_place(turns, roles, api.text_type)}
        return Repair(changes=changes, warning=Warn.LATE_SYSTEM_FIXED)
    prompts = api.route.read({**fields, api.turns: moved_to_top(turns, roles)})
    return Repair(warning=Warn.LATE_SYSTEM, prompts=None if request.route.utility else prompts)
