"""Cuts a byte stream into server-sent events, wherever its pieces happen to end."""

from collections.abc import Iterator
from typing import Any

from prefixgate.gateway.body import loads

WEIGHTS = "x-prefixgate-weights"
ABORTED_MARK = ("x-prefixgate-aborted", "true")
EVENTS_TYPE = ("content-type", "text/event-stream; charset=utf-8")
DONE = b"data: [DONE]\n\n"

_SHORT_BYTES = 16384  # Beyond this, looking for single bytes is quicker than splitting.
_RETURN = ord("\r")


class Framer:
    __slots__ = ("pending",)

    def __init__(self) -> None:
        self.pending = bytearray()  # The start of an event whose end has not come.

    def feed(self, data: bytes) -> list[bytes]:
        """The events that `data` completes, each with its blank line."""
        buffer = self.pending
        if not buffer and len(data) < _SHORT_BYTES and _RETURN not in data:
            *whole, rest = data.split(b"\n\n")
            buffer += rest
            return [event + b"\n\n" for event in whole]
        # Only what is new is searched, so an event of megabytes costs linear time.
        position = max(len(buffer) - 2, 0)
        buffer += data
        events, start = [], 0
        while position := buffer.find(b"\n", position) + 1:
            if buffer.startswith((b"\n", b"\r\n"), position):
                position = buffer.index(b"\n", position) + 1
                events.append(bytes(buffer[start:position]))
                start = position
        del buffer[:start]
        return events


def data_of(event: bytes) -> bytes | None:
    """An event's payload, or None if it has none, as with a keep-alive comment."""
    if event.startswith(b"data:") and event[event.find(b"\n") :] == b"\n\n":  # One line.
        return event[5:].strip()
    lines = [line[5:].strip() for line in event.split(b"\n") if line.startswith(b"data:")]
    return b"\n".join(lines) if lines else None


def event_of(data: bytes) -> bytes:
    return b"data: %b\n\n" % data


def chunks_in(events: bytes) -> Iterator[dict[str, Any]]:
    """The JSON object of each of these whole events that has one."""
    for event in Framer().feed(events):
        if (data := data_of(event)) and data.startswith(b"{"):
            yield loads(data)


def mark_of(header: tuple[str, str]) -> bytes:
    """Write one of our headers as a comment, for a stream whose headers have gone out."""
    return f": {header[0]}: {header[1]}\n\n".encode()


def header_in(data: bytes) -> tuple[str, str] | None:
    """Return the header that `data` holds, if it is such a comment."""
    if not data.startswith(b": x-prefixgate-"):
        return None
    name, _, value = data[2:].decode().strip().partition(": ")
    return name, value
