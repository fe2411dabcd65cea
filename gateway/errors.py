"""Errors that the gateway itself answers with."""

import json
import os
from contextlib import suppress
from http import HTTPStatus
from math import ceil

from prefixgate.replicas.tasks import ExpectedError

STRANDED = "stranded"
FALLS_BACK = "falls_back"
NO_REPLICA = "it had no replica"  # This is one of the reasons to fall back.

_TYPES = {
    400: "BadRequestError",
    401: "AuthenticationError",
    403: "PermissionDeniedError",
    404: "NotFoundError",
    429: "RateLimitError",
    500: "InternalServerError",
}
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


class ApiError(ExpectedError):
    """`message` says what to do; `cause` is the plain name that the token log's warning gets."""

    def __init__(
        self,
        status: int,
        message: str,
        *,
        param: str | None = None,
        retry_after_s: float | None = None,
        cause: str = "refused",
    ) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.param = param
        self.retry_after_s = retry_after_s
        self.cause = cause

    def headers(self) -> list[tuple[str, str]]:
        headers = [("Content-Type", "application/json")]
        if self.retry_after_s is not None:
            headers.append(("Retry-After", str(max(1, ceil(self.retry_after_s)))))
        if self.status == 401:
            headers.append(("WWW-Authenticate", "Bearer"))
        return headers

    def body(self, *, anthropic: bool = False) -> bytes:
        """Return the error in vLLM's shape, which OpenAI's clients read, or in Anthropic's."""
        if anthropic:
            other = "api_error" if self.status >= 500 else "invalid_request_error"
            theirs = {"type": _ANTHROPIC_TYPES.get(self.status, other), "message": self.message}
            return json.dumps({"type": "error", "error": theirs}, separators=(",", ":")).encode()
        kind = _TYPES.get(self.status) or HTTPStatus(self.status).phrase.replace(" ", "") + "Error"
        error = {"message": self.message, "type": kind, "param": self.param, "code": self.status}
        return json.dumps({"error": error}, separators=(",", ":")).encode()


def quoted(text: str) -> str:
    """A client's text, short and printable enough for a message."""
    return ascii(text if len(text) <= 120 else text[:120] + "...")


def message_in(body: bytes) -> str:
    """What an error reply or event tells a client, in any API's shape."""
    with suppress(ValueError, RecursionError):
        match json.loads(body):
            case {"error": {"message": str(text)} | str(text)} | {"message": str(text)}:
                return text.encode(errors="replace").decode()  # It may quote half a surrogate pair.
    return body.decode(errors="replace")


def gateway_fault(request_id: str) -> ApiError:
    return ApiError(500, f"The gateway failed. Its log has the cause, under {request_id}.")


def shutting_down() -> ApiError:
    message = "The gateway is shutting down. Send the request again."
    return ApiError(503, message, retry_after_s=1, cause="shutdown")


def model_removed(name: str) -> ApiError:
    return ApiError(404, f"The model {name} is no longer served.", cause="unknown_model")


def waited_too_long() -> ApiError:
    message = "No replica could take the request within the queue's time limit. Try again later."
    return ApiError(503, message, retry_after_s=5, cause="queue_timeout")


def shortage_advice(error: OSError) -> str:
    return (
        f"the gateway cannot open another connection ({os.strerror(error.errno or 0)}). The "
        "operator should raise its limit of open files (`ulimit -n`, or systemd's LimitNOFILE)"
    )


def falls_back(reason: str) -> ApiError:
    """Return the error that sends a request to its model's fallback. No client sees it."""
    return ApiError(503, reason, cause=FALLS_BACK)


def stranded() -> ApiError:
    """Return the error for a job whose only replicas have gone.

    The handler then looks for others.
    """
    return ApiError(503, "No replica that can serve this request is left.", cause=STRANDED)
