"""One run of a batch: settles what needs no engine, then feeds the replicas until all is sent."""

import asyncio
import logging
import os
from collections import defaultdict
from contextlib import suppress
from time import monotonic

from prefixgate.gateway.batch.backlog import Backlog, Order, Stored
from prefixgate.gateway.batch.errors import Stopped
from prefixgate.gateway.batch.lanes import Lanes, Turn
from prefixgate.gateway.batch.progress import Progress
from prefixgate.gateway.batch.results import Failure, Response, Results
from prefixgate.gateway.batch.sending import send
from prefixgate.gateway.errors import ApiError
from prefixgate.gateway.pipeline.relay import Relay
from prefixgate.gateway.prompts.model import Model
from prefixgate.replicas.replica import State

_log = logging.getLogger(__name__)

_TICK_S = 0.25
_STRAGGLERS_S = 5  # Without this wait, the first replica to be ready takes all of a small batch.


class Run:
    def __init__(self, backlog: Backlog, results: Results, progress: Progress) -> None:
        self._backlog = backlog
        self._results = results
        self._progress = progress
        self._answered_at = 0.0

    def resume(self) -> None:
        """Counts what earlier runs have answered, and reports the lines that cannot be sent."""
        backlog, progress = self._backlog, self._progress
        sendable = backlog.pending
        self._results.resume(backlog.settle)
        progress.total, progress.succeeded = backlog.total, sendable - backlog.pending
        if not backlog.total:
            _log.warning("The input is empty.")
        for bad in backlog.bad_lines():
            failure = Failure("invalid_line", bad.message)
            self._record(bad.line, bad.custom_id, os.urandom(16).hex(), None, failure)
        _log.info(
            "%d requests to send; %d already have results.", backlog.pending, progress.succeeded
        )
        progress.begin()

    async def send_all(self, relay: Relay, concurrency: int) -> None:
        """Raises Stopped. Requests that are open when it ends early leave no result."""
        try:
            async with asyncio.TaskGroup() as tasks:
                ticker = tasks.create_task(self._keep_showing())
                for model in relay.models.by_name.values():
                    await _until_served(relay, model)
                await _wait_for_stragglers(relay)
                self._progress.begin()
                feeders = [
                    tasks.create_task(self._feed(relay, model, Lanes(order, concurrency)))
                    for model, order in (await self._orders(relay)).items()
                ]
                await asyncio.gather(*feeders)
                ticker.cancel()
        except ExceptionGroup as group:
            raise _first(group) from None

    async def _orders(self, relay: Relay) -> dict[Model, Order]:
        orders: dict[Model, Order] = defaultdict(Order)
        for name, entry in self._backlog.by_prefix():
            try:
                orders[relay.models.resolve(name).model].add(entry)
            except ApiError:  # The pipeline refuses it too, and logs it as it would online.
                await self._send(relay, self._backlog.fetch(entry.line))
        return orders

    async def _feed(self, relay: Relay, model: Model, lanes: Lanes) -> None:
        freed = asyncio.Event()

        async def take(turn: Turn, request: Stored) -> None:
            await self._send(relay, request, turn.replica)
            lanes.done(turn)
            freed.set()

        async with asyncio.TaskGroup() as tasks:
            while lanes.unsent:
                await _until_served(relay, model)
                replicas = (endpoint.replica for endpoint in model.routable())
                caches = {id_: each.cache_tokens for each in replicas for id_ in each.engines}
                for turn in lanes.turns(caches):
                    tasks.create_task(take(turn, self._backlog.fetch(turn.line)))
                freed.clear()
                with suppress(TimeoutError):  # A replica may have joined meanwhile.
                    await asyncio.wait_for(freed.wait(), _TICK_S)

    async def _send(self, relay: Relay, request: Stored, lane: str | None = None) -> None:
        """A busy server is waited for, unless it has answered nothing for `queue_timeout_s`."""
        began = monotonic()

        def may_wait(pause_s: float) -> bool:
            stuck_s = monotonic() - max(began, self._answered_at)
            return stuck_s + pause_s <= relay.settings.routing.queue_timeout_s

        call, response, failure = await send(relay.pipeline, request, lane, may_wait)
        if failure is None:
            self._answered_at = monotonic()
        self._record(request.line, request.custom_id, request.digest, response, failure)
        self._progress.count_tokens(call.notes.prompt_tokens, call.notes.cached_tokens)

    def _record(
        self,
        line: int,
        custom_id: str | None,
        digest: str,
        response: Response | None,
        failure: Failure | None,
    ) -> None:
        if failure:
            failure = Failure(failure.code, f"line {line}: {failure.message}".replace("\n", " "))
            _log.error("%s", failure.message)
        if custom_id is not None:
            self._results.add(digest, custom_id, response, failure)
        self._progress.failed += failure is not None
        self._progress.succeeded += failure is None

    async def _keep_showing(self) -> None:
        while True:
            self._progress.show()
            await asyncio.sleep(_TICK_S)


async def _until_served(relay: Relay, model: Model) -> None:
    """An ejected replica stays routable if it is the last, but would fail every line in turn."""
    limit_s = relay.settings.health.start_timeout_s
    try:
        async with asyncio.timeout(limit_s):
            await relay.models.changes.until(lambda: model.ready)
    except TimeoutError:
        replicas = (endpoint.replica for endpoint in model.endpoints.values())
        problems = " ".join(f"{r.id}: {r.problem or r.state}" for r in replicas)
        raise Stopped(
            f"No replica of {model.name} was ready in {limit_s:g} s. {problems}"
        ) from None


async def _wait_for_stragglers(relay: Relay) -> None:
    models = relay.models
    with suppress(TimeoutError):
        async with asyncio.timeout(_STRAGGLERS_S):
            await models.changes.until(
                lambda: all(each.replica.state is not State.STARTING for each in models.endpoints())
            )


def _first(error: Exception) -> Exception:
    return _first(error.exceptions[0]) if isinstance(error, ExceptionGroup) else error
