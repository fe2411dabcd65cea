"""A record as one line of JSON, and back."""

import json
from contextlib import suppress
from typing import Any

import msgspec

from prefixgate.gateway.tokenlog.record import Record


class _Stored(Record, kw_only=True):
    """What a reader accepts: a line needs no more than the format's first fields."""

    id: str = ""


_encode_lines = msgspec.json.Encoder(enc_hook=repr).encode_lines
_decode = msgspec.json.Decoder(_Stored, strict=False).decode  # pandas writes 200 as 200.0.


def encode_line(record: Record) -> bytes:
    try:
        line = _encode_lines([record])
    except UnicodeEncodeError:
        line = _encode_lines([_well_formed(record)])
    if line.find(b"\n", 0, -1) >= 0 or b"\r" in line:  # Only between raw ids, as white space.
        return line.translate(None, b"\r\n") + b"\n"
    return line


def decode_line(line: bytes) -> Record:
    """Raises ValueError, with the cause, for a line that is not a version 1 record."""
    try:
        record: Record = _decode(line)
    except msgspec.ValidationError as error:
        raise ValueError(f"not a record: {error}") from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        record = _decode_leniently(line)
    if record.v != 1:
        raise ValueError(f"a version {record.v} record, which needs a newer prefixgate")
    record.id = record.id or record.request_id
    return record


def _decode_leniently(line: bytes) -> Record:
    """For what other tools write and msgspec refuses: a BOM, half a surrogate pair, NaN."""
    if line.rstrip().endswith(b"}"):  # Parsing a long, torn line would only cost memory.
        with suppress(ValueError, msgspec.DecodeError, RecursionError):
            return _decode(_encode_lines([_well_formed(json.loads(line))]))
    raise ValueError("not a whole JSON record")


def _well_formed(value: Any) -> Any:
    """`value` with U+FFFD for each lone surrogate: many JSON readers refuse even its escape."""
    if isinstance(value, str):
        return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    if isinstance(value, msgspec.Struct):
        value = msgspec.structs.asdict(value)
    if isinstance(value, dict):
        return {_well_formed(key): _well_formed(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_well_formed(item) for item in value]
    return value
