"""Moves streams off a draining replica, so that a long stream does not hold up a rollout."""

from collections.abc import Iterable
from contextlib import suppress

from prefixgate.gateway.relay.attempt import Attempt
from prefixgate.gateway.relay.models.catalog import Catalog
from prefixgate.gateway.relay.resume.strategy import Need, meets, needs_to_move
from prefixgate.gateway.relay.upstream.endpoint import Endpoint
from prefixgate.gateway.relay.upstream.errors import Drained, UpstreamError
from prefixgate.replicas.replica import State
from prefixgate.replicas.tasks import Tasks


class DrainMigrator:
    """A healthy stream is moved only if every replica that could get it is sure to continue it."""

    def __init__(self, models: Catalog, tasks: Tasks) -> None:
        self._models, self._tasks = models, tasks
        self._since: dict[Endpoint, float] = {}  # When each was first seen draining.
        self._met: dict[tuple[Endpoint, Need], bool] = {}  # It is False until the answer comes.

    def sweep(self, attempts: Iterable[Attempt], now: float, grace_s: float) -> None:
        draining = (e for e in self._models.endpoints() if e.replica.state is State.DRAINING)
        self._since = {endpoint: self._since.get(endpoint, now) for endpoint in draining}
        if not self._since:
            self._met.clear()
            return
        for attempt in list(attempts):
            since = self._since.get(attempt.endpoint)
            if since is not None and now - since >= grace_s and self._can_move(attempt):
                attempt.cancel(Drained())

    def _can_move(self, attempt: Attempt) -> bool:
        progress, model = attempt.progress, attempt.model
        others = [e for e in model.routable(progress.only) if e.replica.state is State.READY]
        if not (others and attempt.flowing) or attempt.adapter_is_outdated:
            return False
        needs = needs_to_move(progress, tokens_only=model.settings.tokens_only)
        if needs is None:
            return False
        answers = [self._meets(other, need) for other in others for need in needs]
        return all(answers)

    def _meets(self, endpoint: Endpoint, need: Need) -> bool:
        if (endpoint, need) not in self._met:
            self._met[endpoint, need] = False
            self._tasks.start(self._ask(endpoint, need))
        return self._met[endpoint, need]

    async def _ask(self, endpoint: Endpoint, need: Need) -> None:
        with suppress(UpstreamError):
            self._met[endpoint, need] = await meets(endpoint, need)
