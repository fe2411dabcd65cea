"""A multipart body, as the audio routes take. It is sent on as the bytes that came."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from email.message import Message
from email.parser import BytesHeaderParser
from email.utils import collapse_rfc2231_value
from typing import Any

from prefixgate.gateway.body import Body, Pieces
from prefixgate.gateway.errors import ApiError

_MAX_PARTS = 1000
_MAX_HEAD_BYTES = 8192
_BOUNDARY = re.compile(r"[\w'()+,./:=? -]{1,70}", re.ASCII)
_YES = ("1", "on", "t", "true", "y", "yes")


class Form(Body):
    """`fields` has those that the gateway reads. Of changes, only the model's is sent on."""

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
                self.fields[name] = json.loads(text)


def _parts(raw: bytes, boundary: bytes) -> Iterator[tuple[str, slice]]:
    """Each part's name, and where its value lies."""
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
