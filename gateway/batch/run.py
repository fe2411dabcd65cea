"""One run of a batch: settles what needs no engine, then feeds the replicas until all is sent."""

import asyncio
import logging
import os
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import partial
from time import monotonic

from msgspec.structs import replace

from prefixgate.gateway.batch.backlog import Backlog, PrefixOrder, StoredLine
from prefixgate.gateway.batch.lanes import Assignment, Lanes
from prefixgate.gateway.batch.lines import BatchStopped
from prefixgate.gateway.batch.results import BatchFailure, BatchResponse, Results
from prefixgate.gateway.batch.sending import result_of, retry_after_s, send_once
from prefixgate.gateway.errors import ApiError
from prefixgate.gateway.relay import guards
from prefixgate.gateway.relay.handler import RequestHandler
from prefixgate.gateway.relay.models.model import Model
from prefixgate.gateway.relay.progress import Progress
from prefixgate.gateway.relay.relay import Relay
from prefixgate.gateway.relay.request import Request
from prefixgate.gateway.relay.vetting import FLEX
from prefixgate.replicas.progress_bars import Bar
from prefixgate.replicas.replica import State

_SHORTEST_PAUSE_S = 0.1

_log = logging.getLogger(__name__)

_LINE_EVERY_S = 10

_TICK_S = 0.25
_STRAGGLERS_S = 5  # Without this wait, the first replica to be ready takes all of a small batch.


async def send(
    handler: RequestHandler,
    line: StoredLine,
    lane: str | None,
    may_wait: Callable[[float], bool] = lambda pause_s: False,
    *,
    flex: bool = False,
) -> tuple[Progress, BatchResponse, BatchFailure | None]:
    """Serve one line, and turn its reply into a result.

    A busy server is asked again after its `Retry-After`, while `may_wait` allows. With `flex`,
    a gateway that stands in the place of a replica serves the line as background work.
    """
    while True:
        progress, sink = await send_once(handler, line, lane, partial(_vet, flex=flex))
        busy = progress.result.engine_status in (429, 503)
        pause_s = retry_after_s(sink.headers) if busy else None
        if pause_s is None or not may_wait(pause_s := max(_SHORTEST_PAUSE_S, pause_s)):
            break
        await asyncio.sleep(pause_s)
    return progress, *result_of(progress, sink)


def _vet(request: Request, *, flex: bool) -> Request:
    fields = request.body.fields
    guards.refuse_internals(fields)
    # The engine names its reply after this header, in preference to the body's field.
    headers = (
        b"" if "request_id" in fields else b"X-Request-Id: %b\r\n" % request.request_id.encode()
    )
    body, priority = guards.cap_priority(request.body, {}, None)
    if flex and "service_tier" not in fields and not request.route.utility:
        body = body.edited({"service_tier": FLEX})
    return replace(request, body=body, headers=headers, priority=priority)


class BatchProgress:
    """Counts a batch's results, and shows them as a bar on a terminal or as a line now and then."""

    def __init__(self) -> None:
        self.total = self.succeeded = self.failed = 0
        self._prompt_tokens = self._cached_tokens = 0
        self._earlier = 0  # Lines settled before this run sent anything.
        self._started = self._shown = monotonic()
        self.bar = Bar("Reading the input", at_once=True)  # Log lines then appear above it.

    def begin(self) -> None:
        """Sending starts now: speed is counted from here."""
        self._earlier = self.succeeded + self.failed
        self._started = self._shown = monotonic()

    def count_tokens(self, prompt: int | None, cached: int | None) -> None:
        if prompt and cached is not None:
            self._prompt_tokens += prompt
            self._cached_tokens += cached

    def show(self) -> None:
        now, done = monotonic(), self.succeeded + self.failed
        text = self.summary()
        if self._earlier < done < self.total:
            left_s = (self.total - done) * (now - self._started) / (done - self._earlier)
            text += f", {timedelta(seconds=round(left_s))} left"
        self.bar.text, self.bar.total, self.bar.done = text, self.total, done
        if not self.bar.is_seen and now - self._shown >= _LINE_EVERY_S:
            self._shown = now
            _log.info("%s.", text)

    def summary(self) -> str:
        text = f"{self.succeeded:,} of {self.total:,} succeeded, {self.failed:,} failed"
        if self._prompt_tokens:
            text += f", {self._cached_tokens / self._prompt_tokens:.1%} of prompt tokens cached"
        return text


class BatchRun:
    def __init__(self, backlog: Backlog, results: Results, progress: BatchProgress) -> None:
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
            failure = BatchFailure("invalid_line", bad.message)
            self._record(bad.line, bad.custom_id, os.urandom(16).hex(), None, failure)
        _log.info(
            "Requests to send: %d. Already answered: %d.", backlog.pending, progress.succeeded
        )
        progress.begin()

    async def send_all(self, relay: Relay, concurrency: int) -> None:
        """Raises BatchStopped. Requests that are open when it ends early leave no result."""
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

    async def _orders(self, relay: Relay) -> dict[Model, PrefixOrder]:
        orders: dict[Model, PrefixOrder] = defaultdict(PrefixOrder)
        for name, entry in self._backlog.by_prefix():
            try:
                orders[relay.models.resolve(name).model].add(entry)
            except ApiError:  # The pipeline refuses it too, and logs it as it would online.
                await self._send(relay, self._backlog.fetch(entry.line))
        return orders

    async def _feed(self, relay: Relay, model: Model, lanes: Lanes) -> None:
        freed = asyncio.Event()
        # vLLM ignores the field, but a hosted API would refuse it or change its price.
        flex = model.settings.run_elsewhere and not model.openai

        async def take(assignment: Assignment, request: StoredLine) -> None:
            await self._send(relay, request, assignment.replica, flex=flex)
            lanes.done(assignment)
            freed.set()

        async with asyncio.TaskGroup() as tasks:
            while lanes.unsent:
                await _until_served(relay, model)
                replicas = (endpoint.replica for endpoint in model.routable())
                caches = {id_: each.cache_tokens for each in replicas for id_ in each.engines}
                for assignment in lanes.assign(caches):
                    tasks.create_task(take(assignment, self._backlog.fetch(assignment.line)))
                freed.clear()
                with suppress(TimeoutError):  # A replica may have joined meanwhile.
                    async with asyncio.timeout(_TICK_S):
                        await freed.wait()

    async def _send(
        self, relay: Relay, request: StoredLine, lane: str | None = None, *, flex: bool = False
    ) -> None:
        """A busy server is waited for, unless it has answered nothing for `queue_timeout_s`."""
        began = monotonic()

        def may_wait(pause_s: float) -> bool:
            stuck_s = monotonic() - max(began, self._answered_at)
            return stuck_s + pause_s <= relay.settings.routing.queue_timeout_s

        sent, response, failure = await send(relay.handler, request, lane, may_wait, flex=flex)
        if failure is None:
            self._answered_at = monotonic()
        self._record(request.line, request.custom_id, request.digest, response, failure)
        self._progress.count_tokens(sent.reply_state.prompt_tokens, sent.reply_state.cached_tokens)

    def _record(
        self,
        line: int,
        custom_id: str | None,
        digest: str,
        response: BatchResponse | None,
        failure: BatchFailure | None,
    ) -> None:
        if failure:
            failure = BatchFailure(
                failure.code, f"line {line}: {failure.message}".replace("\n", " ")
            )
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
        raise BatchStopped(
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
