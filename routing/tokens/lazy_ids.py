"""A prompt's ids, which become integers only if someone asks for one."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import msgspec


class LazyIds(Sequence[int]):
    def __init__(self, pieces: list[bytes], count: int) -> None:
        """`pieces` are text with a comma before each id."""
        self._pieces, self._count = pieces, count

    def json(self) -> bytes:
        first, *others = [*filter(None, self._pieces)] or [b""]
        return b"".join([b"[", first[1:], *others, b"]"])

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> Any:
        return self._ids[index]

    def __iter__(self) -> Iterator[int]:
        return iter(self._ids)

    def __eq__(self, other: object) -> bool:
        return self._ids == other

    @cached_property
    def _ids(self) -> list[int]:
        return msgspec.json.decode(self.json(), type=list[int])
