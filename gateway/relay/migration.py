"""Moves streams off a draining replica, so that a long stream does not hold up a rollout."""

from collections.abc import Iterable
from contextlib import suppress

from prefixgate.gateway.relay.attempt import Attempt
from prefixgate.gateway.relay.models.catalog import Catalog
from prefixgate.gateway.relay.resume.strategy import has_route, needs_to_move
from prefixgate.gateway.relay.upstream.endpoint import Endpoint
from prefixgate.gateway.relay.upstream.errors import Drained, UpstreamError
from prefixgate.replicas.replica import State
from prefixgate.replicas.tasks import Tasks


class DrainMigrator:
    def __init__(self, models: Catalog, tasks: Tasks) -> None:
        self._models, self._tasks = models, tasks
        self._since: dict[Endpoint, float] = {}  # When each was first seen draining.
        self._routes: dict[tuple[Endpoint, str], bool] = {}  # False too while it is being asked.

    def sweep(self, attempts: Iterable[Attempt], now: float, grace_s: float) -> None:
        draining = (e for e in self._models.endpoints() if e.replica.state is State.DRAINING)
        self._since = {endpoint: self._since.get(endpoint, now) for endpoint in draining}
        if not self._since:
            self._routes.clear()
            return
        for attempt in list(attempts):
            since = self._since.get(attempt.endpoint)
            if since is not None and now - since >= grace_s and self._can_move(attempt):
                attempt.abandon(Drained())

    def _can_move(self, attempt: Attempt) -> bool:
        call, model = attempt.call, attempt.model
        others = [e for e in model.routable(call.only) if e.replica.state is State.READY]
        if not (others and attempt.flowing):
            return False
        needs = needs_to_move(call, tokens_only=model.settings.tokens_only)
        if needs is None:
            return False
        known = [self._has(other, path) for other in others for path in needs]
        return all(known)

    def _has(self, endpoint: Endpoint, path: str) -> bool:
        if (endpoint, path) not in self._routes:
            self._routes[endpoint, path] = False
            self._tasks.start(self._ask(endpoint, path))
        return self._routes[endpoint, path]

    async def _ask(self, endpoint: Endpoint, path: str) -> None:
        with suppress(UpstreamError):
            self._routes[endpoint, path] = await has_route(endpoint, path)
