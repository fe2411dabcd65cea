"""How a call to a replica can fail."""

from typing import NamedTuple

Headers = list[tuple[str, str]]

JSON_TYPE = ("content-type", "application/json")
WORTH_RETRYING = frozenset({500, 502, 503, 504})


class Reply(NamedTuple):
    status: int
    headers: Headers
    body: bytes


class UpstreamError(Exception):
    """The message completes "Replica X ...". The fields say what follows from it."""

    delivered = True  # The replica may have worked on the request, so the attempt counts.
    retryable = False  # Another replica may do better.
    blames = False  # The replica may be at fault, so it is checked.
    lost = False  # The replica is known to be out of reach.
    reply: Reply | None = None  # Its own error, which is passed on if no other does better.
    status = 502  # For the client, otherwise.


class Refused(UpstreamError):
    """No connection was made."""

    delivered, retryable, blames, lost = False, True, True, True


class Shortage(UpstreamError):
    """The gateway itself could not open a connection."""

    delivered, status = False, 503


class Broken(UpstreamError):
    """The request was sent, and the reply did not come whole."""

    retryable = blames = True

    def __init__(self, what: str, *, lost: bool = False) -> None:
        super().__init__(what)
        self.lost = lost


class Drained(UpstreamError):
    """The gateway took the request off a replica that it is stopping, which is nobody's fault."""

    delivered, retryable = False, True

    def __init__(self) -> None:
        super().__init__("was drained")


class ErrorReply(UpstreamError):
    """The replica answered with an error. Without `blames`, it lacks what another may have."""

    retryable = True
    reply: Reply

    def __init__(self, reply: Reply, *, blames: bool = True) -> None:
        super().__init__(f"answered {reply.status}: {reply.body[:300].decode(errors='replace')}")
        self.reply, self.blames, self.delivered = reply, blames, blames


class Declined(UpstreamError):
    """The replica answered one of the gateway's own calls, but not with what was asked for."""


class Unsupported(Declined):
    """It does not have the route."""


class AdapterLost(UpstreamError):
    """The replica no longer has an adapter that was loaded there. The next attempt loads it."""

    retryable = True
