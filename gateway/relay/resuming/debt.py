"""What a client has had already, and a new stream must repeat before it may say anything new."""

from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any

from prefixgate.gateway.relay.editors.said import CONTENT, Field, Piece
from prefixgate.gateway.relay.resuming.stream import Diverged

Json = dict[str, Any]

NOT_REPEATED = "did not repeat what had been sent"


class Owed:
    """A text."""

    def __init__(self, text: str) -> None:
        self._text, self._paid = text, 0

    def __bool__(self) -> bool:
        return self._paid < len(self._text)

    def pay(self, text: str) -> str:
        """The part of `text` that is new."""
        due = self._text[self._paid : self._paid + len(text)]
        if not text.startswith(due):
            raise Diverged(NOT_REPEATED)
        self._paid += len(due)
        return text[len(due) :]


class Debt:
    """Of one choice of a chat or a completion."""

    def __init__(
        self, ids: Iterable[int], texts: Mapping[Field, str], calls: Mapping[int, Piece]
    ) -> None:
        self._ids = deque(ids)
        self._texts = {field: Owed(text) for field, text in texts.items()}
        self._calls = dict(calls)  # Those that have not begun again.
        self._called = bool(calls)  # Then later deltas may name a call by another id.

    def pay(self, choice: Json) -> bool:
        """Takes out of `choice` what the client has had, and says whether anything is left."""
        if not (self._ids or self._called or self._owes_text()):
            return True
        paid = self._pay_ids(choice)
        if "delta" in choice:
            says = self._pay_delta(choice["delta"])
        elif says := bool(choice.get("text")):
            choice["text"] = self._pay(CONTENT, choice["text"])
            says = bool(choice["text"])
        ends = bool(choice.get("finish_reason"))
        if ((says or ends) and self._owes_text()) or (ends and self._ids):
            raise Diverged(NOT_REPEATED)
        if says and choice.get("logprobs") and not (paid or choice.get("token_ids")):
            raise Diverged("sent logprobs that cannot be matched to the text")
        return says or ends or bool(choice.get("token_ids"))

    def _owes_text(self) -> bool:
        return bool(self._calls) or any(self._texts.values())

    def _pay_ids(self, choice: Json) -> int:
        ids = choice.get("token_ids") or []
        count = min(len(ids), len(self._ids))
        if ids[:count] != [self._ids.popleft() for _ in range(count)]:
            raise Diverged(NOT_REPEATED)
        for values in filter(None, (ids, *(choice.get("logprobs") or {}).values())):
            del values[:count]
        return count

    def _pay_delta(self, delta: Json) -> bool:
        calls = [call for call in delta.pop("tool_calls", None) or () if self._pay_call(call)]
        texts = {name: self._pay(name, text) for name, text in delta.items() if text}
        delta.clear()
        delta |= {name: text for name, text in texts.items() if text}
        delta |= {"tool_calls": calls} if calls else {}
        return bool(delta)

    def _pay_call(self, call: Json) -> bool:
        index, function = call["index"], call["function"]
        if index not in self._texts:
            return True
        if (begun := self._calls.pop(index, None)) and function.get("name") != begun.name:
            raise Diverged(NOT_REPEATED)
        arguments = self._pay(index, function.get("arguments") or "")
        call.clear()
        call |= {"index": index, "function": {"arguments": arguments}}
        return bool(arguments)

    def _pay(self, field: Field, text: str) -> str:
        owed = self._texts.get(field)
        return owed.pay(text) if owed else text
