"""A request's body, JSON or multipart. It is parsed once, and sent on as the bytes that came."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from email.message import Message
from email.parser import BytesHeaderParser
from email.utils import collapse_rfc2231_value
from typing import Any, Final, Self

import msgspec

from prefixgate.gateway.errors import ApiError

REMOVE: Final = object()  # As a field's new value: leave the field out.

# A parsed value costs up to 70 bytes, however short its JSON. A million-token prompt sent as ids
# uses a quarter of this limit.
MAX_VALUES = 4_000_000

Pieces = tuple[bytes | memoryview, ...]

_SLICE_BYTES = 1 << 20
_MEMBERS = msgspec.json.Decoder(dict[str, msgspec.Raw])

_MAX_PARTS = 1000
_MAX_HEAD_BYTES = 8192
_BOUNDARY = re.compile(r"[\w'()+,./:=? -]{1,70}", re.ASCII)
_YES = ("1", "on", "t", "true", "y", "yes")


class Body:
    """A JSON body. It never changes: `edited` returns another, which has the same `raw`."""

    __slots__ = ("_changes", "_spliceable", "_strict", "fields", "raw")

    media_type = "application/json"

    def __init__(self, raw: bytes) -> None:
        self.raw = raw
        self._changes: dict[str, Any] = {}
        fields, self._strict = _parse(raw)
        self._spliceable = self._strict or json.detect_encoding(raw).startswith("utf-8")
        if not isinstance(fields, dict):
            raise ApiError(400, "The request body must be a JSON object.")
        self.fields: dict[str, Any] = fields

    def edited(self, changes: Mapping[str, Any]) -> Self:
        """Return a body in which these fields have new values, and which shares all else."""
        body = object.__new__(type(self))  # The bytes must not be parsed again.
        body.raw, body._strict = self.raw, self._strict
        replaced = (changes.keys() & self.fields.keys()) - self._changes.keys()
        body._spliceable = self._spliceable and not replaced
        body._changes = {**self._changes, **changes}
        body.fields = _without_removed({**self.fields, **changes})
        return body

    def encode(self, extra: Mapping[str, Any]) -> bytes:
        """The body with the changes so far and `extra`. Other fields keep their spelling."""
        return b"".join(self.pieces(extra))

    def pieces(self, extra: Mapping[str, Any]) -> Pieces:
        """Return what `encode` does in pieces, which spares a copy where fields are only added."""
        changes = {**self._changes, **extra}
        if not changes:
            return (self.raw,)
        added = _without_removed(changes) if REMOVE in changes.values() else changes
        if self._spliceable and self.fields.keys().isdisjoint(extra):
            return _append(self.raw, self.write(added)) if added else (self.raw,)
        try:
            members: dict[str, Any] = _MEMBERS.decode(self.raw)
        except (ValueError, RecursionError):
            members = self.fields
        return (self.write(_without_removed(members | changes)),)

    def write(self, value: Any) -> bytes:
        """JSON for a value made of this body's fields. `dumps` would turn an Infinity into null."""
        try:
            return dumps(value) if self._strict else _dumps_leniently(value)
        except RecursionError:  # It could only just be read, with fewer calls on the stack.
            raise _too_deep() from None


def loads(text: bytes) -> Any:
    return decode(text, Any)[0]


def decode(text: bytes, shape: Any) -> tuple[Any, bool]:
    """Read JSON as `shape`, and say whether it was strict. Raises ValueError or RecursionError.

    vLLM and Python clients use the standard library, which also reads and writes NaN, a byte order
    mark and half a surrogate pair. msgspec is several times quicker, so it has the first try.
    """
    try:
        return msgspec.json.decode(text, type=shape), True
    except ValueError:
        value = json.loads(text)
        return value if shape is Any else msgspec.convert(value, shape), False


def dumps(value: Any) -> bytes:
    try:
        return msgspec.json.encode(value)
    except UnicodeEncodeError:  # Half a surrogate pair, which only the standard library will write.
        return _dumps_leniently(value)


def _dumps_leniently(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":"), default=_unwrap).encode()


def _unwrap(raw: msgspec.Raw) -> Any:
    return json.loads(bytes(raw))


def _without_removed(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not REMOVE}


def _append(raw: bytes, added: bytes) -> Pieces:
    comma = b"," if raw.find(b'"') >= 0 else b""
    return memoryview(raw)[: raw.rindex(b"}")], comma + added[1:]


def _parse(raw: bytes) -> tuple[Any, bool]:
    if len(raw) > MAX_VALUES and _count_marks(raw) > MAX_VALUES and _values_in(raw) > MAX_VALUES:
        raise ApiError(413, f"The request body holds over {MAX_VALUES:,} values. Split it up.")
    try:
        return decode(raw, Any)
    except RecursionError:
        raise _too_deep() from None
    except ValueError as error:
        raise ApiError(400, f"The request body is not valid JSON: {error}.") from None


def _count_marks(text: bytes) -> int:
    """Each value but the outermost follows one of these marks."""
    return sum(map(text.count, b",[{"))


def _values_in(raw: bytes) -> int:
    """Count the marks outside strings, a slice at a time so that little memory is needed."""
    if not json.detect_encoding(raw).startswith("utf-8"):  # Any byte may then look like a quote.
        return _count_marks(raw)
    text = raw.replace(b"\\\\", b"").replace(b'\\"', b"")
    values = in_string = 0
    for start in range(0, len(text), _SLICE_BYTES):
        pieces = text[start : start + _SLICE_BYTES].split(b'"')
        values += _count_marks(b"".join(pieces[in_string::2]))
        in_string = (in_string + len(pieces) - 1) % 2
        if values > MAX_VALUES:
            break
    return values


def _too_deep() -> ApiError:
    return ApiError(400, "The request body is nested too deeply. Flatten it.")


class Form(Body):
    """A multipart body, as the audio routes take. It is sent on as the bytes that came.

    `fields` has only the fields that the gateway reads, and only the model's name can be changed.
    """

    __slots__ = ("_model_at", "media_type")

    def __init__(self, raw: bytes, content_type: str) -> None:
        super().__init__(b"{}")
        self.raw, self._model_at = raw, slice(0)
        header = Message()
        header["content-type"] = content_type
        boundary = header.get_boundary() or ""
        if header.get_content_type() != "multipart/form-data" or not _BOUNDARY.fullmatch(boundary):
            raise ApiError(400, "This route takes multipart/form-data, with the audio as `file`.")
        self.media_type = f'multipart/form-data; boundary="{boundary}"'
        for name, place in _parts(raw, boundary.encode()):
            if name in ("model", "stream", "vllm_xargs"):
                self._read(name, place)

    def edited(self, changes: Mapping[str, Any]) -> Self:
        form = super().edited(changes)
        form.media_type, form._model_at = self.media_type, self._model_at
        return form

    def pieces(self, extra: Mapping[str, Any]) -> Pieces:
        model = extra.get("model") or self._changes.get("model")
        if model is None:
            return (self.raw,)
        raw, at = memoryview(self.raw), self._model_at
        return raw[: at.start], model.encode(), raw[at.stop :]

    def _read(self, name: str, place: slice) -> None:
        text = self.raw[place].decode(errors="replace")
        if name == "model":
            self.fields[name], self._model_at = text, place
        elif name == "stream":
            self.fields[name] = text.lower() in _YES
        else:
            with suppress(ValueError, RecursionError):  # Then the engine refuses it.
                self.fields[name] = loads(self.raw[place])


def _parts(raw: bytes, boundary: bytes) -> Iterator[tuple[str, slice]]:
    """Yield each part's name, and where its value lies."""
    delimiter = b"\r\n--" + boundary
    at = raw.find(delimiter[2:]) + len(delimiter) - 2
    for _ in range(_MAX_PARTS):
        if raw.startswith(b"--", at):
            return
        start, end = raw.find(b"\r\n\r\n", at, at + _MAX_HEAD_BYTES), raw.find(delimiter, at)
        if not 0 <= start < end:
            break
        head = BytesHeaderParser().parsebytes(raw[at:start].lstrip())
        name = head.get_param("name", "", header="content-disposition")
        yield collapse_rfc2231_value(name), slice(start + 4, end)
        at = end + len(delimiter)
    raise ApiError(400, f"The multipart body is malformed, or has over {_MAX_PARTS} parts.")
