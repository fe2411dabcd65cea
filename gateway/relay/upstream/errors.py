"""How a call to a replica can fail."""

from typing import NamedTuple

from prefixgate.gateway.errors import message_in

Headers = list[tuple[str, str]]

JSON_TYPE = ("content-type", "application/json")
WORTH_RETRYING = frozenset({500, 502, 503, 504})


class Reply(NamedTuple):
    status: int
    headers: Headers
    body: bytes


class UpstreamError(Exception):
    """A call to a replica failed. The message is a sentence, and the fields say what follows."""

    delivered = True  # The replica may have worked on the request, so the attempt counts.
    retryable = False  # Another replica may do better.
    blames = False  # The replica may be at fault, so it is checked.
    lost = False  # The replica is known to be out of reach.
    reply: Reply | None = None  # Its own error, which is passed on if no other does better.
    status = 502  # What the client gets if there is no such reply.

    def at(self, replica: str) -> str:
        """Return the message with the replica's name before it."""
        return f"Replica {replica}: {self}"


class Refused(UpstreamError):
    """No connection was made."""

    delivered, retryable, blames, lost = False, True, True, True


class Shortage(UpstreamError):
    """The gateway itself could not open a connection."""

    delivered, status = False, 503


class Broken(UpstreamError):
    """The request was sent, and the reply did not come whole."""

    retryable = blames = True

    def __init__(self, message: str, *, lost: bool = False) -> None:
        super().__init__(message)
        self.lost = lost


class EngineAborted(Broken):
    """The engine ended the request as aborted, which the gateway had not asked for."""

    def __init__(self) -> None:
        super().__init__("The engine aborted the request.")


class Drained(UpstreamError):
    """The gateway took the request off a replica that it is stopping, which is nobody's fault."""

    delivered, retryable = False, True

    def __init__(self) -> None:
        super().__init__("The engine was drained.")


class ErrorReply(UpstreamError):
    """The replica answered with an error. Without `blames`, it lacks what another may have."""

    retryable = True
    reply: Reply

    def __init__(self, reply: Reply, *, blames: bool = True) -> None:
        told = message_in(reply.body)[:300].strip().removesuffix(".") or "no message"
        super().__init__(f"The engine answered {reply.status}: {told}.")
        self.reply, self.blames, self.delivered = reply, blames, blames


class Declined(UpstreamError):
    """The replica answered one of the gateway's own calls, but not with what was asked for."""


class Unsupported(Declined):
    """The replica does not have the route."""


class AdapterLost(UpstreamError):
    """The replica no longer has an adapter that was loaded there. The next attempt loads it."""

    retryable = True
