"""What /v1/messages and /v1/responses share: a reply is a row of blocks, and carries no ids.

Events that end a block wait for the next one, or for a good end, with which they come anyway. An
engine that gives up sends them too, and so a broken stream always stops inside an open block.
"""

import re
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import ClassVar, NamedTuple

from prefixgate.gateway.relay.editors.base import Editor
from prefixgate.gateway.relay.editors.said import escape, unescape
from prefixgate.gateway.relay.sse import data_of


class Kind(Enum):
    REASONING = auto()
    TEXT = auto()
    CALL = auto()


class Step(Enum):
    """What an event does."""

    HEAD = auto()  # It comes before any block.
    OPENING = auto()  # It begins a block, which needs one more event to be open.
    OPEN = auto()
    DELTA = auto()
    CLOSE = auto()
    END = auto()
    ERROR = auto()
    OTHER = auto()  # It is of no block that we know.


@dataclass(slots=True)
class Block:
    kind: Kind
    name: str = ""  # Of a call.
    ids: dict[str, str] = field(default_factory=dict)  # Those that a second try would not repeat.
    escaped: bytearray = field(default_factory=bytearray)

    @property
    def text(self) -> str:
        """Raises ValueError."""
        return unescape(self.escaped)


class Reading(NamedTuple):
    step: Step
    block: Block | None = None  # The one that it begins.
    text: str = ""  # Of a delta.


class BlockEditor(Editor, ABC):
    _DELTA: ClassVar[re.Pattern[bytes]]  # An ordinary one, with its text as the first group.

    def __init__(self, hold_from: frozenset[Kind] = frozenset()) -> None:
        """From a block of those kinds on, the reply is held back until it is whole."""
        super().__init__()
        self.has_head = False
        self.last_sent = b""  # An event.
        self._hold_from = hold_from
        self._blocks: list[Block] | None = []
        self._next: Block | None = None
        self._held: list[bytes] = []
        self._holding = False

    @abstractmethod
    def read(self, payload: bytes) -> Reading:
        """Has no effect."""

    def checkpoint(self) -> list[Block] | None:
        """The blocks that the client has had, the last still open. None if it had others too."""
        return self._blocks

    def carry_on(self) -> None:
        super().carry_on()
        self._held, self._next, self._holding = [], None, False

    def feed(self, data: bytes) -> bytes:
        return self.quickly(data) or super().feed(data)

    def quickly(self, data: bytes) -> bytes | None:
        if not self._blocks or self._held or self.failure or self._framer.pending:
            return None
        if (delta := self._DELTA.fullmatch(data)) is None:
            return None
        self._blocks[-1].escaped += delta[1]
        self.notes.events += 1
        self.last_sent = data
        return data

    def _edit(self, event: bytes) -> bytes:
        if (payload := data_of(event)) is None:
            return event if self.notes.events else b""
        step, block, text = self.read(payload)
        if step in (Step.END, Step.ERROR):
            self.notes.events += 1
            return self._end(step, event, payload)
        if step is Step.HEAD:
            self._note_head(payload)
            if self.precedes_prefill(payload):  # It waits, so that a retry stays free.
                self._held.append(event)
                return b""
        self.notes.events += 1
        self._next = block or self._next
        self._holding |= block is not None and block.kind in self._hold_from
        head = b"" if self.has_head else self._release()
        self._held.append(event)
        if self._holding or step in (Step.OPENING, Step.CLOSE):
            return head
        self._note_block(step, text)
        return head + self._release()

    def _note_head(self, payload: bytes) -> None:
        """Notes an event that comes before any block."""

    @abstractmethod
    def _end(self, step: Step, event: bytes, payload: bytes) -> bytes: ...

    def _note_block(self, step: Step, text: str) -> None:
        if self._blocks is None:
            return
        if self._next:
            self._blocks.append(self._next)
            self._next = None
        if step is Step.DELTA and self._blocks:
            self._blocks[-1].escaped += escape(text)
        elif step in (Step.DELTA, Step.OTHER):
            self._blocks = None

    def _release(self, *events: bytes) -> bytes:
        held, self._held = [*self._held, *events], []
        if held:
            self.has_head, self.last_sent = True, held[-1]
        return b"".join(held)
