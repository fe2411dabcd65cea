"""Remembers results by a 64-bit key, within a limit on memory."""

from typing import Generic, TypeVar

V = TypeVar("V")

_ENTRY_BYTES = 300  # For a key, its place in a dict, and the headers of a few small objects.


class Memo(Generic[V]):
    """Forgets, half of its room at a time, what has not been used. Threads may share one."""

    def __init__(self, max_bytes: int) -> None:
        self._half = max_bytes // 2
        self._young: dict[int, tuple[V, int]] = {}
        self._old: dict[int, tuple[V, int]] = {}
        self._young_bytes = 0

    def get(self, key: int) -> V | None:
        if entry := self._young.get(key):
            return entry[0]
        if entry := self._old.pop(key, None):
            self.put(key, *entry)
            return entry[0]
        return None

    def put(self, key: int, value: V, size: int) -> None:
        if size > self._half:
            return
        if self._young_bytes + size > self._half:
            self._old, self._young, self._young_bytes = self._young, {}, 0
        self._young[key] = value, size
        self._young_bytes += size + _ENTRY_BYTES
