"""Reading and cancelling a stored response, which lives in the memory of one replica."""

import re

from aiohttp import web

from prefixgate.gateway.errors import ApiError
from prefixgate.gateway.pipeline.pools import Pools
from prefixgate.gateway.relay.editors.responses import ResponsesEditor
from prefixgate.gateway.relay.exchange import Relay
from prefixgate.gateway.relay.failures import Headers, UpstreamError
from prefixgate.gateway.relay.sink import Sink

# An id starts with a letter or digit, so the path cannot step out of /v1/responses.
STORED_PATH = re.compile(
    r"/v1/responses/(?P<id>(?!render\b)\w[\w.:-]*)(?P<cancel>/cancel)?", re.ASCII
)


class _Unwatched:
    def __init__(self, replica: str) -> None:
        self._replica = replica

    def first_event(self) -> None:
        """No lease is held, so there is no one to tell."""

    progress = first_event

    def reply_headers(self) -> Headers:
        return [("x-prefixgate-replica", self._replica)]


async def relay_stored(pools: Pools, request: web.BaseRequest, id_: str, sink: Sink) -> None:
    """Asks the replica that made it, or else each in turn: another gateway may have placed it."""
    members = [member for member in pools.members() if member.replica.url]
    members.sort(key=lambda m: (id_ not in m.responses, not m.replica.routable))
    unreachable = None
    for member in members:
        editor, watcher = ResponsesEditor(member.note_response), _Unwatched(member.replica.id)
        relay = Relay(member.origin, editor, sink, watcher)
        try:
            head = member.origin.head(request.method, request.rel_url.raw_path_qs, 0)
            reply = await relay.run(head, b"")
        except UpstreamError as failure:
            error = ApiError(502, f"Replica {member.replica.id} {failure}. Try again.")
            if sink.committed:
                sink.write(editor.fail(error))
                return
            unreachable = error if member.replica.routable else unreachable
            continue
        if relay.streamed:
            return
        if reply.status != 404:
            await sink.send(reply._replace(headers=reply.headers + watcher.reply_headers()))
            return
    raise unreachable or ApiError(
        404,
        f"No replica holds the response {id_}. Replicas store responses only with "
        "VLLM_ENABLE_RESPONSES_API_STORE=1, and only until they restart.",
        param="response_id",
    )
