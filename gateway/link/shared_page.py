"""A page that is costly to make, and that all who ask at about the same time share."""

import asyncio
from collections.abc import Awaitable, Callable
from math import inf
from time import monotonic
from typing import Generic, TypeVar

from prefixgate.replicas.tasks import spawn

_T = TypeVar("_T")

_CHEAP_S = 0.1
_REUSE = 4  # A costly page is reused for this many times what it took to make.
_LONGEST_REUSE_S = 5.0  # This is well below the usual interval between scrapes.


class SharedPage(Generic[_T]):
    """One page is made at a time. A cheap one is never older than the call that gets it."""

    def __init__(self, *, reuse: bool = True) -> None:
        """Without `reuse`, not even a costly page is older than the call that gets it."""
        self._reuse = reuse
        self._making: asyncio.Task[_T] | None = None
        self._good_until = -inf  # The page will do for those who asked before this time.

    async def get(self, make: Callable[[], Awaitable[_T]]) -> _T:
        asked = monotonic()
        while True:
            if self._making and asked <= self._good_until:
                return await asyncio.shield(self._making)
            if self._making and not self._making.done():
                await asyncio.wait([self._making])
            else:
                self._good_until = monotonic()
                self._making = spawn(self._make(make), "making of a page")

    async def _make(self, make: Callable[[], Awaitable[_T]]) -> _T:
        began = self._good_until = monotonic()
        page = await make()
        if self._reuse and (took_s := monotonic() - began) > _CHEAP_S:
            self._good_until = monotonic() + min(_REUSE * took_s, _LONGEST_REUSE_S)
        return page
