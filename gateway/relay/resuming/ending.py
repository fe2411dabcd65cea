"""Finds out whether a response that calls itself complete was in fact aborted."""

from contextlib import suppress

from prefixgate.gateway.relay.editors.responses import ResponsesEditor
from prefixgate.gateway.relay.endpoint import Endpoint
from prefixgate.gateway.relay.failures import Declined
from prefixgate.gateway.relay.resuming.stream import UNFINISHED
from prefixgate.gateway.relay.sink import Sink

_MAX_ENDINGS = 64


async def confirm_end(editor: ResponsesEditor, endpoint: Endpoint, sink: Sink) -> None:
    """Sends a stream's end if it is a true one. Raises UpstreamError if not."""
    doubt, endings = editor.doubt, endpoint.endings
    if doubt and doubt.last_id not in endings:
        status = editor.notes.finish_reasons.pop(0)
        with suppress(Declined):
            text = await endpoint.detokenize([doubt.last_id])
            if UNFINISHED in text or doubt.text.endswith(text):
                editor.note_abort()
            elif len(endings) < _MAX_ENDINGS:
                endings.add(doubt.last_id)
        editor.notes.finish_reasons[0] = status
    if ending := editor.settle():
        sink.write(ending)
