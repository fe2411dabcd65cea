"""Reads a batch file: JSON Lines, each with a `custom_id`, a `method`, a `url` and a `body`."""

import hashlib
import io
import json
from collections.abc import Iterator
from dataclasses import dataclass
from gzip import GzipFile
from itertools import count
from typing import Any

import msgspec

from prefixgate.config.text import open_text
from prefixgate.gateway.body import Body
from prefixgate.gateway.errors import ApiError, quoted
from prefixgate.gateway.records.reader import GZIP_ERRORS, unzipped
from prefixgate.gateway.routes import ROUTES, Route

_MEMBERS = msgspec.json.Decoder(dict[str, msgspec.Raw])
_BLANK = " \t\n\ufeff\x1a"  # Joined files have a byte order mark midway, and DOS ends with Ctrl-Z.


class BadBatchFiles(Exception):
    """The files that were named cannot be used. Nothing has been sent or changed."""


class BatchStopped(Exception):
    """The run cannot go on. The results so far are kept."""


@dataclass(slots=True, frozen=True)
class BatchRequest:
    line: int
    custom_id: str
    route: Route
    body: Body
    digest: str  # Of what is asked, however its JSON is spelled.


@dataclass(slots=True, frozen=True)
class BadLine:
    line: int
    custom_id: str | None
    message: str


class _Invalid(Exception):
    pass


def read_lines(file: io.BufferedReader, max_bytes: int) -> Iterator[BatchRequest | BadLine]:
    """Reads once from start to end, holding one line at a time."""
    try:
        yield from _lines(unzipped(file), max_bytes)
    except GZIP_ERRORS as error:
        raise BadBatchFiles(f"The input is a damaged gzip file ({error}). Make it again.") from None


def _lines(file: io.BufferedReader | GzipFile, max_bytes: int) -> Iterator[BatchRequest | BadLine]:
    # Bytes that are not text become surrogates, which spoil their own line alone.
    text = open_text(file, "surrogateescape")
    if not text.encoding.startswith("utf-8"):
        text.reconfigure(errors="surrogatepass")
    for number in count(1):
        try:
            line = text.readline(max_bytes + 1)
            too_long = len(line) > max_bytes and not line.endswith("\n")
            while too_long and line and not line.endswith("\n"):
                line = text.readline(max_bytes)
        except UnicodeError:
            yield BadLine(number, None, f"The file is not valid {text.encoding} from here on.")
            return
        if too_long:
            yield BadLine(number, None, "It is longer than `server.max_body_mb` allows.")
        elif not line:
            return
        elif line := line.strip(_BLANK):
            yield _parse(number, line)


def _parse(number: int, line: str) -> BatchRequest | BadLine:
    custom_id = None
    try:
        members = _members(line)
        custom_id = _custom_id(members)
        route = _route(members)
        body = _body(members)
        return BatchRequest(number, custom_id, route, body, _digest(custom_id, route, body))
    except (_Invalid, ApiError) as error:
        return BadLine(number, custom_id, str(error))
    except RecursionError:
        return BadLine(number, custom_id, "It is nested too deeply. Flatten it.")


def _members(line: str) -> dict[str, bytes]:
    """Return each member's JSON unparsed, which `body.decode` cannot do for a lenient line."""
    try:
        return {name: bytes(raw) for name, raw in _MEMBERS.decode(line.encode()).items()}
    except UnicodeEncodeError:
        raise _Invalid("It has bytes that are not text. Save the file as UTF-8.") from None
    except ValueError:
        return {name: json.dumps(value).encode() for name, value in _lenient(line).items()}


def _lenient(line: str) -> dict[str, Any]:
    """Python writes NaN and half surrogate pairs. As online, the verdict is the engine's."""
    try:
        value = json.loads(line)
    except json.JSONDecodeError as error:
        cause = f"{error.msg}: column {error.colno}"
        raise _Invalid(f"It is not valid JSON ({cause}). Write one object on each line.") from None
    except ValueError:
        raise _Invalid("It has a number with too many digits.") from None
    if not isinstance(value, dict):
        raise _Invalid("It is not a JSON object. Write one object on each line.")
    return value


def _text(members: dict[str, bytes], name: str) -> str:
    if name not in members:
        raise _Invalid(f"`{name}` is missing. A line needs custom_id, method, url and body.")
    raw = members[name]
    if not raw.startswith(b'"') or raw == b'""':
        raise _Invalid(f"`{name}` must be a string that is not empty.")
    return str(json.loads(raw))


def _custom_id(members: dict[str, bytes]) -> str:
    raw = members.get("custom_id", b"")
    return raw.decode() if raw.removeprefix(b"-").isdigit() else _text(members, "custom_id")


def _route(members: dict[str, bytes]) -> Route:
    if (method := _text(members, "method")).strip().upper() != "POST":
        raise _Invalid(f"`method` must be POST, not {quoted(method)}.")
    url = _text(members, "url")
    path = "/" + url.strip().strip("/")
    if (route := ROUTES.get(path) or ROUTES.get(f"/v1{path}")) is None:
        raise _Invalid(f"`url` cannot be {quoted(url)}. Use one of: {', '.join(ROUTES)}.")
    return route


def _body(members: dict[str, bytes]) -> Body:
    if "body" not in members:
        raise _Invalid("`body` is missing. A line needs custom_id, method, url and body.")
    body = Body(members["body"])
    if body.fields.get("stream") not in (None, False):
        raise _Invalid("A batch cannot stream. Leave `stream` out.")
    return body


def _digest(custom_id: str, route: Route, body: Body) -> str:
    """Results files hold this, so it must never change."""
    canonical = json.dumps([custom_id, route.path, body.fields], sort_keys=True)
    return hashlib.sha256(canonical.encode()).hexdigest()[:32]
