"""How a request ended, in the few kinds that an operator tells apart."""

from enum import StrEnum
from typing import Protocol

CLIENT_LEFT = 499  # The status that logs give to a request whose client did not wait.


class Ending(StrEnum):
    SERVED = "served"
    RETRIED = "retried"  # Served, but not at its first attempt.
    LEFT = "left"
    REFUSED = "refused"  # With a 4xx, or with such an error inside its stream.
    FAILED = "failed"


class _Ended(Protocol):
    status: int
    attempts: int
    error: str | None


def ending_of(request: _Ended) -> Ending:
    if request.status >= 500:
        return Ending.FAILED
    if request.status == CLIENT_LEFT:
        return Ending.LEFT
    if request.status >= 400 or request.error:
        return Ending.REFUSED
    return Ending.RETRIED if request.attempts > 1 else Ending.SERVED
