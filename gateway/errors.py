"""Errors that the gateway itself answers with."""

import json
from http import HTTPStatus
from math import ceil

_TYPES = {
    400: "BadRequestError",
    401: "AuthenticationError",
    403: "PermissionDeniedError",
    404: "NotFoundError",
    429: "RateLimitError",
    500: "InternalServerError",
}


class ApiError(Exception):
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

    def body(self) -> bytes:
        """In the shape of vLLM's own errors, which OpenAI's clients read."""
        kind = _TYPES.get(self.status) or HTTPStatus(self.status).phrase.replace(" ", "") + "Error"
        error = {"message": self.message, "type": kind, "param": self.param, "code": self.status}
        return json.dumps({"error": error}, separators=(",", ":")).encode()


def quoted(text: str) -> str:
    """A client's text, short and printable enough for a message."""
    return ascii(text if len(text) <= 120 else text[:120] + "...")
