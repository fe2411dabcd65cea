"""What a client has had of one choice of a chat or a completion."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from prefixgate.gateway.body import dumps
from prefixgate.gateway.relay.upstream.chunks import count_output

Field = str | int  # A member of a delta, or the index of a tool call for its arguments.
CONTENT = "content"


class Piece(NamedTuple):
    field: Field
    text: str
    id: str | None = None  # These two begin a call.
    name: str | None = None


def pieces_of(delta: Mapping[str, Any]) -> list[Piece]:
    """Split a delta into pieces, in the order that a model writes: reasoning, content, calls."""
    pieces: list[Piece] = []
    for name, value in delta.items():
        if value and name not in ("role", "tool_calls"):
            piece = Piece(name, value if isinstance(value, str) else json.dumps(value))
            pieces.insert(len(pieces) if name == CONTENT else 0, piece)
    calls = delta.get("tool_calls")
    for call in calls if isinstance(calls, list) else ():
        match call:
            case {"index": int(index), "function": dict(function)}:
                text = str(function.get("arguments") or "")
                pieces.append(Piece(index, text, call.get("id"), function.get("name")))
    return pieces


def stop_strings(fields: Mapping[str, Any]) -> list[str]:
    stop = fields.get("stop") or fields.get("stop_sequences") or []
    return [each for each in (stop if isinstance(stop, list) else [stop]) if isinstance(each, str)]


def escape(text: str) -> bytes:
    return dumps(text)[1:-1]


def unescape(escaped: bytes | bytearray) -> str:
    """Raises ValueError."""
    text: str = json.loads(b'"' + escaped + b'"')
    return text


@dataclass(slots=True, frozen=True)
class Checkpoint:
    index: int
    prompt: list[int] | None  # None if the replica has not told.
    chunks: list[list[int]] | None  # The output's ids as they came; None if some did not.
    silent: int  # How many of the last ids have had no text.
    texts: dict[Field, str]
    calls: dict[int, Piece]
    phase: Field | None  # Where the last text went.
    begun: bool
    finished: bool

    @property
    def ids(self) -> list[int]:
        return [id_ for chunk in self.chunks or () for id_ in chunk]


class SentOutput:
    """The texts and tool calls that one choice has sent, kept as JSON spells them.

    A position is a length of the choice's `ReplyState.output`.
    """

    __slots__ = ("_quiet", "_thought", "calls", "has_ids", "phase", "texts")

    def __init__(self) -> None:
        self.texts: dict[Field, bytearray] = {}
        self.calls: dict[int, Piece] = {}
        self.phase: Field | None = None
        self.has_ids = True
        self._quiet: tuple[int, int] | None = None  # The phase's length, and the position.
        self._thought: list[int] = []  # Where reasoning began, and where it ended.

    def add(self, pieces: list[Piece], position: int) -> None:
        for piece in pieces:
            if piece.field != self.phase:
                self._turn_to(piece.field, position)
            self.texts[piece.field] += escape(piece.text)
            if isinstance(piece.field, int):
                self.calls.setdefault(piece.field, piece)
        self._quiet = None

    def hush(self, position: int) -> None:
        """The ids that follow `position` came with no text."""
        if self.spoken_to(-1) < 0:
            self._quiet = self._length(), position

    def spoken_to(self, end: int) -> int:
        """The position after the last ids that had text."""
        return self._quiet[1] if self._quiet and self._quiet[0] == self._length() else end

    def rewind(self, end: int) -> None:
        if self._quiet and self._quiet[1] >= end:
            self._quiet = None

    def reasoning_tokens(self, output: bytearray) -> int:
        first, last, *_ = *self._thought, *[self.spoken_to(len(output))] * 2
        return count_output(output[first:last])

    def _turn_to(self, field: Field, position: int) -> None:
        thinks = isinstance(field, str) and field != CONTENT
        if len(self._thought) == (0 if thinks else 1):
            self._thought.append(position if thinks else self.spoken_to(position))
        self.texts.setdefault(field, bytearray())
        self.phase, self._quiet = field, None

    def _length(self) -> int:
        return 0 if self.phase is None else len(self.texts[self.phase])
