"""What /v1/messages and /v1/responses have in common: a chat's output, told as a row of blocks."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

from msgspec.json import encode

from prefixgate.replicas.sim.choice import Choice
from prefixgate.replicas.sim.wire import Json
from prefixgate.replicas.sim.wire_chat import ChatWire


@dataclass(slots=True)
class Block:
    kind: str  # "reasoning", "content" or "call".
    index: int
    text: str = ""
    name: str = ""
    id: str = ""


class BlocksWire(ChatWire):
    ENDING = b""

    def _set_up(self) -> None:
        super()._set_up()
        self._blocks: list[Block] = []

    @abstractmethod
    def _opened(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def _grown(self, block: Block, text: str) -> Json: ...

    @abstractmethod
    def _closed(self, block: Block) -> list[Json]: ...

    def chunks(self, choice: Choice, ids: list[int]) -> list[Json]:
        return list(self._events(self._delta(choice, ids)))

    def last_chunks(self) -> list[Json]:
        return self._closed(self._blocks[-1]) if self._blocks else []

    def event(self, chunk: Json) -> bytes:
        return b"event: %b\ndata: %b\n\n" % (chunk["type"].encode(), encode(chunk))

    def _whole_blocks(self) -> list[Block]:
        list(self._events(self._parsed(self.choices[0])))
        return self._blocks

    def _events(self, delta: Json) -> Iterator[Json]:
        blocks = self._blocks
        pieces: list[tuple[str, str | None, Json]] = [
            (kind, text, {}) for kind in ("reasoning", "content") if (text := delta.get(kind))
        ]
        pieces += [("call", c["function"].get("arguments"), c) for c in delta.get("tool_calls", ())]
        for kind, text, call in pieces:
            if not blocks or blocks[-1].kind != kind or "id" in call:
                yield from self._closed(blocks[-1]) if blocks else ()
                name = call.get("function", {}).get("name", "")
                blocks.append(Block(kind, len(blocks), "", name, call.get("id", "")))
                yield from self._opened(blocks[-1])
            if text:
                blocks[-1].text += text
                yield self._grown(blocks[-1], text)
