"""Looks again at what the replicas serve, when a client names a model that is not known."""

import asyncio
from contextlib import suppress
from time import monotonic

from msgspec.structs import replace

from prefixgate.gateway.body import dumps
from prefixgate.gateway.prompts.catalog import Catalog
from prefixgate.gateway.relay.endpoint import Endpoint
from prefixgate.gateway.relay.failures import UpstreamError
from prefixgate.gateway.relay.loader import list_models

_APART_S = 0.25  # Between looks, however many clients ask.
_LISTING_S, _LOADING_S = 2, 30
_MAX_NAMES = 4  # In one look.
_MAX_NAME = 256


class Adapters:
    def __init__(self, models: Catalog) -> None:
        self._models = models
        self._turn = asyncio.Lock()
        self._wanted: set[str] = set()
        self._began = self._ended = 0.0  # The last look.

    async def look_for(self, name: str) -> None:
        """Returns once a look that began after this call has ended."""
        asked = monotonic()
        if len(self._wanted) < _MAX_NAMES and len(name) <= _MAX_NAME and name.isprintable():
            self._wanted.add(name)
        async with self._turn:
            if self._began >= asked:
                return
            await asyncio.sleep(self._ended + _APART_S - monotonic())
            began, wanted, self._wanted = monotonic(), self._wanted, set()
            try:
                await self._look(wanted)
                self._began = began
            finally:
                self._ended = monotonic()

    async def _look(self, wanted: set[str]) -> None:
        models = self._models.serving
        await asyncio.gather(*(self._list(each) for model in models for each in model.routable()))
        if missing := wanted - self._models.targets.keys():
            chosen = filter(None, (model.least_busy() for model in models))
            await asyncio.gather(*(self._offer(endpoint, missing) for endpoint in chosen))

    async def _offer(self, endpoint: Endpoint, names: set[str]) -> None:
        """An engine with a resolver loads an adapter when any request first names it."""
        for name in names:
            with suppress(UpstreamError):
                body = dumps({"model": name, "prompt": ""})
                await endpoint.post("/tokenize", body, object, _LOADING_S)
                await self._list(endpoint)

    async def _list(self, endpoint: Endpoint) -> None:
        with suppress(UpstreamError, TimeoutError):
            served = await list_models(endpoint.origin, _LISTING_S)
            if served is not None and endpoint in self._models.endpoints():
                self._models.update(replace(endpoint.replica, served=served))
