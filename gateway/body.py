"""A request's JSON body: parsed once, and sent on as the bytes that came."""

import json
from collections.abc import Mapping
from typing import Any, Final

import msgspec

from prefixgate.gateway.errors import ApiError

REMOVE: Final = object()  # As a field's new value: leave the field out.

# A parsed value costs up to 70 bytes, however short its JSON. A million-token prompt sent as ids
# uses a quarter of this limit.
MAX_VALUES = 4_000_000

Pieces = tuple[bytes | memoryview, ...]

_ANY = msgspec.json.Decoder()
_MEMBERS = msgspec.json.Decoder(dict[str, msgspec.Raw])


class Body:
    """`fields` shows the gateway's changes; `raw` never does."""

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

    def set(self, name: str, value: Any) -> None:
        self._spliceable &= name not in self.fields or name in self._changes
        self._changes[name] = value
        if value is REMOVE:
            self.fields.pop(name, None)
        else:
            self.fields[name] = value

    def encode(self, extra: Mapping[str, Any]) -> bytes:
        """The body with the changes so far and `extra`. Other fields keep their spelling."""
        return b"".join(self.pieces(extra))

    def pieces(self, extra: Mapping[str, Any]) -> Pieces:
        """The same, but where fields are only added, without a copy of what came."""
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
    if len(raw) > MAX_VALUES and sum(map(raw.count, b",[{")) > MAX_VALUES:
        raise ApiError(413, f"The request body holds over {MAX_VALUES:,} values. Split it up.")
    try:
        try:
            return _ANY.decode(raw), True
        except ValueError:
            # vLLM reads bodies with the standard library, which takes more: NaN, a byte order
            # mark, half a surrogate pair. The verdict on those is the engine's.
            return json.loads(raw), False
    except RecursionError:
        raise _too_deep() from None
    except ValueError as error:
        raise ApiError(400, f"The request body is not valid JSON: {error}.") from None


def _too_deep() -> ApiError:
    return ApiError(400, "The request body is nested too deeply. Flatten it.")
