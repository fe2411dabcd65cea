"""How an attempt on a replica can fail. Each of these may be tried again on another."""

from typing import NamedTuple

Headers = list[tuple[str, str]]

JSON_TYPE = ("content-type", "application/json")


class Reply(NamedTuple):
    status: int
    headers: Headers
    body: bytes


class UpstreamError(Exception):
    """The message completes "Replica X ..."."""


class Refused(UpstreamError):
    """No connection was made, so the replica has not seen the request."""


class Broken(UpstreamError):
    """The request was sent, and the reply did not come whole."""


class Stale(Broken):
    """A kept-alive connection closed before any reply: most likely it had just timed out."""


class Abandoned(Broken):
    """The fleet gave the replica up as hung or dead."""


class Failed(UpstreamError):
    """The replica answered with an error of its own, which is passed on if no other does better."""

    def __init__(self, reply: Reply) -> None:
        super().__init__(f"answered {reply.status}: {reply.body[:300].decode(errors='replace')}")
        self.reply = reply


class NotHere(Failed):
    """The replica does not hold the stored response that the request builds on."""


class Declined(UpstreamError):
    """The replica answered one of the gateway's own calls, but not with what was asked for."""


class Unsupported(Declined):
    """It does not have the route."""
