"""Runs the open batches of the Batch API in the background of a relay.

Every relay looks for open batches that nobody holds, so a batch goes on in another relay, or after
a restart, when its own is lost. The results files are its only progress: whatever they do not
answer is sent again.
"""

import asyncio
import logging
from collections import Counter, deque
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from functools import partial
from io import FileIO
from math import inf
from os import fsencode
from pathlib import Path
from time import monotonic, time
from typing import Any, NamedTuple, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from prefixgate.gateway.batch import store
from prefixgate.gateway.batch.backlog import Backlog, PrefixOrder, StoredLine
from prefixgate.gateway.batch.creator_key import client_for, has_half_left
from prefixgate.gateway.batch.lanes import Assignment, Lanes
from prefixgate.gateway.batch.results import BatchFailure, BatchResponse, Results
from prefixgate.gateway.batch.sending import result_of, retry_after_s, send_once
from prefixgate.gateway.batch.store import (
    OBSTACLES,
    Obstacle,
    OpenBatch,
    Problem,
    Status,
    StoredBatch,
)
from prefixgate.gateway.batch.survey import (
    DISK_ERRORS,
    Survey,
    SurveyCrashed,
    SurveyRequest,
    count_tokens,
    survey,
)
from prefixgate.gateway.errors import ApiError
from prefixgate.gateway.keys import Client
from prefixgate.gateway.relay.progress import Progress
from prefixgate.gateway.relay.relay import Relay
from prefixgate.gateway.relay.request import Request
from prefixgate.gateway.relay.upstream.chunks import read_as
from prefixgate.gateway.relay.vetting import tenant_of, vet
from prefixgate.replicas.replica import State
from prefixgate.replicas.tasks import Tasks, first, until_tick
from prefixgate.replicas.wording import some

_T = TypeVar("_T")
_log = logging.getLogger(__name__)

_MIB = 1 << 20
_SCAN_S = 1.0  # A batch that has lost its relay waits at most this long for another.
_SWEEP_S = 600
_TICK_S = 0.25  # Counts are saved, and a cancellation is noticed, this often.
_MEASURE_S = 5  # The owner's stored bytes are counted this often, and when results fill the room.
_RESULT_FRAME_BYTES = 200  # A result's line is about this much longer than its reply and its id.
_RETRY_S = 1.0  # A failed line or write waits this long before its next try.
_AFTER_FAULT_S = 5  # A failed survey or run waits this long, since it is costly to repeat.
_SURVEYS_AT_ONCE = 2
_SURVEY_TRIES = 3
_LINE_TRIES = 3  # A try that is only told to wait, with 429 or 503, does not count.
_ROUND_S = 0.01  # Lines are sent in rounds, at least this far apart.
_MAX_OPEN_LINES = 1024  # A batch has at most this many lines under way for each engine.
_MAX_WAITING_LINES = 64  # This many may wait in the core, for all of a model's batches together.
_MAX_UNSAVED = 1000  # No line is sent while this many results wait for the disk.
_BUSY = (429, 503)

_GIVE_UP = {
    "expired": BatchFailure(
        "batch_expired", "This request could not be executed before the completion window expired."
    ),
    "cancelled": BatchFailure(
        "batch_cancelled", "The batch was cancelled before this request had finished."
    ),
}


class _Result(NamedTuple):
    digest: str
    custom_id: str
    response: BatchResponse
    failure: BatchFailure | None


class _WithUsage(Struct):
    usage: Any = None


class BatchRunner:
    """Finds the batches that this relay is to run."""

    def __init__(self, relay: Relay) -> None:
        self.relay = relay
        self.root = store.root_of(relay.settings)
        self.surveys = asyncio.Semaphore(_SURVEYS_AT_ONCE)
        self.admitting = asyncio.Lock()
        self.feeding: Counter[str | None] = Counter()  # How many batches want each model.
        self._running: set[Path] = set()
        self._added = asyncio.Event()
        self._tasks = Tasks()

    def start(self) -> None:
        self._tasks.keep_running(self._keep_scanning)
        self._tasks.keep_running(self._keep_sweeping)

    async def stop(self) -> None:
        """Leave the batches to other relays. The lines that are open are sent again there."""
        await self._tasks.close()

    def batch_added(self) -> None:
        self._added.set()

    async def _keep_scanning(self) -> None:
        complaint = None
        while True:
            self._added.clear()
            try:
                for batch, lock in await asyncio.to_thread(self._lock_unattended_batches):
                    self._running.add(batch.folder)
                    self._tasks.start(self._run(batch, lock))
            except OSError as error:
                if complaint != error.errno:
                    _log.error("No batch can run, since %s is unusable: %s", self.root, error)
                complaint = error.errno
            with suppress(TimeoutError):
                async with asyncio.timeout(until_tick(_SCAN_S)):
                    await self._added.wait()

    def _lock_unattended_batches(self) -> list[tuple[OpenBatch, FileIO]]:
        batches = store.open_batches(self.root) if self.relay.settings.batches.enabled else ()
        locks = ((batch, batch.lock()) for batch in batches if batch.folder not in self._running)
        return [(batch, lock) for batch, lock in locks if lock]

    async def _run(self, batch: OpenBatch, lock: FileIO) -> None:
        try:
            await _Run(self, batch, lock).run()
        except Exception:  # noqa: BLE001  The results are safe, and the next scan tries again.
            _log.exception("The batch in %s met a fault in the gateway.", batch.folder)
            await asyncio.sleep(_AFTER_FAULT_S)
        finally:
            self._running.discard(batch.folder)

    async def _keep_sweeping(self) -> None:
        while True:
            keep_s = self.relay.settings.batches.keep_s
            with suppress(OSError):  # The scan reports a folder that is unusable.
                await asyncio.to_thread(store.sweep, self.root, keep_s)
            await asyncio.sleep(min(_SWEEP_S, max(keep_s / 4, _SCAN_S)))


class _Run:
    """One relay's work on one batch, from taking its lock to giving it up."""

    _batch: StoredBatch
    _backlog: Backlog
    _output: Results
    _errors: Results

    def __init__(self, runner: BatchRunner, folder: OpenBatch, lock: FileIO) -> None:
        self._runner, self._relay, self._folder, self._lock = runner, runner.relay, folder, lock
        # One thread does all of its disk's work, in order, so a slow disk never stalls a stream.
        self._thread = ThreadPoolExecutor(1)
        self._files = ExitStack()
        self._unsaved: deque[_Result] = deque()
        self._changed = False  # The description on the disk is out of date.
        self._obstacles: set[Obstacle] = set()
        self._unsynced = False  # Results have been written that a power cut would lose.
        self._admissions: set[int] = set()  # These count against the key's limits.
        self._result_bytes = 0  # This run's results take about this much room.
        self._allowed_bytes = inf  # With more of them, the owner is over its limit on storage.
        self._measured_at = -inf

    async def run(self) -> None:
        try:
            if (batch := await self._on_disk(self._folder.read)) is None:
                await self._on_disk(self._folder.remove)  # It had ended when its relay was lost.
                return
            self._batch = batch
            await self._persist(partial(self._folder.set_obstacles, set()))
            status = batch.ending or await self._answer_all()
            await self._persist(partial(self._folder.end, batch, status))
            counts = batch.request_counts
            message = "The batch %s is %s: of %s, %d succeeded and %d failed."
            total = some(counts.total, "request")
            _log.info(message, batch.id, status, total, counts.completed, counts.failed)
        finally:
            for admission in list(self._admissions):
                self._release(admission)
            closed = self._thread.submit(self._close)
            self._thread.shutdown(wait=False)
            await asyncio.shield(asyncio.wrap_future(closed))

    # The course of the batch.

    async def _work(self) -> Status:
        """Check the input and send every line that has no result yet."""
        batch = self._batch
        found = await self._survey()
        if found.problems:
            batch.errors = found.problems
            return "failed"
        batch.reach("in_progress", time())
        self._take_counts(found)
        await self._persist(self._open_files)
        await self._measure_storage()  # The survey has added the backlog.
        await self._relay.core.joined.wait()
        async with asyncio.TaskGroup() as tasks:
            for model, order in (await self._orders(found)).items():
                tasks.create_task(self._feed(model, order))
        return "completed"

    async def _watch(self) -> Status:
        """Keep the disk up to date, and return once the batch must end early."""
        while True:
            if cancelled_at := await self._on_disk(self._folder.cancelled_at):
                self._batch.reached.setdefault("cancelling", int(cancelled_at))
                return "cancelled"
            if time() >= self._batch.expires_at:
                return "expired"
            await self._try(self._save)
            await self._set_obstacle("key_invalid", self._key_is_invalid())
            just_filled = not (self._has_storage or self._obstacles)
            if just_filled or monotonic() - self._measured_at >= _MEASURE_S:
                await self._measure_storage()
            await asyncio.sleep(_TICK_S)

    async def _answer_all(self) -> Status:
        """Give every line its result, and return the status in which the batch ends."""
        batch, status = self._batch, await first(self._work(), self._watch())
        await self._persist(self._save)
        await self._on_disk(self._files.close)
        give_up = _GIVE_UP.get(status)
        validated = await self._on_disk(self._folder.backlog.exists)
        if give_up and validated:
            found = await self._survey(give_up)
            batch.errors = found.problems
            if not found.problems:
                self._take_counts(found)
        return status

    async def _survey(self, give_up: BatchFailure | None = None) -> Survey:
        settings = self._relay.settings
        asked = SurveyRequest(
            folder=fsencode(self._folder.folder.absolute()),
            endpoint=self._batch.endpoint,
            max_lines=settings.batches.max_lines,
            max_line_bytes=int(settings.server.max_body_mb * _MIB),
            max_file_bytes=int(settings.batches.max_file_mb * _MIB),
            give_up=give_up,
        )
        crashes = 0
        while True:
            try:
                async with self._runner.surveys:
                    found = await survey(asked, self._lock)
            except SurveyCrashed as crash:
                if (crashes := crashes + 1) >= _SURVEY_TRIES:
                    message = f"The batch could not be read: {crash}. The gateway's log has more."
                    return Survey(problems=[Problem(code="server_error", message=message)])
            else:
                await self._set_obstacle("disk_full", bool(found.disk_error), found.disk_error)
                if not found.disk_error:
                    return found
            await asyncio.sleep(_AFTER_FAULT_S)

    def _take_counts(self, found: Survey) -> None:
        batch = self._batch
        batch.request_counts, batch.tokens, batch.model = found.counts, found.tokens, found.model
        self._changed = True

    # Sending its lines.

    async def _orders(self, found: Survey) -> dict[str | None, PrefixOrder]:
        """Join the orders of each model's names. The lines that name none are under None."""
        models, orders = self._relay.models, dict[str | None, PrefixOrder]()
        if any(name and name not in models.targets for name, _ in found.orders):
            # A replica that is still starting may turn out to have an adapter of that name.
            with suppress(TimeoutError):
                async with asyncio.timeout(self._relay.settings.health.start_timeout_s):
                    await models.changes.until(
                        lambda: State.STARTING not in (e.replica.state for e in models.endpoints())
                    )
        default = models.serving[0].name if len(models.serving) == 1 else None
        for name, data in found.orders:
            target = models.targets.get(name or "")
            orders.setdefault(target.model.name if target else default, PrefixOrder()).extend(data)
        return orders

    async def _feed(self, model: str | None, order: PrefixOrder) -> None:
        """Send one model's lines as its engines have room, until each has its result."""
        lanes, freed, feeding = Lanes(order, _MAX_OPEN_LINES), asyncio.Event(), self._runner.feeding
        waiting: dict[Assignment, Progress | None] = {}  # No replica has these lines yet.

        async def take(assignment: Assignment, line: StoredLine, admission: int | None) -> None:
            def follow(progress: Progress) -> None:
                if assignment in waiting:
                    waiting[assignment] = progress

            await self._serve(line, assignment.replica or None, admission, follow)
            if assignment in waiting:
                del waiting[assignment]
                lanes.started(assignment)
            lanes.done(assignment)
            freed.set()

        feeding[model] += 1
        try:
            async with asyncio.TaskGroup() as tasks:
                while lanes.unsent:
                    freed.clear()
                    granted = [
                        each for each, progress in waiting.items() if progress and progress.grant
                    ]
                    for assignment in granted:
                        del waiting[assignment]
                        lanes.started(assignment)
                    caches = self._caches(model)
                    # Half of the background queue is left to flex requests and to other relays.
                    room = self._relay.settings.routing.max_queue / 2 / len(caches)
                    lanes.most_waiting = max(1, min(room, _MAX_WAITING_LINES) // feeding[model])
                    assignments = list(lanes.assign(caches))
                    lines = (
                        await self._on_disk(partial(self._fetch, assignments))
                        if assignments
                        else ()
                    )
                    for assignment, line in zip(assignments, lines, strict=True):
                        waiting[assignment] = None
                        tasks.create_task(take(assignment, line, await self._admit()))
                    await asyncio.sleep(_ROUND_S)
                    with suppress(TimeoutError):  # Lines may have started, or a replica joined.
                        async with asyncio.timeout(_ROUND_S if assignments else _TICK_S):
                            await freed.wait()
        finally:
            feeding[model] -= 1

    def _fetch(self, assignments: list[Assignment]) -> list[StoredLine]:
        return [self._backlog.fetch(assignment.line) for assignment in assignments]

    def _caches(self, name: str | None) -> dict[str, int | None]:
        """Return the size of each engine's cache in tokens, by the engine's id.

        A model with no engine gets one with no name, so that its lines can wait and wake it.
        """
        target = self._relay.models.targets.get(name or "")  # It may have become an alias.
        replicas = [endpoint.replica for endpoint in target.model.routable()] if target else []
        return {id_: each.cache_tokens for each in replicas for id_ in each.engines} or {"": None}

    async def _serve(
        self,
        line: StoredLine,
        lane: str | None,
        admission: int | None,
        follow: Callable[[Progress], None],
    ) -> None:
        """Send a line until it has a reply that a later try would not improve on."""
        failures = 0
        while True:
            try:
                progress, sink = await send_once(self._relay.handler, line, lane, self._vet, follow)
            finally:
                self._release(admission)
            response, failure = result_of(progress, sink)
            refusal = progress.result.refusal
            # A reload took its model away while it waited, and the name may now mean another.
            outdated = progress.target and refusal and refusal.cause == "unknown_model"
            curable = outdated or (failure and failure.code != "request_refused")
            if sink.status in _BUSY or (refusal and refusal.cause == "unauthorized"):
                pause_s = retry_after_s(sink.headers) or _RETRY_S
            elif curable and failures + 1 < _LINE_TRIES:
                failures += 1
                pause_s = failures * _RETRY_S
            else:
                break
            await asyncio.sleep(max(pause_s, _TICK_S))
            lane, admission = None, await self._admit()
        if failure:
            failure = BatchFailure(failure.code, f"line {line.line}: {failure.message}")
        self._unsaved.append(_Result(line.digest, line.custom_id, response, failure))
        self._result_bytes += len(sink.body) + len(line.custom_id) + _RESULT_FRAME_BYTES

    def _vet(self, request: Request) -> Request:
        """Make a line into the request that its key would have sent. Raises ApiError."""
        client, relay = self._client(), self._relay
        request = replace(
            request,
            client=client,
            tenant=tenant_of(client, relay.keyring),
            background=True,
            deadline=monotonic() + self._batch.expires_at - time(),
        )
        return vet(request, {}, relay.settings.server, exposed=self._batch.creator.exposed)

    # Its key.

    def _client(self) -> Client | None:
        return client_for(self._batch.creator, self._relay.keyring)

    def _key_is_invalid(self) -> bool:
        try:
            self._client()
        except ApiError:
            return True
        return False

    async def _admit(self) -> int | None:
        """Wait until nothing stands in a line's way, and count it against its key's limits."""
        core = self._relay.core
        while True:
            pause_s = _TICK_S
            with suppress(ApiError):
                client = self._client()
                if self._has_storage and not self._obstacles and len(self._unsaved) < _MAX_UNSAVED:
                    if client is None or not client.limited:
                        return None
                    async with self._runner.admitting:
                        account = core.quotas.accounts.get(client.account)
                        if account is None or has_half_left(account):
                            self._admissions.add(admission := await core.admit(client.account, []))
                            return admission
                    pause_s = _ROUND_S
            await asyncio.sleep(pause_s)

    def _release(self, admission: int | None) -> None:
        if admission is not None:
            self._admissions.discard(admission)
            self._relay.core.release(admission)

    # Its disk.

    def _on_disk(self, work: Callable[[], _T]) -> Awaitable[_T]:
        return asyncio.wrap_future(self._thread.submit(work))

    async def _try(self, work: Callable[[], object]) -> bool:
        """Return whether a write succeeded. After a failure, no line is sent until one does.

        `work` returns False if it had nothing to write, which says nothing about the disk.
        """
        try:
            wrote = await self._on_disk(work) is not False
        except DISK_ERRORS as error:
            await self._set_obstacle("disk_full", True, str(error))
            return False
        if wrote:
            await self._set_obstacle("disk_full", False)
        return True

    async def _persist(self, work: Callable[[], object]) -> None:
        """Repeat a write until it succeeds."""
        while not await self._try(work):  # noqa: ASYNC110  Nothing announces room on a disk.
            await asyncio.sleep(_RETRY_S)

    @property
    def _has_storage(self) -> bool:
        return self._result_bytes <= self._allowed_bytes

    async def _measure_storage(self) -> None:
        """Count what the owner stores, and so how many more bytes of results it has room for."""
        self._measured_at, counted = monotonic(), self._result_bytes
        used, _ = await self._on_disk(self._folder.owner.usage)
        room = self._relay.settings.batches.max_stored_mb * _MIB - used
        self._allowed_bytes = counted + room
        await self._set_obstacle("storage_limit", room < 0)

    async def _set_obstacle(self, name: Obstacle, holds: bool, cause: str | None = None) -> None:
        if holds == (name in self._obstacles):
            return
        self._obstacles = self._obstacles ^ {name}
        if holds:
            _log.warning("The batch %s has to wait: %s", self._batch.id, cause or OBSTACLES[name])
        with suppress(OSError):
            await self._on_disk(partial(self._folder.set_obstacles, self._obstacles))

    def _open_files(self) -> None:
        self._files.close()
        enter, folder = self._files.enter_context, self._folder
        self._backlog = enter(closing(Backlog.saved(folder.backlog)))
        self._output = enter(closing(Results(folder.output)))
        self._errors = enter(closing(Results(folder.errors)))

    def _save(self) -> bool:
        """Write the results that have come, and then the counts. Return False if there are none."""
        batch = self._batch
        for _ in range(len(self._unsaved)):
            result = self._unsaved[0]
            (self._errors if result.failure else self._output).add(*result)
            self._unsaved.popleft()
            self._changed = self._unsynced = True
            if result.failure:
                batch.request_counts.failed += 1
            else:
                batch.request_counts.completed += 1
                reply = read_as(_WithUsage, bytes(result.response.body))
                count_tokens(batch.tokens, reply and reply.usage)
        if self._unsynced:
            self._output.sync()
            self._errors.sync()
            self._unsynced = False
        if not self._changed:
            return False
        self._folder.save(batch)
        self._changed = False
        return True

    def _close(self) -> None:
        with self._lock, self._files, suppress(*DISK_ERRORS):
            if self._unsaved:
                self._save()
