"""Which adapters an engine has in memory, going by what it was sent. vLLM keeps the latest."""

from prefixgate.routing import tuning


class Resident:
    def __init__(self, slots: int | None) -> None:
        self._slots = slots or tuning.ADAPTER_SLOTS
        self._names: dict[str, None] = {}  # The least recently used first.

    def __contains__(self, adapter: str) -> bool:
        return adapter in self._names

    def load_s(self, adapter: str) -> float:
        """Dearer the fuller it is, so that adapters spread, and in the end one has to go."""
        if adapter in self._names:
            return 0.0
        return tuning.ADAPTER_S * (1 + (len(self._names) / self._slots) ** 2)

    def use(self, adapter: str) -> None:
        self._names.pop(adapter, None)
        self._names[adapter] = None
        if len(self._names) > self._slots:
            del self._names[next(iter(self._names))]
