"""The request line and headers of a plain request."""

import re
from collections.abc import Container

from multidict import CIMultiDict, CIMultiDictProxy

MAX_HEAD_BYTES = 8190  # aiohttp's limit for one line, so that none of a plain head can exceed it.
_MAX_HEADERS = 100
_MAX_DIGITS = 15

_HEAD = re.compile(
    rb"(GET|POST) ([/\w]+) HTTP/1\.1((?:\r\n[A-Za-z0-9_-]+: [!-~](?:[ -~]*[!-~])?)+)"
)
_LENGTH = re.compile(rb"\r\ncontent-length: (.*?)(?=\r|\Z)", re.IGNORECASE)
_NOT_PLAIN = frozenset(
    b"transfer-encoding content-encoding expect upgrade proxy-connection sec-websocket-key1".split()
)
_START = re.compile(
    rb"|G|GE|GET|P|PO|POS|POST|(?:GET|POST) [/\w]*+(?: (?:H|HT|HTT|HTTP/?[.01]{0,3}\r?)?)?|"
    rb"(?:GET|POST) [/\w]++ HTTP/1\.1\r\n(?:[\w-]++: [ -~]*+\r\n)*+[\w-]*+(?::[ -~]*+)?\r?"
)


class Head:
    """Serves for all the requests on a connection that differ only in their length."""

    def __init__(self, text: bytes, raw_headers: list[tuple[bytes, bytes]]) -> None:
        self.method, self.path, _ = text.decode().split(" ", 2)
        self.raw_headers = raw_headers
        decoded = [(name.decode(), value.decode()) for name, value in raw_headers]
        self.headers = CIMultiDictProxy(CIMultiDict(decoded))
        self.closes = self.headers.get("connection", "").lower() == "close"
        self.sent_on: bytes | None = None  # The lines for the engine, once they are worked out.
        length = _LENGTH.search(text)
        self._before = text[: length.start(1)] if length else text
        self._after = text[length.end(1) :] if length else None

    def length_in(self, text: bytes) -> int | None:
        """The length of the body that `text` announces; None unless it is this very head."""
        before, after = self._before, self._after
        if after is None:
            return 0 if text == before else None
        digits = text[len(before) : len(text) - len(after)]
        same = text.startswith(before) and text.endswith(after)
        return int(digits) if same and digits.isdigit() and len(digits) <= _MAX_DIGITS else None


def read_head(text: bytes, paths: Container[str]) -> Head | None:
    """`text` is without its blank line. None if it is not plain."""
    match = _HEAD.fullmatch(text)
    if match is None or match[2].decode() not in paths:
        return None
    lines = [line.partition(b": ")[::2] for line in match[3].split(b"\r\n")[1:]]
    values = {name.lower(): value for name, value in lines}
    plain = (
        len(lines) == len(values) <= _MAX_HEADERS
        and b"host" in values
        and _NOT_PLAIN.isdisjoint(values)
        and values.get(b"connection", b"close").lower() in (b"close", b"keep-alive")
    )
    return Head(text, lines) if plain else None


def may_begin_a_head(data: bytes) -> bool:
    """Whether it is the start of one, and no more, so that the rest is worth waiting for."""
    return len(data) < MAX_HEAD_BYTES and _START.fullmatch(data) is not None
