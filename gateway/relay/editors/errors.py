"""An error reply as an event, for a client that has already had a stream's headers."""

from http import HTTPStatus
from typing import Any

from prefixgate.gateway.errors import ApiError
from prefixgate.gateway.relay.chunks import read_as
from prefixgate.gateway.relay.editors.base import Editor
from prefixgate.gateway.relay.editors.messages import MessagesEditor
from prefixgate.gateway.relay.editors.responses import ResponsesEditor
from prefixgate.gateway.relay.failures import Reply
from prefixgate.gateway.relay.sse import DONE
from prefixgate.gateway.routes import MESSAGES, RESPONSES

_ERRORS = frozenset(status for status in HTTPStatus if status >= 400)


def as_event(reply: Reply, path: str) -> bytes:
    status = reply.status if reply.status in _ERRORS else 502
    match read_as(dict[str, Any], reply.body):
        case {"error": {"message": str(message), "param": str(param)}}:
            error = ApiError(status, message, param=param)
        case {"error": {"message": str(message)}}:
            error = ApiError(status, message)
        case _:
            error = ApiError(status, f"The replica answered {reply.status}, with no stream.")
    if path == MESSAGES.path:
        return MessagesEditor().fail(error)
    if path == RESPONSES.path:
        return ResponsesEditor(lambda _: None).fail(error)
    return Editor().fail(error) + DONE
