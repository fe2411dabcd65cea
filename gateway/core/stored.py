"""Which replica holds each stored response."""

from collections import OrderedDict

_MAX_RESPONSES = 200_000  # One that has been forgotten is still found, by asking each replica.


class StoredResponses:
    def __init__(self) -> None:
        self._holders: OrderedDict[str, str] = OrderedDict()

    def note(self, response: str, replica: str) -> None:
        self._holders[response] = replica
        if len(self._holders) > _MAX_RESPONSES:
            self._holders.popitem(last=False)

    def holder(self, response: str) -> str | None:
        return self._holders.get(response)
