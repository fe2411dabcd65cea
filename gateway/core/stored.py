"""Which replica holds each stored response, and for which tenant."""

from collections import OrderedDict

from prefixgate.gateway.link.messages import Holder

_MAX_RESPONSES = 200_000  # Beyond them, each replica and each usage file is asked.


class StoredResponses:
    def __init__(self) -> None:
        self._holders: OrderedDict[str, Holder] = OrderedDict()

    def note(self, response: str, holder: Holder) -> None:
        self._holders[response] = holder
        if len(self._holders) > _MAX_RESPONSES:
            self._holders.popitem(last=False)

    def holder(self, response: str) -> Holder | None:
        return self._holders.get(response)
