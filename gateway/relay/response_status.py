"""Asks a replica how a response of /v1/responses really ended, where its reply does not show it."""

import asyncio
from contextlib import suppress
from time import monotonic
from urllib.parse import quote

from prefixgate.gateway.relay.editors.responses import Doubt, ResponsesEditor
from prefixgate.gateway.relay.resume.stream import UNFINISHED
from prefixgate.gateway.relay.upstream.endpoint import Endpoint
from prefixgate.gateway.relay.upstream.errors import Broken, Declined, UpstreamError
from prefixgate.gateway.relay.upstream.exchange import fetch
from prefixgate.gateway.routes import RESPONSES

_MAX_ENDINGS = 64
_FIRST_POLL_S, _SLOWEST_POLL_S = 0.05, 2.0


async def confirm_end(editor: ResponsesEditor, endpoint: Endpoint) -> None:
    """Settle the editor's doubt. Raises UpstreamError for an abort that nobody ordered."""
    assert editor.doubt is not None
    # Until the answer comes, the response must not count as complete.
    status = editor.reply_state.finish_reasons.pop(0)
    try:
        aborted = await _was_cut_short(editor.doubt, endpoint)
    except Declined:  # The engine cannot say, so any response that a pause caught counts as cut.
        aborted = bool(editor.wants_abort and editor.wants_abort())
    if aborted:
        editor.record_abort()
    editor.reply_state.finish_reasons[0] = "abort" if aborted else status


async def _was_cut_short(doubt: Doubt, endpoint: Endpoint) -> bool:
    """An output ends properly with a stop string, or with an id whose text is left out."""
    if doubt.stops:
        # No token is shorter than a byte, so this many ids hold the longest stop string.
        most = max(len(stop.encode(errors="replace")) for stop in doubt.stops)
        tail = await endpoint.detokenize(doubt.ids[-most - 1 :])
        if any(stop in tail for stop in doubt.stops):
            return False
    last = await endpoint.detokenize(doubt.ids[-1:])
    if UNFINISHED in last or doubt.text.endswith(last):
        return True
    if len(endpoint.endings) < _MAX_ENDINGS and not doubt.stops:
        endpoint.endings.add(doubt.ids[-1])
    return False


async def wait_for_background(editor: ResponsesEditor, endpoint: Endpoint, stall_s: float) -> None:
    """Poll a background response until it ends, and let the editor read its usage.

    Raises UpstreamError if the replica has lost it, or does not answer for `stall_s`.
    """
    pause_s, answered_at = _FIRST_POLL_S, monotonic()
    while id_ := editor.background_id:
        await asyncio.sleep(pause_s)
        pause_s = min(pause_s * 1.5, _SLOWEST_POLL_S)
        path, reply = f"{RESPONSES.path}/{quote(id_, safe='', errors='replace')}", None
        with suppress(UpstreamError, TimeoutError):
            reply = await fetch(endpoint.connections, path, None, stall_s)
        if reply and reply.status == 200:
            answered_at = monotonic()
            editor.whole(reply.body)
        elif (reply and reply.status < 500) or monotonic() - answered_at > stall_s:
            raise Broken("The engine no longer shows the background response.")
