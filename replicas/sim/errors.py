"""Errors in the shape that vLLM gives them."""

import json

_TYPES = {
    400: "BadRequestError",
    403: "PermissionDeniedError",
    404: "NotFoundError",
    429: "RateLimitError",
    503: "ServiceUnavailableError",
}
_ANTHROPIC_TYPES = {404: "not_found_error", 429: "rate_limit_error", 503: "overloaded_error"}


class StartError(Exception):
    """The engine cannot start as it was asked to. The message says why."""


class EngineError(Exception):
    def __init__(
        self, message: str, param: str | None = None, status: int = 400, kind: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        kind = kind or _TYPES.get(status, "InternalServerError")
        self._body = {"error": {"message": message, "type": kind, "param": param, "code": status}}

    def body(self) -> bytes:
        return json.dumps(self._body, separators=(",", ":")).encode()

    def anthropic(self) -> dict[str, object]:
        other = "api_error" if self.status >= 500 else "invalid_request_error"
        error = {"type": _ANTHROPIC_TYPES.get(self.status, other), "message": str(self)}
        return {"type": "error", "error": error}

    def event(self) -> bytes:
        """Inside a stream, and only there, vLLM's JSON has spaces."""
        return json.dumps(self._body).encode()


def schema_error(message: str, param: str | None) -> EngineError:
    return EngineError(f"1 validation error:\n  {message}", param, kind="Bad Request")


def engine_dead() -> EngineError:
    return EngineError("The simulated EngineCore is dead.", status=500)
